"""Telling Tune of each commit, and starting a trial from where Tune says.

Tune may stop, pause or clone a trial at any report. So no save is under way during one.
"""

import logging
import tempfile
from numbers import Real
from pathlib import Path

from ray.tune import Checkpoint
from ray.tune.utils import flatten_dict

from ckpt_service.actors.ray_train import cloning, hyperparameters
from ckpt_service.actors.ray_train.cloning import Given
from ckpt_service.actors.runtime.tune_session import Metrics, TuneSession
from ckpt_service.errors import CheckpointError
from ckpt_service.format import Position
from ckpt_service.rank.handle import RankHandle
from ckpt_service.rank.hooks import Hooks, OwnSave
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.source import Source
from ckpt_service.state import random_states
from ckpt_service.state.entries import State
from ckpt_service.storage.run import Run, pointers, position_of

log = logging.getLogger("ckpt_service")


class TuneReporter(Hooks):
    """Makes a result of each checkpoint that has metrics, until the loop calls `tune.report` itself.

    From then on the results are the loop's alone, since Tune fails on one that lacks the metric which it ranks by. The
    newest checkpoint then goes with the loop's next result.
    """

    _rank: RankHandle
    _run: Run
    _epoch: int

    def __init__(self, session: TuneSession, state: State, given: Given | None) -> None:
        self._session = session
        self._state = state
        self._given = given
        self._source: Source | None = None
        # A second Checkpointer of the trial finds them as training has left them.
        self._hyperparameters = session.first("hyperparameters", hyperparameters.read(state))
        self._seen = Position(0, 0)
        self._unreported: list[CheckpointInfo] = []
        self._loop_metrics: Metrics | None = None  # the numbers in the loop's last result, if it has made one
        if given:
            self._loop_metrics = given.loop_metrics
        self._is_starting = True
        self._is_closed = False

    def start(self, rank: RankHandle) -> None:
        """Decide what `restore` takes, and report the checkpoints that Tune has missed."""
        settings = rank.settings
        given = self._given
        self._rank = rank
        self._run = Run(settings.location.open(settings.timeout_s))
        self._epoch = self._run.newest_epoch()
        self._session.intercept(self._on_loops_report, self._on_return)
        if given and cloning.must_take(given, self._run, self._hyperparameters):
            self._source = Source(given.url, hyperparameters="saved")  # `on_restore` gives it its own
            self._seen = Position(self._epoch, 0)
        else:
            self._seen = cloning.last_known(given, self._run)
            rank.announce_commits()
        self._is_starting = False
        if given:  # or else nothing tells yet whether the loop makes its own results
            self._make_results()

    # Restoring

    def source(self) -> Source | None:
        return self._source

    def on_restore(self, restored: Restored, own: OwnSave | None) -> None:
        given = self._given
        self._source = None
        if given is None:
            return
        given.release()
        changed = hyperparameters.differing(self._hyperparameters, given.hyperparameters)
        if changed and restored.source == given.url:
            hyperparameters.reapply(self._state, self._hyperparameters, given.hyperparameters)
            log.info("this trial goes on from %s, with its own %s", given.url, ", ".join(changed))

    # Reporting

    def on_commit(self, checkpoint: CheckpointInfo) -> None:
        position = position_of(checkpoint.path)
        if position <= self._seen:
            return
        self._seen = position
        if not self._is_a_result(checkpoint):
            self._pass_over()
        self._unreported.append(checkpoint)
        if not self._is_starting:
            self._make_results()

    def before_save(self) -> None:
        """Keep a trial from running further ahead of its scheduler, and the save from being deferred."""
        if self._loop_metrics is None:
            self._rank.announce_recent()

    def before_close(self) -> None:
        self._rank.announce_recent()
        self._make_results()
        self._retain()

    def after_close(self) -> None:
        self._is_closed = True
        if self._given:
            self._given.release()

    def _is_a_result(self, checkpoint: CheckpointInfo) -> bool:
        return self._loop_metrics is None and bool(checkpoint.metrics)

    def _make_results(self) -> None:
        while self._unreported and self._is_a_result(self._unreported[-1]):
            checkpoint = self._unreported.pop(0)
            if checkpoint.metrics:
                self._report({"step": checkpoint.step, **checkpoint.metrics}, checkpoint)

    def _pass_over(self) -> None:
        """Release the checkpoints that Tune will never be given, since a newer one takes their place."""
        while self._unreported:
            if attempt := self._run.attempt_at(self._unreported.pop().path):
                pointers.remove(self._run, attempt)

    def _on_loops_report(self, metrics: Metrics, theirs: Checkpoint | None) -> None:
        if theirs is not None:
            raise CheckpointError(
                "this trial's checkpoints are its Checkpointer's, so give tune.report only metrics. Put what else "
                "must be saved in the state"
            )
        flat = flatten_dict(metrics).items()
        self._loop_metrics = {name: value for name, value in flat if _is_number(value)}
        self._rank.announce_recent()
        if checkpoint := self._take_newest():
            metrics = {**metrics, "checkpoint_step": checkpoint.step}
        self._report(metrics, checkpoint)

    def _on_return(self) -> None:
        """Close a Checkpointer that was left open, and give Tune a last checkpoint that no result has followed."""
        self._rank.close()
        if checkpoint := self._take_newest():
            steps = {"step": checkpoint.step, "checkpoint_step": checkpoint.step}
            self._report((self._loop_metrics or {}) | steps | checkpoint.metrics, checkpoint)

    def _take_newest(self) -> CheckpointInfo | None:
        newest = next(reversed(self._unreported), None)
        self._unreported = []
        return newest

    def _report(self, metrics: Metrics, checkpoint: CheckpointInfo | None) -> None:
        try:
            if checkpoint is None:
                self._session.report(metrics, None)
                return
            with random_states.preserved(), tempfile.TemporaryDirectory() as folder:
                Path(folder, pointers.POINTER).write_bytes(self._pointer_to(checkpoint))
                self._session.report(metrics, Checkpoint(folder))
        except SystemExit:
            self.is_dismissed = True
            try:
                self._retain()
            finally:
                self._rank.close(failing=True)  # which makes no more saves, and so no more reports
            raise

    def _pointer_to(self, checkpoint: CheckpointInfo) -> bytes:
        loop_metrics = None
        if self._loop_metrics is not None:
            loop_metrics = {str(name): float(value) for name, value in self._loop_metrics.items()}
        return pointers.encode(checkpoint.path, hyperparameters=self._hyperparameters, loop_metrics=loop_metrics)

    def _retain(self) -> None:
        """Delete what Tune has dropped at the last report. With `reuse_actors`, the trial may be running elsewhere."""
        if not self._is_closed and self._run.newest_epoch() == self._epoch:
            self._rank.retain()


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
