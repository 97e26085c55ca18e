"""The coordinator as a Ray actor, and the link to it that replaces it when it dies.

It outlives the trainers, so that saves they have staged still commit.
"""

import asyncio
import functools
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from ckpt_service.actors import internals
from ckpt_service.actors.metrics import Metrics
from ckpt_service.actors.rpc import GoneError, RayPeers, Remote, Stop, exit_self
from ckpt_service.errors import CheckpointError, ServiceError
from ckpt_service.format.manifest import Position
from ckpt_service.protocol.coordinator import Coordinator
from ckpt_service.protocol.messages import Action
from ckpt_service.protocol.settings import Launcher, Settings
from ckpt_service.results import Recovery

TITLE = "the coordinator"
HEARTBEAT_S = 2
# With no word from a keeper or a driver for this long, the job is gone.
ORPHAN_S = 30
# The actors keep their own deadlines, and know better what they were waiting for.
MARGIN_S = 30.0
_REPLACING_S = 60.0
_MAX_REPLACEMENTS = 5  # in one call


class CoordinatorActor(Coordinator):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, RayPeers(settings.location.url))
        # Counting ticks, unlike reading a clock, does not take a suspended job for a dead one.
        self._silent_s = self._driver_silent_s = 0
        self._preempted: set[str] = set()
        # A reader's has no keepers, and ends with the process that started it.
        if not settings.read_only:
            self._tasks.repeat("the watch for the job's end", self._watch_for_orphaning)
            self._tasks.repeat("publishing metrics", functools.partial(self._publish, Metrics()))
            self._tasks.repeat("the watch on storage", self._store_watch.check)
            # A group's driver moves off a draining node by itself.
            if settings.launcher is not Launcher.GROUP:
                self._tasks.repeat("the watch for preemption", self._watch_for_preemption)

    async def heartbeat(self, uploaded: list[tuple[Position, int, int]]) -> None:
        self._silent_s = 0
        await super().heartbeat(uploaded)

    async def attend(self, recoveries: list[Recovery], timeout_s: float) -> bool:
        self._silent_s = self._driver_silent_s = 0
        return await super().attend(recoveries, timeout_s)

    async def exit(self) -> None:
        exit_self()

    def _state(self) -> str:
        state = super()._state()
        return "ended" if state == "recovering" and self._driver_silent_s > 3 * HEARTBEAT_S else state

    async def _watch_for_orphaning(self) -> None:
        await asyncio.sleep(1)
        self._silent_s += 1
        self._driver_silent_s += 1
        if self._silent_s >= ORPHAN_S:
            self._journal.flush()
            exit_self()

    async def _publish(self, metrics: Metrics) -> None:
        await asyncio.sleep(1)
        metrics.publish(await self.status())

    async def _watch_for_preemption(self) -> None:
        await asyncio.sleep(1)
        if self._state() == "running":
            draining = await asyncio.to_thread(internals.draining_nodes)
            if nodes := draining.intersection(self._generation.nodes) - self._preempted:
                self._preempted |= nodes
                self._tasks.start(self._save_before_preemption(nodes))

    async def _save_before_preemption(self, nodes: set[str]) -> None:
        # Ray Train would take a loop that stops for one that has finished. It restarts the job when the node goes.
        action = Action.SAVE if self._settings.launcher is Launcher.RAY_TRAIN else Action.STOP
        try:
            await self._orders.save(None, self._settings.timeout_s, action)
        except CheckpointError as error:
            self._journal.warn(f"a node is being preempted, and {error}")
            self._preempted -= nodes


class CoordinatorLink:
    """Whoever finds the coordinator dead starts another under its name, and Ray lets only one have that.

    Once `stop` is set, waits end and nothing is started.
    """

    def __init__(self, name: str, settings: Settings, stop: Stop) -> None:
        self.name, self._settings, self._stop = name, settings, stop
        self._lock = threading.Lock()
        self.remote = self._start()

    def send(self, method: str, *args: Any) -> None:
        """For news that is worth nothing to a replacement."""
        with suppress(CheckpointError):
            self.remote.send(method, *args)

    def begin(self, method: str, *args: Any) -> "Call":
        remote = self.remote
        return Call(self, remote, remote.send(method, *args), method, args)

    def call(self, method: str, *args: Any) -> Any:
        return self.begin(method, *args).result()

    def wait(self, call: "Call") -> Any:
        """Raises GoneError once the coordinator that was called has been replaced."""
        try:
            return call.remote.result(call.ref, stop=self._stop)
        except GoneError as error:
            if call.remote is self.remote and not self._replace(call.remote):
                raise ServiceError(str(error)) from None
            raise

    def _replace(self, old: Remote) -> bool:
        deadline = time.monotonic() + _REPLACING_S
        with self._lock:
            while self.remote is old and not (self._stop.done() or self._settings.read_only):
                with suppress(GoneError):
                    # Until Ray has noticed the death, the name leads to the old one.
                    if (found := self._start()).handle != old.handle:
                        self.remote = found
                        break
                    with suppress(ServiceError):
                        old.result(old.ping(), 1, self._stop)
                        break  # only the connection was lost
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
            return self.remote is not old

    def _start(self) -> Remote:
        settings = self._settings
        return Remote.start_here(
            CoordinatorActor,
            settings,
            name=self.name,
            title=TITLE,
            timeout_s=settings.timeout_s + MARGIN_S,
            detached=not settings.read_only,
        )


@dataclass
class Call:
    link: CoordinatorLink
    remote: Remote
    ref: ray.ObjectRef
    method: str
    args: tuple[Any, ...]

    def result(self) -> Any:
        """If the coordinator dies first, its replacement is asked."""
        call = self
        for _ in range(_MAX_REPLACEMENTS):
            with suppress(GoneError):
                return self.link.wait(call)
            call = self.link.begin(self.method, *self.args)
        raise ServiceError(f"{TITLE} has died {_MAX_REPLACEMENTS} times in a row")
