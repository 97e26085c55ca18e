"""When a step boundary saves.

Whatever depends on timing (putting a save off, catching up, giving up after failures) is decided by the
coordinator and read at the next boundary, so that every rank acts at the same one and none waits for a call.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import ray

from ckpt_service.actors.pending import SaveJob
from ckpt_service.actors.saver import Saver
from ckpt_service.actors.session import Session
from ckpt_service.format.manifest import Kind
from ckpt_service.options import Schedule, as_metrics
from ckpt_service.protocol.messages import SaveRequest

log = logging.getLogger("ckpt_service")


class Scheduler:
    def __init__(
        self,
        schedule: Schedule,
        session: Session,
        saver: Saver,
        start: Callable[[SaveRequest], SaveJob],
    ) -> None:
        self._schedule, self._session, self._saver, self._start = schedule, session, saver, start
        self._started: SaveJob | None = None  # at the boundary before
        self._question: ray.ObjectRef | None = None
        self._questions = 0
        self._is_owed = False
        self._is_last_chance = False  # the save under way is the last that may fail
        self._at_boundary: SaveRequest | None = None
        self.restart(0)

    @property
    def quiet_steps(self) -> tuple[float, float]:
        """Boundaries from the first of these to before the second have nothing to do."""
        return (0, 0) if self._started or self._question else (self._from, self._due)

    def restart(self, step: int) -> None:
        """The state is now at `step`, and nothing is owed."""
        self.forgive()
        every = self._schedule.every_steps
        self._from = step if every else 0
        self._due = (step // every + 1) * every if every else math.inf

    def forgive(self) -> None:
        """Call before an explicit save, which makes good one that was put off."""
        if self._question:
            self._session.coordinator.result(self._question)
        self._started = self._question = self._at_boundary = None
        self._is_owed = self._is_last_chance = False

    def at_boundary(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        has_caught_up = self._hear()
        if step < self._from:
            # The loop keeps a count of its own, as it does after restoring one key from another run.
            self.restart(max(step - 1, 0))
        is_due = step >= self._due or (self._is_owed and has_caught_up)
        if not (is_due or self._is_owed or self._is_last_chance):
            return
        request = SaveRequest(step, Kind(self._schedule.kind), True, as_metrics(metrics))
        was_busy = self._saver.is_busy
        if is_due:
            self.restart(step)
            self._started = self._start(request)
        else:
            self._questions += 1
            self._question = self._session.coordinator.send("may_catch_up", self._questions)
        # A save with none ahead of it cannot be put off.
        self._at_boundary = request if was_busy or not is_due else None
        if self._at_boundary:
            self._saver.hold()

    def make_good(self) -> None:
        """Call at the close: save the last boundary if its save is still put off."""
        if self._started:
            self._started.joined.wait()
        request = self._at_boundary
        if request and (self._started.was_put_off if self._started else self._is_owed):
            if description := self._saver.held():
                self._saver.start(replace(request, scheduled=False), description)
            else:
                log.warning("the save of step %d was put off and never made: the state has changed", request.step)

    def _hear(self) -> bool:
        """Read what was decided since the boundary before. Returns whether all saves have ended."""
        saver, limit = self._saver, self._schedule.max_failures
        job, question = self._started, self._question
        self._started = self._question = None
        if job:
            job.joined.wait()
            self._is_owed = job.was_put_off
            if not job.was_put_off:
                saver.settle(before=job if job.ticket else None)
                saver.raise_if_failing(limit)
            self._is_last_chance = not job.was_put_off and saver.failures_in_row == limit - 1
        has_caught_up = question is not None and self._session.coordinator.result(question)
        if has_caught_up:
            self._is_last_chance = False
            saver.settle()
            saver.raise_if_failing(limit)
        return has_caught_up
