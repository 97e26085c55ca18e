"""How long a wait may hold training up. It must end before a collective of the other ranks would time out.

A program may change its process group's timeout at any time, so nobody keeps one of these limits: each wait asks anew.
A rank reads the timeout from its group, and the coordinator hears it with the ranks' calls.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ckpt_service.protocol.settings import Settings
from ckpt_service.protocol.tasks import is_set_within, now

# Gives the seconds that a wait may take, as things stand.
Limit = Callable[[], float]

# A wait takes this much of the one that is waiting for it in turn.
_SHARE = 0.9
_LOOK_S = 1.0
_ROUNDING_S = 1e-6


def no_limit() -> float:
    return math.inf


@dataclass
class Patience:
    """The limits of one rank, or of the coordinator. Any thread may ask for them."""

    settings: Settings
    group_timeout_s: Limit = no_limit

    def timeout_s(self) -> float:
        """Give the limit for a wait that leaves no rank in a collective, since all are in it or none is."""
        return self.settings.timeout_s

    def stall_s(self) -> float:
        """Give the limit for anything that holds training up."""
        return min(self.timeout_s(), _SHARE * self.group_timeout_s())

    def join_s(self) -> float:
        """Give the limit for the last rank to come."""
        return min(self.settings.join_timeout_s, _SHARE * self.stall_s())


class HeardTimeouts:
    """The timeout that each rank last gave for its group. Both methods take as long for any number of ranks."""

    def __init__(self) -> None:
        self._by_rank: dict[int, float] = {}
        self._counts = Counter[float]()

    def note(self, rank: int, timeout_s: float | None) -> None:
        before_s = self._by_rank.get(rank)
        if timeout_s is None or timeout_s == before_s:
            return
        self._by_rank[rank] = timeout_s
        self._counts[timeout_s] += 1
        if before_s is not None:
            self._counts -= Counter([before_s])  # which drops a count of zero

    def shortest_s(self) -> float:
        return min(self._counts, default=math.inf)


async def is_set_in_time(event: asyncio.Event, limit_s: Limit) -> bool:
    """Wait for `event`, within a limit that may change meanwhile."""
    began = now()
    while not event.is_set():
        left_s = began + limit_s() - now()
        if left_s <= _ROUNDING_S:
            break
        await is_set_within(event, min(left_s, _LOOK_S))
    return event.is_set()
