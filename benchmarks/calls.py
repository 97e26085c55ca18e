"""Ray's calls into the coordinator: how many a job makes, and how long 4,096 ranks take to join a save.

python benchmarks/calls.py

A real job of two ranks is counted. Then real actors, each standing for many hosts of 8 ranks, make real saves with a
real coordinator: once with the keepers' `Gathering` for each host, and once with a call for each rank. A rank's call to
its own host's speaker is made within the actor, since real hosts make those side by side. No tensor data is written.
"""

import asyncio
import functools
import gc
import json
import logging
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import ray

sys.path.insert(0, str(Path(__file__).parents[1]))
from scale import ROWS, in_a_new_process, sharded_state

from ckpt_service import Schedule
from ckpt_service.actors.runtime.transport import RayTransport
from ckpt_service.format import Kind
from ckpt_service.format.envelope import pack
from ckpt_service.protocol import Settings, Tasks, call_spacing_s, in_process
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.keeper.gathering import Gathering
from ckpt_service.protocol.keeper.keeper import HEARTBEAT_S
from ckpt_service.protocol.messages.job import Call, Caller, RankInfo, RankProgress, Resend, StretchStart
from ckpt_service.protocol.messages.saving import RankInventory, Receipt, SaveJoin, SaveRequest, Tier
from ckpt_service.protocol.names import keepers_of, new_coordinator
from ckpt_service.rank.saving.states import SaveState
from ckpt_service.state.describer import Describer
from ckpt_service.storage.stores import Location
from ckpt_service.transfer.save.catalog import Catalog
from tests.faults.job import RANKS as TWO_RANKS, Job

HOSTS = 512
RANKS_PER_HOST = 8
RANKS = HOSTS * RANKS_PER_HOST
TENSORS = 3000
# One for each core. More would only take the cores from the coordinator, which real hosts do not.
ACTORS = len(os.sched_getaffinity(0))
SAVES = 5
ROUTINE = "poll", "heartbeat"
# The inventories of the first save pass through it. A private cluster gives a host of 8 ranks as much.
STORE_BYTES = 2 << 30
# As on a private cluster.
QUIET_RAY = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0, "worker_niceness": 0}


def calls_per_save(folder):
    counts = Counter()
    send = in_process._Thread.send

    def counting(thread, method, args):
        if isinstance(thread.service, Coordinator) and method not in ROUTINE:
            counts[method] += 1
        return send(thread, method, args)

    def save(step, rank):
        job._ranks[rank].step(step, None)
        job._ranks[rank].saver.last.wait_past(SaveState.UPLOADING)

    with Job(Location.of(folder), schedule=Schedule(every_steps=1)) as job:
        job.open().save(0)
        with mock.patch.object(in_process._Thread, "send", counting):
            for step in range(1, SAVES + 1):
                job._on_both(functools.partial(save, step))
    return {method: count / SAVES / len(TWO_RANKS) for method, count in counts.items()}


def first_inventory():
    return Catalog().inventory(Describer(sharded_state(0, RANKS, TENSORS, (ROWS, 1640)), RANKS).describe())


class PlayedRank:
    """Makes a rank's calls for a scheduled save, in the order of a `SaveJob`."""

    def __init__(self, number, coordinator, keeper, gathering, first):
        self._caller = Caller(0, number, RANKS, 600.0)
        self._coordinator = coordinator
        self._keeper = keeper
        self._gathering = gathering
        regions = np.frombuffer(first.regions, np.int64) + number * np.tile([ROWS // RANKS, 0, 0, 0], TENSORS)
        # A catalog of its own, since pickle would send one that the ranks share only once.
        self._inventory = RankInventory(bytes(bytearray(first.catalog)), regions.tobytes())
        self._digest = self._inventory.digest

    async def enter(self):
        info = RankInfo(f"host {self._caller.rank // RANKS_PER_HOST}", self._keeper, None, None)
        self._joined = await self._coordinator.ask(Coordinator.enter, self._caller, info)
        self._since = StretchStart(time.time(), 0, 0.0)

    async def join(self, step):
        """Returns when it began, and when it had its ticket."""
        began = time.time()
        progress = RankProgress(step, step, 0.0, None, began, self._since)
        request = SaveRequest(step, Kind.SHARDED, scheduled=True, metrics={"loss": 1 / step}, progress=progress)
        join = SaveJoin(request, self._digest, self._keeper, self._joined.coordinator_id, b"", step)
        ticket = await self._call(Coordinator.join_save, self._caller, join)
        if isinstance(ticket, Resend):
            ticket = await self._call(Coordinator.join_save, self._caller, join._replace(inventory=self._inventory))
        self._attempt = ticket.attempt
        return began, time.time()

    async def check(self):
        """Returns when its copy was made, and when it knew that no rank's was spoiled."""
        began = time.time()
        await self._call(Coordinator.check_save, self._attempt.position, self._caller.rank, None)
        self._outcome = asyncio.create_task(self._call(Coordinator.outcome, Tier.STORAGE, self._attempt))
        return began, time.time()

    async def commit(self):
        receipt = Receipt(0, 0, pack([]))
        await self._coordinator.ask(
            Coordinator.report, Tier.STORAGE, self._attempt.position, self._caller.rank, receipt
        )
        await self._outcome

    async def routine(self):
        """One poll and its keeper's heartbeat, at their turn among all ranks'. Returns how long they took."""
        await asyncio.sleep(call_spacing_s(RANKS) * self._caller.rank / RANKS)
        began = time.perf_counter()
        poll = self._coordinator.ask(Coordinator.poll, self._caller, RankProgress(0, 0, 0.0), 0)
        await asyncio.gather(poll, self._coordinator.ask(Coordinator.heartbeat, []))
        return time.perf_counter() - began

    async def _call(self, method, *args):
        if self._gathering is None:
            return await self._coordinator.ask(method, *args)
        call = Call(method.__name__, args)
        reply = await self._gathering.speak(self._joined.coordinator_id, self._joined.speaker.ranks, call)
        if reply.error:
            raise reply.error
        return reply.result


@ray.remote(num_cpus=0)
class Hosts:
    async def place(self, numbers, settings, name, first, has_speakers):
        """Stand for these hosts of a new job."""
        transport = RayTransport()
        coordinator = transport.peer(Coordinator, name, settings.timeout_s)
        await coordinator.ask(Coordinator.ping)
        self._ranks = []
        for host in numbers:
            gathering = None
            if has_speakers:
                gathering = Gathering(transport, settings, name, Tasks())
            for number in range(host * RANKS_PER_HOST, (host + 1) * RANKS_PER_HOST):
                keeper = f"{keepers_of(name, settings)}{number:032x}"
                self._ranks.append(PlayedRank(number, coordinator, keeper, gathering, first))
        gc.freeze()  # a real keeper has only its own host's objects to look through

    async def on_each_rank(self, method, *args):
        return await asyncio.gather(*(getattr(rank, method)(*args) for rank in self._ranks))


def on_all_ranks(actors, method, *args):
    results = ray.get([actor.on_each_rank.remote(method, *args) for actor in actors])
    return [result for found in results for result in found]


def span_s(times):
    """From the first rank's call to the last rank's answer."""
    return max(ended for _, ended in times) - min(began for began, _ in times)


def cpu_s(service):
    return ray.get(service.endpoint.handle.__ray_call__.remote(lambda _: time.process_time()))


def time_job(actors, folder, first, has_speakers):
    settings = Settings.of(folder, join_timeout_s=300)
    name = new_coordinator(settings)
    transport = RayTransport()
    coordinator = transport.start(Coordinator, name, settings)
    with heartbeats(coordinator):
        for number, actor in enumerate(actors):
            ray.get(actor.place.remote(range(number, HOSTS, ACTORS), settings, name, first, has_speakers))
        on_all_ranks(actors, "enter")
        joins_s = []
        work_s = []
        checks_s = []
        for step in range(1, SAVES + 2):
            before_s = cpu_s(coordinator)
            joins_s.append(span_s(on_all_ranks(actors, "join", step)))
            work_s.append(cpu_s(coordinator) - before_s)
            checks_s.append(span_s(on_all_ranks(actors, "check")))
            on_all_ranks(actors, "commit")
        assert coordinator.call(Coordinator.status).commits == SAVES + 1
        figures = {
            "first_join_s": joins_s[0],
            "join_s": statistics.median(joins_s[1:]),
            "slowest_join_s": max(joins_s[1:]),
            "join_cpu_s_of_coordinator": statistics.median(work_s[1:]),
            "check_s": statistics.median(checks_s[1:]),
        }
        if has_speakers:
            waits_s = on_all_ranks(actors, "routine")
            figures["routine_per_s"] = len(ROUTINE) * RANKS / call_spacing_s(RANKS)
            figures["routine_median_ms"] = 1000 * statistics.median(waits_s)
            figures["routine_p99_ms"] = 1000 * statistics.quantiles(waits_s, n=100)[-1]
    coordinator.endpoint.stop()
    return {key: round(value, 2) for key, value in figures.items()}


@contextmanager
def heartbeats(coordinator):
    """Keep the coordinator from taking the job for lost."""

    def beat():
        while not is_over.wait(HEARTBEAT_S):
            coordinator.tell(Coordinator.heartbeat, [])

    is_over = threading.Event()
    thread = threading.Thread(target=beat)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def main():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    logging.getLogger("ckpt_service").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({"calls_per_rank_and_save": calls_per_save(f"{folder}/counted")}), flush=True)
        first = in_a_new_process(first_inventory)
        ray.init("local", include_dashboard=False, object_store_memory=STORE_BYTES, _system_config=QUIET_RAY)
        try:
            actors = [Hosts.remote() for _ in range(ACTORS)]
            for caller, has_speakers in (("host", True), ("rank", False)):
                figures = time_job(actors, f"{folder}/{caller}", first, has_speakers)
                print(json.dumps({"ranks": RANKS, "actors": ACTORS, "a_call_for_each": caller} | figures), flush=True)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
