"""The end of a rank: its last saves, whether its snapshots stay, and leaving the job."""

import logging
import sys
from collections.abc import Callable

from ckpt_service.errors import CheckpointError, is_failure
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.control.commands import CommandRunner
from ckpt_service.rank.control.exits import uncaught
from ckpt_service.rank.control.lingering import should_linger
from ckpt_service.rank.hooks import Hooks
from ckpt_service.rank.progress import Progress
from ckpt_service.rank.rolling_back.watch import TroubleWatch
from ckpt_service.rank.saving.saver import Saver
from ckpt_service.rank.saving.scheduler import Scheduler

log = logging.getLogger("ckpt_service")


class Closer:
    """`signal` gives the signal that is waiting for the close, if one is."""

    def __init__(
        self,
        session: Session,
        saver: Saver,
        scheduler: Scheduler,
        commands: CommandRunner,
        progress: Progress,
        watch: TroubleWatch,
        hooks: Hooks,
        signal: Callable[[], int | None],
    ) -> None:
        self._session = session
        self._saver = saver
        self._scheduler = scheduler
        self._commands = commands
        self._progress = progress
        self._watch = watch
        self._hooks = hooks
        self._signal = signal
        self.failure_at_exit: CheckpointError | None = None

    def finish_at_exit(self) -> None:
        """As the program ends, make the saves that `close` would, while that is still possible."""
        if not self._saver.is_idle:
            return
        error = self._scheduler.save_deferred()
        self._hooks.before_close()
        self._saver.settle()
        self.failure_at_exit = error or self._saver.recent.unheard_failure()
        if self.failure_at_exit:
            raise self.failure_at_exit

    def close(self, failing: bool) -> CheckpointError | None:
        """Wait for the saves and leave. Returns the failure of one that the program has not heard of."""
        cause = None
        if failing:
            cause = sys.exception() or uncaught() or self.failure_at_exit
        try:
            with self._session.abandoned_on_interrupt():
                error = self._finish_saves(failing)
        except (Exception, SystemExit) as raised:
            self._leave(failing, cause or raised)
            raise
        if not failing:
            cause = error
        self._leave(failing, cause)
        if self._session.rank == 0:
            self._log_ending()
        return error

    def _finish_saves(self, failing: bool) -> CheckpointError | None:
        error = None
        try:
            if not failing:
                error = self._scheduler.save_deferred()
                self._hooks.before_close()
        finally:
            error = self._saver.close() or error
        if not (failing or self._commands.should_stop):  # or else the next job finds the trouble again
            error = error or self._watch.unmended()
        return error

    def _leave(self, failing: bool, cause: BaseException | None) -> None:
        session = self._session
        voter = self._commands.voter
        cause = cause or sys.exception()  # a program may close the job in a `finally`
        with session.abandoned_on_interrupt():
            self._progress.tell()
            session.poison()
            if voter:
                voter.join()
            is_asked_to_stop = bool(self._signal() or (voter and voter.wants_stop))
            linger = not self._hooks.is_dismissed and should_linger(
                session,
                cause,
                self._saver.last,
                is_stopping=self._commands.should_stop or is_asked_to_stop,
                is_closed_by_program=not failing,
            )
        if not is_failure(cause):
            cause = None
        session.close(failing, cause, linger)

    def _log_ending(self) -> None:
        if self._commands.has_postponed_save:
            log.warning("the save that was asked for was never made: the loop has ended before its next optimizer step")
        last = self._saver.last
        if self._signal() and last and last.info and last.is_good:
            log.warning("the job ends on a signal, and its last checkpoint is that of step %d", last.info.step)
