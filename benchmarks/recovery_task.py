"""What the workers of the recovery benchmark run: one FSDP2 model, as a task and as a Ray Train loop with DCP."""

import os
import time
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


class Finished(NamedTuple):
    group: float  # when its task was set up
    step: float
    world_size: float
    at: float


def finished_steps(folder):
    if not (folder / "steps").exists():
        return []
    lines = (folder / "steps").read_text().splitlines()
    return [Finished(*map(float, line.split())) for line in lines]


class Task:
    def __init__(self, folder):
        self.folder = folder
        self.began = time.time()

    def setup(self, ctx):
        self.model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
        for module in (*self.model, self.model):
            fully_shard(module, mesh=ctx.mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        (self.folder / f"pid-{ctx.rank}").write_text(str(os.getpid()))
        return {"model": self.model, "optimizer": self.optimizer}

    def step(self, ctx):
        time.sleep(0.2)  # stands for the time on a GPU, which leaves the host's cores free
        self.model(torch.randn(8, 256)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if ctx.rank == 0:
            with open(self.folder / "steps", "a") as file:
                file.write(f"{self.began} {ctx.step} {ctx.world_size} {time.time()}\n")


def loop_with_dcp(config):
    import ray.train
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    folder = config["folder"]
    size = dist.get_world_size()
    task = Task(folder)
    mesh = dist.init_device_mesh("cpu", (size,))
    ctx = SimpleNamespace(rank=dist.get_rank(), world_size=size, mesh=mesh, step=0)
    task.setup(ctx)

    def state():
        model, optimizer = get_state_dict(task.model, task.optimizer)
        return {"model": model, "optimizer": optimizer, "step": ctx.step}

    if checkpoint := ray.train.get_checkpoint():
        found = state()
        dcp.load(found, checkpoint_id=checkpoint.path)
        set_state_dict(task.model, task.optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"])
        ctx.step = found["step"]
    stop = torch.zeros(1)
    while not stop:
        ctx.step += 1
        task.step(ctx)
        if ctx.step % 5 == 0:
            path = folder / "run" / f"step-{ctx.step}"
            dcp.save(state(), checkpoint_id=path)
            mode = ray.train.CheckpointUploadMode.NO_UPLOAD
            ray.train.report({}, ray.train.Checkpoint.from_directory(path), checkpoint_upload_mode=mode)
            dist.all_reduce(stop.fill_((folder / "stop").exists()))
