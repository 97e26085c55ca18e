"""A rank's restores. The coordinator picks a checkpoint for all, and damage sends all ranks on to the one before."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from ckpt_service.format import Name
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.restoring import RestoreRequest
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.hooks import Hooks
from ckpt_service.rank.restoring.attempt import Outcome, RestoreAttempt, Target
from ckpt_service.rank.restoring.snapshot_store import SnapshotStore
from ckpt_service.results import Restored
from ckpt_service.state.entries import State
from ckpt_service.storage.run import Candidate
from ckpt_service.transfer.restore.sharing import ReadSharing
from ckpt_service.transfer.save.catalog import Catalog

log = logging.getLogger("ckpt_service")


class Restorer:
    """`on_overwrite` is called when all ranks have checked a checkpoint, just before it is written to the state."""

    def __init__(
        self, session: Session, state: State, catalog: Catalog, hooks: Hooks, on_overwrite: Callable[[], None]
    ) -> None:
        self._session = session
        self._sharing = ReadSharing()
        self._target = Target(session, state, catalog, self._sharing, hooks, on_overwrite)
        session.stop.add_done_callback(self._sharing.stop_waiting)

    def restore(self, request: RestoreRequest) -> Outcome:
        """Block until all ranks have the same outcome."""
        session = self._session
        candidate = session.coordinator.call(Coordinator.begin_restore, session.caller, request)
        if candidate is None:
            return Outcome(Restored(0))
        overwritten: set[Name] = set()
        result = self._try(candidate, overwritten)
        while not isinstance(result, Outcome):
            result = self._try(result, overwritten)
        if session.rank == 0:
            for note in result.restored.notes:
                log.warning("restore: %s", note)
        return result

    def _try(self, candidate: Candidate, overwritten: set[Name]) -> Outcome | Candidate:
        session = self._session
        with ExitStack() as stack:
            memory = None
            if snapshot := candidate.snapshot:
                memory = SnapshotStore(snapshot, candidate.location, session.transport, session.stop, session.keeper)
                stack.callback(memory.close)
                if session.keeper:
                    # Its buffers are read in place, so they must not be unmapped meanwhile.
                    stack.enter_context(session.keeper.undisturbed())
            stack.callback(self._sharing.stop_listening)
            return RestoreAttempt(self._target, candidate, memory, overwritten).run()
