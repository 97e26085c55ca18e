"""A TrainerGroup goes on with an engine after a worker is killed, and on fewer workers."""

import functools
import gc
import os
import signal
from types import SimpleNamespace

import pytest
import torch

from ckpt_service import Schedule, TrainerGroup
from tests.support import deepspeed
from tests.support.deepspeed.engines import Job

pytestmark = [*deepspeed.MARKS, pytest.mark.soak]


class Task:
    """All ranks take the same batches, and two of them average those without rounding."""

    def __init__(self, layout, killed):
        self._layout = layout
        self._killed = killed

    def setup(self, ctx):
        deepspeed.make_importable(ctx.device)
        self._job = Job(SimpleNamespace(number=0, device=ctx.device), self._layout, gradient_clipping=0.0)
        return self._job.state

    def step(self, ctx):
        torch.manual_seed(ctx.step)
        if ctx.step == 4 and ctx.rank == 1 and not self._killed.exists():
            self._killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": self._job.take_batch()}

    def pid(self):
        return os.getpid()

    def unbroken_loss(self, steps):
        job = Job(self._job._rank, self._layout, gradient_clipping=0.0)
        for step in range(1, steps + 1):
            torch.manual_seed(step)
            loss = job.take_batch()
        return loss

    def parameters_alive(self):
        gc.collect()
        alive = sum(type(one) is torch.nn.Parameter for one in gc.get_objects())
        return alive, len(list(self._job.engine.parameters()))


@pytest.mark.parametrize("layout", ["zero2-bf16", "zero3-bf16"])
def test_an_engine_outlasts_a_killed_worker_and_a_resize_and_the_old_ones_are_freed(deepspeed_pools, layout, tmp_path):
    task = functools.partial(Task, layout, tmp_path / "killed")
    options = {"workers": 2, "use_gpu": False, "schedule": Schedule(memory_every_steps=1)}
    with TrainerGroup(task, tmp_path / "run", **options) as group:
        survivor, _ = group.call("pid")
        assert len(group.train(until_step=6).recoveries) == 1
        assert survivor in group.call("pid")
        group.resize(1)
        loss = group.train(until_step=9).metrics["loss"]
        ((alive, own),) = group.call("parameters_alive")
        assert alive == own
        assert group.call("unbroken_loss", 9) == [loss]
