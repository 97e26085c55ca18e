"""A program changes its process group's timeout after it has built the Checkpointer, as torchtitan does."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch.distributed as dist

from ckpt_service import CheckpointError
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from tests.support.local import Checkpointer
from tests.support.waiting import until

# That of the ranks' group, which other tests share.
USUAL_S = 90


@contextmanager
def group_timeout(seconds):
    """Make no collective inside, since a busy machine might not keep to the time."""
    dist.group.WORLD.set_timeout(timedelta(seconds=seconds))
    try:
        yield
    finally:
        dist.group.WORLD.set_timeout(timedelta(seconds=USUAL_S))


def test_a_save_waits_for_an_absent_rank_by_the_lowered_timeout(cpu_ranks, tmp_path):
    def scenario(rank):
        with Checkpointer(tmp_path / "run", {"epoch": 1}) as ckpt:
            with group_timeout(1):
                if rank.number == 0:
                    with pytest.raises(CheckpointError, match=r"rank 1 did not join save\(1.* within 0.81 s"):
                        ckpt.save(1).wait()
                    (tmp_path / "has failed").touch()
                until((tmp_path / "has failed").exists)
            # The coordinator hears of the usual timeout with any call. Until then it would hurry this rank.
            session = ckpt._rank.session
            session.coordinator.call(Coordinator.on_progress, session.caller, ckpt._rank.progress.report())
            dist.barrier()
            assert ckpt.save(2).wait().step == 2

    cpu_ranks(2, scenario)


def test_a_rank_waits_for_its_buffers_by_the_lowered_timeout(cpu_ranks, tmp_path):
    def scenario(rank):
        with Checkpointer(tmp_path, {"epoch": 1}) as ckpt, ckpt._rank.session.keeper.undisturbed(), group_timeout(1):
            pending = ckpt.save(1)
            # Both ranks give up, and either may be so much sooner that it misses the other.
            with pytest.raises(CheckpointError, match=r"earlier save has not ended|within 0.81 s"):
                pending.wait(30)

    cpu_ranks(2, scenario)
