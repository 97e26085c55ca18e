"""The worker processes that a TrainerGroup has or has asked for, whether or not they are in its process group.

The minimum is a placement group, so that it is granted whole or not at all. Further workers and spares are actors that
wait for room, which is also how the autoscaler hears of them.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ckpt_service.actors.group import placement, reach
from ckpt_service.actors.group.trainer import Failure, Heartbeat, Launch, Trainer, run_on
from ckpt_service.actors.runtime import internals, liveness
from ckpt_service.actors.runtime.transport import NAMESPACE, RayTransport, cause_of, wait_until_dead
from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.protocol import names
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.storage.run.record import Fate

log = logging.getLogger("ckpt_service")

_BEAT_S = 0.25
_SURVEY_S = 1.0
# A longer gap between two polls is the driver's own, and says nothing about the workers.
_MAX_GAP_S = 1.0
_LATE_S = 1.0
_LEFT_OUT_S = 30.0
# By then Ray has noticed a silent host too, and moves its bundles.
_STRANDED_S = 90.0
# How many times `heartbeat_s` a worker may hold the GIL. Meanwhile the coordinator judges whether it hangs.
_HEARTBEATS_WITH_GIL = 20
_KEEPER_S = 5.0


@dataclass(frozen=True)
class Limits:
    heartbeat_s: float
    step_timeout_s: float | None
    capacity_timeout_s: float
    max_retries: int
    host_timeout_s: float = 6


@dataclass(eq=False)
class Worker:
    handle: Any
    bundle: int | None
    call: ray.ObjectRef | None  # to prepare, and after that a heartbeat
    location: placement.WorkerLocation | None = None  # once it is warm
    ready_at: float = 0.0
    beat: Heartbeat | None = None
    silent_s: float = 0.0
    allowed_heartbeats: int = 1  # for the present silence
    is_draining: bool = False
    left_out_until: float = 0.0
    end: str | None = None  # how it was lost
    fate: Fate = Fate.DIED


class Fleet:
    def __init__(
        self, launch: Launch, resources: Mapping[str, float], sizes: tuple[int, int], spares: int, limits: Limits
    ) -> None:
        self._launch = launch
        self.resources = resources
        self._spares = spares
        self._heartbeat_s = limits.heartbeat_s
        self._silence = reach.SilenceWatch(limits.host_timeout_s)
        self._stranded: dict[int, tuple[str, float]] = {}  # bundles on silent hosts: which, and until when
        self.loss: str | None = None  # of this process's head or node, after which no call to Ray may be made
        self.minimum, self.maximum = sizes
        placement.check_capacity(self.minimum, resources)
        self.workers: list[Worker] = []
        self.last_end: str | None = None
        self._bundles: PlacementGroup | None = None
        self._was_granted = False
        self._polled_at = time.monotonic()
        self._surveyed_at = 0.0
        self._beat_at = 0.0

    @property
    def reserves_too_much(self) -> bool:
        """Whether the placement group is larger than the maximum. It cannot give back only some of its bundles."""
        return self._bundles is not None and self._bundles.bundle_count > self.maximum

    @property
    def has_too_few_nodes(self) -> bool:
        return liveness.head_answers() and placement.present_capacity(self.resources) < self.minimum

    @property
    def is_watched(self) -> bool:
        """Whether the workers' heartbeats are fresh. They are not asked for between the group's calls."""
        return time.monotonic() < self._polled_at + reach.PROBE_S + 2 * _LATE_S

    def poll(self, may_start: bool = True) -> float:
        """Hear from the workers, and start those that are missing. Returns the seconds since the last poll."""
        if self.loss:
            raise CheckpointError(f"the group cannot go on, since {self.loss}")
        now = time.monotonic()
        gap_s = min(now - self._polled_at, _MAX_GAP_S)
        self._polled_at = now
        calls = {worker.call: worker for worker in self.workers if worker.call}
        if calls:
            answered, _ = ray.wait(list(calls), num_returns=len(calls), timeout=0)
            for call in answered:
                self._on_answer(calls[call], call)
        is_due = now > self._beat_at + _BEAT_S
        if is_due:
            self._beat_at = now
        for worker in [worker for worker in self.workers if worker.location]:
            if worker.call:
                worker.silent_s += gap_s
                if worker.silent_s > worker.allowed_heartbeats * self._heartbeat_s:
                    self._on_silence(worker)
            elif is_due:
                worker.call = worker.handle.heartbeat.remote()
        self._drop_silent_hosts()
        if may_start and now > self._surveyed_at + _SURVEY_S:
            self._surveyed_at = now
            if liveness.head_answers():
                self._survey()
        return gap_s

    def best(self, members: Sequence[Worker], with_draining: bool = False) -> list[Worker]:
        """Choose the group. Those of `members` who stay keep their order, and newcomers fill the gaps."""
        present = set(members)
        now = time.monotonic()
        ready = [worker for worker in self.workers if worker.location and worker.left_out_until <= now]
        ready.sort(key=lambda worker: (worker.is_draining, worker not in present, worker.bundle is None))
        size = sum(not worker.is_draining for worker in ready)
        if with_draining:
            size = max(size, self.minimum)
        chosen = ready[: min(self.maximum, size)]
        kept = set(chosen)
        newcomers = [worker for worker in chosen if worker not in present]
        ordered = []
        for worker in members:
            if worker in kept:
                ordered.append(worker)
            elif newcomers:
                ordered.append(newcomers.pop())
        return ordered + newcomers

    def can_connect(self, chosen: Sequence[Worker], members: Sequence[Worker]) -> bool:
        """Check that the hosts of the `chosen` reach each other. Otherwise, leave some out of `best` for a while."""
        hosts = _by_host(chosen)
        if len(hosts) < 2:
            return True
        calls = {workers[0].handle.unreachable.remote(list(hosts)): host for host, workers in hosts.items()}
        cuts = []
        # One that does not answer is busy, or will be found silent.
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=reach.PROBE_S + _LATE_S)[0]:
            with suppress(RayError):
                cuts += [(calls[call], other) for other in ray.get(call)]
        for host in reach.hosts_to_leave_out(cuts, _by_host(members)):
            self.leave_out(_by_host(self.workers)[host], "cannot reach all of the others")
        return not cuts

    def leave_out(self, workers: Sequence[Worker], why: str) -> None:
        """Keep `workers` out of the group for a while."""
        if new := {worker.location.address for worker in workers if worker.location and not worker.left_out_until}:
            log.warning("for now the group leaves out its workers on %s, which %s", abbreviate(sorted(new)), why)
        for worker in workers:
            worker.left_out_until = time.monotonic() + _LEFT_OUT_S
            self.last_end = why

    def trim(self, members: Sequence[Worker]) -> None:
        """Let go of workers that are neither wanted nor in a reserved bundle."""
        surplus = sum(not worker.is_draining for worker in self.workers) - self.maximum - self._spares
        idle = set(self.workers) - set(members)
        for worker in [worker for worker in reversed(self.workers) if worker in idle and worker.bundle is None]:
            if worker.is_draining:
                self.discard(worker, "was no longer needed")
            elif surplus > 0:
                surplus -= 1
                self.discard(worker, "was no longer needed")

    def discard(self, worker: Worker, why: str, fate: Fate = Fate.DIED) -> None:
        if worker.end is None:
            worker.end = why
            worker.fate = fate
            self.last_end = why
            self.workers.remove(worker)
            if not liveness.head_answers():
                return
            ray.kill(worker.handle)
            if worker.beat and worker.beat.keeper:
                RayTransport().peer(Keeper, worker.beat.keeper, 1).tell(Keeper.kill_trainer)

    def release_bundles(self) -> None:
        for worker in [worker for worker in self.workers if worker.bundle is not None]:
            self.discard(worker, "was no longer needed")
        bundles = self._bundles
        self._bundles = None
        if bundles:
            remove_placement_group(bundles)

    def close(self) -> None:
        """Kill all the workers, and return once they are dead."""
        workers = list(self.workers)
        for worker in workers:
            self.discard(worker, "was no longer needed")
        self.release_bundles()
        for worker in workers:
            wait_until_dead(worker.handle)

    def _on_answer(self, worker: Worker, call: ray.ObjectRef) -> None:
        worker.call = None
        worker.silent_s = 0.0
        worker.allowed_heartbeats = 1
        try:
            answer = ray.get(call)
        except RayError as error:
            self.discard(worker, f"died: {cause_of(error)}")
            return
        if isinstance(answer, Failure):
            self.discard(worker, "could not start")
            if not (answer.is_transport or answer.is_device_lost):
                raise answer.error
        elif isinstance(answer, Heartbeat):
            worker.beat = answer
        else:
            worker.location = answer
            worker.ready_at = time.monotonic()

    def _on_silence(self, worker: Worker) -> None:
        """A compile or an evaluation may hold the GIL for long, and the worker's keeper can tell that from a stop."""
        is_running = False
        if worker.beat and worker.beat.keeper and liveness.head_answers():
            with suppress(CheckpointError):
                is_running = RayTransport().peer(Keeper, worker.beat.keeper, _KEEPER_S).call(Keeper.is_trainer_running)
        if is_running and worker.allowed_heartbeats < _HEARTBEATS_WITH_GIL:
            worker.allowed_heartbeats += 1
        else:
            self.discard(worker, f"was silent for {worker.allowed_heartbeats * self._heartbeat_s:g} s", Fate.HUNG)

    def _drop_silent_hosts(self) -> None:
        hosts = _by_host(self.workers)
        silences = {host: min(worker.silent_s for worker in workers) for host, workers in hosts.items()}
        late = {host: silent_s for host, silent_s in silences.items() if silent_s > _LATE_S}
        # If all of several are silent, the fault is more likely the driver's own, and may pass.
        if 1 < len(late) == len(hosts):
            late = {}
        found = self._silence.check({host: 0 for host, _ in self._stranded.values()} | late)
        now = time.monotonic()
        self._stranded = {at: item for at, item in self._stranded.items() if found.get(item[0], True) and now < item[1]}
        for host in [host for host in late if found.get(host)]:
            location = hosts[host][0].location
            assert location is not None
            for worker in hosts[host]:
                self.discard(worker, f"was lost with its host, {location.address}, which has gone silent", Fate.LOST)
                if worker.bundle is not None:
                    self._stranded[worker.bundle] = host, now + _STRANDED_S
            self._kill_services_on(location.node)

    def _kill_services_on(self, node: str) -> None:
        """Fail the calls to a silent host's services, which would wait until Ray has noticed too."""
        coordinator = self._launch.coordinator
        settings = self._launch.settings
        ours = coordinator, names.keeper_prefix(settings.location.url, settings.has_memory_tier)
        if not liveness.head_answers():
            return
        for name in internals.actor_names_on(node):
            with suppress(ValueError):
                if name.startswith(ours):
                    ray.kill(ray.get_actor(name, NAMESPACE))

    def _survey(self) -> None:
        draining = internals.draining_nodes()
        for worker in self.workers:
            worker.is_draining = worker.location is not None and worker.location.node in draining
        if self._bundles is None:
            self._bundles = placement_group([dict(self.resources)] * self.minimum, strategy="PACK")
            self._was_granted = False
            self._stranded = {}
        for bundle in set(range(self._bundles.bundle_count)) - {worker.bundle for worker in self.workers}:
            if bundle not in self._stranded:
                self._start(bundle)
        # Until then they could take the room that the minimum needs.
        self._was_granted = self._was_granted or self._bundles.wait(_BEAT_S)
        count = sum(not worker.is_draining for worker in self.workers)
        wanted = self.maximum + self._spares
        if self._was_granted and count < wanted:
            # Ray warns for ever of an actor that no node could hold.
            for _ in range(int(min(wanted, placement.capacity(self.resources))) - count):
                self._start(None)

    def _start(self, bundle: int | None) -> None:
        resources = self.resources
        runtime_env = None
        if "GPU" in resources:
            runtime_env = {"env_vars": placement.WORKER_ENV}
        options: Any = ray.remote(Trainer).options(
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            memory=resources.get("memory"),
            resources={name: amount for name, amount in resources.items() if name not in ("CPU", "GPU", "memory")},
            max_concurrency=16,
            runtime_env=runtime_env,
            scheduling_strategy=self._strategy_for(bundle),
        )
        handle = options.remote(self._launch.settings, self._launch.signals)
        self.workers.append(Worker(handle, bundle, run_on(handle, Trainer.prepare, self._launch)))

    def _strategy_for(self, bundle: int | None) -> PlacementGroupSchedulingStrategy | str:
        if bundle is None or not self._bundles:
            return "DEFAULT"
        return PlacementGroupSchedulingStrategy(self._bundles, bundle)


def _by_host(workers: Sequence[Worker]) -> dict[str, list[Worker]]:
    hosts = defaultdict(list)
    for worker in workers:
        if worker.location:
            hosts[worker.location.raylet].append(worker)
    return hosts
