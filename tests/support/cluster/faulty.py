"""A user's script in which one rank meets one fault, the first time that it takes step 10.

faulty.py FOLDER RANK FAULT. Rank 0 adds a line to FOLDER/starts with the step and the tier of each restore.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from ckpt_service import Checkpointer, Schedule

STEPS = 15


def hold_the_gil():
    ctypes.PyDLL(None).sleep(1000)


def idle():
    time.sleep(1000)


def get_stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ValueError("a bad batch")


def evaluate():
    deadline = time.monotonic() + 55
    while time.monotonic() < deadline:
        torch.nn.Linear(256, 256)(torch.ones(256, 256)).sum().item()


def train(ckpt, weight, folder, faulty_rank, fault):
    restored = ckpt.restore()
    if dist.get_rank() == 0:
        with open(folder / "starts", "a") as file:
            file.write(f"{restored.step} {restored.tier}\n")
    step = restored.step
    while step < STEPS and not ckpt.should_stop:
        time.sleep(0.2)
        if step == 9 and dist.get_rank() == faulty_rank and not (folder / "met").exists():
            (folder / "met").touch()
            globals()[fault]()
        dist.all_reduce(gradient := torch.ones_like(weight))
        weight += gradient.item()
        step = ckpt.step(step + 1)
    ckpt.save(step).wait()


def main():
    folder, device = Path(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # so that the ranks can share a GPU
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    weight = torch.zeros(1, device=device)
    options = {"schedule": Schedule(memory_every_steps=1), "on_hang": "exit"}
    with Checkpointer(folder / "run", {"weight": weight}, **options) as ckpt:
        train(ckpt, weight, folder, int(sys.argv[2]), sys.argv[3])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
