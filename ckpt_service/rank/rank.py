"""One rank of a job: what happens at a step boundary, and the hooks by which launchers and frameworks join in."""

import itertools
import logging
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any, Self

from ckpt_service.errors import CheckpointError, DivergedError, ServiceError, as_checkpoint_error
from ckpt_service.format import Kind, Saved
from ckpt_service.options import Schedule, Source, SourceLike, as_source, chosen_step, state_keys, whole_number
from ckpt_service.protocol import Settings, Transport
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages import Action, Command, RankProgress, RestoreRequest, SaveRequest, StretchStart
from ckpt_service.rank.connections.mailbox import Group
from ckpt_service.rank.connections.rendezvous import open_session
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.connections.together import call_together
from ckpt_service.rank.control import signals
from ckpt_service.rank.control.exits import ExitWatch, is_failure, uncaught
from ckpt_service.rank.control.lingering import should_linger
from ckpt_service.rank.control.voter import Boundaries, Voter
from ckpt_service.rank.restoring.restorer import Restorer
from ckpt_service.rank.saving.cost import SaveCost
from ckpt_service.rank.saving.metrics import RecentMetrics
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.rank.saving.saver import Saver
from ckpt_service.rank.saving.scheduler import Scheduler
from ckpt_service.rank.saving.scores import Scores
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.state import entries, random_states
from ckpt_service.state.containers import Members
from ckpt_service.storage.stores import Location

log = logging.getLogger("ckpt_service")

Metrics = Mapping[str, Any] | None

# At how many of its first steps a job looks for state that cannot be saved. The first may come before training.
_CHECKS = 2


class Hooks:
    """What a plug-in is told. Each is called on the training thread of every rank, at the same point of the loop."""

    def on_commit(self, checkpoint: CheckpointInfo) -> None:
        """Act on a commit, in the order saved. It needs `Settings.announces_commits`."""

    def planning(self, saved: Saved, rank: int, undo: ExitStack) -> AbstractContextManager[None]:
        """Fit the state to a checkpoint while all of it is planned for. `undo` runs unless that one is then written."""
        return nullcontext()

    def on_restore(self, restored: Restored) -> None:
        """Act on a restore, whether the loop or an operator asked for it."""

    def on_pause(self) -> None:
        """Leave the loop, since the job's driver is about to change the group."""

    def before_close(self) -> None:
        """Do what is left while the services still run. A job that is failing skips this."""

    def after_close(self) -> None:
        """Undo what the plug-in has changed in its framework, however the job has ended."""


class Rank:
    """Does the work of a `Checkpointer`, on a session that is open."""

    def __init__(
        self, session: Session, state: entries.State, init_from: SourceLike | None = None, hooks: Hooks | None = None
    ) -> None:
        self.session = session
        self.hooks = hooks or Hooks()
        self._init_from = self._locate(init_from)
        self._boundaries = Boundaries()
        self._metrics = RecentMetrics()
        self.saver = Saver(session, state, self._boundaries)
        self._cost = None
        if session.settings.schedule.overhead:
            self._cost = SaveCost()
        self.restorer = Restorer(session, state, self.saver.catalog)
        is_unscheduled = session.settings.safety_s is not None
        self._scheduler = Scheduler(session.settings.schedule, self.saver, self._metrics, self._start, is_unscheduled)
        self._scores = Scores(session, self._boundaries)
        self._requested: list[tuple[Command, SaveJob]] = []  # at the boundary before. They may have been postponed.
        self._last_failure: CheckpointError | None = None  # found as the program ended
        self._must_restore = session.joined.has_checkpoints
        self.should_stop = session.joined.is_stopped
        self._is_closed = False
        self._has_saved = False
        self._step = 0
        self._serials = itertools.count()
        self._saved_at = 0.0  # for a loop that marks no boundaries
        # Steps that are taken before a restore that is owed are not the run's.
        self._since = None
        if not self._must_restore:
            self._since = StretchStart(time.time(), 0, 0.0)
        self._old_count: tuple[int, int] | None = None  # after a remote restore: the step before it, and the stride
        self._checks_left = 0
        if not session.settings.read_only:
            self._checks_left = _CHECKS
        self._refresh()
        self._control = None
        if not session.settings.read_only:
            self._control = Voter(session, self._boundaries, self.progress)
        self.saver.warm()
        self.saver.note_start()
        self._exit_watch = ExitWatch(self._close_at_exit, self._finish_at_exit)

    @classmethod
    def join(
        cls,
        transport: Transport,
        settings: Settings,
        state: entries.State,
        init_from: SourceLike | None,
        group: Group = None,
    ) -> Self:
        """Start a job together with the other ranks of a process group."""
        Members(state)  # refuses what is no state
        if init_from is not None:
            settings.location.beside((init_from := as_source(init_from)).path)  # raises before anything is started
        with random_states.preserved():
            rank = cls(open_session(transport, settings, group), state, init_from)
        signals.watch(rank, settings.signals, settings.signal_timeout_s, transport.is_own_handler)
        return rank

    @property
    def is_saving(self) -> bool:
        return self._is_closed or self.saver.blocked_time.is_running

    @property
    def is_stranded(self) -> bool:
        return bool(self._control and self._control.has_lost_a_rank) and not self.should_stop

    @property
    def step_s(self) -> float:
        """How long the last step took, or the last window of gradient accumulation."""
        return max(self._boundaries.step_s, self.saver.update_s)

    @property
    def has_only_stepped(self) -> bool:
        """Whether it has trained with no schedule, and made no save."""
        settings = self.session.settings
        has_stepped = self._boundaries.arrived_at > 0
        return (
            has_stepped
            and settings.schedule == Schedule()
            and not (settings.read_only or self._has_saved or self._is_closed)
        )

    def request_stop(self) -> None:
        if self._control is None:
            self.should_stop = True
        elif not (self._is_closed or self.should_stop):
            self._control.request_stop(signals.received(self))

    def step(self, step: int, metrics: Metrics) -> int:
        has_score = metrics is not None and self._scores.is_offered(metrics)
        has_command = self._boundaries.arrive()
        if self._cost:
            self._cost.on_boundary(self._boundaries.step_s, self.saver.blocked_time.total_s, self.saver.is_uploading)
        if metrics is not None:
            self._metrics.note(step, metrics)
        if not (has_command or has_score) and type(step) is int and self._quiet_from <= step < self._quiet_until:
            self._step = step
            return step
        if self.should_stop and signals.received(self):
            self.close(failing=True)  # the loop ignores should_stop, and the signal must end it all the same
        step = self._checked(step)
        stride = step - self._step
        self._step = step
        try:
            with self.saver.blocked_time.running():
                command = None
                if has_command:
                    command = self._boundaries.command(self.session.patience.stall_s())
                if command and self._is_confirmed(command):
                    command = command
                else:
                    command = None
            if command and command.action is Action.RESTORE:
                self._restore_on_command(command, max(stride, 1))
            else:
                self._save_if_due(command, step, metrics, has_score)
            if self._checks_left:
                self._check_state()
        finally:
            self._refresh()
        return self._step

    def save(self, step: int, kind: str, metrics: Metrics, durable: bool = True, is_periodic: bool = False) -> SaveJob:
        """Start a save. One that is not `durable` is only a snapshot. A framework's own schedule `is_periodic`."""
        step = self._checked(step)
        parsed = Kind.parse(kind)
        if durable:
            self._scheduler.cancel_deferred()
        merged = self._metrics.merged_with(step, metrics)
        request = SaveRequest(step, parsed, False, merged, durable, is_periodic=is_periodic)
        self._step = step
        self._saved_at = time.time()
        self._refresh()
        self.saver.raise_unheard_failures()
        return self._start(request)

    def save_to(self, location: Location, overwrite: bool) -> SaveJob:
        """Start a save that takes over another run, in place of this job's own."""
        self._check_open()
        self.saver.forget_failures()
        return self.saver.start(SaveRequest(0, Kind.SHARDED, location=location, overwrite=overwrite))

    def restore(
        self, source: SourceLike | None, step: int | str | None, only: Iterable[str] | None, strict: bool
    ) -> Restored:
        return self._restore(
            RestoreRequest(self._locate(source), self._init_from, chosen_step(step), state_keys(only), bool(strict))
        )

    def recover(self) -> Restored:
        """Restore the newest state of a supervised job that has regrouped."""
        return self._restore(RestoreRequest(init_from=self._init_from, recovering=True))

    def progress(self) -> RankProgress:
        since = self._since
        step = self._step
        at = max(self._boundaries.arrived_at, self._saved_at)
        cost_s = self._cost.seconds if self._cost else None
        lost_s = self.saver.blocked_time.total_s
        if since is not self._since:
            since = None
        return RankProgress(next(self._serials), step, lost_s, cost_s, at, since, self._scores.unscored)

    def close(self, failing: bool = False) -> None:
        """Wait for pending saves. Unless the job is `failing`, make a deferred one, and raise an unheard failure."""
        self._close_once(failing, raises=not failing)

    def _close_once(self, failing: bool, raises: bool) -> None:
        if not self._is_closed:
            try:
                if (error := self._close(failing)) and raises:
                    raise as_checkpoint_error(error)
            finally:
                self.hooks.after_close()
                signals.release(self)

    def _close(self, failing: bool) -> CheckpointError | None:
        self._is_closed = True
        self._refresh()
        self._exit_watch.cancel()
        cause = None
        if failing:
            cause = sys.exception() or uncaught() or self._last_failure
        try:
            with self.session.abandoned_on_interrupt():
                error = self._finish_saves(failing)
        except (Exception, SystemExit) as raised:
            self._leave(failing, cause or raised)
            raise
        self._leave(failing, cause if failing else error)
        if self.session.rank == 0:
            self._log_ending()
        return error

    def _finish_saves(self, failing: bool) -> CheckpointError | None:
        error = None
        try:
            if not failing:
                error = self._scheduler.save_deferred()
                self.hooks.before_close()
        finally:
            error = self.saver.close() or error
        return error

    def _leave(self, failing: bool, cause: BaseException | None) -> None:
        with self.session.abandoned_on_interrupt():
            self._tell_progress()
            self.session.poison()
            if self._control:
                self._control.join()
            is_asked = bool(signals.received(self) or (self._control and self._control.wants_stop))
            # A program may close the job in a `finally`.
            error = cause or sys.exception()
            linger = should_linger(self.session, error, self.saver.last, self.should_stop or is_asked, not failing)
        self.session.close(failing, cause if is_failure(cause) else None, linger)

    def _log_ending(self) -> None:
        if any(job.is_postponed for _, job in self._requested):
            log.warning("the save that was asked for was never made: the loop has ended before its next optimizer step")
        if signals.received(self) and (last := self.saver.last) and last.info and last.is_good:
            log.warning("the job ends on a signal, and its last checkpoint is that of step %d", last.info.step)

    def _save_if_due(self, command: Command | None, step: int, metrics: Metrics, has_score: bool) -> None:
        requests = [earlier for earlier, job in self._requested if self._is_postponed(job)]
        self._requested = []
        if command and command.action in (Action.SAVE, Action.STOP):
            requests.append(command)
        for request in requests:
            self._save_on_command(request, step, metrics)
        if command and command not in requests:
            self._obey(command)
        if requests:
            return
        with self.saver.blocked_time.running():
            wins = has_score and metrics is not None and self._scores.wins(step, metrics)
        self._scheduler.at_boundary(step, metrics, command, wins)

    def _start(self, request: SaveRequest) -> SaveJob:
        if self.session.settings.read_only:
            raise CheckpointError("this Checkpointer is read_only, and cannot save")
        if self._must_restore:
            raise self._unrestored()
        job = self.saver.start(replace(request, progress=self.progress()))
        if request.durable and not request.is_accumulating:
            self._has_saved = True
            if self._cost:
                self._cost.on_save()
        return job

    def _unrestored(self) -> CheckpointError:
        return CheckpointError(
            f"{self.session.settings.location.url} already has checkpoints, and this job has not restored from it. "
            "Call restore() first, or give a new run a new URL"
        )

    def _restore(self, request: RestoreRequest) -> Restored:
        self._check_open()
        self._scheduler.check_deferred()
        self.saver.settle()
        self.saver.forget_last()
        self._tell_progress()
        since = self._since
        self._since = None
        began = time.time()
        step = self._step
        try:
            with self.saver.blocked_time.running(counted=False), self.saver.not_warming():
                restored = self.restorer.restore(request, self.hooks.planning)
            self._must_restore, since = False, since or StretchStart(time.time(), step, self.saver.blocked_time.total_s)
            if restored.source is not None:
                self._scheduler.restart(restored.step)
                self._metrics.clear()
                self.saver.recent.forget_divergence()
                self.saver.note_start()
                self._step = restored.step
                self._old_count = None
                # Those keys undo no training.
                if request.source and request.only:
                    step = step
                else:
                    step = restored.step
                since = StretchStart(
                    time.time(), step, self.saver.blocked_time.total_s, time.time() - began, restored.tier
                )
        finally:
            self._since = since
            self._refresh()
        self._tell_progress()
        if self._checks_left and restored.source is None:
            self.saver.check_state(is_training=False)
        self.saver.warm()
        self.hooks.on_restore(restored)
        return restored

    def _tell_progress(self) -> None:
        if self.session.rank == 0 and self._control and not (self.session.outage or self.session.stop.done()):
            self.session.coordinator.tell(Coordinator.on_progress, self.session.caller, self.progress())

    def _check_state(self) -> None:
        """Refuse what cannot be saved now, and not hours later at the first save."""
        left = self._checks_left
        self._checks_left = 0
        if self._must_restore and left == _CHECKS and self.session.rank == 0:
            log.warning("no save will be made: %s", self._unrestored())
        with self.saver.blocked_time.running():
            if self.saver.last is None and not self.saver.check_state(is_training=True):
                self._checks_left = left - 1

    def _is_confirmed(self, command: Command) -> bool:
        if not command.is_revocable:
            return True
        with suppress(ServiceError):
            self.session.await_service()
            return call_together(self.session, Coordinator.confirm, command.ballot)
        return False

    def _obey(self, command: Command) -> None:
        error = command.error
        if isinstance(error, DivergedError) and not self.saver.recent.diverged:
            error = None  # a call of `save` has raised it, or a restore has undone it
        if error:
            self.saver.forget_failures()
        self._acted(command, None)
        if error:
            raise error
        if command.checkpoint:
            self.hooks.on_commit(command.checkpoint)
        if command.action is Action.PAUSE:
            self.hooks.on_pause()

    def _save_on_command(self, command: Command, step: int, metrics: Metrics) -> None:
        """Save for an operator, who is the one to hear of a failure. Training goes on."""
        try:
            self._scheduler.check_deferred()
            request = SaveRequest(
                step,
                command.kind or Kind(self.session.settings.schedule.kind),
                metrics=self._metrics.merged_with(step, metrics),
                ballot=command.ballot,
                overlap=command.overlap,
                is_final=command.is_final,
                is_accumulating=self.saver.is_accumulating(step),
            )
            job = self._start(request)
        except CheckpointError as error:
            self._stop_if_final(command)
            self._acted(command, as_checkpoint_error(error))
            if command.is_final:
                raise
            return
        self._scheduler.restart(step)
        self._requested.append((command, job))
        if command.action is Action.STOP and not self._is_postponed(job):
            self._stop_if_final(command)
            with self.saver.blocked_time.running():
                job.wait()
            self.should_stop |= job.info is not None

    def _is_postponed(self, job: SaveJob) -> bool:
        with self.saver.blocked_time.running():
            job.joined.wait()
        return job.is_postponed

    def _stop_if_final(self, command: Command) -> None:
        if command.is_final and self._control:
            self.should_stop = True
            self._control.wants_stop = False
            if command.signal:
                signals.share(command.signal)

    def _restore_on_command(self, command: Command, stride: int) -> None:
        before = self._step
        try:
            # A snapshot is as good as the present state, which is what an operator wants to get away from.
            restored = self._restore(
                RestoreRequest(self._locate(command.source), None, command.step, from_memory=False)
            )
        except CheckpointError as error:
            self._acted(command, as_checkpoint_error(error))
            if self.restorer.is_half_written:
                raise
            return
        if restored.source is None:
            self._acted(command, CheckpointError(f"{self.session.settings.location.url} has no checkpoint to restore"))
            return
        if restored.step == before:
            self._old_count = None
        else:
            self._old_count = (before, stride)
        self._acted(command, restored)
        if self.session.rank == 0:
            log.warning("on request, went from step %d to step %d of %s", before, restored.step, restored.source)

    def _acted(self, command: Command, result: Restored | CheckpointError | None) -> None:
        self.session.coordinator.tell(Coordinator.acted, self.session.caller, command.ballot, result, self.progress())

    def _locate(self, source: SourceLike | None) -> tuple[Location, Source] | None:
        if source is None:
            return None
        source = as_source(source)
        return self.session.settings.location.beside(source.path, source.storage_options), source

    def _refresh(self) -> None:
        """Work out the steps at which `step` has nothing to do."""
        is_plain = not (self._is_closed or self.restorer.is_half_written or self._old_count or self._checks_left)
        is_plain &= not (self.should_stop or self._requested)
        if is_plain:
            self._quiet_from, self._quiet_until = self._scheduler.quiet_steps
        else:
            self._quiet_from = 0.0
            self._quiet_until = 0.0

    def _checked(self, step: int) -> int:
        """Raise unless the state can be saved, as that of `step`."""
        step = whole_number("step", step, 0)
        self._check_open()
        if self.session.lost:
            raise as_checkpoint_error(self.session.lost)
        if self.restorer.is_half_written:
            raise CheckpointError("a restore failed after it had changed the state. Restore again before going on")
        if self._old_count and step != self._step:
            before, stride = self._old_count
            is_nearer_before = step == before or abs(step - before - stride) < abs(step - self._step - stride)
            if step != self._step + stride and is_nearer_before:
                raise CheckpointError(
                    f"a remote restore took the state from step {before} to step {self._step}, but the loop has gone "
                    f"on to {step}. Count from what step() returns, as in step = ckpt.step(step + 1)"
                )
            self._old_count = None
        return step

    def _check_open(self) -> None:
        if self._is_closed:
            raise CheckpointError("this Checkpointer is closed")

    def _finish_at_exit(self) -> None:
        """Make the saves that `close` would, while that is still possible."""
        if self.saver.is_idle:
            error = self._scheduler.save_deferred()
            self.hooks.before_close()
            self.saver.settle()
            self._last_failure = error or self.saver.recent.unheard_failure()
            if self._last_failure:
                raise self._last_failure

    def _close_at_exit(self) -> None:
        """Python does not tell whether `sys.exit` was given a failure. So this may be one."""
        self._close_once(failing=True, raises=not (uncaught() or self._last_failure))
