"""The restores that happen inside `step`: an operator's, and a rollback. The loop must count on from their step."""

import logging
from collections.abc import Callable

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.protocol.lifecycle import StateMachine
from ckpt_service.protocol.messages.commands import Command, Trouble
from ckpt_service.protocol.messages.restoring import RestoreRequest
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.control.commands import CommandRunner
from ckpt_service.rank.control.step_jump import StepJump
from ckpt_service.rank.rolling_back.watch import TroubleWatch
from ckpt_service.rank.states import RankState
from ckpt_service.results import Restored

log = logging.getLogger("ckpt_service")


class Rewinds:
    """Is used on the training thread of every rank, at one boundary. `restore` is the rank's."""

    def __init__(
        self,
        session: Session,
        life: StateMachine[RankState],
        commands: CommandRunner,
        watch: TroubleWatch,
        restore: Callable[[RestoreRequest], Restored],
    ) -> None:
        self._session = session
        self._life = life
        self._commands = commands
        self._watch = watch
        self._restore = restore
        self.jump: StepJump | None = None  # until the loop has shown that it counts on from there

    def obey(self, command: Command, step: int, stride: int) -> bool:
        """Restore or roll back, in a loop that is at `step` and counts by `stride`. Returns whether it has."""
        if command.trouble:
            restored = self._roll_back_on(command, command.trouble)
        else:
            restored = self._restore_on(command, step)
        if restored and restored.step != step:
            self.jump = StepJump(step, restored.step, stride)
        return restored is not None

    def roll_back(self, trouble: Trouble) -> Restored:
        rollback = self._session.settings.rollback
        assert rollback
        restored = self._restore(RestoreRequest(skip_data=tuple(rollback.skip_data), trouble=trouble))
        self._session.relay_log()
        return restored

    def require_followed(self, step: int) -> None:
        """Raise if the loop has gone on with its old count."""
        if self.jump and step != self.jump.after:
            self.jump.require_followed(step)
            self.jump = None

    def _roll_back_on(self, command: Command, trouble: Trouble) -> Restored | None:
        try:
            if self._watch.is_current(trouble):
                return self.roll_back(trouble)
        except ServiceError as error:
            if self._life.state is RankState.OVERWRITING:
                raise
            log.warning("the job could not go back, and will try again: %s", error)
        finally:
            self._commands.answer(command, None)
        return None

    def _restore_on(self, command: Command, step: int) -> Restored | None:
        """Restore for an operator, who is the one to hear of a failure that has left the state as it was."""
        location = self._session.settings.location
        try:
            source = None
            if command.source:
                source = location.beside(command.source.path, command.source.storage_options), command.source
            # A snapshot is as good as the present state, which is what an operator wants to get away from.
            request = RestoreRequest(source, step=command.step, from_memory=False, skip_data=command.skip_data)
            restored = self._restore(request)
            if restored.source is None:
                raise CheckpointError(f"{location.url} has no checkpoint to restore")
        except CheckpointError as error:
            self._commands.answer(command, as_checkpoint_error(error))
            if self._life.state is RankState.OVERWRITING:
                raise
            return None
        self._commands.answer(command, restored)
        if self._session.rank == 0:
            log.warning("on request, went from step %d to step %d of %s", step, restored.step, restored.source)
        return restored
