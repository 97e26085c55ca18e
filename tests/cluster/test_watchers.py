"""A job that cannot save says so, and a group gets over a broken GPU."""

import itertools
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from ckpt_service import Checkpointer, CheckpointError, Schedule, TrainerGroup, connect, list_checkpoints, load
from ckpt_service.actors.group.trainer import _catching
from ckpt_service.actors.service.metrics import Metrics
from tests.support.cluster.nodes import Nodes
from tests.support.cluster.tasks import Task
from tests.support.processes import in_a_process_of_its_own
from tests.support.waiting import until


@pytest.mark.slow
@in_a_process_of_its_own
def test_a_run_with_any_name_saves_on_preemption_and_ranks_raise_when_their_node_is_gone(tmp_path):
    state = {"weights": torch.ones(3)}
    with Nodes(0) as nodes:
        with Checkpointer(url := f"{tmp_path}/é 模型", state) as ckpt:
            Metrics().publish(connect(url).status())
            time.sleep(2)  # the metrics are published every second
            nodes.drain(nodes.head.node_id)
            steps = itertools.count(1)
            until(lambda: ckpt.step(next(steps)) and ckpt.should_stop)
        assert len(list_checkpoints(url)) == 1
    with Nodes(1) as nodes:
        schedules = Schedule(every_steps=50), Schedule(every_s=0.5)
        jobs = [Checkpointer(f"{tmp_path}/{at}", state, schedule=one) for at, one in enumerate(schedules)]
        raylet = psutil.Process(nodes.head.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for ckpt in jobs:
            with pytest.raises(CheckpointError, match="the Ray node of rank 0 is gone"), ckpt:
                until(lambda ckpt=ckpt: ckpt.step(next(steps)) < 0)


class Breaks(Task):
    def __init__(self, folder):
        super().__init__()
        self.mark = Path(folder) / "broken"

    def step(self, ctx):
        if ctx.step == 3 and ctx.rank == 1 and not self.mark.exists():
            self.mark.write_text(str(os.getpid()))
            raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
        return super().step(ctx)


@pytest.mark.slow
def test_a_worker_with_a_cuda_hardware_error_is_replaced(nothing_left, tmp_path):
    options = {"workers": 2, "use_gpu": False, "schedule": Schedule(memory_every_steps=1)}
    with TrainerGroup(lambda: Breaks(tmp_path), tmp_path / "run", **options) as group:
        (recovery,) = group.train(4).recoveries
        assert int((tmp_path / "broken").read_text()) not in group.call("pid")
    assert "rank 1 lost its GPU" in recovery.cause and "ECC" in recovery.cause
    assert load(tmp_path / "run")["steps"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("error", "is_lost"),
    [
        (RuntimeError("CUDA error: unspecified launch failure\nFor debugging, enable device-side assertions"), True),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), False),
        (torch.AcceleratorError("CUDA error: out of memory"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), False),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (ValueError("a bad batch"), False),
    ],
)
def test_running_out_of_memory_and_the_users_mistakes_lose_no_worker(error, is_lost):
    def step():
        raise error

    assert _catching(step).is_device_lost == is_lost


@pytest.mark.slow
@pytest.mark.sweep("2")
@pytest.mark.parametrize("late", [0, 2])
def test_a_checkpointer_that_some_ranks_do_not_build_names_them_and_the_next_works(cpu_ranks, tmp_path, late):
    def scenario(rank):
        def build():
            with pytest.raises(CheckpointError, match=f"rank {late} did not build a Checkpointer within 1 s"):
                Checkpointer(tmp_path, {"a": 1}, join_timeout_s=1)

        dist.barrier()
        for is_my_turn in (rank.number != late, rank.number == late):
            if is_my_turn:
                build()
            dist.barrier()
        with Checkpointer(tmp_path, {"a": 1}) as ckpt:
            return ckpt.save(1).wait().world_size

    assert cpu_ranks(3, scenario) == [3] * 3
