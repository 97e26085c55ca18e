"""The rows of an epoch that no rank has seen yet, block by block. Here the ids are checked."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray

from ckpt_service.actors.data.feed import Feed
from ckpt_service.actors.data.key_set import KeySet
from ckpt_service.actors.data.keys import Keys, ids_of, keys_of
from ckpt_service.actors.data.place import PlaceState
from ckpt_service.actors.data.record import keys_in
from ckpt_service.errors import CheckpointError

_BLOCKS_AHEAD = 4
# A row that is owed from the last epoch is also one of this epoch. So it needs a second key, far from all others.
_OWED_STRIDE = 0x9E3779B97F4A7C15

_keys_task: Any = ray.remote(num_cpus=0)(keys_of)


class Portion(NamedTuple):
    """Some rows of a block."""

    block: ray.ObjectRef
    rows: NDArray[np.intp]
    keys: Keys

    @property
    def size(self) -> int:
        return len(self.rows)

    def cut(self, size: int) -> tuple["Portion", "Portion"]:
        head = Portion(self.block, self.rows[:size], self.keys[:size])
        return head, Portion(self.block, self.rows[size:], self.keys[size:])


class Unseen:
    """Serves one pass, from the `place` of all ranks together."""

    def __init__(self, feed: Feed, place: PlaceState) -> None:
        self._feed = feed
        self._place = place
        self._owed = np.array(place["owed"], np.uint64)
        self._second_keys = self._owed + np.arange(1, len(self._owed) + 1, dtype=np.uint64) * np.uint64(_OWED_STRIDE)
        self._met = KeySet()

    def portions(self, blocks: Iterable[ray.ObjectRef]) -> Iterator[Portion]:
        seen = KeySet()
        unmet = 0
        for page in self._place["merged"] + self._place["recent"]:
            keys = keys_in(page)
            seen.add(keys)
            unmet += len(keys)
        for block, keys in self._with_keys(blocks):
            whole = self._with_owed(block, keys)
            order = np.argsort(whole.keys)
            self._meet(Portion(block, whole.rows[order], whole.keys[order]))
            is_new = np.empty(whole.size, bool)
            is_new[order] = ~seen.has(whole.keys[order])
            new = Portion(block, whole.rows[is_new], whole.keys[is_new])
            unmet -= whole.size - new.size
            if new.size:
                yield new
        if unmet:
            raise CheckpointError(
                f"the dataset {self._feed.name!r} lacks {unmet} of the ids that were seen in epoch "
                f"{self._place['epoch']}, so rows may have been repeated. Its rows and their ids must be the same at "
                "each execution. To go on with other data, leave the shard out of one restore, with only=[...]"
            )

    def own_keys(self, keys: Iterable[int]) -> list[int]:
        """Give the keys that these rows have in any epoch."""
        own = dict(zip(self._second_keys.tolist(), self._owed.tolist(), strict=True))
        return [own.get(key, key) for key in keys]

    def _with_keys(self, blocks: Iterable[ray.ObjectRef]) -> Iterator[tuple[ray.ObjectRef, Keys]]:
        calls = deque[tuple[ray.ObjectRef, Any]]()
        for block in blocks:
            calls.append((block, _keys_task.remote(block, self._feed.name, self._feed.id_column)))
            if len(calls) == _BLOCKS_AHEAD:
                first, call = calls.popleft()
                yield first, ray.get(call)
        for block, call in calls:
            yield block, ray.get(call)

    def _with_owed(self, block: ray.ObjectRef, keys: Keys) -> Portion:
        rows = np.arange(len(keys))
        debts = np.flatnonzero(np.isin(self._owed, keys))
        again = np.array([np.argmax(keys == key) for key in self._owed[debts]], np.intp)
        return Portion(block, np.concatenate([again, rows]), np.concatenate([self._second_keys[debts], keys]))

    def _meet(self, ordered: Portion) -> None:
        """Refuse an id that comes twice, since a resume between the two would lose the second row."""
        is_repeated = self._met.has(ordered.keys)
        is_repeated[1:] |= ordered.keys[1:] == ordered.keys[:-1]
        if is_repeated.any():
            feed = self._feed
            row = ordered.rows[is_repeated][-1]
            value = ids_of(ray.get(ordered.block), feed.name, feed.id_column)[int(row)].as_py()
            raise CheckpointError(
                f"the dataset {feed.name!r} has two rows with {value!r} in its id column {feed.id_column!r}. "
                "Each row needs an id of its own, so a map that makes several rows of one must give them new ids"
            )
        self._met.add(ordered.keys)
