"""All that an Accelerator holds resumes as if the loop had never stopped."""

import functools
import math
import shutil
import signal
from collections import Counter
from itertools import islice

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import DataLoaderShard
from torch import nn
from torch.utils.data import DataLoader

from ckpt_service import CheckpointError, Rollback, Schedule
from ckpt_service.integrations.accelerate import checkpointer
from tests.support import frameworks, loader_workers
from tests.support.frameworks.accelerate_job import SAMPLES, main
from tests.support.table.data import Shuffler

launched = functools.partial(frameworks.launched, "accelerate_job")


def prepared(stateful=False, **loading):
    config = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1, use_stateful_dataloader=stateful)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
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


@pytest.mark.parametrize("stateful", [False, True])
def test_a_rollback_leaves_the_loaders_where_they_are_also_for_a_job_that_crashes_then(tmp_path, opened, stateful):
    def train(url, nan_at=None):
        accelerator, optimizer, loader = prepared(stateful, batch_size=3, shuffle=True)
        weight = optimizer.param_groups[0]["params"][0]
        batches = []
        with checkpointer(accelerator, url, schedule=Schedule(2), rollback=Rollback(), on_hang="exit") as ckpt:
            step = ckpt.restore().step
            for _ in range(loader.iteration, 3):
                for batch in loader:
                    batches.append([step + 1, batch.tolist()])
                    optimizer.step()
                    if len(batches) == nan_at:
                        weight.data.fill_(math.nan)
                    if (step := ckpt.step(step + 1)) < batches[-1][0]:
                        shutil.copytree(url, tmp_path / "crashed")
        assert weight.isfinite().all()
        return batches

    clean = train(tmp_path / "clean")
    live = train(tmp_path / "live", nan_at=3)
    ((_, after, rest),) = frameworks.rollbacks(live)
    assert after == 2 and [batch for _, batch in live] == [batch for _, batch in clean]
    assert train(tmp_path / "crashed") == rest
    assert opened[-1].session.settings.on_hang == "exit"


def test_a_stateful_loader_with_workers_goes_on_in_the_order_of_a_sampler_that_has_no_state(tmp_path):
    loading = {"stateful": True, "batch_size": 3, "num_workers": 1, "sampler": Shuffler(range(12))}
    with loader_workers.ended():
        used = broken_off(tmp_path, **loading)
        accelerator, _, loader = prepared(**loading)
        with checkpointer(accelerator, tmp_path) as ckpt:
            ckpt.restore()
            assert sorted(used + [sample for batch in loader for sample in batch.tolist()]) == list(range(12))


def test_a_loop_that_sets_another_epoch_gets_all_of_it(tmp_path):
    broken_off(tmp_path, batch_size=3, shuffle=True)
    accelerator, _, loader = prepared(batch_size=3, shuffle=True)
    with checkpointer(accelerator, tmp_path) as ckpt:
        ckpt.restore()
        loader.set_epoch(1)
        assert sorted(sample for batch in loader for sample in batch.tolist()) == list(range(12))


@pytest.mark.parametrize("counts_by_steps", [False, True])
def test_after_a_save_on_an_epochs_last_batch_the_loop_says_which_epoch_it_is_in(tmp_path, counts_by_steps):
    def live(last_step):
        accelerator, optimizer, loader = prepared(batch_size=4, shuffle=True)
        state, batches = {"epoch": 0}, []
        with checkpointer(accelerator, tmp_path, state) as ckpt:
            step = ckpt.restore().step
            for epoch in range(step // 3 if counts_by_steps else state["epoch"], 2):
                state["epoch"] = epoch
                loader.set_epoch(epoch)
                for batch in loader:
                    optimizer.step()
                    batches.append(batch.tolist())
                    step += 1
                    if step == last_step:
                        ckpt.save(step)
                        return batches
        return batches

    assert live(None) == live(3) + live(None)


def test_a_loop_that_trains_on_a_copy_without_the_first_batches_then_gets_a_whole_epoch(tmp_path):
    used = broken_off(tmp_path, batch_size=3, shuffle=True)
    accelerator, optimizer, loader = prepared(batch_size=3, shuffle=True)
    with checkpointer(accelerator, tmp_path) as ckpt:
        ckpt.restore()
        used += [sample for batch in skip_first_batches(loader, 2) if not optimizer.step() for sample in batch.tolist()]
        assert sorted(used) == sorted(sample for batch in loader for sample in batch.tolist()) == list(range(12))


def test_a_loader_that_is_prepared_too_late_is_pointed_out(tmp_path):
    accelerator, _, _ = prepared()
    with checkpointer(accelerator, tmp_path), pytest.warns(UserWarning, match="prepare it first"):
        accelerator.prepare(DataLoader(range(3)))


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
