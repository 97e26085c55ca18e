"""Where the time of a save goes, for compare.py."""

import statistics
import time
from unittest import mock

import lost_time
from torch.profiler import ProfilerActivity, profile as profiler

from ckpt_service.rank.saving.save_job import SaveJob

SAVES = 3
KERNELS = {"scan_block": "hash_kernel_ms", "gather_block": "gather_kernels_ms"}


def on_the_host(workload, ours):
    """Give the time in the call, and the CPU time of the save's thread."""
    threads_s = []
    run = SaveJob._run

    def timed(job):
        began = time.thread_time()
        run(job)
        threads_s.append(time.thread_time() - began)

    with mock.patch.object(SaveJob, "_run", timed):
        calls_s = [_save_beside_a_step(workload, ours) for _ in range(SAVES)]
    return {"call_ms": 1000 * statistics.median(calls_s), "thread_cpu_ms": 1000 * statistics.median(threads_s)}


def on_the_gpu(workload, ours):
    """Give the GPU time of our kernels. The profiler slows all that this process does afterwards."""
    with profiler(activities=[ProfilerActivity.CUDA]) as recorded:
        _save_beside_a_step(workload, ours)
    events = (event for event in recorded.key_averages() if event.key in KERNELS)
    return {KERNELS[event.key]: event.device_time_total / 1000 for event in events}


def _save_beside_a_step(workload, ours):
    """Returns the seconds in the call."""
    ours.delete()
    workload.step()
    began = time.perf_counter()
    ours.start(lost_time.next_number())
    call_s = time.perf_counter() - began
    workload.step()
    ours.wait()
    return call_s
