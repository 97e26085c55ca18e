"""A service that holds snapshots, as the coordinator, restoring ranks and followers know it."""

import asyncio

import numpy as np

from ckpt_service.format import Position
from ckpt_service.memory.arena import Arena, ArenaHandle
from ckpt_service.protocol import Service, Tasks, Transport
from ckpt_service.protocol.keeper.buffers import Buffers, CacheInventory, SnapshotCache


class Holder(Service):
    def __init__(self, transport: Transport, name: str, arena: Arena) -> None:
        super().__init__(transport, name, Tasks())
        self._node = transport.node
        self._arena = arena
        self._buffers = Buffers(arena)
        self._cache = SnapshotCache(self._buffers)
        self._expiries: dict[tuple[str, Position], asyncio.TimerHandle] = {}  # of leases
        self._changed = asyncio.Condition()

    async def exit(self) -> None:
        self._arena.close()

    # For the coordinator

    async def inventory(self) -> CacheInventory:
        return self._cache.inventory(self._node)

    async def release(self, run_id: str, newer: Position) -> None:
        """Drop the snapshots before a `newer` one, which is complete in other keepers."""
        if self._cache.run_id == run_id:
            self._cache.drop(before=newer)
        else:
            self._cache.drop()

    # For followers

    async def lease(self, follower: str, position: Position, lease_s: float) -> bool:
        """Keep a snapshot for so long, unless training needs its buffers. False if that cannot be promised."""
        if is_granted := self._cache.lease(follower, position):
            loop = asyncio.get_running_loop()
            key = (follower, position)
            if earlier := self._expiries.get(key):
                earlier.cancel()
            self._expiries[key] = loop.call_later(lease_s, lambda: self._tasks.start(self.end_lease(*key)))
        return is_granted

    async def end_lease(self, follower: str, position: Position) -> None:
        if expiry := self._expiries.pop((follower, position), None):
            expiry.cancel()
        self._cache.end_lease(follower, position)
        await self._notify()

    # For ranks that restore, and for followers

    async def metadata(self, position: Position, name: str) -> bytes:
        return self._cache.metadata(position, name)

    async def locate(self, position: Position, rank: int) -> tuple[bytes | None, ArenaHandle, dict[int, int]]:
        """Give a shard's part, and where a process on this node finds its objects."""
        shard = self._cache.shard(position, rank)
        return shard.part, self._arena.handle, shard.buffers

    async def read(self, position: Position, rank: int, number: int, start: int, count: int) -> np.ndarray:
        buffer = self._cache.shard(position, rank).buffers[number]
        return np.frombuffer(self._arena.view(buffer, start + count)[start:], np.uint8)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
