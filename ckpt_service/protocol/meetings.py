"""Calls that every rank must make, and what happens when some do not.

Each rank goes through the meetings in order. One that arrives with another label fails the meeting at
once, and opens a failed one under its own label, so that the ranks are in step again afterwards.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error, name_ranks

T = TypeVar("T")

# Failed meetings are kept for ranks that come late.
_KEPT = 64
# Why a rank has left, when its keeper is the one to say so.
DIED = "died"


@dataclass
class _Meeting:
    label: str
    payloads: dict[int, Any] = field(default_factory=dict)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    result: Any = None
    error: CheckpointError | None = None

    def fail(self, error: CheckpointError) -> None:
        if not self.over.is_set():
            self.error = error
            self.over.set()


class Meetings:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._meetings: dict[int, _Meeting] = {}
        self._opened = 0
        self._next = [0] * world_size
        self.gone: dict[int, str] = {}
        self._ended: CheckpointError | None = None

    async def attend(
        self,
        rank: int,
        label: str,
        payload: Any,
        decide: Callable[[list[Any]], Awaitable[T]],
        timeout_s: float,
    ) -> T:
        """Wait for all ranks. The last one's `decide` gets their payloads, and all get its result or error."""
        meeting = self._find(rank, label)
        meeting.payloads[rank] = payload
        if self._ended:
            meeting.fail(self._ended)
        elif self.gone:
            self._fail_if_deserted(meeting)
        if len(meeting.payloads) == 1:
            timer = asyncio.get_running_loop().call_later(timeout_s, self._expire, meeting, timeout_s)
        else:
            timer = None
        if len(meeting.payloads) == self._world_size and not meeting.over.is_set():
            try:
                meeting.result = await decide([meeting.payloads[other] for other in range(self._world_size)])
                meeting.over.set()
            except Exception as error:
                meeting.fail(as_checkpoint_error(error))
        await meeting.over.wait()
        if timer:
            timer.cancel()
        meeting.payloads[rank] = None
        if meeting.error:
            raise as_checkpoint_error(meeting.error)
        return meeting.result

    def leave(self, rank: int, why: str) -> None:
        self.gone.setdefault(rank, why)
        for meeting in self._meetings.values():
            self._fail_if_deserted(meeting)

    def end(self, error: CheckpointError) -> None:
        """Fail every meeting, open or to come."""
        self._ended = error
        for meeting in self._meetings.values():
            meeting.fail(error)

    def _find(self, rank: int, label: str) -> _Meeting:
        clash = None
        for number in range(max(self._next[rank], self._opened - _KEPT), self._opened):
            meeting = self._meetings[number]
            if meeting.label == label:
                break
            if not meeting.over.is_set():
                clash = CheckpointError(
                    f"the ranks are out of step: {name_ranks(meeting.payloads)} called {meeting.label}, but rank "
                    f"{rank} called {label}. Every rank must make the same calls"
                )
                meeting.fail(clash)
        else:
            number, meeting = self._opened, _Meeting(label)
            self._meetings[number] = meeting
            self._meetings.pop(number - _KEPT, None)
            self._opened += 1
        if clash:
            meeting.fail(clash)
        self._next[rank] = number + 1
        return meeting

    def _fail_if_deserted(self, meeting: _Meeting) -> None:
        missing = [rank for rank in self.gone if rank not in meeting.payloads]
        if missing:
            why = self.gone[missing[0]]
            kind = ServiceError if why == DIED else CheckpointError
            meeting.fail(kind(f"{meeting.label} failed: {name_ranks(missing)} {why} without joining it"))

    def _expire(self, meeting: _Meeting, timeout_s: float) -> None:
        missing = set(range(self._world_size)) - meeting.payloads.keys()
        if missing:
            meeting.fail(
                CheckpointError(
                    f"{name_ranks(missing)} did not join {meeting.label} within {timeout_s:g} s. "
                    "Every rank must make the same calls"
                )
            )


def common_error(errors: dict[int, CheckpointError], world_size: int) -> CheckpointError:
    """One error for all ranks: the lowest rank's, which says who had it unless everyone did."""
    first = errors[min(errors)]
    alike = [rank for rank, error in errors.items() if str(error) == str(first)]
    return type(first)(str(first) if len(alike) == world_size else f"on {name_ranks(alike)}: {first}")
