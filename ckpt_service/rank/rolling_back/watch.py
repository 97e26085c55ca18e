"""Noticing that a job should go back. It is the coordinator that then has all ranks do so, at one boundary."""

from collections.abc import Mapping
from typing import Any

from ckpt_service.errors import CheckpointError, DivergedError
from ckpt_service.format.manifest import Baseline
from ckpt_service.protocol.messages.commands import Trouble
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.rolling_back.readings import Readings
from ckpt_service.rank.rolling_back.spikes import SpikeJudge
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.rank.saving.states import SaveState

# The check for a dict takes a tenth of the time.
_MAPPINGS = dict, Mapping


class TroubleWatch:
    """Is used on the training thread. Any thread may read `trouble` and `has_metric`, which go out with the progress.

    In a job with no `rollback` it never finds any.
    """

    trouble: Trouble | None
    _told: Trouble | None
    _save: SaveJob | None  # that it has yet to look at
    _read_step: int | None
    _judge: SpikeJudge | None

    def __init__(self, session: Session) -> None:
        self._rollback = session.settings.rollback
        self._is_first = session.rank == 0
        self.metric = ""
        if self._rollback and self._rollback.metric:
            self.metric = self._rollback.metric
        self._readings = Readings(self.metric)
        self._stretch = session.caller.generation, 0
        self.has_metric = False
        self._start_from(None, None)

    @property
    def is_idle(self) -> bool:
        """Whether the next boundary has no save to look at."""
        return self._save is None

    @property
    def baseline(self) -> Baseline | None:
        if self._judge is None:
            return None
        return self._judge.baseline

    def is_current(self, trouble: Trouble) -> bool:
        """Say whether no restore has come since. All ranks say the same."""
        return trouble.stretch == self._stretch

    def read(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Judge the `metric`, if that is among these. Returns whether it has just been found to spike."""
        judge = self._judge
        if not judge or self.trouble or step == self._read_step:
            return False
        if not isinstance(metrics, _MAPPINGS) or self.metric not in metrics:
            return False
        self._read_step = step
        self.has_metric = True
        for at, value in self._readings.add(step, metrics[self.metric]):
            if judge.is_spike(at, value):
                self._note(at, _spike(judge.baseline, value))
                return True
        return False

    def on_save(self, job: SaveJob) -> None:
        """All ranks learn whether a save has diverged, so it is enough that one looks."""
        if self._rollback and self._is_first:
            self._save = self._save or job

    def has_news(self, step: int) -> bool:
        """Say, on rank 0 and once, that there is trouble. Another rank's waits for its control thread."""
        self._look_at_save(step)
        is_new = self._is_first and self.trouble is not self._told
        self._told = self.trouble
        return is_new

    def _look_at_save(self, step: int) -> None:
        """Learn whether the save of an earlier step has diverged. The optimizer has waited for its join by now."""
        job = self._save
        if job is None or (job.request.step == step and not job.is_past(SaveState.JOINING)):
            return
        self._save = None
        self._look_at(job)

    def _look_at(self, job: SaveJob) -> None:
        job.wait_past(SaveState.JOINING)
        error = job.divergence or job.error
        if isinstance(error, DivergedError) and not self.trouble:
            self._note(job.request.step, str(error))

    def at_last_step(self, last: SaveJob | None) -> Trouble | None:
        """Give the trouble that a job is in, once its `last` save has ended, for a driver to act on."""
        if last:
            self._look_at(last)
        return self.trouble

    def on_restore(self, step: int, baseline: Baseline | None) -> None:
        generation, restores = self._stretch
        self._stretch = generation, restores + 1
        self._start_from(step, baseline)

    def unmended(self) -> CheckpointError | None:
        """Give the error of a job that ends before it has gone back."""
        if not (self.trouble and self._is_first):
            return None
        return CheckpointError(f"the loop has ended before it could go back, though {self.trouble.cause}")

    def _start_from(self, step: int | None, baseline: Baseline | None) -> None:
        self.trouble = None
        self._told = None
        self._save = None
        self._read_step = step
        self._readings.clear()
        self._judge = None
        if self._rollback and self.metric:
            self._judge = SpikeJudge(self._rollback, baseline)

    def _note(self, step: int, cause: str) -> None:
        last_step = None
        if self.has_metric and (baseline := self.baseline):  # or else it is as old as the last restore
            last_step = baseline.last_step_before_rise
        self.trouble = Trouble(self._stretch, int(step), last_step, cause)


def _spike(baseline: Baseline, value: float) -> str:
    return f"{baseline.metric} has spiked after step {baseline.calm_step}, from {baseline.level:.4g} to {value:.4g}"
