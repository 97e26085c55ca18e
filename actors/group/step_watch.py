"""Ending a call of `train` whose steps do not end: at the user's deadline, or when the coordinator has found a hang."""

import time
from concurrent.futures import Future
from contextlib import suppress

from ckpt_service.actors.group.workers import LostError, Workers
from ckpt_service.errors import CheckpointError
from ckpt_service.protocol import Peer
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.job import Caller
from ckpt_service.results import Hang

_ASK_EVERY_S = 1.0


class StepWatch:
    """Serves one such call. Up to `excuse_s` of a step may go to saves and restores without counting."""

    def __init__(
        self, workers: Workers, coordinator: Peer[Coordinator], step_timeout_s: float | None, excuse_s: float
    ) -> None:
        self._workers = workers
        self._coordinator = coordinator
        self._step_timeout_s = step_timeout_s
        self._excuse_s = excuse_s
        self._steps: list[int] | None = None
        self._stuck_s = 0.0
        self._excused_s = 0.0
        self._verdict: Future[Hang | None] | None = None
        self._asked_at = 0.0

    def check(self, gap_s: float) -> None:
        """Raise a LostError if the group is to be formed again. `gap_s` has passed since the last call."""
        self._check_deadline(gap_s)
        self._check_for_hang()

    def _check_deadline(self, gap_s: float) -> None:
        beats = [worker.beat for worker in self._workers.members if worker.beat]
        steps = [beat.step for beat in beats]
        limit_s = self._step_timeout_s
        if steps != self._steps:
            self._steps = steps
            self._stuck_s = 0.0
            self._excused_s = 0.0
        elif any(beat.is_checkpointing for beat in beats) and self._excused_s < self._excuse_s:
            self._excused_s += gap_s
        else:
            self._stuck_s += gap_s
            if limit_s and self._stuck_s > limit_s:
                raise LostError(f"step {min(steps) + 1} did not end within step_timeout_s={limit_s:g}")

    def _check_for_hang(self) -> None:
        """Tell the coordinator that steps are due, without waiting, and raise if it has answered with a hang to end."""
        workers = self._workers
        answer = self._verdict
        if answer and not answer.done():
            return
        if answer and not answer.exception() and (hang := answer.result()):
            workers.drop_hung(hang)
            raise LostError(hang.cause)
        if time.monotonic() > self._asked_at + _ASK_EVERY_S:
            self._asked_at = time.monotonic()
            caller = Caller(workers.generation, 0, len(workers.members))
            with suppress(CheckpointError):
                self._verdict = self._coordinator.send(Coordinator.on_training, caller)
