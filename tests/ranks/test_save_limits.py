"""Saves keep within their memory and their deadlines, and ranks that disagree are told."""

import ctypes
import gc
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from ckpt_service import CheckpointError, list_checkpoints
from tests.support.local import Checkpointer
from tests.support.wide import TIGHT, Wide, saved_whole, switch
from tests.support.zoo import assert_same, build


@pytest.mark.soak
def test_a_hundred_more_saves_take_no_more_memory(ranks):
    """The keeper and the coordinator are in the rank's process, so this measures all three.

    It writes to the shards itself. In torch 2.11, each step of AdamW on DTensors adds to a cache of torch's for good.
    """

    def scenario(rank):
        def memory():
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            return (
                psutil.Process().memory_info().rss,
                torch.cuda.memory_allocated() if rank.device.type == "cuda" else 0,
            )

        job = build(rank, "fsdp2", model=Wide)
        rank.use(job.state)
        job.train(1)
        job.optimizer.zero_grad()
        for step in range(1, 131):
            for parameter in job.model.parameters():
                parameter.detach().to_local().add_(1)
            job.optimizer.step()
            info = rank.ckpt.save(step).wait()
            if step == 30:
                before = memory()
        after = memory()
        assert after[0] - before[0] < info.nbytes, "that is a hundredth of the state for each save"
        assert after[1] == before[1]
        assert_same(saved_whole(info.path), job.whole())

    ranks(1, scenario)


def test_an_upload_may_outlast_the_process_groups_timeout_but_a_stall_may_not(ranks, gate):
    def scenario(rank):
        def connect(staging):
            ckpt = Checkpointer(gate.url, job.state, process_group=group, staging=staging, storage_options=gate.options)
            group.set_timeout(timedelta(seconds=2))
            return ckpt

        group = dist.new_group(backend="gloo")  # apart from training's, whose collectives need not be so quick
        job = build(rank, "fsdp2", model=Wide)
        with connect(TIGHT) as ckpt:
            job.train(1)
            switch(gate.hold)
            pending = ckpt.save(1)
            job.train(2)
            switch(gate.open)
            with pytest.raises(CheckpointError, match=r"held training up for 1.8 s"):
                pending.wait()
        group.set_timeout(timedelta(seconds=90))
        with connect(None) as ckpt:
            switch(gate.hold)
            expected, pending = job.whole(), ckpt.save(2)
            job.train(3, 4)
            with pytest.raises(CheckpointError, match="not committed after"):
                pending.wait(2.5)
            switch(gate.open)
            assert_same(saved_whole(pending.wait().path), expected)
        dist.destroy_process_group(group)

    ranks(2, scenario)


def test_ranks_that_disagree_get_an_error_that_names_them_and_can_go_on(ranks, tmp_path):
    def scenario(rank):
        with Checkpointer(tmp_path, {"epoch": 1}, join_timeout_s=3) as ckpt:
            with pytest.raises(CheckpointError, match=r"out of step: rank \d called save\([56].* rank \d called save"):
                ckpt.save(5 + rank.number).wait()
            if rank.number == 0:
                with pytest.raises(CheckpointError, match=r"rank 1 did not join save\(7.* within 3 s"):
                    ckpt.save(7).wait()
            dist.barrier()
            assert ckpt.save(8).wait().step == 8
            if rank.number == 0:
                with pytest.raises(CheckpointError, match="rank 1 closed its Checkpointer without joining"):
                    ckpt.save(9).wait()

    ranks(2, scenario)
    assert [info.step for info in list_checkpoints(tmp_path)] == [8]
