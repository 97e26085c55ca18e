"""Which of a keeper's buffers are in use. One may be uploading, replicating and on the shelf at once."""

import itertools
from collections import Counter
from collections.abc import Iterable

from ckpt_service.memory.arena import Arena


class Buffers:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._users: Counter[int] = Counter()

    @property
    def free(self) -> int:
        return self.arena.buffers - len(self._users)

    def take(self, count: int, *, for_trainer: bool = True) -> list[int]:
        """Up to `count` free ones. The trainer pins those it is given, so it always gets the lowest."""
        numbers = range(self.arena.buffers)
        free = (number for number in (numbers if for_trainer else reversed(numbers)) if number not in self._users)
        taken = list(itertools.islice(free, max(count, 0)))
        self._users.update(taken)
        return taken

    def share(self, buffers: Iterable[int]) -> None:
        self._users.update(buffers)

    def release(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            self._users[buffer] -= 1
            if not self._users[buffer]:
                del self._users[buffer]

    def give_back_free(self) -> None:
        """Return their memory to the host. Call when no trainer will write again."""
        for number in range(self.arena.buffers):
            if number not in self._users:
                self.arena.discard(number)
