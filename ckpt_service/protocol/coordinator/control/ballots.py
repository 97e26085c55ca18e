"""Agreeing on a step boundary, with no collective and no call from the training thread.

Each rank's control thread waits in `poll`. On a ballot it votes for the first boundary that its loop has not
reached, and its loop does not pass that one until it hears the decision: the highest vote, or a cancellation.
"""

import asyncio
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt_service.errors import CheckpointError, as_checkpoint_error, name_ranks
from ckpt_service.protocol import Limit, is_set_in_time, is_set_within
from ckpt_service.protocol.messages.commands import Command


@dataclass
class _Ballot:
    command: Command
    votes: dict[int, int] = field(default_factory=dict)
    decision: Command | None = None
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    results: dict[int, Any] = field(default_factory=dict)
    error: CheckpointError | None = None
    over: asyncio.Event = field(default_factory=asyncio.Event)

    def fail(self, error: CheckpointError) -> None:
        if not self.over.is_set():
            self.error = error
            self.decided.set()
            self.over.set()


class Ballots:
    """One is open at a time. Commands take effect in the order decided."""

    def __init__(self, world_size: int, limit_s: Limit) -> None:
        self._world_size = world_size
        self._limit_s = limit_s
        self._voting = asyncio.Lock()
        self._open: _Ballot | None = None
        self._opened = asyncio.Event()
        self._ballots: dict[str, _Ballot] = {}  # not yet acted on by all
        self._last_decided: _Ballot | None = None
        self._ended: CheckpointError | None = None

    async def carry_out(self, command: Command) -> Any:
        """Returns rank 0's result once all ranks have acted, or raises the first error."""
        ballot = _Ballot(command)
        try:
            async with self._voting:
                if self._ended:
                    raise as_checkpoint_error(self._ended)
                self._open = ballot
                self._ballots[command.ballot] = ballot
                self._opened.set()
                self._opened = asyncio.Event()
                if not await is_set_in_time(ballot.decided, self._limit_s):
                    silent = name_ranks(set(range(self._world_size)) - ballot.votes.keys())
                    ballot.fail(CheckpointError(f"{silent} did not answer within {self._limit_s():g} s"))
                self._open = None
                self._last_decided = ballot
            await ballot.over.wait()
        except asyncio.CancelledError:
            ballot.fail(CheckpointError("it was withdrawn"))
            if self._open is ballot:
                self._open = None
                self._last_decided = ballot
            raise
        finally:
            self._ballots.pop(command.ballot, None)
        if ballot.error:
            raise as_checkpoint_error(ballot.error)
        return ballot.results[0]

    async def poll(self, rank: int, timeout_s: float) -> str | None:
        """The ballot to vote in, as soon as there is one."""
        if self._open is None or rank in self._open.votes:
            await is_set_within(self._opened, timeout_s)
        if self._open and rank not in self._open.votes:
            return self._open.command.ballot
        return None

    async def vote(self, rank: int, name: str, boundary: int) -> Command | None:
        """The decision, or None if the ballot was cancelled. Asking again gives the same."""
        ballot = self._ballots.get(name) or self._last_decided
        if ballot is None or ballot.command.ballot != name:
            return None
        ballot.votes.setdefault(rank, boundary)
        if len(ballot.votes) == self._world_size and not ballot.decided.is_set():
            ballot.decision = replace(ballot.command, boundary=max(ballot.votes.values()))
            ballot.decided.set()
        await ballot.decided.wait()
        return ballot.decision

    def acted(self, rank: int, name: str, result: Any) -> None:
        if ballot := self._ballots.get(name):
            if isinstance(result, CheckpointError):
                ballot.fail(result)
            ballot.results[rank] = result
            if len(ballot.results) == self._world_size:
                ballot.over.set()

    def leave(self, rank: int, error: CheckpointError) -> None:
        """No command can be carried out from now on, but those that `rank` has acted on."""
        self._ended = self._ended or error
        for ballot in self._ballots.values():
            if rank not in ballot.results:
                ballot.fail(error)
