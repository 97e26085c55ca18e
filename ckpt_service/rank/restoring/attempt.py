"""One try at a restore, from one candidate. `RestoreAttempt.run` takes it through the three values of `Phase`.

The ranks wait at a barrier after each phase, where they learn which of the next reads they share. At the last the
coordinator records the new head of the run.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckpt_service.errors import (
    CheckpointError,
    DamageError,
    MismatchError,
    abbreviate,
    as_checkpoint_error,
    outside_cause,
)
from ckpt_service.format import Manifest, Name, Saved, format_name
from ckpt_service.interop.opening import open_saved
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.restoring import Leftover, Phase, PhaseReport, Verdict, Wants
from ckpt_service.protocol.messages.saving import Tier
from ckpt_service.protocol.network import LOOPBACK
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.hooks import Hooks, OwnSave
from ckpt_service.rank.restoring.skipping import Skipping
from ckpt_service.rank.restoring.snapshot_store import SnapshotStore
from ckpt_service.results import Restored
from ckpt_service.source import makes_new_state
from ckpt_service.state.entries import State
from ckpt_service.storage.run import Candidate
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.storage.stores import Folder
from ckpt_service.transfer.restore.in_place import InPlaceRestore
from ckpt_service.transfer.restore.sharing import ReadSharing
from ckpt_service.transfer.save.catalog import Catalog

_FROM_STORAGE = "some of the snapshot was lost from memory, and was read from storage"


class Target(NamedTuple):
    """What a rank restores into, and with."""

    session: Session
    state: State
    catalog: Catalog
    sharing: ReadSharing
    hooks: Hooks
    on_overwrite: Callable[[], None]  # is called before the first write to the state


class Outcome(NamedTuple):
    restored: Restored
    own: OwnSave | None = None


@dataclass
class _Findings:
    """What a rank has to report at the next barrier."""

    notes: list[str] = field(default_factory=list)
    leftovers: dict[str, bytes] = field(default_factory=dict)
    wants: Wants | None = None
    base: Manifest | None = None
    skipped: bytes | None = None

    def take_from(self, restoration: InPlaceRestore, skipping: Skipping) -> None:
        self.notes = restoration.notes + skipping.notes
        self.leftovers = {key: Leftover.encode(found) for key, found in restoration.leftovers.items()}


class RestoreAttempt:
    """`memory` has the candidate if that is a snapshot. `overwritten` collects what this and earlier tries write."""

    _saved: Saved
    _restoration: InPlaceRestore
    _skipping: Skipping
    _verdict: Verdict  # on the last phase

    def __init__(
        self, target: Target, candidate: Candidate, memory: SnapshotStore | None, overwritten: set[Name]
    ) -> None:
        self._target = target
        self._session = target.session
        self._sharing = target.sharing
        self._candidate = candidate
        self._source = candidate.source
        self._memory = memory
        self._overwritten = overwritten
        self._findings = _Findings()
        self._undo = ExitStack()  # of what planning has changed, unless the check passes

    def run(self) -> Outcome | Candidate:
        """Restore, or return the next candidate if this one is damaged."""
        with self._undo:
            if fallback := self._run_phase(Phase.PLAN, self._plan):
                return fallback
            if fallback := self._run_phase(Phase.CHECK, self._check):
                return fallback
            self._undo.pop_all()
        self._target.on_overwrite()
        self._overwritten |= self._restoration.written
        if fallback := self._run_phase(Phase.WRITE, self._write):
            return fallback
        self._restoration.conclude()
        self._session.on_lineage(self._verdict.lineage)
        return Outcome(self._restored(), self._own_save())

    def _run_phase(self, phase: Phase, work: Callable[[], None]) -> Candidate | None:
        """Do this rank's `work`, and wait for how it has gone on all ranks. Returns the candidate to fall back to."""
        session = self._session
        findings = self._findings
        findings.wants = None
        findings.skipped = None
        cause = None
        failure = None
        try:
            work()
        except Exception as error:
            cause = error
            failure = as_checkpoint_error(error)
        used_storage = bool(phase is Phase.WRITE and self._memory and self._memory.used_storage)
        report = PhaseReport(
            failure, findings.notes, used_storage, findings.base, findings.leftovers, findings.wants, findings.skipped
        )
        try:
            self._verdict = session.coordinator.call(Coordinator.end_restore_phase, session.caller, phase, report)
        except CheckpointError as error:
            raise error from outside_cause(cause)
        return self._verdict.fallback

    # The phases

    def _plan(self) -> None:
        """Open the checkpoint, and work out which of its bytes go where."""
        session = self._session
        state = self._target.state
        source = self._source
        if self._is_of_this_run() and source.hyperparameters is None:
            source = replace(source, hyperparameters="saved")  # a resume is meant to take them
        folder = self._folder()
        self._saved = open_saved(self._candidate, state, session.rank, session.world_size, folder=folder)
        self._skipping = Skipping(session, state, self._candidate)
        self._findings.skipped = self._skipping.live_values
        with ExitStack() as stack:
            if not source.only:
                hooks = self._target.hooks
                stack.enter_context(hooks.planning(self._saved, session.rank, self._undo, self._candidate))
            self._restoration = InPlaceRestore(
                self._saved,
                state,
                source,
                session.rank,
                session.world_size,
                session.settings.buffers,
                self._skipping.keys,
            )
        self._undo.callback(self._restoration.abandon)
        if session.world_size > 1 and folder.store.is_remote(folder.path):
            if session.joined.is_on_one_node:
                self._sharing.host = LOOPBACK
            else:
                self._sharing.host = session.transport.host
        self._findings.wants = self._sharing.wants(self._restoration.batches)

    def _check(self) -> None:
        """Find all that could go wrong, with no change to the state."""
        restoration = self._restoration
        with self._sharing.seated(restoration.batches, self._verdict.seats) as links:
            restoration.check(links)
        self._skipping.check()
        # A module's tensors have names of two parts. An optimizer's have more, and its state is replaced as a whole.
        left = [format_name(name) for name in self._overwritten - restoration.written if len(name) == 2]
        if left:
            raise MismatchError(
                f"{self._saved.path} does not replace what a damaged checkpoint has overwritten: {abbreviate(left)}"
            )
        self._findings.take_from(restoration, self._skipping)
        self._findings.wants = self._sharing.wants(restoration.batches)

    def _write(self) -> None:
        """Read the bytes into place, and run the state's own load code."""
        restoration = self._restoration
        with self._sharing.seated(restoration.batches, self._verdict.seats) as links:
            restoration.write(links)
        self._skipping.write()
        self._findings.take_from(restoration, self._skipping)  # load code may have added to them
        own = self._own_checkpoint()
        if own and not self._memory and not (self._source.keys or self._source.rename):
            self._findings.base = self._read_base(own)

    def _folder(self) -> Folder:
        if self._memory:
            return self._memory.folder
        return self._candidate.location.open(self._session.settings.timeout_s, is_known=True)

    def _is_of_this_run(self) -> bool:
        return self._candidate.location.url.startswith(f"{self._session.settings.location.url}/checkpoints/")

    def _own_checkpoint(self) -> Checkpoint | None:
        """Give what is being restored, if it is this run's, and all of it is taken as it was saved."""
        saved = self._saved
        source = self._source
        is_as_saved = source.only is None and source.strict and not makes_new_state(source)
        if self._is_of_this_run() and is_as_saved and isinstance(saved, Checkpoint):
            return saved
        return None

    def _read_base(self, restored: Checkpoint) -> Manifest | None:
        """Read what is left of this rank's stream in the base, so that saves can go on inheriting from it."""
        session = self._session
        if not session.settings.incremental or session.settings.read_only or restored.world_size != session.world_size:
            return None
        try:
            base = restored
            if restored.manifest.base:
                base = restored.base
            stream = base.stream(session.rank)
            if base.manifest.diverged or stream.part.version == 1 or stream.block_bytes != session.joined.block_bytes:
                return None
            stream.read_rest()
        except DamageError as error:
            self._findings.notes.append(f"the next save will be whole, since the base is not sound: {error}")
            return None
        self._target.catalog.adopt_base(base.manifest.position, stream.part)
        return base.manifest

    # The outcome

    def _restored(self) -> Restored:
        step = self._source.start_step
        if step is None:
            step = self._saved.step
        notes = self._verdict.notes
        if self._verdict.used_storage:
            return Restored(step, self._candidate.location.url, Tier.STORAGE.value, [*notes, _FROM_STORAGE])
        tier = Tier.MEMORY if self._memory else Tier.STORAGE
        return Restored(step, self._saved.path, tier.value, notes)

    def _own_save(self) -> OwnSave | None:
        own = self._own_checkpoint()
        if own is None:
            return None
        info = None
        if not (self._memory or self._skipping.keys):
            info = own.manifest.info(own.path)
        return OwnSave(own.manifest.metrics, info, own.manifest.baseline)
