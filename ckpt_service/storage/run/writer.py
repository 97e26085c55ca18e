"""The run's one writer: claims an epoch, commits checkpoints and records heads."""

import functools
import itertools
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

from ckpt_service.errors import CheckpointError, DamageError, MissingError, StorageError, SupersededError
from ckpt_service.format import MANIFEST, Manifest, Position
from ckpt_service.format.envelope import natural, parsing, seal, unseal
from ckpt_service.format.index import INDEX, MAX_INDEX_BYTES
from ckpt_service.format.manifest import Base
from ckpt_service.storage.run import bids, litter, pointers
from ckpt_service.storage.run.heads import Head
from ckpt_service.storage.run.marks import IntentMarkers, Purpose
from ckpt_service.storage.run.run import Attempt, Run, read_base
from ckpt_service.storage.stores import Folder, no_conditional_write

PROBE = "probe"
_CLAIM_TRIES = 100


def epoch_name(epoch: int) -> str:
    return f"{epoch:06d}"


@dataclass(frozen=True)
class Claim:
    """An epoch, and a random token that tells its holder from one in a folder of the same name."""

    epoch: int
    run_id: str
    token: str
    previous: int = 0  # the newest epoch before it, so that a missing claim shows; 0 if earlier ones may be deleted

    @classmethod
    def read(cls, run: Run, epoch: int) -> "Claim":
        def decode(data: bytes, path: str) -> "Claim":
            body = unseal(data, path)
            with parsing(path):
                if body["epoch"] != epoch:
                    raise ValueError("it was written under another name")
                return cls(epoch, str(body["run_id"]), str(body["token"]), natural(body["previous"]))

        return run.epochs.read(epoch_name(epoch), decode)

    def wait_until_seen(self, run: Run) -> None:
        """Wait while this host may be remembering the time before the run was made."""
        run.folder.store.wait_for((run.epochs / epoch_name(self.epoch)).path)

    def is_in(self, run: Run) -> bool:
        """Whether `run` is the very folder in which this claim was made."""
        try:
            return Claim.read(run, self.epoch) == self
        except MissingError:
            return False


class Writer:
    """Writes under a claim. `sequence` is the last one that may have been used in the claim's epoch."""

    def __init__(self, run: Run, claim: Claim, sequence: int = 0) -> None:
        self.run = run
        self.claim = claim
        self.sequence = sequence
        self.markers = IntentMarkers(run, epoch_name(claim.epoch))
        self._offered: set[Attempt] = set()  # whose manifests may have been written

    @classmethod
    def take_over(cls, run: Run, previous: Claim | None = None, drops_claims: bool = False) -> Self:
        """No earlier writer acknowledges a commit after this. A job gives its `previous` claim, so that it does
        not take the run back from a newer one. One that `drops_claims` will delete the earlier ones.
        """
        if MANIFEST in run.folder.names():
            raise CheckpointError(
                f"{run.folder.url} is one checkpoint, not a run. Give a new URL for the run, and this one as init_from"
            )
        if previous:
            cls(run, previous).check()
        writer = cls(run, _claim(run, drops_claims))
        writer.check()  # the number may have been free only because a newer job had deleted its claim
        writer.markers.make_folder()
        litter.clear(run, _last_saves(run))
        return writer

    def next_position(self) -> Position:
        self.sequence += 1
        return Position(self.claim.epoch, self.sequence)

    def check(self) -> None:
        """Raise unless we still hold the newest epoch."""
        if self.run.newest_epoch() <= self.claim.epoch and self.claim.is_in(self.run):
            return
        if (newest := self.run.newest_epoch()) > self.claim.epoch:  # again: a successor deletes earlier claims
            raise SupersededError(
                f"another job has taken over {self.run.folder.url} (that is job {newest}, and this is job "
                f"{self.claim.epoch}). Give each job its own URL, or open the run with read_only=True"
            )
        raise SupersededError(f"{self.run.folder.url} was deleted or replaced while this job was using it")

    def commit(self, attempt: Attempt, index: bytes, manifest: Manifest) -> None:
        """Commit a save whose data and parts are all durable. Returning acknowledges the commit."""
        folder = self.run.folder_of(attempt)
        sealed = manifest.encode()
        self.check()
        if manifest.base:
            self._check_base(folder, manifest.base)
        folder.put(INDEX, index)
        self._check_not_pruned(attempt)  # a pruning looks for the index after it marks
        self._offered.add(attempt)
        if not folder.create(MANIFEST, sealed):
            raise StorageError(f"{folder.url} already has another manifest")
        try:
            # A successor lists after it claims. If it has not claimed by now, it will see this commit.
            self._check_not_pruned(attempt)
        except CheckpointError as error:
            if not isinstance(error, StorageError) and INDEX not in folder.names():
                folder.delete([MANIFEST])  # a pruning that did not wait for it has taken its files
            raise
        self._offered.remove(attempt)

    def cause_of(self, error: CheckpointError, attempt: Attempt) -> CheckpointError:
        """Why a save's files or its base went while it was written, or `error` itself if the run does not tell."""
        try:
            self.check()
            self._check_not_pruned(attempt)
        except CheckpointError as cause:
            if isinstance(cause, StorageError):
                return error
            return cause
        return error

    def record_head(self, head: Head, position: Position) -> None:
        """Durably note that the run goes on from one of its checkpoints or snapshots, or from outside."""
        self.check()
        self.run.heads.write(position, head)
        self.check()

    def abandon(self, attempt: Attempt) -> None:
        """Delete the remains of a save that has failed.

        One that failed at its manifest stays. It is whole, and older checkpoints may have been removed in its favour.
        """
        if attempt not in self._offered and not self.run.is_committed(attempt):
            self.check()
            self.run.delete_files(attempt)
            pointers.remove(self.run, attempt)

    def _check_base(self, folder: Folder, base: Base) -> None:
        """Check the base's metadata. Each keeper has checked its own rank's files there."""
        place = self.run.folder_of(base.attempt)
        read_base(folder, base)
        place.read(INDEX, functools.partial(unseal, expected=base.index_checksum), MAX_INDEX_BYTES)
        if base.attempt in self.markers.on(Purpose.DAMAGED):
            raise DamageError(f"its base {place.url} has been found damaged")

    def _check_not_pruned(self, attempt: Attempt) -> None:
        if attempt in self.markers.on(Purpose.ABANDONING):
            url = self.run.folder_of(attempt).url
            raise CheckpointError(f"{url} was pruned as abandoned while it was being written")
        self.check()  # a pruning leaves its mark only for as long as we hold the epoch


def _last_saves(run: Run) -> Iterator[Attempt]:
    """Give each job's last checkpoint, at whose commit it may have been killed. The others are not worth a listing."""
    for _, attempts in itertools.groupby(reversed(run.attempts()), lambda attempt: attempt.position.epoch):
        yield from itertools.islice(filter(run.is_committed, attempts), 1)


def _claim(run: Run, drops_claims: bool) -> Claim:
    # Some stores take a conditional write for a plain one. The probe stays, so later jobs need only one try.
    if all(run.epochs.create(PROBE, uuid.uuid4().bytes) for _ in range(2)):
        raise no_conditional_write(run.epochs.url_of(PROBE))
    # Checkpoints may have been copied here without the epochs that they were written in.
    positions = [attempt.position for attempt in run.attempts()] + run.heads.positions()
    used = max((position.epoch for position in positions), default=0)
    for _ in range(_CLAIM_TRIES):
        newest = run.newest_epoch()
        try:
            run_id = Claim.read(run, newest).run_id
        except DamageError:
            if run.newest_epoch() != newest:
                continue
            run_id = uuid.uuid4().hex
        if not run.folder.store.has_atomic_create:
            used = max([used, *bids.listed(run.epochs).values()])
        previous = 0 if drops_claims else newest
        claim = Claim(max(newest, used) + 1, run_id, uuid.uuid4().hex, previous)
        if _create(run.epochs, claim):
            return claim
    raise StorageError(f"cannot claim {run.folder.url}: other jobs keep claiming it first")


def _create(epochs: Folder, claim: Claim) -> bool:
    name = epoch_name(claim.epoch)
    sealed = seal(asdict(claim), "a claim")
    if epochs.store.has_atomic_create:
        return epochs.create(name, sealed)
    return bids.create_alone(epochs, name, sealed)
