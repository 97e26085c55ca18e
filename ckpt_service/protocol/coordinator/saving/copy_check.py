"""Whether a write has spoiled any rank's copy of a save. That is decided once, so that all ranks hear the same."""

import asyncio
from typing import NamedTuple

from ckpt_service.errors import CheckpointError, SpoiledError
from ckpt_service.format import Name
from ckpt_service.protocol import Limit, is_set_in_time
from ckpt_service.protocol.coordinator.barriers import common_error


class Spoilage(NamedTuple):
    error: CheckpointError
    changed_tensors: list[Name]


class CopyCheck:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._heard: set[int] = set()
        self._decided = asyncio.Event()
        self.spoilage: Spoilage | None = None

    def note(self, rank: int, spoilage: tuple[SpoiledError, list[Name]] | None) -> None:
        """Note whether a rank's copy has matched its boundary."""
        self._heard.add(rank)
        if spoilage and not self._decided.is_set():
            error, names = spoilage
            self.spoilage = Spoilage(common_error({rank: error}, self._world_size), names)
        if spoilage or len(self._heard) == self._world_size:
            self.close()

    def close(self) -> None:
        """Decide by what has been heard."""
        self._decided.set()

    async def verdict(self, limit_s: Limit) -> Spoilage | None:
        await is_set_in_time(self._decided, limit_s)
        self.close()
        return self.spoilage
