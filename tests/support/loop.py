"""A user's script: `loop.py URL STEPS`, alone or under torchrun, with no Ray of its own."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from ckpt_service import Checkpointer, Schedule

if __name__ == "__main__":
    model = torch.nn.Linear(5, 3)
    torch.nn.init.zeros_(model.weight)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with Checkpointer(sys.argv[1], {"model": model, "optimizer": optimizer}, schedule=Schedule(every_steps=5)) as ckpt:
        step = ckpt.restore().step
        while step < int(sys.argv[2]) and not ckpt.should_stop:
            optimizer.zero_grad()
            model(torch.ones(5)).sum().backward()
            optimizer.step()
            step = ckpt.step(step + 1)
    if dist.is_initialized():
        dist.destroy_process_group()
