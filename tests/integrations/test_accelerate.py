"""All that an Accelerator holds resumes as if the loop had never stopped."""

import functools
import signal
from collections import Counter
from itertools import islice

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import DataLoaderShard
from torch import nn
from torch.utils.data import DataLoader

from ckpt_service import CheckpointError
from ckpt_service.integrations.accelerate import checkpointer
from tests.support import frameworks
from tests.support.frameworks.accelerate_job import SAMPLES, main

launched = functools.partial(frameworks.launched, "accelerate_job")


def prepared(**loading):
    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1)
    )
    model = nn.Linear(1, 1)
    loader = DataLoader(range(12), **loading)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)[1:]


def broken_off(url, **loading):
    """Train on two batches, leave the loop, and only then save. Returns the samples."""
    accelerator, optimizer, loader = prepared(**loading)
    with checkpointer(accelerator, url) as ckpt:
        used = [sample for batch in islice(loader, 2) if not optimizer.step() for sample in batch.tolist()]
        ckpt.save(2)
    assert type(loader) is DataLoaderShard
    return used


@pytest.mark.parametrize("size", [3, 2])
def test_a_pass_that_the_loop_has_left_goes_on_with_any_batch_size_also_after_a_look_at_one_batch(tmp_path, size):
    used = broken_off(tmp_path, batch_size=3, shuffle=True)
    accelerator, _, loader = prepared(batch_size=size, shuffle=True)
    with checkpointer(accelerator, tmp_path) as ckpt:
        ckpt.restore()
        next(iter(loader))
        assert sorted(used + [sample for batch in loader for sample in batch.tolist()]) == list(range(12))


def test_a_loop_that_sets_another_epoch_gets_all_of_it(tmp_path):
    broken_off(tmp_path, batch_size=3, shuffle=True)
    accelerator, _, loader = prepared(batch_size=3, shuffle=True)
    with checkpointer(accelerator, tmp_path) as ckpt:
        ckpt.restore()
        loader.set_epoch(1)
        assert sorted(sample for batch in loader for sample in batch.tolist()) == list(range(12))


def test_a_sampler_that_the_program_saves_is_left_to_know_its_place(tmp_path):
    class Counting:
        used = 0

        def __len__(self):
            return 12

        def __iter__(self):
            return iter(range(self.used, 12))

    def live():
        sampler = Counting()
        sampler.state_dict = lambda: {"used": 6}
        sampler.load_state_dict = vars(sampler).update
        accelerator, optimizer, loader = prepared(batch_size=3, sampler=sampler)
        with checkpointer(accelerator, tmp_path, {"sampler": sampler}) as ckpt:
            ckpt.restore()
            batches = [batch.tolist() for batch in islice(loader, 2) if not optimizer.step()]
            ckpt.save(2)
        return batches

    assert live() + live() == torch.arange(12).view(4, 3).tolist()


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
