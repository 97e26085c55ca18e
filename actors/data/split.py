"""Splitting a stream of rows among the ranks, so that all get the same number of batches and no row is lost."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ckpt_service.actors.data.unseen import Portion


class Batching(NamedTuple):
    size: int
    drop_last: bool


class Split:
    """Once `deal` has ended, each rank has to make `batches` batches, and the keys in `left` have gone to none."""

    def __init__(self, world_size: int, batching: Batching) -> None:
        self._batching = batching
        self._counts = np.zeros(world_size, np.int64)
        self._held = deque[Portion]()
        self._rows = 0  # dealt or held
        self.batches = 0
        self.left: list[int] = []

    def deal(self, portions: Iterable[Portion]) -> Iterator[tuple[int, Portion]]:
        """Yield each portion with its rank. Only the last few are cut, so that most blocks go to one rank."""
        counts = self._counts
        for portion in portions:
            self._held.append(portion)
            self._rows += portion.size
            # No rank gets more than it is sure to be due, should the stream end here.
            while self._held and counts.min() + self._held[0].size <= self._rows // len(counts):
                rank = int(counts.argmin())
                yield from self._give(rank, self._held[0].size)
        yield from self._deal_the_rest()

    def _deal_the_rest(self) -> Iterator[tuple[int, Portion]]:
        size, drop_last = self._batching
        each, extra = divmod(self._rows, len(self._counts))
        # A rank with one row less may have to make two batches of its last, and it needs two rows for that.
        if drop_last or size == 1 or each == 0:
            extra = 0
        for rank, count in enumerate(self._counts.tolist()):
            yield from self._give(rank, each + (rank < extra) - count)
        if drop_last:
            self.batches = each // size
        else:
            self.batches = -(-(each + bool(extra)) // size)
            self.left = [key for portion in self._held for key in portion.keys.tolist()]
        self._held.clear()

    def _give(self, rank: int, rows: int) -> Iterator[tuple[int, Portion]]:
        self._counts[rank] += rows
        while rows:
            head, tail = self._held.popleft().cut(rows)
            if tail.size:
                self._held.appendleft(tail)
            rows -= head.size
            yield rank, head
