"""What it costs to open a Checkpointer when no Ray is running. Each trial is a new process that has imported torch."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil


def trial():
    import torch

    def memory(process):
        """Shared pages count in part, so that the processes' figures can be added."""
        return process.memory_full_info().pss

    model = torch.nn.Linear(8, 8)
    own = psutil.Process()
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    before = memory(own)
    began = time.perf_counter()
    from ckpt_service import Checkpointer

    with tempfile.TemporaryDirectory() as folder:
        with Checkpointer(folder, state) as ckpt:
            open_s = time.perf_counter() - began
            ckpt.save(1).wait()
            time.sleep(2)  # for processes that are still starting
            children = own.children(recursive=True)
            added = sum(map(memory, [own, *children])) - before
            began = time.perf_counter()
        close_s = time.perf_counter() - began
    print(json.dumps({"open_s": open_s, "close_s": close_s, "processes": len(children), "MB": added / 1e6}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5)
    trials = parser.parse_args().trials
    if not trials:
        return trial()
    command = [sys.executable, __file__, "--trials=0"]
    env = os.environ | {"RAY_ADDRESS": "local"}
    rows = [json.loads(subprocess.check_output(command, env=env)) for _ in range(trials)]
    print(json.dumps({key: round(statistics.median(row[key] for row in rows), 2) for key in rows[0]}))


if __name__ == "__main__":
    main()
