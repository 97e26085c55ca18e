"""A restore of 0.8 GB on the CPU, beside `dcp.load`: python benchmarks/cpu_restore.py

Both read from the page cache into a model and an optimizer that have their state, by turns.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from contenders import Dcp, Ours
from workload import Workload

ROUNDS = 7


def main():
    workload = Workload(layers=7, width=768)
    workload.remember()
    with tempfile.TemporaryDirectory() as folder:
        contenders = [kind(workload, f"{folder}/{kind.__name__}") for kind in (Ours, Dcp)]
        for contender in contenders:
            contender.start(1)
            contender.wait()
        rounds = [[workload.restored_s(contender.restore) for contender in contenders] for _ in range(ROUNDS)]
        for contender, seconds in zip(contenders, zip(*rounds, strict=True), strict=True):
            figures = {"GB": workload.nbytes / 1e9, "first_s": seconds[0], "restore_s": statistics.median(seconds)}
            print(json.dumps({"name": contender.name, **figures}))
            contender.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
