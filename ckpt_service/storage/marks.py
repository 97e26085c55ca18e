"""How a pruning and a live job keep out of each other's way, with no lock that could stall training.

Each writes its own mark on an attempt, and only then looks for the other's. So at least one sees the
other, and gives way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_service.storage.run import Attempt, Run
from ckpt_service.storage.store import Folder, in_parallel


class Mark:
    PRUNING = "pruning"

    @staticmethod
    def restoring(epoch: int) -> str:
        """It lapses when another job takes the run over."""
        return f"restoring-{epoch:06d}"


@dataclass(frozen=True)
class Marks:
    run: Run

    @property
    def _folder(self) -> Folder:
        return self.run.folder / "marks"

    def add(self, mark: str, attempts: Sequence[Attempt]) -> None:
        in_parallel(lambda attempt: self._folder.put(f"{attempt.name}.{mark}", b""), attempts)

    def remove(self, mark: str, attempts: Sequence[Attempt]) -> None:
        self._folder.delete(f"{attempt.name}.{mark}" for attempt in attempts)

    def all(self) -> list[tuple[Attempt, str]]:
        found = (
            (Attempt.parse(name), mark) for name, _, mark in (item.partition(".") for item in self._folder.names())
        )
        return [(attempt, mark) for attempt, mark in found if attempt and mark.startswith((Mark.PRUNING, "restoring-"))]

    def with_mark(self, mark: str) -> set[Attempt]:
        return {attempt for attempt, found in self.all() if found == mark}

    def has(self, mark: str, attempt: Attempt) -> bool:
        return attempt in self.with_mark(mark)
