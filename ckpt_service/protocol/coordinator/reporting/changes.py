"""Waking the followers of a run."""

import asyncio
import uuid

from ckpt_service.protocol import is_set_within


class Changes:
    """Each state of the run has a token of its own, so that a follower misses no change between two calls."""

    def __init__(self) -> None:
        self._token = uuid.uuid4().hex
        self._changed = asyncio.Event()

    def announce(self) -> None:
        self._changed.set()
        self._token = uuid.uuid4().hex
        self._changed = asyncio.Event()

    async def wait(self, seen: str | None, timeout_s: float) -> str:
        if seen == self._token:
            await is_set_within(self._changed, timeout_s)
        return self._token
