"""What a step boundary costs when nothing is due, beside the usual way for ranks to agree on a stop: an all-reduce.

torchrun --nproc-per-node 2 benchmarks/step_overhead.py
"""

import statistics
import tempfile
import time

import torch
import torch.distributed as dist

from ckpt_service import Checkpointer, Rollback, Schedule


def microseconds(call, calls):
    """The median of 20 batches."""
    batches = []
    for batch in range(20):
        began = time.perf_counter()
        for step in range(batch * calls + 1, (batch + 1) * calls + 1):
            call(step)
        batches.append(1e6 * (time.perf_counter() - began) / calls)
    return statistics.median(batches)


def step_microseconds(**options):
    metrics = {"loss": torch.ones(())}
    with tempfile.TemporaryDirectory() as folder:
        shared = [folder]
        dist.broadcast_object_list(shared)
        schedule = Schedule(every_steps=10**9, every_s=3600, memory_every_steps=10**9)
        with Checkpointer(shared[0], {"model": torch.nn.Linear(8, 8)}, schedule=schedule, **options) as ckpt:
            return microseconds(lambda step: ckpt.step(step, metrics) and ckpt.should_stop, 50_000)


def main():
    dist.init_process_group("gloo")
    flag = torch.zeros(1)
    plain = step_microseconds()
    watching = step_microseconds(rollback=Rollback(metric="loss"), on_hang="exit")
    dist.barrier()
    peer = microseconds(lambda _: dist.all_reduce(flag), 100)
    if dist.get_rank() == 0:
        print(f"Checkpointer.step and should_stop: {plain:.2f} us, and {watching:.2f} us while it watches for spikes")
        print(f"A gloo all-reduce of one flag: {peer:.0f} us")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
