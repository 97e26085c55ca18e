"""Tasks for TrainerGroup."""

import multiprocessing
import os
import signal

import torch
import torch.distributed as dist

from tests.support import zoo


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
