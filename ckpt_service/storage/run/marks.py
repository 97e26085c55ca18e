"""How whoever deletes and whoever commits or reads keep out of each other's way, with no lock to stall training.

Each writes its own mark on an attempt, and only then looks for the other's. So at least one sees the other, and
gives way. A commit's mark is its index. A mark is removed only by its owner, or once it has lapsed.

A mark is empty, so that it can be written to a full disk. That is why damage is noted as a mark too.
"""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.stores import in_parallel

# Ten times as long as a request is retried. By then a process that made a mark has acted on it, or never will.
LAPSE_S = 1200.0


class Purpose(StrEnum):
    ABANDONING = "abandoning"  # a save that has not reached its commit
    DELETING = "deleting"  # a checkpoint
    RESTORING = "restoring"
    READING = "reading"  # for as long as the owner's name says
    DAMAGED = "damaged"  # it has no owner, and stays until the checkpoint is gone or has been read in full


def reader(token: str, lease_s: int) -> str:
    """Name the owner of a mark that lapses early."""
    return f"{lease_s}s{token}"


_NAME = re.compile(rf"([^.]+)\.({'|'.join(Purpose)})-([0-9a-z]+)")


class IntentMarker(NamedTuple):
    attempt: Attempt
    purpose: Purpose
    owner: str

    @property
    def name(self) -> str:
        return f"{self.attempt.name}.{self.purpose}-{self.owner}"


class IntentMarkers:
    """The `owner` is a writer's epoch, or the random token of a pruning or a reader."""

    def __init__(self, run: Run, owner: str = "0") -> None:
        self._folder = run.folder / "marks"
        self._owner = owner

    def make_folder(self) -> None:
        """Have the folder on a disk belong to the job's user. Readers, who may be other users, do not make it."""
        self._folder.store.make_folder(self._folder.path)

    def lack_folder(self) -> bool:
        return self._folder.store.is_local and self._folder.name not in self._folder.parent.names()

    def add(self, purpose: Purpose, attempts: Sequence[Attempt]) -> None:
        in_parallel(lambda attempt: self._folder.put(IntentMarker(attempt, purpose, self._owner).name, b""), attempts)

    def remove(self, purpose: Purpose, attempts: Iterable[Attempt]) -> None:
        self.clear(IntentMarker(attempt, purpose, self._owner) for attempt in attempts)

    def clear(self, markers: Iterable[IntentMarker]) -> None:
        self._folder.delete(marker.name for marker in markers)

    def all(self, purpose: Purpose | None = None) -> list[IntentMarker]:
        matches = filter(None, map(_NAME.fullmatch, self._folder.names()))
        found = [
            IntentMarker(attempt, Purpose(match[2]), match[3])
            for match in matches
            if (attempt := Attempt.parse(match[1]))
        ]
        return [marker for marker in found if purpose in (None, marker.purpose)]

    def on(self, purpose: Purpose) -> set[Attempt]:
        return {marker.attempt for marker in self.all(purpose)}

    def has_lapsed(self, marker: IntentMarker) -> bool:
        """Say whether a mark is too old to count, or is gone."""
        age_s = self._folder.age_s(marker.name)
        if age_s is None or age_s >= LAPSE_S:
            return True
        lease = re.match(r"(\d{1,4})s", marker.owner)
        return marker.purpose is Purpose.READING and lease is not None and age_s >= int(lease[1])

    def held(self, *purposes: Purpose) -> set[Attempt]:
        """Find the checkpoints that have a mark for one of `purposes` which still counts."""
        return {marker.attempt for marker in self.all() if marker.purpose in purposes and not self.has_lapsed(marker)}
