"""The run's one writer: claims an epoch, commits checkpoints and records heads."""

import re
import uuid
from dataclasses import dataclass
from typing import Self

from ckpt_service.errors import CheckpointError, DamageError, MissingError, StorageError, SupersededError
from ckpt_service.format.envelope import parsing, seal, unseal
from ckpt_service.format.index import INDEX
from ckpt_service.format.manifest import MANIFEST, Manifest, Position
from ckpt_service.options import Source
from ckpt_service.storage.run import Attempt, Run, encode_head, position_name

_CLAIM_TRIES = 100
# With the temporary names that a local store gives them at first.
_NAMES = rf"({INDEX}|rank-\d+\.part|rank-\d+-\d+\.data)"
_OUR_FILE = re.compile(rf"{_NAMES}|\.({MANIFEST}|{_NAMES})\.[0-9a-f]{{32}}\.tmp")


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
    """Building one takes the run over: no earlier writer acknowledges a commit after that."""

    def __init__(self, run: Run) -> None:
        self.run = run
        if MANIFEST in run.folder.names():
            raise CheckpointError(
                f"{run.folder.url} is one checkpoint, not a run. Give a new URL for the run, and this one as init_from"
            )
        self.claim = self._claim()
        self._sequence = 0

    def next_position(self) -> Position:
        self._sequence += 1
        return Position(self.claim.epoch, self._sequence)

    def check(self) -> None:
        """Raise unless we still hold the newest epoch."""
        newest = self._newest_epoch()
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

    def record_head(self, target: Position | Source) -> None:
        """Durably note that the run goes on from one of its checkpoints, or from outside."""
        position = self.next_position()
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
        folder = self.run.folder_of(attempt)
        folder.delete(filter(_OUR_FILE.fullmatch, folder.names()))
        folder.store.remove_empty(folder.path)

    def _newest_epoch(self) -> int:
        return max((int(name) for name in self.run.epochs.names() if name.isdecimal()), default=0)

    def _claim(self) -> Claim:
        # Checkpoints may have been copied here without the epochs that they were written in.
        positions = [attempt.position for attempt in self.run.attempts()] + self.run.head_positions()
        used = max((position.epoch for position in positions), default=0)
        for _ in range(_CLAIM_TRIES):
            newest = self._newest_epoch()
            try:
                run_id = Claim.read(self.run, newest).run_id
            except DamageError:
                run_id = uuid.uuid4().hex
            claim = Claim(max(newest, used) + 1, run_id, uuid.uuid4().hex)
            if self.run.epochs.create(f"{claim.epoch:06d}", seal({"run_id": run_id, "token": claim.token})):
                return claim
        raise StorageError(f"cannot claim {self.run.folder.url}: other jobs keep claiming it first")
