"""The keeper as a Ray actor on its trainer's node. If the trainer dies, it finishes its uploads and exits."""

import asyncio
import itertools
import os
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from ckpt_service.actors.coordinator import HEARTBEAT_S
from ckpt_service.actors.rpc import exit_self
from ckpt_service.errors import CheckpointError
from ckpt_service.format.manifest import Position
from ckpt_service.protocol.keeper import Keeper
from ckpt_service.protocol.messages import Receipt
from ckpt_service.protocol.settings import Settings

_WATCHES_PER_S = 5
# Hashing and uploading give way to the thread that feeds the GPU.
_NICENESS = 5

# A process id, and when that process started: ids are used again.
Process = tuple[int, str | None]


def identify(pid: int) -> Process:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return pid, None
    return pid, None if fields[0] in (b"Z", b"X") else fields[19].decode()


class KeeperActor(Keeper):
    def __init__(self, settings: Settings, rank: int, coordinator: Any, trainer: Process) -> None:
        super().__init__(settings, rank, self._tell_coordinator)
        os.nice(_NICENESS)
        self._coordinator = coordinator
        self._trainer = trainer
        self._watching: asyncio.Task[None] | None = None

    async def watch(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    async def _tell_coordinator(self, position: Position, rank: int, report: Receipt | CheckpointError) -> None:
        # If it is gone, the trainer hears so from its own call.
        with suppress(RayError):
            await self._coordinator.report.remote(position, rank, report)

    async def _watch(self) -> None:
        for tick in itertools.count():
            if identify(self._trainer[0]) != self._trainer:
                break
            if tick % (HEARTBEAT_S * _WATCHES_PER_S) == 0:
                self._coordinator.heartbeat.remote()
            await asyncio.sleep(1 / _WATCHES_PER_S)
        draining = asyncio.create_task(self.drain("died"))
        while not (await asyncio.wait([draining], timeout=HEARTBEAT_S))[0]:
            self._coordinator.heartbeat.remote()
        with suppress(RayError):
            if await self._coordinator.leave.remote(self._rank, "died"):
                ray.kill(self._coordinator)
        exit_self()
