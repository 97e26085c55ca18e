"""When a step boundary saves.

Counting steps needs no agreement. Whatever depends on timing (the clock, catching up with a save that was put
off, giving up after failures) is the coordinator's to decide, and comes as an order at an agreed boundary.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ckpt_service.actors.pending import SaveJob
from ckpt_service.actors.recent_metrics import RecentMetrics
from ckpt_service.actors.saver import Saver
from ckpt_service.format.manifest import Kind
from ckpt_service.options import Schedule
from ckpt_service.protocol.messages import Action, SaveRequest

log = logging.getLogger("ckpt_service")


class Scheduler:
    def __init__(self, schedule: Schedule, saver: Saver, start: Callable[[SaveRequest], SaveJob]) -> None:
        self._schedule, self._saver, self._start = schedule, saver, start
        self._started: SaveJob | None = None  # at the boundary before
        self.metrics = RecentMetrics()
        self._is_owed = False
        self._at_boundary: SaveRequest | None = None
        self.restart(0)

    @property
    def quiet_steps(self) -> tuple[float, float]:
        """Boundaries from the first of these to before the second have nothing to do."""
        return (0, 0) if self._started or self._is_owed else (self._from, min(self._due, self._snapshot_due))

    def restart(self, step: int) -> None:
        """The state at `step` is saved or being saved, and nothing is owed."""
        self.forgive()
        self._from = step
        self._due = _next_multiple(step, self._schedule.every_steps)
        self._snapshot_due = _next_multiple(step, self._schedule.memory_every_steps)

    def forgive(self) -> None:
        """Call before an explicit save, which makes good one that was put off."""
        self._hear()
        self._started = self._at_boundary = None
        self._is_owed = False

    def at_boundary(self, step: int, metrics: Mapping[str, Any] | None, action: Action | None) -> None:
        self._hear()
        if step < self._from:
            # The loop keeps a count of its own, as it does after restoring one key from another run.
            self.restart(max(step - 1, 0))
        is_due = step >= self._due or (action is Action.TIMED and step > self._from)
        is_due |= self._is_owed and action in (Action.TIMED, Action.CATCH_UP)
        if not (is_due or self._is_owed or step >= self._snapshot_due):
            return
        request = SaveRequest(step, Kind(self._schedule.kind), True, self.metrics.merged_with(metrics))
        # A save with none ahead of it cannot be put off.
        may_be_owed = self._saver.is_busy if is_due else self._is_owed
        if is_due:
            self.restart(step)
            self._started = self._start(request)
        elif step >= self._snapshot_due:
            self._snapshot_due = _next_multiple(step, self._schedule.memory_every_steps)
            self._start(replace(request, durable=False))
        self._at_boundary = request if may_be_owed else None
        if may_be_owed:
            self._saver.hold()

    def make_good(self) -> None:
        """Call at the close: save the last boundary if its save is still put off."""
        self._hear()
        if self._is_owed and (request := self._at_boundary):
            if description := self._saver.held():
                self._saver.start(replace(request, scheduled=False), description)
            else:
                log.warning("the save of step %d was put off and never made: the state has changed", request.step)

    def _hear(self) -> None:
        job, self._started = self._started, None
        if job:
            with self._saver.held_up.running():
                job.joined.wait()
            self._is_owed = job.was_put_off
            if self._is_owed:
                self.metrics.put_back(job.request.metrics)


def _next_multiple(step: int, every: int | None) -> float:
    return (step // every + 1) * every if every else math.inf
