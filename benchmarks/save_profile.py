"""Where the time of a save goes, for compare.py."""

import statistics
import time
from unittest import mock

import lost_time
from torch.profiler import ProfilerActivity, profile as profiler

from ckpt_service.rank.save_job import SaveJob

SAVES = 3
KERNELS = {"scan_block": "hash_kernel_ms", "gather_block": "gather_kernels_ms"}


def profile(workload, ours):
    """Give the time in the call, the CPU time of the save's thread, and the GPU time of our kernels."""
    calls_s, threads_s, run = [], [], SaveJob._run

    def timed(job):
        began = time.thread_time()
        run(job)
        threads_s.append(time.thread_time() - began)

    def save_beside_a_step():
        ours.delete()
        workload.step()
        began = time.perf_counter()
        ours.start(lost_time.next_number())
        calls_s.append(time.perf_counter() - began)
        workload.step()
        ours.wait()

    with mock.patch.object(SaveJob, "_run", timed):
        for _ in range(SAVES):
            save_beside_a_step()
    figures = {"call_ms": 1000 * statistics.median(calls_s), "thread_cpu_ms": 1000 * statistics.median(threads_s)}
    if workload.on_gpu:
        with profiler(activities=[ProfilerActivity.CUDA]) as recorded:
            save_beside_a_step()
        events = (event for event in recorded.key_averages() if event.key in KERNELS)
        figures |= {KERNELS[event.key]: event.device_time_total / 1000 for event in events}
    return figures
