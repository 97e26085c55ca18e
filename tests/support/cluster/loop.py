"""A user's script: `loop.py URL STEPS [EVERY_STEPS]`, alone or under torchrun, with no Ray of its own."""

import os
import sys
import time

import torch.distributed as dist

from ckpt_service import Checkpointer, Schedule
from tests.support.counting import Counting

if __name__ == "__main__":
    url, steps, *every = sys.argv[1:]
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    job = Counting(dist.init_device_mesh("cpu", (dist.get_world_size(),)) if dist.is_initialized() else None)
    with Checkpointer(url, job.state, schedule=Schedule(*map(int, every))) as ckpt:
        step = ckpt.restore().step
        print(f"from step {step}", flush=True)
        while step < int(steps) and not ckpt.should_stop:
            job.step()
            time.sleep(0.02)
            step = ckpt.step(step + 1, {"[red]\x1b[2J": 1})
    if dist.is_initialized():
        dist.destroy_process_group()
