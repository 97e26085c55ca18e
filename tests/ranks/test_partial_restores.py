"""Restores that take only some keys, or that fail halfway."""

import pytest
import torch

from ckpt_service import CheckpointError, Source
from tests.support import zoo
from tests.support.zoo import assert_same, build


def test_only_restores_the_listed_keys_and_no_random_state(cpu_ranks):
    def scenario(rank):
        job, other = build(rank, "fsdp2"), build(rank, "fsdp1", seed=7)
        job.train(1)
        path, random_state = rank.save({**job.state, "epoch": 4}, step=30), torch.get_rng_state()
        assert rank.restore({**other.state, "epoch": 0}, path, only=["model"]).step == 30
        assert_same(other.whole(), zoo.whole(job.model))
        assert rank.state["epoch"] == 0
        assert torch.equal(torch.get_rng_state(), random_state)
        assert rank.restore(rank.state, Source(path, only=["epoch"], start_step=0)).step == 0
        assert (rank.state["epoch"], len(other.optimizer.state)) == (4, 0)
        with pytest.raises(CheckpointError, match="only lists modle, but the state has model"):
            rank.restore(rank.state, path, only=["modle"])
        with pytest.raises(CheckpointError, match=r"missing from the checkpoint, which has .*: scaler"):
            rank.restore({"scaler": 1}, path)
        assert rank.restore({"epoch": 0}, path).notes == ["in the checkpoint, but not in the state: model, optimizer"]

    cpu_ranks(2, scenario)


def test_after_a_failure_past_the_first_write_only_a_restore_is_allowed(cpu_ranks):
    class Fussy:
        def __init__(self, fails):
            self.fails = fails

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if self.fails:
                raise ValueError("not today")

    def scenario(rank):
        path = rank.save({"fussy": Fussy(False)})
        with pytest.raises(CheckpointError, match="on rank 1: ValueError: not today"):
            rank.restore({"fussy": Fussy(rank.number == 1)}, path)
        for call in (rank.ckpt.step, rank.ckpt.save):
            with pytest.raises(CheckpointError, match="Restore again"):
                call(2)
        rank.restore({"fussy": Fussy(False)}, path)
        assert rank.ckpt.step(2) == 2

    cpu_ranks(2, scenario)
