"""Carrying out the coordinator's commands, each at the boundary that all ranks have agreed on."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ckpt_service.errors import CheckpointError, DivergedError, ServiceError, as_checkpoint_error
from ckpt_service.format import Kind
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.commands import Action, Command
from ckpt_service.protocol.messages.saving import SaveRequest
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.connections.together import call_together
from ckpt_service.rank.control import signals
from ckpt_service.rank.control.boundaries import Boundaries
from ckpt_service.rank.control.voter import Voter
from ckpt_service.rank.hooks import Hooks
from ckpt_service.rank.progress import Progress
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.rank.saving.saver import Saver
from ckpt_service.rank.saving.scheduler import Scheduler
from ckpt_service.rank.saving.states import SaveState
from ckpt_service.results import CheckpointInfo, Restored

log = logging.getLogger("ckpt_service")

# If a ballot takes longer to open, the loop goes on meanwhile.
_BALLOT_S = 2.0


class _RequestedSave(NamedTuple):
    command: Command
    job: SaveJob


class CommandRunner:
    """Runs on the training thread. It starts the control thread, unless the job only reads."""

    def __init__(
        self,
        session: Session,
        boundaries: Boundaries,
        saver: Saver,
        scheduler: Scheduler,
        progress: Progress,
        hooks: Hooks,
        start_save: Callable[[SaveRequest], SaveJob],
    ) -> None:
        self._session = session
        self._boundaries = boundaries
        self._saver = saver
        self._scheduler = scheduler
        self._progress = progress
        self._hooks = hooks
        self._start_save = start_save
        self._requested: list[_RequestedSave] = []  # at the boundary before. They may have been postponed.
        self.should_stop = session.joined.is_stopped
        self.voter: Voter | None = None
        if not session.settings.read_only:
            self.voter = Voter(session, boundaries, progress.report)

    @property
    def is_idle(self) -> bool:
        """Whether the next boundary has nothing to follow up."""
        return not (self.should_stop or self._requested)

    @property
    def has_postponed_save(self) -> bool:
        return any(job.state is SaveState.POSTPONED for _, job in self._requested)

    def take(self) -> Command | None:
        """Wait for the ranks' decision on this boundary. Returns None if that is to do nothing."""
        with self._saver.blocked_time.running():
            command = self._boundaries.command(self._session.patience.stall_s())
            if command and self._is_confirmed(command):
                return command
        return None

    def run(self, command: Command | None, step: int, metrics: Mapping[str, Any] | None) -> bool:
        """Carry out any command but a restore, after the saves that were postponed. Returns whether it has saved."""
        saves = [earlier for earlier, job in self._requested if self._is_postponed(job)]
        self._requested = []
        is_save = command is not None and command.action in (Action.SAVE, Action.STOP)
        if command and is_save:
            saves.append(command)
        for save in saves:
            self._save(save, step, metrics)
        if command and not is_save:
            self._obey(command)
        return bool(saves)

    def ask_for_rollback(self) -> None:
        """Report trouble now, and wait for the ballot, so that even a quick loop goes back at its next boundary."""
        with self._saver.blocked_time.running():
            self._progress.tell()
            self._boundaries.await_vote(_BALLOT_S)

    def answer(self, command: Command, result: Restored | CheckpointError | None) -> None:
        session = self._session
        session.coordinator.tell(Coordinator.acted, session.caller, command.ballot, result, self._progress.report())

    def announce(self, checkpoint: CheckpointInfo) -> None:
        with self._saver.blocked_time.running():
            self._hooks.on_commit(checkpoint)

    def _is_confirmed(self, command: Command) -> bool:
        if not command.is_revocable:
            return True
        with suppress(ServiceError):
            self._session.await_service()
            return call_together(self._session, Coordinator.confirm, command.ballot)
        return False

    def _obey(self, command: Command) -> None:
        error = command.error
        if isinstance(error, DivergedError) and not self._saver.recent.diverged:
            error = None  # a call of `save` has raised it, or a restore has undone it
        if error:
            self._saver.forget_failures()
        self.answer(command, None)
        if error:
            raise error
        if command.checkpoint:
            self.announce(command.checkpoint)
        if command.action is Action.PAUSE:
            self._hooks.on_pause()

    def _save(self, command: Command, step: int, metrics: Mapping[str, Any] | None) -> None:
        """Save for an operator, who is the one to hear of a failure. Training goes on."""
        try:
            self._scheduler.check_deferred()
            job = self._start_save(self._request(command, step, metrics))
        except CheckpointError as error:
            self._stop_if_final(command)
            self.answer(command, as_checkpoint_error(error))
            if command.is_final:
                raise
            return
        self._scheduler.restart(step)
        self._requested.append(_RequestedSave(command, job))
        if command.action is Action.STOP and not self._is_postponed(job):
            self._stop_if_final(command)
            with self._saver.blocked_time.running():
                job.wait()
            if job.info is not None:
                self.should_stop = True

    def _request(self, command: Command, step: int, metrics: Mapping[str, Any] | None) -> SaveRequest:
        return SaveRequest(
            step,
            command.kind or Kind(self._session.settings.schedule.kind),
            metrics=self._saver.metrics.merged_with(step, metrics),
            ballot=command.ballot,
            overlap=command.overlap,
            is_final=command.is_final,
            is_accumulating=self._saver.is_accumulating(step),
        )

    def _is_postponed(self, job: SaveJob) -> bool:
        with self._saver.blocked_time.running():
            job.wait_past(SaveState.JOINING)
        return job.state is SaveState.POSTPONED

    def _stop_if_final(self, command: Command) -> None:
        if command.is_final and self.voter:
            self.should_stop = True
            self.voter.wants_stop = False
            if command.signal:
                signals.share(command.signal)
