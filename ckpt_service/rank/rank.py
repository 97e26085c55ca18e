"""One rank of a job: what happens at a step boundary, and when its loop saves, restores or closes."""

import logging
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.format import Kind
from ckpt_service.interop.skipped import require_data, require_recordable
from ckpt_service.options import Schedule, chosen_step, data_keys, state_keys, whole_number
from ckpt_service.protocol import Settings, Transport
from ckpt_service.protocol.lifecycle import StateMachine
from ckpt_service.protocol.messages.commands import Action
from ckpt_service.protocol.messages.restoring import RestoreRequest
from ckpt_service.protocol.messages.saving import SaveRequest
from ckpt_service.rank.connections.mailbox import Group
from ckpt_service.rank.connections.rendezvous import open_session
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.control import signals
from ckpt_service.rank.control.boundaries import Boundaries
from ckpt_service.rank.control.closing import Closer
from ckpt_service.rank.control.commands import CommandRunner
from ckpt_service.rank.control.exits import ExitWatch, uncaught
from ckpt_service.rank.control.rewinds import Rewinds
from ckpt_service.rank.hooks import Hooks, OwnSave
from ckpt_service.rank.progress import Progress
from ckpt_service.rank.restoring.restorer import Restorer
from ckpt_service.rank.rolling_back.watch import TroubleWatch
from ckpt_service.rank.saving.cost import SaveCost
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.rank.saving.saver import Saver
from ckpt_service.rank.saving.scheduler import Scheduler
from ckpt_service.rank.saving.scores import Scores
from ckpt_service.rank.states import TRANSITIONS, RankState
from ckpt_service.results import Restored
from ckpt_service.source import Source, SourceLike, as_source
from ckpt_service.state import random_states
from ckpt_service.state.containers import Members
from ckpt_service.state.entries import State
from ckpt_service.storage.stores import Location

log = logging.getLogger("ckpt_service")

Metrics = Mapping[str, Any] | None

# At how many of its first steps a job looks for state that cannot be saved. The first may come before training.
_CHECKS = 2


class Rank:
    """Does the work of a `Checkpointer`, on a session that is open."""

    def __init__(
        self, session: Session, state: State, init_from: SourceLike | None = None, hooks: Hooks | None = None
    ) -> None:
        settings = session.settings
        hooks = hooks or Hooks()
        self.session = session
        self._state = state
        self._hooks = hooks
        self._init_from = self._locate(init_from)
        first_state = RankState.MUST_RESTORE if session.joined.has_checkpoints else RankState.TRAINING
        self._life = StateMachine(TRANSITIONS, first_state)
        self._has_saved = False
        self._checks_left = 0 if settings.read_only else _CHECKS

        self._boundaries = Boundaries()
        self.saver = Saver(session, state, self._boundaries, hooks.announces_optimizer_steps)
        self._restorer = Restorer(session, state, self.saver.catalog, hooks, self._on_overwrite)
        self._cost = SaveCost() if settings.schedule.overhead else None
        self._scores = Scores(session, self._boundaries)
        self.watch = TroubleWatch(session)
        self._scheduler = Scheduler(settings.schedule, self.saver, self._start, settings.safety_s is not None)
        self.progress = Progress(
            session, self._boundaries, self.saver.blocked_time, self._cost, self._scores, self.watch
        )
        self.commands = CommandRunner(
            session, self._boundaries, self.saver, self._scheduler, self.progress, hooks, self._start
        )
        self.rewinds = Rewinds(session, self._life, self.commands, self.watch, self._restore)
        self._closer = Closer(
            session,
            self.saver,
            self._scheduler,
            self.commands,
            self.progress,
            self.watch,
            hooks,
            lambda: signals.received(self),
        )

        if first_state is RankState.TRAINING:
            self._secure_a_way_back()
        self._find_quiet_steps()
        self.saver.warm()
        self.saver.note_start()
        self._exit_watch = ExitWatch(self._close_at_exit, self._closer.finish_at_exit)

    @classmethod
    def join(
        cls,
        transport: Transport,
        settings: Settings,
        state: State,
        init_from: SourceLike | None,
        group: Group = None,
        hooks: Hooks | None = None,
    ) -> Self:
        """Start a job together with the other ranks of a process group."""
        # Bad arguments raise before anything is started.
        Members(state)
        if settings.rollback:
            require_data(state, settings.rollback.skip_data)
        if init_from is not None:
            init_from = as_source(init_from)
            settings.location.beside(init_from.path)
        with random_states.preserved():
            rank = cls(open_session(transport, settings, group), state, init_from, hooks)
        signals.watch(rank, settings.signals, settings.signal_timeout_s, transport.is_own_handler)
        return rank

    @property
    def state(self) -> RankState:
        return self._life.state

    @property
    def should_stop(self) -> bool:
        return self.commands.should_stop

    @property
    def has_only_stepped(self) -> bool:
        """Whether it has trained with no schedule, and made no save."""
        settings = self.session.settings
        if settings.read_only or self._has_saved or self.state is RankState.CLOSED:
            return False
        return self._boundaries.arrived_at > 0 and settings.schedule == Schedule()

    # As a `signals.Job`, on any thread

    @property
    def is_saving(self) -> bool:
        return self.state is RankState.CLOSED or self.saver.blocked_time.is_running

    @property
    def is_stranded(self) -> bool:
        voter = self.commands.voter
        return voter is not None and voter.has_lost_a_rank and not self.should_stop

    @property
    def step_s(self) -> float:
        """How long the last step took, or the last window of gradient accumulation."""
        return max(self._boundaries.step_s, self.saver.update_s)

    def request_stop(self) -> None:
        voter = self.commands.voter
        if voter is None:
            self.commands.should_stop = True
        elif not (self.state is RankState.CLOSED or self.should_stop):
            voter.request_stop(signals.received(self))

    # A boundary

    def step(self, step: int, metrics: Metrics) -> int:
        has_score = metrics is not None and self._scores.is_offered(metrics)
        has_command = self._boundaries.arrive()
        if self._cost:
            self._cost.on_boundary(self._boundaries.step_s, self.saver.blocked_time.total_s, self.saver.is_uploading)
        if metrics is not None:
            self.saver.metrics.note(step, metrics)
            if self.watch.metric and self.watch.read(step, metrics):
                self._quiet_until = 0.0
        if not (has_command or has_score) and type(step) is int and self._quiet_from <= step < self._quiet_until:
            self.progress.step = step
            return step
        return self._act_at(step, metrics, has_command, has_score)

    def _act_at(self, step: int, metrics: Metrics, has_command: bool, has_score: bool) -> int:
        if self.should_stop and signals.received(self):
            self.close(failing=True)  # the loop ignores should_stop, and the signal must end it all the same
        step = self._checked(step)
        stride = step - self.progress.step
        self.progress.step = step
        try:
            command = None
            if has_command:
                command = self.commands.take()
            if self.watch.has_news(step):
                self.commands.ask_for_rollback()
            has_restored = False
            if command and command.action is Action.RESTORE:
                has_restored = self.rewinds.obey(command, step, max(stride, 1))
                command = None
            if not (has_restored or self.commands.run(command, step, metrics)):
                wins = has_score and self._wins(step, metrics)
                self._scheduler.at_boundary(step, metrics, command, wins)
            if self._checks_left:
                self._check_state()
        finally:
            self._find_quiet_steps()
        return self.progress.step

    def _wins(self, step: int, metrics: Metrics) -> bool:
        assert metrics is not None
        with self.saver.blocked_time.running():
            return self._scores.wins(step, metrics)

    def _find_quiet_steps(self) -> None:
        """Work out the steps at which `step` has nothing to do."""
        is_usable = self.state in (RankState.TRAINING, RankState.MUST_RESTORE)
        if is_usable and self.commands.is_idle and self.watch.is_idle and not (self.rewinds.jump or self._checks_left):
            self._quiet_from, self._quiet_until = self._scheduler.quiet_steps
        else:
            self._quiet_from = 0.0
            self._quiet_until = 0.0

    def _checked(self, step: int) -> int:
        """Raise unless the state can be saved, as that of `step`."""
        step = whole_number("step", step, 0)
        self._require_open()
        if self.session.lost:
            raise as_checkpoint_error(self.session.lost)
        if self.state is RankState.OVERWRITING:
            raise CheckpointError("a restore failed after it had changed the state. Restore again before going on")
        self.rewinds.require_followed(step)
        self.progress.thread = threading.get_ident()  # which need not be the one that has built it
        return step

    def _check_state(self) -> None:
        """Refuse what cannot be saved now, and not hours later at the first save."""
        left = self._checks_left
        self._checks_left = 0
        if self.state is RankState.MUST_RESTORE and left == _CHECKS and self.session.rank == 0:
            log.warning("no save will be made: %s", self._unrestored())
        self._hooks.check_state()
        rollback = self.session.settings.rollback
        with self.saver.blocked_time.running():
            if rollback and rollback.skip_data:
                require_recordable(self._state, rollback.skip_data, self.session.world_size)
            if self.saver.last is None and not self.saver.check_state(is_training=True):
                self._checks_left = left - 1

    # Saving

    def save(self, step: int, kind: str, metrics: Metrics, durable: bool = True, is_periodic: bool = False) -> SaveJob:
        """Start a save. One that is not `durable` is only a snapshot. A framework's own schedule `is_periodic`."""
        step = self._checked(step)
        parsed = Kind.parse(kind)
        if durable:
            self._scheduler.cancel_deferred()
        merged = self.saver.metrics.merged_with(step, metrics)
        self.progress.on_save(step)
        try:
            self.saver.raise_unheard_failures()
            return self._start(SaveRequest(step, parsed, metrics=merged, durable=durable, is_periodic=is_periodic))
        finally:
            self._find_quiet_steps()

    def save_to(self, location: Location, overwrite: bool) -> SaveJob:
        """Start a save that takes over another run, in place of this job's own."""
        self._require_open()
        self.saver.forget_failures()
        return self.saver.start(SaveRequest(0, Kind.SHARDED, location=location, overwrite=overwrite))

    def _start(self, request: SaveRequest) -> SaveJob:
        if self.session.settings.read_only:
            raise CheckpointError("this Checkpointer is read_only, and cannot save")
        if self.state is RankState.MUST_RESTORE:
            raise self._unrestored()
        self._hooks.check_state()
        if request.durable:
            self._hooks.before_save()
        job = self.saver.start(replace(request, progress=self.progress.report(), baseline=self.watch.baseline))
        self.watch.on_save(job)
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

    # Restoring

    def restore(
        self,
        source: SourceLike | None,
        step: int | str | None,
        only: Iterable[str] | None,
        strict: bool,
        skip_data: Iterable[str] = (),
    ) -> Restored:
        if source is None and step is None:
            source = self._hooks.source()
        request = RestoreRequest(
            self._locate(source),
            self._init_from,
            chosen_step(step),
            state_keys(only),
            bool(strict),
            skip_data=data_keys(skip_data),
        )
        return self._restore(request)

    def recover(self) -> Restored:
        """Restore the newest state of a supervised job that has regrouped."""
        return self._restore(RestoreRequest(init_from=self._init_from, recovering=True))

    def _restore(self, request: RestoreRequest) -> Restored:
        self._require_open()
        require_data(self._state, request.skip_data)
        request = replace(request, from_step=self.progress.step, has_trained=self.state is not RankState.MUST_RESTORE)
        self._scheduler.check_deferred()
        self.saver.settle()
        self.saver.forget_last()
        try:
            with self.progress.restoring():
                with self.saver.blocked_time.running(counted=False), self.saver.not_warming():
                    restored, own = self._restorer.restore(request)
                if restored.source is None:
                    self._start_afresh()
                else:
                    self._go_on_from(restored, own, request)
        finally:
            self._find_quiet_steps()
        if self._checks_left and restored.source is None:
            self.saver.check_state(is_training=False)
        self.saver.warm()
        self._hooks.on_restore(restored, own)
        return restored

    def _on_overwrite(self) -> None:
        self._require_open()
        self._life.move_to(RankState.OVERWRITING)

    def _start_afresh(self) -> None:
        if self.state is RankState.MUST_RESTORE:
            self._life.move_to(RankState.TRAINING)
            self._secure_a_way_back()
        self.progress.on_nothing_to_restore()

    def _go_on_from(self, restored: Restored, own: OwnSave | None, request: RestoreRequest) -> None:
        self._require_open()
        self._life.move_to(RankState.TRAINING)
        self.rewinds.jump = None
        self._scheduler.restart(restored.step)
        if own:
            self.watch.on_restore(restored.step, own.baseline)
        else:
            self.watch.on_restore(restored.step, None)
            self._secure_a_way_back()
        self.saver.on_restore()
        is_some_keys = bool(request.source and request.only)
        self.progress.on_restore(restored.step, restored.tier, undoes_training=not is_some_keys)

    def _secure_a_way_back(self) -> None:
        """Have a job that rolls back save soon, since no checkpoint of its run leads to this state."""
        if self.session.settings.rollback:
            self._scheduler.save_first()

    def _locate(self, source: SourceLike | None) -> tuple[Location, Source] | None:
        if source is None:
            return None
        source = as_source(source)
        return self.session.settings.location.beside(source.path, source.storage_options), source

    # Closing

    def close(self, failing: bool = False) -> None:
        """Wait for pending saves. Unless the job is `failing`, make a deferred one, and raise an unheard failure."""
        self._close_once(failing, raises=not failing)

    def _close_at_exit(self) -> None:
        """Python does not tell whether `sys.exit` was given a failure. So this may be one."""
        self._close_once(failing=True, raises=not (uncaught() or self._closer.failure_at_exit))

    def _close_once(self, failing: bool, raises: bool) -> None:
        if self.state is RankState.CLOSED:
            return
        self._life.move_to(RankState.CLOSED)
        try:
            self._find_quiet_steps()
            self._exit_watch.cancel()
            error = self._closer.close(failing)
            if error and raises:
                raise as_checkpoint_error(error)
        finally:
            self._hooks.after_close()
            signals.release(self)

    def _require_open(self) -> None:
        if self.state is RankState.CLOSED:
            raise CheckpointError("this Checkpointer is closed")
