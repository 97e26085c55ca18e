"""All that an Accelerator holds resumes as if the loop had never stopped."""

import functools
import signal
from collections import Counter

import pytest
from accelerate import Accelerator
from torch import nn

from ckpt_service import CheckpointError
from ckpt_service.integrations.accelerate import checkpointer
from tests.support import frameworks
from tests.support.frameworks import Crash, crash
from tests.support.frameworks.accelerate_job import SAMPLES, main

launched = functools.partial(frameworks.launched, "accelerate_job")


@pytest.mark.parametrize(("after", "workers"), [(3, 0), (9, 0), (11, 0), (11, 1)])
def test_a_resume_has_the_losses_of_an_unbroken_run(tmp_path, after, workers):
    stock = main(tmp_path, stock=True, workers=workers)
    with pytest.raises(Crash):
        main(tmp_path, kill_after=after, workers=workers, die=crash)
    assert main(tmp_path, seed=7, workers=workers) == [batch for batch in stock if batch[0] >= after]


def test_a_key_of_the_users_is_never_replaced(tmp_path):
    (accelerator := Accelerator(cpu=True)).prepare(nn.Linear(1, 1))
    with pytest.raises(CheckpointError, match="the state has model"):
        checkpointer(accelerator, tmp_path, {"model": nn.Linear(1, 1)})


@pytest.mark.slow
def test_two_ranks_that_are_killed_resume_exactly_and_then_on_one_with_each_sample_once(tmp_path):
    stock = launched(tmp_path / "stock", 2, stock=True)
    launched(tmp_path, 2, status=-signal.SIGKILL, kill_after=3)
    second = launched(tmp_path, 2, status=-signal.SIGKILL, kill_after=7, seed=7)
    assert second == [[batch for batch in batches if 2 < batch[0] <= 7] for batches in stock]
    batches = [batch for batches in stock for batch in batches if batch[0] <= 6] + main(tmp_path, seed=7)
    assert Counter(sample for batch in batches for sample in batch[1]) == dict.fromkeys(range(SAMPLES), 3)
