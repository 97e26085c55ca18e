"""A restore, from top to bottom.

The coordinator picks a checkpoint for all ranks. Each rank opens it and plans its reads, then checks it against its
state, and then reads its bytes into place. They all wait at a barrier after each of these phases, where they learn
which of the next reads they share. At the last the coordinator records the new head of the run. Damage in any phase
sends all ranks on to the checkpoint before.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

from ckpt_service.errors import CheckpointError, DamageError, MismatchError, abbreviate, as_checkpoint_error
from ckpt_service.format import Manifest, Name, Saved, format_name
from ckpt_service.interop.opening import open_saved
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages import Leftover, Phase, PhaseReport, RestoreRequest, Tier, Verdict, Wants
from ckpt_service.protocol.network import LOOPBACK
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.restoring.snapshot_store import SnapshotStore
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.state.entries import State
from ckpt_service.storage.run import Candidate
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.transfer.restore.apply import Restoration
from ckpt_service.transfer.restore.sharing import Sharing
from ckpt_service.transfer.save.catalog import Catalog

log = logging.getLogger("ckpt_service")

T = TypeVar("T")
Planning = Callable[[Saved, int, ExitStack], AbstractContextManager[None]]  # as `Hooks.planning`

_FROM_STORAGE = "some of the snapshot was lost from memory, and was read from storage"


@dataclass
class _Findings:
    """What a rank has to report at the next barrier."""

    notes: list[str] = field(default_factory=list)
    leftovers: dict[str, bytes] = field(default_factory=dict)
    wants: Wants | None = None

    def take_from(self, restoration: Restoration) -> None:
        self.notes = list(restoration.notes)
        self.leftovers = {key: Leftover.encode(found) for key, found in restoration.leftovers.items()}


class Restorer:
    def __init__(self, session: Session, state: State, catalog: Catalog) -> None:
        self._session = session
        self._state = state
        self._catalog = catalog
        self._sharing = Sharing()
        session.stop.add_done_callback(self._sharing.stop_waiting)
        # True from the first write until a restore succeeds.
        self.is_half_written = False
        # The checkpoint of this run that the last restore took all of, if there is one.
        self.whole: CheckpointInfo | None = None
        self.metrics: dict[str, float] | None = None  # of that, or of such a snapshot

    def restore(self, request: RestoreRequest, planning: Planning) -> Restored:
        session = self._session
        candidate = session.coordinator.call(Coordinator.begin_restore, session.caller, request)
        spoiled: set[Name] = set()
        while candidate is not None:
            snapshot = candidate.snapshot
            reach = session.transport, session.stop, session.keeper
            memory = None
            if snapshot:
                memory = SnapshotStore(snapshot, candidate.location, *reach)
            with ExitStack() as stack:
                if memory:
                    stack.callback(memory.close)
                if memory and session.keeper:
                    # Its buffers are read in place, so they must not be unmapped meanwhile.
                    stack.enter_context(session.keeper.undisturbed())
                stack.callback(self._sharing.stop_listening)
                result = self._try(candidate, memory, spoiled, planning)
            if isinstance(result, Restored):
                for note in result.notes if session.rank == 0 else ():
                    log.warning("restore: %s", note)
                return result
            candidate = result
        return Restored(0)

    def _try(
        self, candidate: Candidate, memory: SnapshotStore | None, spoiled: set[Name], planning: Planning
    ) -> Restored | Candidate:
        """Restore from one candidate, or return the next if it is damaged. `spoiled` collects what those wrote."""
        session = self._session
        source = candidate.source

        def plan() -> tuple[Saved, Restoration]:
            if memory:
                folder = memory.folder
            else:
                folder = candidate.location.open(session.settings.timeout_s, is_known=True)
            saved = open_saved(candidate, self._state, session.rank, session.world_size, folder=folder)
            with nullcontext() if source.only else planning(saved, session.rank, unless_checked):
                restoration = Restoration(
                    saved,
                    self._state,
                    source.only,
                    source.strict,
                    session.rank,
                    session.world_size,
                    session.settings.buffers,
                )
            unless_checked.callback(restoration.abandon)
            if session.world_size > 1 and folder.store.is_remote(folder.path):
                if session.joined.is_on_one_node:
                    sharing.host = LOOPBACK
                else:
                    sharing.host = session.transport.host
            findings.wants = sharing.wants(restoration.readings)
            return saved, restoration

        def check() -> None:
            with sharing.seated(restoration.readings, verdict.seats) as links:
                restoration.check(links)
            if left := [format_name(name) for name in spoiled - restoration.written if len(name) == 2]:
                raise MismatchError(
                    f"{saved.path} does not replace what a damaged checkpoint has overwritten: {abbreviate(left)}"
                )
            findings.take_from(restoration)
            findings.wants = sharing.wants(restoration.readings)

        sharing = self._sharing
        findings = _Findings()
        with ExitStack() as unless_checked:
            planned, verdict = self._phase(Phase.PLAN, plan, findings)
            if verdict.fallback or planned is None:
                return verdict.fallback or candidate
            saved, restoration = planned
            _, verdict = self._phase(Phase.CHECK, check, findings)
            if verdict.fallback:
                return verdict.fallback
            unless_checked.pop_all()
        self.is_half_written = True
        self.whole = None
        self.metrics = None
        spoiled |= restoration.written
        is_ours = memory or saved.path.startswith(f"{session.settings.location.url}/checkpoints/")
        is_as_saved = source.only is None and source.strict and source.start_step is None
        own = None
        if is_ours and is_as_saved and isinstance(saved, Checkpoint):
            own = saved

        def write() -> Manifest | None:
            with sharing.seated(restoration.readings, verdict.seats) as links:
                restoration.write(links)
            findings.take_from(restoration)  # load code may have added to them
            if own and not memory and not (source.keys or source.rename):
                return self._read_base(own, findings.notes)
            return None

        _, verdict = self._phase(Phase.WRITE, write, findings, memory)
        if verdict.fallback:
            return verdict.fallback
        restoration.conclude()
        self.is_half_written = False
        session.on_lineage(verdict.lineage)
        if own:
            self.metrics, self.whole = own.manifest.metrics, None if memory else own.manifest.info(own.path)
        if source.start_step is None:
            step = saved.step
        else:
            step = source.start_step
        if memory and not verdict.used_storage:
            return Restored(step, saved.path, Tier.MEMORY.value, verdict.notes)
        notes = verdict.notes + [_FROM_STORAGE] * verdict.used_storage
        return Restored(step, candidate.location.url if memory else saved.path, Tier.STORAGE.value, notes)

    def _read_base(self, restored: Checkpoint, notes: list[str]) -> Manifest | None:
        """Read what is left of this rank's stream in the base, so that saves can go on inheriting from it."""
        session = self._session
        if not session.settings.incremental or session.settings.read_only or restored.world_size != session.world_size:
            return None
        try:
            if restored.manifest.base:
                base = restored.base
            else:
                base = restored
            stream = base.stream(session.rank)
            if base.manifest.diverged or stream.part.version == 1 or stream.block_bytes != session.joined.block_bytes:
                return None
            stream.read_rest()
        except DamageError as error:
            notes.append(f"the next save will be whole, since the base is not sound: {error}")
            return None
        self._catalog.adopt_base(base.manifest.position, stream.part)
        return base.manifest

    def _phase(
        self, phase: Phase, work: Callable[[], T], findings: _Findings, memory: SnapshotStore | None = None
    ) -> tuple[T | None, Verdict]:
        """Do this rank's `work`, and wait for how it has gone on all ranks."""
        session = self._session
        result = None
        cause = None
        findings.wants = None
        try:
            result = work()
        except Exception as error:
            cause = error
        failure = None
        if cause:
            failure = as_checkpoint_error(cause)
        used_storage = bool(memory and memory.used_storage)
        base = None
        if isinstance(result, Manifest):
            base = result
        report = PhaseReport(failure, findings.notes, used_storage, base, findings.leftovers, findings.wants)
        try:
            return result, session.coordinator.call(Coordinator.end_restore_phase, session.caller, phase, report)
        except CheckpointError as error:
            # An error from the user's own load_state_dict keeps its traceback.
            raise error from cause.__cause__ if isinstance(cause, CheckpointError) else cause
