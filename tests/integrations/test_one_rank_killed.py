"""Under each framework, a lone process that gets SIGKILL resumes with the losses of the stock run."""

import importlib
import json
import signal

import pytest

from ckpt_service.integrations import dcp
from tests.support import frameworks


@pytest.mark.slow
@pytest.mark.sweep("trainer")
@pytest.mark.parametrize("module", ["trainer", "lightning_job", "accelerate_job", "titan_job", "dcp_job"])
def test_a_lone_process_that_is_killed_resumes_exactly(tmp_path, module):
    def batches(folder, **options):
        folder.mkdir(exist_ok=True)
        importlib.import_module(f"{frameworks.__name__}.{module}").main(str(folder), **options)
        return json.loads((folder / "batches-0").read_text())

    stock = batches(tmp_path / "stock", stock=True)
    frameworks.launched(module, tmp_path, 1, status=-signal.SIGKILL, kill_after=7)
    assert batches(tmp_path, seed=7) == [batch for batch in stock if batch[0] > 6] != []
    while dcp._services:
        dcp._services.pop().rank.close()
