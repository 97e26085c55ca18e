"""Calls that every rank must make, and what happens when some do not.

Each rank goes through the barriers in order. One that arrives with another label fails the barrier at
once, and opens a failed one under its own label, so that the ranks are in step again afterwards.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error, name_ranks
from ckpt_service.protocol import Limit, is_set_in_time
from ckpt_service.protocol.messages.job import Departure

T = TypeVar("T")

# Failed barriers are kept for ranks that come late.
_KEPT = 64


@dataclass
class _Barrier:
    label: str
    payloads: dict[int, Any] = field(default_factory=dict)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    result: Any = None
    error: CheckpointError | None = None
    timer: asyncio.Task[None] | None = None  # from the first rank's arrival

    def fail(self, error: CheckpointError) -> None:
        if not self.over.is_set():
            self.error = error
            self.over.set()


class Barriers:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._barriers: dict[int, _Barrier] = {}
        self._opened = 0
        self._next = [0] * world_size
        self.gone: dict[int, Departure] = {}
        self._ended: CheckpointError | None = None

    async def wait(
        self, rank: int, label: str, payload: Any, decide: Callable[[list[Any]], Awaitable[T]], limit_s: Limit
    ) -> T:
        """Wait for all ranks. The last one's `decide` gets their payloads, and all get its result or error."""
        barrier = self._find(rank, label)
        barrier.payloads[rank] = payload
        if self._ended:
            barrier.fail(self._ended)
        elif self.gone:
            self._fail_if_deserted(barrier)
        if barrier.timer is None:
            barrier.timer = asyncio.create_task(self._expire(barrier, limit_s))
        if len(barrier.payloads) == self._world_size and not barrier.over.is_set():
            try:
                barrier.result = await decide([barrier.payloads[other] for other in range(self._world_size)])
                barrier.over.set()
            except Exception as error:
                barrier.fail(as_checkpoint_error(error))
        await barrier.over.wait()
        barrier.payloads[rank] = None
        if barrier.error:
            raise as_checkpoint_error(barrier.error)
        return barrier.result

    def leave(self, rank: int, why: Departure) -> None:
        self.gone.setdefault(rank, why)
        for barrier in self._barriers.values():
            self._fail_if_deserted(barrier)

    def end(self, error: CheckpointError) -> None:
        """Fail every barrier, open or to come."""
        self._ended = error
        for barrier in self._barriers.values():
            barrier.fail(error)

    def _find(self, rank: int, label: str) -> _Barrier:
        clash = None
        for number in range(max(self._next[rank], self._opened - _KEPT), self._opened):
            barrier = self._barriers[number]
            if barrier.label == label:
                break
            if not barrier.over.is_set():
                clash = CheckpointError(
                    f"the ranks are out of step: {name_ranks(barrier.payloads)} called {barrier.label}, but rank "
                    f"{rank} called {label}. Every rank must make the same calls"
                )
                barrier.fail(clash)
        else:
            number = self._opened
            barrier = _Barrier(label)
            self._barriers[number] = barrier
            self._barriers.pop(number - _KEPT, None)
            self._opened += 1
        if clash:
            barrier.fail(clash)
        self._next[rank] = number + 1
        return barrier

    def _fail_if_deserted(self, barrier: _Barrier) -> None:
        missing = [rank for rank in self.gone if rank not in barrier.payloads]
        if missing:
            why = self.gone[missing[0]]
            text = f"{barrier.label} failed: {name_ranks(missing)} {why} without joining it"
            if why is Departure.DIED:
                barrier.fail(ServiceError(text))
            else:
                barrier.fail(CheckpointError(text))

    async def _expire(self, barrier: _Barrier, limit_s: Limit) -> None:
        if await is_set_in_time(barrier.over, limit_s):
            return
        if missing := set(range(self._world_size)) - barrier.payloads.keys():
            late = f"{name_ranks(missing)} did not join {barrier.label} within {limit_s():g} s"
            barrier.fail(CheckpointError(f"{late}. Every rank must make the same calls"))


def common_error(errors: dict[int, CheckpointError], world_size: int) -> CheckpointError:
    """One error for all ranks: the lowest rank's, which says who had it unless everyone did."""
    first = errors[min(errors)]
    alike = [rank for rank, error in errors.items() if str(error) == str(first)]
    if len(alike) == world_size:
        return type(first)(str(first))
    return type(first)(f"on {name_ranks(alike)}: {first}")
