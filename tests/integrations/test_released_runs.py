"""A run that a plug-in of release 0.2.0 has left goes on with the batches and the weights of an unbroken one."""

import shutil

import pytest
import torch

from tests.fixtures.plug_ins_2 import FOLDER, RUNS
from tests.support.table import Life


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes(tmp_path, opened, name):
    job, step = RUNS[name]
    job(stock := Life(tmp_path / "stock", is_stock=True))
    job(ours := Life(shutil.copytree(FOLDER / name, tmp_path / "ours"), opened=opened, seed_number=7))
    assert ours.batches == [batch for batch in stock.batches if batch[0] > step]
    torch.testing.assert_close(ours.weights, stock.weights)  # another processor may have rounded otherwise
