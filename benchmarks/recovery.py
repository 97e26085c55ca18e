"""The time from a kill to the next finished step, beside DCP in the same run.

Each trial has a new cluster of three one-worker nodes on this machine. "shrink" trains on all three and loses a
node. "spare" trains on two and loses a worker: we keep a warm spare on the third node, and Ray Train has it free.
Ray Train polls its workers every 0.1 s, waits 1 s for a group that cannot start, and saves every fifth step.

"torchrun" trains on two test hosts with no Ray cluster, and loses a rank or a host. torchrun restarts the job.
"""

import argparse
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.update(RAY_USAGE_STATS_ENABLED="0", PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")]))
os.environ.update(RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1", RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="1")

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from recovery_task import Task, finished_steps, loop_with_dcp

from ckpt_service import Schedule, TrainerGroup, connect
from tests.support.cluster.hosts import isolated
from tests.support.cluster.nodes import SLOT, Nodes, actors
from tests.support.waiting import until

CASES = "shrink", "spare", "torchrun"


def ours(folder, case):
    if case == "shrink":
        sizes = {"workers": (2, 3)}
    else:
        sizes = {"workers": 2, "spares": 1}
    options = {"resources_per_worker": SLOT, "use_gpu": False, "schedule": Schedule(100, memory_every_steps=1)}
    with TrainerGroup(functools.partial(Task, folder), folder / "run", **sizes, **options) as group:
        group.train(10**9)


def ray_train(folder, case):
    workers = (2, 3) if case == "shrink" else 2
    config = RunConfig(name="run", storage_path=str(folder), failure_config=FailureConfig(max_failures=5))
    scaling = ScalingConfig(num_workers=workers, resources_per_worker=SLOT, elastic_resize_monitor_interval_s=3600)
    TorchTrainer(loop_with_dcp, train_loop_config={"folder": folder}, scaling_config=scaling, run_config=config).fit()


def trial(contender, case, warm_s):
    with tempfile.TemporaryDirectory() as name, Nodes(3) as nodes, ThreadPoolExecutor(1) as thread:
        folder = Path(name)
        until(lambda: sum(node["Alive"] for node in ray.nodes()) == 4)
        job = thread.submit(contender, folder, case)

        def steps():
            time.sleep(0.2)
            assert not job.done(), job.result()
            return finished_steps(folder)

        until(steps, 300)
        time.sleep(warm_s)
        before = steps()[-1]
        pid = int((folder / "pid-1").read_text())
        world_size = 3 if case == "shrink" else 2
        assert before.world_size == world_size
        node = next(node for process, node in actors().items() if process.pid == pid)
        killed_at = time.time()
        if case == "shrink":
            nodes.lose(node)
        else:
            os.kill(pid, signal.SIGKILL)
        after = until(lambda: [step for step in steps() if step.group != before.group], 300)[0]
        last = max(step.step for step in steps() if step.group == before.group)
        if contender is ours:
            connect(folder / "run").stop()
        else:
            (folder / "stop").touch()
        job.result()
    return {"seconds": round(after.at - killed_at, 2), "steps_lost": last + 1 - after.step}


def under_torchrun(trials):
    with tempfile.TemporaryDirectory() as folder:
        script = sys.executable, "-u", str(ROOT / "benchmarks/recovery_torchrun.py"), folder, str(trials)
        # torchrun sets this only for several ranks on a host, and the losses' last bit depends on it.
        subprocess.run(isolated(folder, *script), env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--warm-s", type=float, default=10, help="training before the kill")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    for case in args.cases:
        if case == "torchrun":
            under_torchrun(args.trials)
            continue
        medians = []
        for contender in (ours, ray_train):
            trials = [trial(contender, case, args.warm_s) for _ in range(args.trials)]
            medians.append(statistics.median(item["seconds"] for item in trials))
            print(json.dumps({"case": case, "name": contender.__name__, "trials": trials}), flush=True)
        print(f"{case}: {medians[0]:.1f} s against {medians[1]:.1f} s, or {medians[0] / medians[1]:.2f}", flush=True)


if __name__ == "__main__":
    main()
