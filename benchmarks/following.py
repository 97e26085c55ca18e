"""How soon a follower on the same host has new bf16 weights, and what that costs the trainer.

    python benchmarks/following.py

Windows of a few steps each start with a snapshot. The follower reads in every second one.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import lost_time
from compare import report
from contenders import Ours
from workload import Workload, llama

from ckpt_service import Schedule, follow


def fingerprint(tensors):
    return [tensor.detach().view(torch.int16).sum().item() for tensor in tensors]


def follower(url, layers, width, device, link):
    """Waits for a version each time that it is told to, and says when it had it. It is then asked what it had."""
    with torch.device("meta"):
        model = llama(layers, width).bfloat16()
    model.to_empty(device=device)
    versions = follow(url)
    while step := link.recv():
        version = next(one for one in versions if one.step >= step)
        version.load_into(model, buffers="saved")  # to_empty has left them undefined
        loaded_at = time.time()
        link.recv()
        link.send((loaded_at, version.tier, fingerprint(model.parameters())))


def series(workload, ours, link, pairs, steps):
    def window(is_followed):
        expected = fingerprint(one.to_local() for one in workload.model.parameters())
        step = lost_time.next_number()
        if is_followed:
            link.send(step)
        began = time.time()
        ours.ckpt.step(step)
        workload.timed(steps)
        took_s = time.time() - began
        if is_followed:
            link.send("what")
            loaded_at, tier, found = link.recv()
            if (tier, found) != ("memory", expected):
                raise SystemExit(f"the follower had other weights, from {tier}")
            delays.append(loaded_at - began)
        return took_s

    delays = []
    lost = []
    for _ in range(3):  # in which the follower starts, and the keeper's buffers are first used
        window(True)
    delays.clear()
    lost_time.quiet_collector()
    for number in range(pairs):
        order = (True, False) if number % 2 else (False, True)
        took_s = {is_followed: window(is_followed) for is_followed in order}
        lost.append(1000 * (took_s[True] - took_s[False]))
    mean, interval = lost_time.mean_and_interval(lost)
    figures = {"delay_s": statistics.median(delays), "worst_delay_s": max(delays), "pairs": pairs}
    return figures | {"more_lost_ms": mean, "interval_ms": interval}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4, help="in a window")
    parser.add_argument("--devices", nargs="+", default=["cuda", "cpu"], help="of the follower")
    if not torch.cuda.is_available():
        parser.set_defaults(layers=2, width=256, pairs=2, devices=["cpu"])
    args = parser.parse_args()
    workload = Workload(args.layers, args.width, dtype=torch.bfloat16)
    workload.use(workload.calibrate(0.4))
    weights_bytes = sum(parameter.nbytes for parameter in workload.model.parameters())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as url:
        ours = Ours(workload, url, schedule=Schedule(memory_every_steps=1))
        ours.warm()
        for device in args.devices:
            link, theirs = multiprocessing.Pipe()
            arguments = url, args.layers, args.width, device, theirs
            process = multiprocessing.get_context("spawn").Process(target=follower, args=arguments)
            process.start()
            theirs.close()
            figures = series(workload, ours, link, args.pairs, args.steps)
            report("follower", device, figures | {"GB": weights_bytes / 1e9})
            link.send(None)
            process.join()
        ours.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
