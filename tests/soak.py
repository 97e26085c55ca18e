"""Kill workers, keepers, the coordinator and nodes at random, in steps, saves and restores, and check the outcome.

    python -m tests.soak --kills 50 --seed 0

The seed fixes what is killed and in which phase, but not how the processes interleave.
"""

import argparse
import functools
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from ckpt_service import CheckpointError, Keep, Schedule, TrainerGroup, connect, list_checkpoints, load
from tests.support.cluster.elastic import Tally, check_samples, training
from tests.support.cluster.nodes import SLOT, Nodes, actors
from tests.support.stores.gated import Gate
from tests.support.waiting import until

VICTIMS = ("Trainer", "Keeper", "Coordinator", "node")
PHASES = ("step", "save", "restore")
NODES = 3


def plan(kills, rng):
    """Every victim comes up in any four kills, and every pair of a victim and a phase in any twelve."""
    found = []
    while len(found) < kills:
        victims, phases = rng.sample(VICTIMS, 4), rng.sample(PHASES, 3)
        found += [(victims[at % 4], phases[at % 3]) for at in range(12)]
    return found[:kills]


def kill(victim, nodes, rng):
    if victim == "node":
        nodes.lose(rng.choice(list(nodes.live)))
        nodes.add()
    else:
        with suppress(psutil.NoSuchProcess):
            rng.choice(sorted(until(lambda: actors(victim)), key=lambda process: process.pid)).kill()


def strike(live, gate, phase, action, thread):
    """Do `action` in the middle of a phase. The request that starts the phase may fail."""
    hold = gate.folder / "hold-restore"
    if phase == "step":
        action()
        return
    client, reached = connect(gate.url), gate.folder / ("held" if phase == "save" else "restoring")
    reached.unlink(missing_ok=True)
    gate.hold() if phase == "save" else hold.touch()
    request = None
    try:
        while not reached.exists():
            if request is None or request.done():
                request = thread.submit(client.save if phase == "save" else client.restore)
            live.until(lambda _: True)
        action()
    finally:
        gate.open()
        hold.unlink(missing_ok=True)
    with suppress(CheckpointError):
        if request:
            request.result()


def holders_of_buffers():
    def holds(process):
        with suppress(psutil.Error, OSError):
            return "memfd:ckpt-service" in Path(f"/proc/{process.pid}/maps").read_text()

    return list(filter(holds, psutil.Process().children(recursive=True)))


def soak(folder, kills, seed):
    rng, gate = random.Random(seed), Gate(Path(folder))
    options = {"schedule": Schedule(every_steps=15, memory_every_steps=1), "keep": Keep(last=3), "use_gpu": False}
    options |= {"resources_per_worker": SLOT, "storage_options": gate.options, "max_retries": 20}
    with Nodes(NODES) as nodes, ThreadPoolExecutor(1) as thread:
        with TrainerGroup(functools.partial(Tally, folder), gate.url, workers=(2, NODES), **options) as group:
            group.save()
            with training(group, gate.url) as live:
                for number, (victim, phase) in enumerate(plan(kills, rng), 1):
                    status = live.settled()
                    time.sleep(rng.uniform(0, 2))
                    print(f"kill {number}: {victim} in a {phase}, at step {status.step} on {status.world_size}")
                    strike(live, gate, phase, functools.partial(kill, victim, nodes, rng), thread)
                live.settled(NODES)
        until(lambda: not actors() and not holders_of_buffers(), 30)
    for info in list_checkpoints(gate.url):
        check_samples(load(info.path), info.step)
    result = live.result
    check_samples(load(gate.url), result.step)
    tiers = dict(Counter(recovery.tier for recovery in result.recoveries))
    print(
        f"{kills} kills, recoveries from {tiers}, {result.step} steps: each sample was used once, and nothing is left"
    )


if __name__ == "__main__":
    os.environ.update(RAY_USAGE_STATS_ENABLED="0")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak(folder, args.kills, args.seed)
