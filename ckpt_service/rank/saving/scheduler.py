"""When a step boundary saves.

Counting steps needs no agreement. Whatever depends on timing (the clock, making up a save that was deferred) is the
coordinator's to decide, and comes as a command at an agreed boundary. Whether a save was spoiled or postponed is known
to all ranks by the next boundary.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

from ckpt_service.errors import CheckpointError, SpoiledError, UnshardableError
from ckpt_service.format import Kind, Origin
from ckpt_service.options import Schedule
from ckpt_service.protocol.messages.commands import Action, Command
from ckpt_service.protocol.messages.saving import SaveRequest
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.rank.saving.saver import Saver
from ckpt_service.rank.saving.states import Notice, SaveState

log = logging.getLogger("ckpt_service")


class _Owed(Enum):
    """Why a save that fell due has not been made."""

    FIRST = "the first"  # of a job that rolls back, which has nothing to go back to yet
    DEFERRED = "deferred"  # until storage is free
    SPOILED = "spoiled by a write outside optimizer.step"
    POSTPONED = "postponed for gradient accumulation"


class Scheduler:
    """A job that `is_unscheduled` makes only safety saves here, and those for a score."""

    def __init__(
        self,
        schedule: Schedule,
        saver: Saver,
        start: Callable[[SaveRequest], SaveJob],
        is_unscheduled: bool = False,
    ) -> None:
        self._schedule = schedule
        self._saver = saver
        self._start = start
        self._origin = Origin.SAFETY if is_unscheduled else Origin.ASKED
        self._kind = Kind(schedule.kind)
        self._started: SaveJob | None = None  # at the boundary before
        self._owed: _Owed | None = None
        self._at_boundary: SaveRequest | None = None
        self.restart(0)

    @property
    def quiet_steps(self) -> tuple[float, float]:
        """Boundaries from the first of these to before the second have nothing to do."""
        if self._started or self._owed:
            return 0, 0
        return self._from, min(self._due, self._snapshot_due, self._halfway)

    def restart(self, step: int) -> None:
        """Count from `step`, whose state is saved or being saved."""
        self.cancel_deferred()
        self._from = step
        self._due = _next_multiple(step, self._schedule.every_steps)
        self._halfway = (step + self._due) / 2
        self._snapshot_due = _next_multiple(step, self._schedule.memory_every_steps)

    def save_first(self) -> None:
        """Make a safety save at the next boundary."""
        self._owed = _Owed.FIRST

    def at_boundary(
        self, step: int, metrics: Mapping[str, Any] | None, command: Command | None, wins: bool = False
    ) -> None:
        """Start the save or the snapshot that is due, if one is. A step whose score `wins` is due."""
        if self._started and self._started.request.durable and step == self._from and not (command or wins):
            return
        self.check_deferred()
        self._saver.held = None
        if step < self._from:
            # The loop keeps a count of its own, as it does after restoring one key from another run.
            self.restart(max(step - 1, 0))
        if step >= self._halfway:
            # Steps may have become quicker than the upload's pace allowed for.
            self._halfway = math.inf
            self._saver.hurry_uploads()
        kind = self._kind
        if command and command.kind:
            kind = command.kind
        if self._origin is Origin.SAFETY:
            self._kind = kind
        is_due = wins or self._is_due(step, command)
        if not (is_due or self._owed or step >= self._snapshot_due):
            return
        origin = Origin.ASKED if wins else self._origin
        is_first = (
            self._owed is _Owed.FIRST or kind is not self._kind
        )  # which is made again as a local save, if need be
        if is_first and not wins and step < self._due:
            origin = Origin.SAFETY
        request = SaveRequest(
            step,
            kind,
            scheduled=True,
            metrics=self._saver.metrics.merged_with(step, metrics),
            overlap=self._owed is not _Owed.SPOILED,
            origin=origin,
            wins=wins,
            is_accumulating=self._saver.is_accumulating(step),
        )
        if is_due:
            self.restart(step)
            self._begin(request)
        elif step >= self._snapshot_due:
            self._snapshot_due = _next_multiple(step, self._schedule.memory_every_steps)
            self._begin(replace(request, durable=False))
        self._at_boundary = request
        if self._owed:
            self._saver.hold()

    def check_deferred(self) -> None:
        """Learn whether the save of the boundary before was deferred or postponed, or a write has spoiled it."""
        job = self._started
        self._started = None
        if job is None:
            return
        with self._saver.blocked_time.running():
            job.wait_past(SaveState.JOINING)
            is_spoiled = self._is_spoiled(job)
        is_postponed = job.state is SaveState.POSTPONED
        if not job.request.durable:
            if is_postponed:
                self._snapshot_due = job.request.step
        elif is_postponed:
            self._owed = _Owed.POSTPONED
        elif is_spoiled:
            self._owed = _Owed.SPOILED
        elif job.skips_storage:
            self._owed = _Owed.DEFERRED

    def cancel_deferred(self) -> None:
        """Drop a save that is owed, since another is about to take its place."""
        self.check_deferred()
        self._at_boundary = None
        self._owed = None

    def save_deferred(self) -> CheckpointError | None:
        """At the close, save the last boundary if a save is still owed, and the state is as it was.

        Returns the failure to raise, if there is one.
        """
        self.check_deferred()
        owed = self._owed
        request = self._at_boundary
        self._owed = None
        if not (owed and request):
            return None
        is_postponed = owed is _Owed.POSTPONED
        if not is_postponed and (boundary := self._saver.held):
            job = self._saver.start(replace(request, scheduled=False, overlap=False), boundary)
            job.wait()
            is_postponed = job.state is SaveState.POSTPONED
            if not (is_postponed or isinstance(job.error, SpoiledError)):
                if job.error is None:
                    job.notice = Notice.OWED  # in case it has diverged
                return job.error
        why = "the state has changed"
        if is_postponed:
            why = "the loop has ended before its next optimizer step"
        failure = SpoiledError(f"the save of step {request.step} was {owed.value} and never made: {why}")
        if owed is _Owed.SPOILED:
            return failure
        log.warning("%s", failure)
        return None

    def _is_spoiled(self, job: SaveJob) -> bool:
        """Say whether a write has spoiled a save that has joined. If one yet may, wait for its copy."""
        if job.request.is_retried_if_spoiled and not job.skips_storage:
            self._saver.fence()
            job.await_check()
        return job.changed_tensors is not None

    def _is_due(self, step: int, command: Command | None) -> bool:
        if step >= self._due or self._owed in (_Owed.FIRST, _Owed.SPOILED, _Owed.POSTPONED):
            return True
        if command is None:
            return False
        if self._owed:
            return command.action in (Action.TIMED, Action.CATCH_UP)
        return command.action is Action.TIMED and step > self._from

    def _begin(self, request: SaveRequest) -> None:
        try:
            self._started = self._start(request)
        except UnshardableError:
            if request.origin is not Origin.SAFETY:  # which the coordinator asks for again, as a local save
                raise


def _next_multiple(step: int, every: int | None) -> float:
    if not every:
        return math.inf
    return (step // every + 1) * every
