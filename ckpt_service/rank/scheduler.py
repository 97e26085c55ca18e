"""When a step boundary saves, and with which metrics.

Counting steps needs no agreement. Whatever depends on timing (the clock, making up a save that was deferred) is the
coordinator's to decide, and comes as a command at an agreed boundary.
"""

import copy
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Kind
from ckpt_service.options import Schedule, as_metrics
from ckpt_service.protocol.messages import Action, SaveRequest
from ckpt_service.rank.save import SaveJob, Saver

log = logging.getLogger("ckpt_service")


class RecentMetrics:
    """Holds the latest value of each metric that was given since the save before."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._has_warned = False

    def note(self, metrics: Mapping[str, Any] | None) -> None:
        """Keep the values as they are now. A tensor stays on its device, so that this waits for no kernel."""
        for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
            self._values[name] = value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)

    def merged_with(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        """Give the noted metrics and `metrics` as floats. A noted one that is no number is left out, with a warning."""
        given = as_metrics(metrics)
        earlier: dict[str, float] = {}
        for name in self._values.keys() - given.keys():
            try:
                earlier |= as_metrics({name: self._values[name]})
            except CheckpointError as error:
                if not self._has_warned:
                    log.warning("a metric is left out of the checkpoint: %s", error)
                self._has_warned = True
        return dict(sorted(earlier.items())) | given

    def put_back(self, metrics: Mapping[str, float]) -> None:
        """Keep the metrics of a save that was deferred for the next."""
        self._values = {**metrics, **self._values}

    def clear(self) -> None:
        self._values = {}


class Scheduler:
    def __init__(
        self, schedule: Schedule, saver: Saver, metrics: RecentMetrics, start: Callable[[SaveRequest], SaveJob]
    ) -> None:
        self._schedule, self._saver, self._metrics, self._start = schedule, saver, metrics, start
        self._started: SaveJob | None = None  # at the boundary before
        self._is_deferred = False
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
        self.check_deferred()
        if step < self._from:
            # The loop keeps a count of its own, as it does after restoring one key from another run.
            self.restart(max(step - 1, 0))
        is_due = step >= self._due or (action is Action.TIMED and step > self._from)
        is_due |= self._is_deferred and action in (Action.TIMED, Action.CATCH_UP)
        if not (is_due or self._is_deferred or step >= self._snapshot_due):
            return
        request = SaveRequest(step, Kind(self._schedule.kind), True, self._metrics.merged_with(metrics))
        # A save with none ahead of it cannot be deferred.
        may_be_deferred = self._saver.is_busy if is_due else self._is_deferred
        if is_due:
            self.restart(step)
            self._started = self._start(request)
        elif step >= self._snapshot_due:
            self._snapshot_due = _next_multiple(step, self._schedule.memory_every_steps)
            self._start(replace(request, durable=False))
        self._at_boundary = request if may_be_deferred else None
        if may_be_deferred:
            self._saver.hold()

    def check_deferred(self) -> None:
        """Learn whether the coordinator has deferred the save of the boundary before."""
        job, self._started = self._started, None
        if job:
            with self._saver.held_up.running():
                job.joined.wait()
            self._is_deferred = job.was_deferred
            if self._is_deferred:
                self._metrics.put_back(job.request.metrics)

    def cancel_deferred(self) -> None:
        """Drop a deferred save, since another is about to take its place."""
        self.check_deferred()
        self._at_boundary, self._is_deferred = None, False

    def save_deferred(self) -> None:
        """At the close, save the last boundary if a save is still deferred."""
        self.check_deferred()
        if self._is_deferred and (request := self._at_boundary):
            if description := self._saver.held():
                self._saver.start(replace(request, scheduled=False), description)
            else:
                log.warning("the save of step %d was deferred and never made: the state has changed", request.step)


def _next_multiple(step: int, every: int | None) -> float:
    return (step // every + 1) * every if every else math.inf
