"""The service that offers a new job the snapshots which a keeper of an earlier one has left with a custodian."""

import asyncio

from ckpt_service.memory.arena import Arena, ArenaHandle
from ckpt_service.protocol import Transport
from ckpt_service.protocol.keeper.holder import Holder
from ckpt_service.protocol.processes import Process

_WATCH_S = 0.2


class Heir(Holder):
    """Ends once the job has a snapshot of its own, or with the rank that has started it."""

    def __init__(self, transport: Transport, name: str, inherited: ArenaHandle, trainer_pid: int) -> None:
        super().__init__(transport, name, Arena.attach(inherited))
        self._trainer = Process(trainer_pid)

    async def take_over(self) -> None:
        """Read the ledger, and free all else.

        Call it only once the run is claimed: the old keeper may still be uploading a save, which then cannot commit.
        """
        self._cache.inherit()
        self._buffers.give_back_free()
        self._tasks.start(self._hold())

    async def _hold(self) -> None:
        while self._trainer.is_alive and not self._cache.is_empty:
            await asyncio.sleep(_WATCH_S)
        self._buffers.give_back_free()
        self._end_soon()
