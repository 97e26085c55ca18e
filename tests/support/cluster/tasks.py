"""Tasks for TrainerGroup."""

import multiprocessing
import os
import signal

import torch
import torch.distributed as dist

from tests.support import zoo
from tests.support.troubled import Troubled


class Task:
    def __init__(self, layout="fsdp2", fail=None):
        self.layout, self.fail = layout, fail

    def setup(self, ctx):
        self.ctx, self.device, self.size = ctx, ctx.device, ctx.world_size
        self.job = zoo.build(self, self.layout, seed=ctx.world_size)
        return {**self.job.state, "steps": [], "frozen": torch.arange(50_000, device=ctx.device)}

    def mesh(self, *shape):
        return self.ctx.mesh

    def step(self, ctx):
        if self.fail and ctx.step == 3 and ctx.rank == 1:
            if self.fail == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("a bad batch")
        ctx.state["steps"].append(ctx.step)
        return {"loss": torch.tensor(self.job.train(ctx.step)[0])}

    def whole(self):
        return self.job.whole()

    def facts(self, *extra, **named):
        ctx = self.ctx
        shards = {parameter.device.type for parameter in self.job.model.parameters()}
        return ctx.rank, ctx.state["steps"], dist.get_backend(), ctx.device.type, shards, extra, named

    def poison(self):
        next(self.job.model.parameters()).detach().mul_(torch.nan)

    def start_method(self):
        return multiprocessing.get_start_method()

    def pid(self):
        return os.getpid()


class TroubledTask:
    """In the first step after the first rollback, rank 1 is killed or raises."""

    def __init__(self, folder, after_rollback, **poison):
        self.marker, self.after_rollback, self.poison = folder / "failed", after_rollback, poison

    def setup(self, ctx):
        self.job, self.last_step = Troubled(**self.poison, device=ctx.device), 0
        return self.job.state

    def step(self, ctx):
        if ctx.step <= self.last_step and ctx.rank == 1 and not self.marker.exists():
            self.marker.touch()
            if self.after_rollback == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("a bad batch")
        self.last_step = ctx.step
        total = torch.zeros(1, device=ctx.device)
        dist.all_reduce(total)
        total.item()
        return self.job.train_step()

    def poison_next(self):
        self.job.nans = {self.job.loader.position + 1}

    def batches(self):
        return self.job.batches

    def position(self):
        return self.job.loader.position
