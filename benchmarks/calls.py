"""Ray's calls into the coordinator: how many a job makes, and how many one actor serves. python benchmarks/calls.py

A real job of two ranks is counted. Then real actors, each standing for many of 4,096 ranks, call a real coordinator.
"""

import asyncio
import functools
import json
import logging
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import ray

sys.path.insert(0, str(Path(__file__).parents[1]))
from ckpt_service import Schedule
from ckpt_service.actors.runtime.cluster import Lease
from ckpt_service.actors.runtime.transport import RayTransport
from ckpt_service.protocol import Settings, call_spacing_s, in_process
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages import Caller, RankProgress
from ckpt_service.storage.stores import Location
from tests.faults.job import RANKS as TWO_RANKS, Job

RANKS, ACTORS, SAVES = 4096, 32, 10
ROUTINE = "poll", "heartbeat"


def calls_per_save(folder):
    counts, send = Counter(), in_process._Thread.send

    def counting(thread, method, args):
        counts[method] += isinstance(thread.service, Coordinator) and method not in ROUTINE
        return send(thread, method, args)

    def save(step, rank):
        job._ranks[rank].step(step, None)
        job._ranks[rank].saver.last.settled.wait()

    with Job(Location.of(folder), schedule=Schedule(every_steps=1)) as job:
        job.open().save(0)
        with mock.patch.object(in_process._Thread, "send", counting):
            for step in range(1, SAVES + 1):
                job._on_both(functools.partial(save, step))
    return {method: count / SAVES / len(TWO_RANKS) for method, count in counts.items() if count}


@ray.remote(num_cpus=0)
class Ranks:
    def __init__(self, coordinator, numbers):
        self._coordinator, self._numbers = coordinator, numbers

    async def burst(self):
        """One call from each rank at once, as at each stage of a save."""
        await asyncio.gather(*(self._coordinator.heartbeat.remote([]) for _ in self._numbers))

    async def routine(self):
        """One round of each rank's poll and each keeper's heartbeat. Returns how long each pair took."""

        async def one(rank):
            await asyncio.sleep(call_spacing_s(RANKS) * rank / RANKS)
            began = time.perf_counter()
            poll = self._coordinator.poll.remote(Caller(0, rank, RANKS), RankProgress(0, 0, 0.0), 0)
            await asyncio.gather(poll, self._coordinator.heartbeat.remote([]))
            return time.perf_counter() - began

        return await asyncio.gather(*map(one, self._numbers))


def main():
    logging.getLogger("ckpt_service").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({"calls_per_rank_and_save": calls_per_save(f"{folder}/counted")}))
        lease = Lease(None)
        coordinator = RayTransport().start(Coordinator, "benchmark", Settings.of(folder, read_only=True)).endpoint
        actors = []
        for number in range(ACTORS):
            actors.append(Ranks.remote(coordinator.handle, range(number, RANKS, ACTORS)))
            ray.get(actors[-1].burst.remote())
        rates = []
        for _ in range(3):
            began = time.perf_counter()
            ray.get([actor.burst.remote() for actor in actors])
            rates.append(RANKS / (time.perf_counter() - began))
        waits_s = [wait_s for found in ray.get([actor.routine.remote() for actor in actors]) for wait_s in found]
        figures = {
            "served_per_s": statistics.median(rates),
            "routine_per_s": len(ROUTINE) * RANKS / call_spacing_s(RANKS),
        }
        figures |= {
            "median_ms": 1000 * statistics.median(waits_s),
            "p99_ms": 1000 * statistics.quantiles(waits_s, n=100)[-1],
        }
        print(json.dumps({"actors": ACTORS, **figures}))
        coordinator.stop()
        lease.release()


if __name__ == "__main__":
    main()
