"""The keeper as a Ray actor on its trainer's node. If the trainer dies, it finishes its uploads, holds its
snapshots for a successor, and exits.
"""

import asyncio
import os
import signal
import time

import ray

from ckpt_service.actors.coordinator import HEARTBEAT_S
from ckpt_service.actors.processes import Process
from ckpt_service.actors.rpc import RayPeers, exit_self
from ckpt_service.memory.arena import ArenaHandle
from ckpt_service.protocol.keeper import Keeper
from ckpt_service.protocol.meetings import DIED
from ckpt_service.protocol.messages import Caller
from ckpt_service.protocol.settings import Settings
from ckpt_service.protocol.tasks import is_set_within
from ckpt_service.storage.writer import Claim

_WATCH_S = 0.2
_PROGRESS_S = 0.5
# Hashing and uploading give way to the thread that feeds the GPU.
_NICENESS = 5


class KeeperActor(Keeper):
    def __init__(self, settings: Settings, coordinator: str, trainer: Process) -> None:
        super().__init__(
            settings, RayPeers(settings.location.url), coordinator, ray.get_runtime_context().get_node_id()
        )
        os.nice(_NICENESS)
        self._trainer = trainer
        self._caller: Caller | None = None
        self._retired = asyncio.Event()
        self._tasks.start(self._watch())

    async def serve(self, caller: Caller, claim: Claim, check_storage: bool) -> ArenaHandle:
        self._caller = caller
        return await self.attach(claim, caller.rank, check_storage)

    async def retire(self) -> None:
        """As if the trainer had died."""
        self._retired.set()

    async def kill_trainer(self) -> None:
        """Ray would first ask a frozen one to exit, and wait."""
        if self._trainer.is_alive:
            os.kill(self._trainer.pid, signal.SIGKILL)

    async def _watch(self) -> None:
        beating = self._tasks.repeat("a keeper's heartbeat", self._beat)
        while self._trainer.is_alive and not await is_set_within(self._retired, _WATCH_S):
            pass
        try:
            await self.drain(DIED)
            beating.cancel()
            await self._linger()
        finally:
            asyncio.get_running_loop().call_later(_WATCH_S, exit_self)  # after an error has been logged

    async def _linger(self) -> None:
        if self._caller and await self._tell("leave", self._caller, DIED):
            await self._tell("exit")
        deadline = time.monotonic() + self._settings.staging.linger_s
        if not self._shelf.is_empty:
            self._buffers.give_back_free()
        while not self._shelf.is_empty and time.monotonic() < deadline:
            await asyncio.sleep(_WATCH_S)

    async def _beat(self) -> None:
        uploads = [item for item in self._intakes.values() if item.ticket.durable]
        uploaded = [(item.ticket.attempt.position, item.ticket.rank, item.uploaded_bytes) for item in uploads]
        await self._tell("heartbeat", uploaded)
        await asyncio.sleep(_PROGRESS_S if uploads else HEARTBEAT_S)
