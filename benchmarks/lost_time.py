"""Training time lost to each checkpoint, beside PyTorch DCP in the same run.

A window starts with a save and lasts, in whole steps, until the save is durable. A control window of as
many steps comes before or after it, by turns. The difference is what the save cost; stderr has every step.
 The last checkpoint of each series is
restored and compared. We upload to a MinIO server that this starts; DCP writes to a plain folder.
"""

import argparse
import gc
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from contenders import Ours, TunedDcp
from workload import Workload

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import s3

# Student's t for a 95% interval, from one degree of freedom up. The last is used beyond.
T95 = [
    12.71,
    4.30,
    3.18,
    2.78,
    2.57,
    2.45,
    2.36,
    2.31,
    2.26,
    2.23,
    2.20,
    2.18,
    2.16,
    2.14,
    2.13,
    2.12,
    2.11,
    2.10,
    2.09,
]


def save_window(workload, contender, number, at_least, expected):
    """Returns the seconds of each step, those in the call to save, and those until it was seen to be durable."""
    torch._foreach_copy_(expected, workload.tensors())
    expected[-1].sum().item()  # that copy is not part of the window
    marks, durable_s = [time.perf_counter()], None
    contender.start(number)
    call_s = time.perf_counter() - marks[0]
    while durable_s is None or len(marks) <= at_least:
        workload.step(contender.before_update)
        if durable_s is None and contender.done():
            durable_s = time.perf_counter() - marks[0]
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)], call_s, durable_s


def measure(workload, contender, pairs, warm_s):
    deadline = time.perf_counter() + warm_s
    while time.perf_counter() < deadline:
        workload.step()
    windows, steps, expected = [], 0, [torch.empty_like(tensor) for tensor in workload.tensors()]
    for number in range(pairs + 1):
        if number:
            contender.delete()
        # Training sets off a full collection about once a minute, which would swamp either window.
        gc.collect()
        workload.timed(2)
        # Whatever follows a deletion, or drifts, falls on both kinds of window alike.
        control = [workload.timed(1) for _ in range(steps if number % 2 else 0)]
        saving, call_s, durable_s = save_window(workload, contender, number, len(control), expected)
        control += [workload.timed(1) for _ in range(len(saving) - len(control))]
        steps = math.ceil(durable_s / statistics.median(control)) if number else len(saving) // 2
        windows.append((sum(saving) - sum(control), call_s, durable_s))
        for label, times in (("save", saving), ("control", control)):
            print(contender.name, number, label, *(f"{1000 * seconds:.0f}" for seconds in times), file=sys.stderr)
    began = time.perf_counter()
    contender.restore()
    restore_s = time.perf_counter() - began
    if not all(map(torch.equal, workload.tensors(), expected)):
        raise SystemExit(f"{contender.name} restored other values than it was given")
    contender.delete()
    contender.close()
    lost, calls, durable = zip(*windows[1:], strict=True)
    return {
        "name": contender.name,
        "pairs": pairs,
        "lost_ms": 1000 * statistics.mean(lost),
        "median_ms": 1000 * statistics.median(lost),
        "interval_ms": 1000 * T95[min(pairs - 1, len(T95)) - 1] * statistics.stdev(lost) / math.sqrt(pairs),
        "each_ms": [round(1000 * seconds, 1) for seconds in lost],
        "first_ms": 1000 * windows[0][0],
        "call_ms": 1000 * statistics.median(calls),
        "durable_s": statistics.median(durable),
        "restore_s": restore_s,
    }


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=20 if on_gpu else 2)
    parser.add_argument("--width", type=int, default=2048 if on_gpu else 512)
    parser.add_argument("--step-ms", type=float, default=487)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--peer-pairs", type=int, default=4, help="0 leaves the peer out")
    parser.add_argument("--warm-s", type=float, default=15, help="training before the first save")
    parser.add_argument("--folder", default="/dev/shm", help="holds MinIO's data and the peer's checkpoints")
    args = parser.parse_args()

    workload = Workload(args.layers, args.width)
    step_s, nbytes = workload.calibrate(args.step_ms / 1000), sum(tensor.nbytes for tensor in workload.tensors())
    hardware = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{hardware}, torch {torch.__version__}: {nbytes / 1e9:.2f} GB, {1000 * step_s:.0f} ms a step", flush=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        with s3.serve(Path(folder) / "minio") as server:
            os.environ.update(server.env)
            ours = Ours(workload, f"s3://{s3.BUCKET}/run", Path(folder) / "minio")
            print(json.dumps(measure(workload, ours, args.pairs, args.warm_s)), flush=True)
        if args.peer_pairs:
            print(json.dumps(measure(workload, TunedDcp(workload, f"{folder}/dcp"), args.peer_pairs, 0)), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
