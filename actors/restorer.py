"""A rank's side of a restore: it tries what the coordinator picks, and reports after each phase."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from ckpt_service.actors.memory import MemoryStore
from ckpt_service.actors.session import Session
from ckpt_service.errors import CheckpointError, MismatchError, as_checkpoint_error, some
from ckpt_service.format.layout import Name, spell
from ckpt_service.format.saved import Saved
from ckpt_service.interop.opening import open_saved
from ckpt_service.protocol.messages import Progress, RestoreRequest, Tier, Verdict
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.state.entries import State
from ckpt_service.storage.checkpoint import Checkpoint
from ckpt_service.storage.choice import Candidate
from ckpt_service.transfer.restoration import Restoration

log = logging.getLogger("ckpt_service")

T = TypeVar("T")

_FROM_STORAGE = "some of the snapshot was lost from memory, and was read from storage"


class Restorer:
    def __init__(self, session: Session, state: State) -> None:
        self._session, self._state = session, state
        # True from the first write until a restore succeeds.
        self.is_half_written = False
        # The checkpoint of this run that the last restore took all of, if there is one.
        self.whole: CheckpointInfo | None = None
        self.metrics: dict[str, float] | None = None  # of that, or of such a snapshot

    def restore(self, request: RestoreRequest) -> Restored:
        session = self._session
        candidate: Candidate | None = session.coordinator.call("begin_restore", session.caller, request)
        spoiled: set[Name] = set()
        while candidate is not None:
            snapshot = candidate.snapshot
            memory = MemoryStore(snapshot, candidate.location, session) if snapshot else None
            try:
                # The keeper's buffers are read in place, so they must not be unmapped meanwhile.
                with session.keeper.undisturbed() if memory and session.keeper else nullcontext():
                    result = self._try(candidate, memory, spoiled)
            finally:
                if memory:
                    memory.close()
            if isinstance(result, Restored):
                for note in result.notes if session.rank == 0 else ():
                    log.warning("restore: %s", note)
                return result
            candidate = result
        return Restored(0)

    def _try(self, candidate: Candidate, memory: MemoryStore | None, spoiled: set[Name]) -> Restored | Candidate:
        """Returns the next candidate if this one is damaged. `spoiled` collects what was written from those."""
        session, source = self._session, candidate.source

        def check() -> tuple[Saved, Restoration]:
            saved = open_saved(
                candidate,
                self._state,
                session.rank,
                session.world_size,
                session.settings.timeout_s,
                folder=memory.folder if memory else None,
            )
            restoration = Restoration(saved, self._state, source.only, source.strict, session.rank, session.world_size)
            if left := [spell(name) for name in spoiled - restoration.written if len(name) == 2]:
                raise MismatchError(
                    f"{saved.path} does not replace what a damaged checkpoint has overwritten: {some(left)}"
                )
            notes.extend(restoration.notes)
            return saved, restoration

        def write() -> None:
            restoration.write()
            if memory and memory.used_storage:
                notes.append(_FROM_STORAGE)

        notes: list[str] = []
        checked, verdict = self._phase("restore_checked", check, notes)
        if verdict.fallback or checked is None:
            return verdict.fallback or candidate
        saved, restoration = checked
        self.is_half_written, self.whole, self.metrics = True, None, None
        spoiled |= restoration.written
        _, verdict = self._phase("restore_written", write, notes)
        if verdict.fallback:
            return verdict.fallback
        restoration.conclude()
        self.is_half_written = False
        session.hear(verdict.standing)
        is_ours = memory or saved.path.startswith(f"{session.settings.location.url}/checkpoints/")
        is_as_saved = source.only is None and source.strict and source.start_step is None
        if is_ours and is_as_saved and isinstance(saved, Checkpoint):
            self.metrics, self.whole = saved.manifest.metrics, None if memory else saved.manifest.info(saved.path)
        step = saved.step if source.start_step is None else source.start_step
        if memory and _FROM_STORAGE not in verdict.notes:
            return Restored(step, saved.path, Tier.MEMORY.value, verdict.notes)
        return Restored(step, candidate.location.url if memory else saved.path, Tier.STORAGE.value, verdict.notes)

    def _phase(self, method: str, work: Callable[[], T], notes: list[str]) -> tuple[T | None, Verdict]:
        session, result, cause = self._session, None, None
        try:
            result = work()
        except Exception as error:
            cause = error
        try:
            return result, session.coordinator.call(
                method, session.caller, Progress(as_checkpoint_error(cause) if cause else None, notes)
            )
        except CheckpointError as error:
            # An error from the user's own load_state_dict keeps its traceback.
            raise error from None if isinstance(cause, CheckpointError) else cause
