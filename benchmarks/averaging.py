"""The memory and the time of `ckpt-service export --average`.

    python benchmarks/averaging.py FOLDER

The peer is the script that people write: load each checkpoint, add it to a total, and save that as safetensors.
Memory is a process's peak resident set, less that of one which only imports torch.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

SAVE = """
import sys, torch
from ckpt_service import Checkpointer
url, count, layers, width, dtype = sys.argv[1:]
sizes = int(width), int(width)
model = torch.nn.Sequential(*(torch.nn.Linear(*sizes, False, dtype=getattr(torch, dtype)) for _ in range(int(layers))))
with Checkpointer(url, {"model": model}) as ckpt:
    for step in range(1, int(count) + 1):
        for layer in model:
            layer.reset_parameters()
        ckpt.save(step).wait()
"""
BY_HAND = """
import sys, safetensors.torch
from ckpt_service import load
url, count, path = sys.argv[1:]
total = {}
for step in range(1, int(count) + 1):
    for name, tensor in load(url, step=step)["model"].items():
        total[name] = total.get(name, 0) + tensor.float()
safetensors.torch.save_file({name: item.div_(int(count)).to(tensor.dtype) for name, item in total.items()}, path)
"""


def measure(*arguments):
    """Run Python, and give its peak in bytes and its seconds. This process stays small, since a child starts as it."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return usage.ru_maxrss * 1024, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkpoints", type=int, default=5)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--width", type=int, default=5000, help="of each square matrix")
    args = parser.parse_args()
    itemsize = {"float32": 4, "bfloat16": 2}[args.dtype]
    layers = round(args.gigabytes * 1e9 / (itemsize * args.width**2))
    args.folder.mkdir(parents=True)
    run = args.folder / "run"
    ours = args.folder / "ours"
    theirs = args.folder / "theirs.safetensors"
    try:
        measure("-c", SAVE, run, args.checkpoints, layers, args.width, args.dtype)
        torchs, _ = measure("-c", "import torch")
        results = {
            "export of one": measure("-m", "ckpt_service", "export", run, args.folder / "one"),
            "export --average": measure("-m", "ckpt_service", "export", run, ours, "--average", args.checkpoints),
            "load and add": measure("-c", BY_HAND, run, args.checkpoints, theirs),
        }
        measure("-m", "ckpt_service", "diff", ours, theirs)
    finally:
        shutil.rmtree(args.folder)
    print(f"import torch: {torchs / 1e9:.2f} GB")
    for name, (peak, seconds) in results.items():
        print(f"{name}: {(peak - torchs) / 1e9:.2f} GB beyond that, in {seconds:.1f} s")


if __name__ == "__main__":
    main()
