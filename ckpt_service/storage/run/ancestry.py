"""A run's history as a tree: which checkpoint each one went on from, and which heads no longer shape that."""

import bisect
import itertools
from collections.abc import Collection

from ckpt_service.errors import DamageError
from ckpt_service.format import Position
from ckpt_service.source import Source
from ckpt_service.storage.run.heads import Head
from ckpt_service.storage.run.run import Attempt, Run


class Ancestry:
    """Works out `parents`: for each of the `attempts`, the nearest of them that leads to it, or None."""

    def __init__(self, run: Run, attempts: Collection[Attempt]) -> None:
        self._attempts = {attempt.position: attempt for attempt in attempts}
        self._heads = {position: _head(run, position) for position in run.heads.positions()}
        # None for a head that leads out of the run, or cannot be read.
        self._targets = {position: _target(run, head) for position, head in self._heads.items()}
        self.parents: dict[Attempt, Attempt | None] = {}
        for position, before, _ in self._walk():
            if attempt := self._attempts.get(position):
                self.parents[attempt] = None
                if isinstance(before, Attempt):
                    self.parents[attempt] = before

    def spent_heads(self, newest_commit: Position) -> list[Position]:
        """List the heads that can go, in this order, with no change to any lineage. It needs all the run's attempts."""
        targets = sorted(filter(None, self._targets.values()))
        unused = [
            position
            for position, following in itertools.pairwise(sorted({*self._attempts, *self._targets}))
            if position in self._targets
            and following in self._targets
            and bisect.bisect_left(targets, position) == bisect.bisect_left(targets, following)
        ]
        for position in unused:
            del self._targets[position]
        # After the newest commit, a head that skips no folder may still skip a snapshot.
        return unused + [
            position
            for position, before, after in self._walk()
            if position in self._targets and before == after and position < newest_commit
            if after is None or not self._says_more(position)
        ]

    def _says_more(self, position: Position) -> bool:
        """Whether a head matters to whoever comes back to a checkpoint before it, though it skips no folder."""
        head = self._heads[position]
        if head is None:
            return False
        has_options = self._targets[position] is not None and isinstance(head.target, Source)
        return has_options or bool(head.skip or head.tries)

    def _walk(self) -> list[tuple[Position, object, object]]:
        """Each event in order, with what the run went on from before it and after it."""
        events: list[tuple[Position, object, object]] = []
        before: object = None
        for position in sorted({*self._attempts, *self._targets}):
            if position not in self._targets:
                after: object = self._attempts[position]
            elif (target := self._targets[position]) is None:
                after = position  # a new root
            else:
                at = bisect.bisect_right(events, target, key=lambda event: event[0])
                after = events[at - 1][2] if at else None
            events.append((position, before, after))
            before = after
        return events


def _head(run: Run, position: Position) -> Head | None:
    try:
        return run.heads.read(position)
    except DamageError:
        return None


def _target(run: Run, head: Head | None) -> Position | None:
    if head is None:
        return None
    return run.position_of(head.target)
