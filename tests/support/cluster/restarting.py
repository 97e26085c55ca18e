"""A user's script for a launcher that restarts it. Its losses are the same on any number of ranks, but for rounding.

restarting.py FOLDER URL [--steps N] [--step-s S] [--linger-s S]. Rank 0 adds a line to FOLDER/steps for each step.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from ckpt_service import Checkpointer, Schedule, Staging

_BATCH = 12
_WIDTH = 64


class Finished(NamedTuple):
    start: float  # when its ranks were started
    step: int
    loss: float
    world_size: int
    at: float


def finished_steps(folder):
    lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
    return [Finished(*json.loads(line)) for line in lines]


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("url")
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--step-s", type=float, default=0.2, help="stands for the time on a GPU")
    parser.add_argument("--linger-s", type=float, default=Staging().linger_s)
    return parser.parse_args()


class Training:
    def __init__(self, args):
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        self._args = args
        self._began = time.time()
        self._device = "cuda:0" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(3))).to(self._device)
        fully_shard(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, step):
        size = dist.get_world_size()
        batch = torch.randn(_BATCH, _WIDTH, generator=torch.Generator().manual_seed(step))
        own = batch.chunk(size)[dist.get_rank()].to(self._device)
        time.sleep(self._args.step_s)
        loss = (self.model(own) - own).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            with open(self._args.folder / "steps", "a") as file:
                file.write(json.dumps(Finished(self._began, step, total.item() / size, size, time.time())) + "\n")


def main():
    if torch.cuda.is_available():
        torch.cuda.set_device(0)
        os.environ["NCCL_HOSTID"] = str(os.getpid())  # so that the ranks can share it
    training = Training(args := arguments())
    state = {"model": training.model, "optimizer": training.optimizer}
    options = {"schedule": Schedule(memory_every_steps=1), "staging": Staging(linger_s=args.linger_s)}
    with Checkpointer(args.url, state, **options) as ckpt:
        step = ckpt.restore().step
        while step < args.steps and not ckpt.should_stop:
            training.step(step + 1)
            step = ckpt.step(step + 1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
