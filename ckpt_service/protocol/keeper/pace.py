"""Spreading an upload over time. Training suffers from a burst of traffic in host memory, and hardly from a trickle."""

import asyncio
import math

from ckpt_service.protocol import is_set_within, now

# Going slower than this would gain training nothing.
MIN_BYTES_PER_S = 1e9


class Pace:
    """Lets `nbytes` go evenly within `within_s`, until it is hurried. It never holds back a store that is slower."""

    def __init__(self, nbytes: int, within_s: float) -> None:
        if within_s:
            self._bytes_per_s = max(MIN_BYTES_PER_S, nbytes / within_s)
        else:
            self._bytes_per_s = math.inf
        self._next = now()
        self.hurried = asyncio.Event()

    async def admit(self, nbytes: int) -> None:
        start = max(self._next, now())
        self._next = start + nbytes / self._bytes_per_s
        if start > now():
            await is_set_within(self.hurried, start - now())
