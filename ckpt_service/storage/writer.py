"""The run's one writer: claims an epoch, commits checkpoints and records heads."""

import uuid
from dataclasses import dataclass
from typing import Self

from ckpt_service.errors import CheckpointError, DamageError, MissingError, StorageError, SupersededError
from ckpt_service.format.envelope import parsing, seal, unseal
from ckpt_service.format.index import INDEX
from ckpt_service.format.manifest import MANIFEST, Manifest, Position
from ckpt_service.options import Source
from ckpt_service.storage import pointers
from ckpt_service.storage.marks import Mark, Marks
from ckpt_service.storage.run import Attempt, Run, encode_head, position_name

_CLAIM_TRIES = 100


@dataclass(frozen=True)
class Claim:
    """An epoch, and a random token that tells its holder from one in a folder of the same name."""

    epoch: int
    run_id: str
    token: str

    @classmethod
    def read(cls, run: Run, epoch: int) -> Self:
        name = f"{epoch:06d}"
        body = unseal(run.epochs.get(name), run.epochs.url_of(name))
        with parsing(run.epochs.url_of(name)):
            return cls(epoch, str(body["run_id"]), str(body["token"]))

    def is_in(self, run: Run) -> bool:
        """Whether `run` is the very folder in which this claim was made."""
        try:
            return Claim.read(run, self.epoch) == self
        except MissingError:
            return False


class Writer:
    """`sequence` is the last one that may have been used in the claim's epoch."""

    def __init__(self, run: Run, claim: Claim, sequence: int = 0) -> None:
        self.run, self.claim, self.sequence = run, claim, sequence

    @classmethod
    def take_over(cls, run: Run, previous: Claim | None = None) -> Self:
        """No earlier writer acknowledges a commit after this. A job gives its `previous` claim, so that it does
        not take the run back from a newer one.
        """
        if MANIFEST in run.folder.names():
            raise CheckpointError(
                f"{run.folder.url} is one checkpoint, not a run. Give a new URL for the run, and this one as init_from"
            )
        if previous:
            cls(run, previous).check()
        return cls(run, _claim(run))

    def next_position(self) -> Position:
        self.sequence += 1
        return Position(self.claim.epoch, self.sequence)

    def check(self) -> None:
        """Raise unless we still hold the newest epoch."""
        newest = self.run.newest_epoch()
        if newest > self.claim.epoch:
            raise SupersededError(
                f"another job has taken over {self.run.folder.url} (it has epoch {newest}, this one "
                f"{self.claim.epoch}). Give each job its own URL, or open the run with read_only=True"
            )
        if not self.claim.is_in(self.run):
            raise SupersededError(f"{self.run.folder.url} was deleted or replaced while this job was using it")

    def commit(self, attempt: Attempt, index: bytes, manifest: Manifest) -> None:
        """Call when every rank's data and part are durable. Returning acknowledges the commit."""
        folder = self.run.folder_of(attempt)
        self.check()
        folder.put(INDEX, index)
        if not folder.create(MANIFEST, manifest.encode()):
            raise StorageError(f"{folder.url} already has another manifest")
        # A successor lists after it claims. If it has not claimed by now, it will see this commit.
        self.check()
        # Likewise a pruning looks for the manifest after it marks.
        if Marks(self.run).has(Mark.PRUNING, attempt):
            raise CheckpointError(f"{folder.url} was pruned as abandoned while it was being written")

    def record_head(self, target: Position | Source, position: Position) -> None:
        """Durably note that the run goes on from one of its checkpoints or snapshots, or from outside."""
        self.check()
        if not self.run.heads.create(position_name(position), encode_head(position, target)):
            raise StorageError(f"{self.run.heads.url_of(position_name(position))} already exists")
        self.check()

    def withdraw(self, attempt: Attempt) -> None:
        """Delete its manifest, after which it is no checkpoint."""
        self.check()
        self.run.folder_of(attempt).delete([MANIFEST])

    def discard(self, attempt: Attempt) -> None:
        """Delete the files of ours in its folder, the manifest first."""
        self.withdraw(attempt)
        self.run.delete_files(attempt)
        pointers.remove(self.run, attempt)


def _claim(run: Run) -> Claim:
    # Checkpoints may have been copied here without the epochs that they were written in.
    positions = [attempt.position for attempt in run.attempts()] + run.head_positions()
    used = max((position.epoch for position in positions), default=0)
    for _ in range(_CLAIM_TRIES):
        newest = run.newest_epoch()
        try:
            run_id = Claim.read(run, newest).run_id
        except DamageError:
            run_id = uuid.uuid4().hex
        claim = Claim(max(newest, used) + 1, run_id, uuid.uuid4().hex)
        if run.epochs.create(f"{claim.epoch:06d}", seal({"run_id": run_id, "token": claim.token})):
            return claim
    raise StorageError(f"cannot claim {run.folder.url}: other jobs keep claiming it first")
