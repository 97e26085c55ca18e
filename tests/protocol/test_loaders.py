"""A run with dropout and a stateful loader goes on exactly as one that was never saved."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ckpt_service import PerRank
from tests.support.local import Checkpointer

SAMPLES, STEPS = 12, 9


class Stream(IterableDataset):
    """It has no state, so a resume draws its way past the samples that were used."""

    def __iter__(self):
        return (number + torch.rand(()) for number in range(SAMPLES))


def stateful(dataset=range(SAMPLES), **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size=4, **options)


def accelerated(use_seedable_sampler=True):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=use_seedable_sampler)
    return Accelerator(cpu=True, dataloader_config=config).prepare(DataLoader(range(SAMPLES), 4, shuffle=True))


LOADERS = {
    "shuffled": lambda: stateful(shuffle=True),
    "workers": lambda: stateful(shuffle=True, num_workers=1),
    "set_epoch": lambda: stateful(sampler=DistributedSampler(range(SAMPLES), 1, 0)),
    "iterable": lambda: stateful(Stream()),
    "accelerate": accelerated,
}


def start(make, seed):
    torch.manual_seed(seed)
    state = {"loader": PerRank(loader := make()), "epoch": 0}

    def steps():
        while True:
            if isinstance(loader.sampler, DistributedSampler):
                loader.sampler.set_epoch(state["epoch"])
            for batch in loader:
                yield batch.tolist(), torch.rand(()).item()
            state["epoch"] += 1

    return state, steps()


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_resumes_before_its_start_in_mid_epoch_and_on_its_last_batch(tmp_path, name):
    steps = start(LOADERS[name], 0)[1]
    unbroken = [next(steps) for _ in range(STEPS)]
    (state, steps), paths = start(LOADERS[name], 0), []
    with Checkpointer(tmp_path, state) as ckpt:
        for step in range(STEPS):
            paths.append(ckpt.save(step).wait().path)
            assert next(steps) == unbroken[step], "a save has changed the training"
    for step in (0, 2, 3, 4):
        state, steps = start(LOADERS[name], 1)
        with Checkpointer(tmp_path, state) as ckpt:
            assert ckpt.restore(paths[step]).notes == []
            ckpt.restore(ckpt.save(step).wait().path)
        assert [next(steps) for _ in range(step, STEPS)] == unbroken[step:], step


def test_a_sampler_that_cannot_resume_is_noted(tmp_path):
    state, steps = start(lambda: accelerated(use_seedable_sampler=False), 0)
    next(steps)
    with Checkpointer(tmp_path, state) as ckpt:
        (note,) = ckpt.restore(ckpt.save(1).wait().path).notes
    assert "another order, since torch's RandomSampler keeps no state" in note
