"""A user's script, alone or under a launcher, with no Ray.

loop.py URL STEPS [EVERY_STEPS [JOIN_TIMEOUT_S [MEMORY_EVERY_STEPS]]]
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from ckpt_service import Checkpointer, CheckpointError, Schedule
from tests.support.counting import Counting

if __name__ == "__main__":
    url, steps, *more = sys.argv[1:]
    given = dict(zip(("every_steps", "join_timeout_s", "memory_every_steps"), map(int, more), strict=False))
    join_timeout_s = given.pop("join_timeout_s", 60)
    schedule = Schedule(**given)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    job = Counting(dist.init_device_mesh("cpu", (dist.get_world_size(),)) if dist.is_initialized() else None)
    with Checkpointer(url, job.state, schedule=schedule, join_timeout_s=join_timeout_s) as ckpt:
        step = ckpt.restore().step
        # With Python 3.14's default, a kill would leave the loader's own semaphores in /dev/shm.
        batches = iter(DataLoader(range(10**9), num_workers=1, collate_fn=list, multiprocessing_context="fork"))
        print(f"from step {step}", flush=True)
        while step < int(steps) and not ckpt.should_stop:
            next(batches)
            if dist.is_initialized():
                dist.all_reduce(torch.ones(1))
            job.step()
            time.sleep(0.02)
            try:
                step = ckpt.step(step + 1, {"[red]\x1b[2J": 1})
            except CheckpointError as error:
                print(f"step {(step := step + 1)} raised: {error}", flush=True)
        print(f"stopped at step {step}")
    if dist.is_initialized():
        dist.destroy_process_group()
