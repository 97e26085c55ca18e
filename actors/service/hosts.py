"""The coordinator and the keeper as Ray actors."""

import asyncio
import functools
import gc
import os
import threading
from contextlib import suppress
from typing import Any

import psutil
import ray

from ckpt_service.actors.runtime.liveness import end_without_head
from ckpt_service.actors.runtime.transport import RayTransport
from ckpt_service.actors.service.metrics import Metrics
from ckpt_service.memory.arena import ArenaHandle
from ckpt_service.protocol import Settings
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.keeper.heir import Heir
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.storage.stores import environment

# Hashing and uploading give way to the thread that feeds the GPU.
_NICENESS = 5
# Python would wait for a request to storage that hangs.
_FINALIZING_S = 2.0
# A save makes dozens of objects for each rank, which live until the last rank has come. At Python's own threshold, the
# coordinator would spend a third of a join in looking for garbage among them.
_OBJECTS_PER_COLLECTION = 200_000


class CoordinatorActor(Coordinator):
    def __init__(self, name: str, settings: Settings) -> None:
        environment.adopt(settings.variables)
        super().__init__(RayTransport(), name, settings)
        gc.freeze()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        end_without_head()
        if not settings.read_only:
            self._tasks.repeat("publishing metrics", functools.partial(self._publish, Metrics()))

    async def exit(self) -> None:
        _exit_actor()

    async def _publish(self, metrics: Metrics) -> None:
        await asyncio.sleep(1)
        metrics.publish(await self.status())


class KeeperActor(Keeper):
    def __init__(self, name: str, settings: Settings, coordinator: str, trainer_pid: int) -> None:
        environment.adopt(settings.variables)
        super().__init__(RayTransport(), name, settings, coordinator, trainer_pid)
        end_without_head()
        os.nice(_NICENESS)
        # It has inherited the cores of whoever started its node, which a launcher may have bound to a few.
        with suppress(OSError):
            _bind_to(os.sched_getaffinity(trainer_pid))

    async def stay_on(self, cpus: set[int]) -> None:
        _bind_to(cpus)

    async def exit(self) -> None:
        _exit_actor()


class HeirActor(Heir):
    def __init__(self, name: str, inherited: ArenaHandle, trainer_pid: int) -> None:
        super().__init__(RayTransport(), name, inherited, trainer_pid)

    async def exit(self) -> None:
        _exit_actor()


ACTORS: dict[Any, type] = {Coordinator: CoordinatorActor, Keeper: KeeperActor, Heir: HeirActor}


def _bind_to(cpus: set[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(OSError):
            os.sched_setaffinity(thread.id, cpus)


def _exit_actor() -> None:
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()  # Ray would wait for them
    timer = threading.Timer(_FINALIZING_S, os._exit, [0])
    timer.daemon = True
    timer.start()
    ray.actor.exit_actor()
