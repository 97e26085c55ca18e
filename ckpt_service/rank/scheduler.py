"""When a step boundary saves.

Counting steps needs no agreement. Whatever depends on timing (the clock, making up a save that was deferred) is the
coordinator's to decide, and comes as a command at an agreed boundary. Whether a save was spoiled is known to all ranks
by the next boundary.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ckpt_service.errors import CheckpointError, SpoiledError
from ckpt_service.format import Kind
from ckpt_service.options import Schedule
from ckpt_service.protocol.messages import Action, SaveRequest
from ckpt_service.rank.metrics import RecentMetrics
from ckpt_service.rank.save import Saver
from ckpt_service.rank.save_job import SaveJob

log = logging.getLogger("ckpt_service")


class Scheduler:
    def __init__(
        self, schedule: Schedule, saver: Saver, metrics: RecentMetrics, start: Callable[[SaveRequest], SaveJob]
    ) -> None:
        self._schedule, self._saver, self._metrics, self._start = schedule, saver, metrics, start
        self._started: SaveJob | None = None  # at the boundary before
        self._is_deferred = self._is_spoiled = False
        self._at_boundary: SaveRequest | None = None
        self.restart(0)

    @property
    def quiet_steps(self) -> tuple[float, float]:
        """Boundaries from the first of these to before the second have nothing to do."""
        return (0, 0) if self._started or self._is_deferred else (self._from, min(self._due, self._snapshot_due))

    def restart(self, step: int) -> None:
        """Count from `step`, whose state is saved or being saved."""
        self.cancel_deferred()
        self._from = step
        self._due = _next_multiple(step, self._schedule.every_steps)
        self._snapshot_due = _next_multiple(step, self._schedule.memory_every_steps)

    def at_boundary(self, step: int, metrics: Mapping[str, Any] | None, action: Action | None) -> None:
        """Start the save or the snapshot that is due, if one is."""
        if self._started and step == self._from and action is None:
            return
        self.check_deferred()
        self._saver.held = None
        if step < self._from:
            # The loop keeps a count of its own, as it does after restoring one key from another run.
            self.restart(max(step - 1, 0))
        is_due = self._is_spoiled or step >= self._due or (action is Action.TIMED and step > self._from)
        is_due |= self._is_deferred and action in (Action.TIMED, Action.CATCH_UP)
        if not (is_due or self._is_deferred or step >= self._snapshot_due):
            return
        kind, noted = Kind(self._schedule.kind), self._metrics.merged_with(metrics)
        request = SaveRequest(step, kind, True, noted, overlap=not self._is_spoiled)
        if is_due:
            self.restart(step)
            self._started = self._start(request)
        elif step >= self._snapshot_due:
            self._snapshot_due = _next_multiple(step, self._schedule.memory_every_steps)
            self._start(replace(request, durable=False))
        self._at_boundary = request
        if self._is_deferred:
            self._saver.hold()

    def check_deferred(self) -> None:
        """Learn whether the coordinator has deferred the save of the boundary before, or a write has spoiled it."""
        job, self._started = self._started, None
        if job:
            with self._saver.held_up.running():
                job.joined.wait()
                if job.request.can_be_made_up and not job.was_deferred:
                    self._saver.fence()
                    job.await_check()
            self._is_deferred, self._is_spoiled = job.was_deferred, job.spoiled is not None
            if self._is_deferred:
                self._metrics.put_back(job.request.metrics)

    def cancel_deferred(self) -> None:
        """Drop a deferred save, since another is about to take its place."""
        self.check_deferred()
        self._at_boundary, self._is_deferred, self._is_spoiled = None, False, False

    def save_deferred(self) -> CheckpointError | None:
        """At the close, save the last boundary if a save is still deferred or spoiled, and the state is as it was.

        Returns the failure to raise, if there is one.
        """
        self.check_deferred()
        if not (self._is_deferred and (request := self._at_boundary)):
            return None
        failure: CheckpointError | None = SpoiledError("the optimizer has stepped")
        if boundary := self._saver.held:
            job = self._saver.start(replace(request, scheduled=False, overlap=False), boundary)
            job.wait()
            failure = job.error
        if isinstance(failure, SpoiledError):
            what = "spoiled by a write outside optimizer.step" if self._is_spoiled else "deferred"
            failure = SpoiledError(f"the save of step {request.step} was {what} and never made: the state has changed")
            if not self._is_spoiled:
                log.warning("%s", failure)
                return None
        return failure


def _next_multiple(step: int, every: int | None) -> float:
    return (step // every + 1) * every if every else math.inf
