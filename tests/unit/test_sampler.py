"""Each sample is used once an epoch, whatever happens to the number of ranks."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.utils.data import DataLoader

from ckpt_service import CheckpointError, ElasticSampler
from ckpt_service.state import random_states


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(8, 60), st.integers(8, 20), st.lists(st.tuples(st.integers(1, 8), st.integers(0, 6)), min_size=1))
def test_any_series_of_resizes_uses_each_sample_once_an_epoch(size, batch_size, legs):
    state, seen = None, []
    for world_size, count in legs:
        samplers = [
            ElasticSampler(size, batch_size=batch_size, rank=r, world_size=world_size) for r in range(world_size)
        ]
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        for shares in itertools.islice(zip(*(sampler.batches(sampler) for sampler in samplers), strict=True), count):
            assert min(map(len, shares)) >= max(1, max(map(len, shares)) - 1)
            seen += [sample for row in itertools.zip_longest(*shares) for sample in row if sample is not None]
        state = samplers[0].state_dict()
        assert all(sampler.state_dict() == state for sampler in samplers)
    for start in range(0, len(seen), size):
        epoch = seen[start : start + size]
        assert len(set(epoch)) == len(epoch)
        assert set(epoch) <= set(range(size))


def test_resuming_in_mid_epoch_on_other_ranks_with_a_prefetching_loader(cpu_ranks):
    def leg(rank, path, count):
        sampler = ElasticSampler(47, batch_size=6, seed=3)
        batches = sampler.batches(
            DataLoader(range(47), batch_sampler=sampler, num_workers=1, prefetch_factor=4), epochs=1
        )
        if path:
            rank.restore({"sampler": sampler}, path)
        seen = [batch.tolist() for batch in itertools.islice(batches, count)]
        return rank.save({"sampler": sampler}), seen

    first = cpu_ranks(2, leg, None, 3)
    second = cpu_ranks(3, leg, first[0][0], None)
    assert [len(seen) for _, seen in first + second] == [3, 3, 5, 5, 5]
    samples = [sample for _, seen in first + second for batch in seen for sample in batch]
    assert sorted(samples) == list(range(47)) != samples


def test_a_restore_restarts_a_loader_that_is_under_way_and_draws_no_random_number():
    sampler = ElasticSampler(10, batch_size=4)
    batches, before = sampler.batches(DataLoader(range(10), batch_sampler=sampler)), torch.get_rng_state()
    next(batches)
    state = sampler.state_dict()
    following = [next(batches).tolist() for _ in range(4)]
    sampler.load_state_dict(state)
    assert [next(batches).tolist() for _ in range(4)] == following
    assert [len(batch) for batch in following] == [4, 2, 4, 4]
    assert torch.equal(torch.get_rng_state(), before)


def test_misuse_is_refused():
    sampler = ElasticSampler(10, batch_size=4)
    with pytest.raises(CheckpointError, match="batch_sampler=sampler"):
        list(sampler.batches(DataLoader(range(10)), epochs=1))
    with pytest.raises(CheckpointError, match="saved over 10 samples, and here it has 11"):
        ElasticSampler(11, batch_size=4).load_state_dict(sampler.state_dict())
    with pytest.raises(CheckpointError, match=r"batch_size, on 4 ranks, must be .* at least 4"):
        ElasticSampler(10, batch_size=3, rank=0, world_size=4)


class Noise:
    def __getitem__(self, index):
        return torch.rand(()).item()


def test_loader_workers_get_another_seed_each_epoch():
    sampler = ElasticSampler(4, batch_size=4)
    first, second = sampler.batches(DataLoader(Noise(), batch_sampler=sampler, num_workers=1), epochs=2)
    assert first.tolist() != second.tolist()


class Augmented:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


def test_a_seeded_dataset_draws_the_same_for_a_sample_on_any_ranks_and_workers_and_anew_in_each_epoch():
    def batches(world_size, workers, start=0):
        shares = []
        for rank in range(world_size):
            sampler = ElasticSampler(12, batch_size=6, seed=3, rank=rank, world_size=world_size)
            sampler.load_state_dict(sampler.state_dict() | {"position": start})
            loader = DataLoader(sampler.seeded(Augmented()), batch_sampler=sampler, num_workers=workers)
            shares.append(list(sampler.batches(loader, epochs=2)))
        return [sorted(torch.cat(batch).tolist()) for batch in zip(*shares, strict=True)]

    before, unbroken = random_states.capture(), batches(1, 0)
    assert repr(random_states.capture()) == repr(before) and torch.equal(torch.get_rng_state(), before["torch"])
    assert batches(2, 2, start=6) == unbroken[1:]
    assert len({draw for batch in unbroken for _, *draws in batch for draw in draws}) == 2 * 12 * 3
