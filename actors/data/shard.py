"""A Ray Data shard as a value of the state."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NoReturn

import ray
from ray.data import DataContext, DataIterator
from ray.data.block import BlockAccessor

from ckpt_service.actors.data import internals
from ckpt_service.actors.data.dealer import Desk
from ckpt_service.actors.data.hand import Hand
from ckpt_service.actors.data.keys import Keys
from ckpt_service.actors.data.place import Place, emptied, joined
from ckpt_service.actors.data.split import Batching
from ckpt_service.errors import CheckpointError
from ckpt_service.options import whole_number
from ckpt_service.protocol.messages.job import Caller
from ckpt_service.state.per_rank import Share

_ROWS_AT_ONCE = 256

Items = Generator[tuple[Any, Keys], None, None]


@dataclass(frozen=True)
class _Repeatable(Iterable[Any]):
    """Like the iterables of Ray, it can be made once and looped over in each epoch."""

    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()


class DatasetShard(Share, DataIterator):
    """One rank's shard of a Ray dataset. It has `iter_batches`, `iter_torch_batches` and `iter_rows`, as in Ray.

    A loop over one of them goes through the rest of the epoch, and a row counts as seen once it is yielded. After a
    restore, a loop that is running goes on from the restored place. All ranks must iterate together.
    """

    value: Place

    def __init__(self, desk: Desk, caller: Caller, stop: Future[None]) -> None:
        super().__init__(Place(desk.id_column))
        self._desk = desk
        self._caller = caller
        self._stop = stop

    def __repr__(self) -> str:
        return f"DatasetShard({self._desk.name!r}, epoch={self.epoch})"

    @property
    def epoch(self) -> int:
        """How many epochs are complete. An epoch is complete once a loop has asked for a batch after its last."""
        return self.value.epoch

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        def rows(hand: Hand) -> Items:
            with closing(internals.formatted(hand.batches(_ROWS_AT_ONCE), 1, None)) as batches:
                for block, keys in batches:
                    each: Iterator[Any] = BlockAccessor.for_block(block).iter_rows(public_row_format=True)
                    yield from zip(each, keys.reshape(-1, 1), strict=True)

        return _Repeatable(lambda: self._iterate(Batching(1, False), rows))

    def _iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        **steps: Any,
    ) -> Iterable[Any]:
        """Ray's methods for batches all end here."""
        if batch_size is None:
            raise CheckpointError("give the shard a batch_size, or the ranks would get unequal numbers of batches")
        batching = Batching(whole_number("batch_size", batch_size, 1), bool(drop_last))

        def batches(hand: Hand) -> Items:
            blocks = hand.batches(batching.size, local_shuffle_buffer_size, local_shuffle_seed)
            return internals.formatted(blocks, prefetch_batches, batch_format, **steps)

        return _Repeatable(lambda: self._iterate(batching, batches))

    def _iterate(self, batching: Batching, items_of: Callable[[Hand], Items]) -> Iterator[Any]:
        """Make a pass, and another whenever the place has changed under it."""
        place = self.value
        while True:
            turn = object()
            place.turn = turn
            hand = Hand(self._desk, self._caller, self._stop, place.state_dict(), batching)
            with closing(hand), closing(items_of(hand)) as items:
                for item, keys in items:
                    place.record.add(keys)
                    yield item
                    if place.turn is not turn:
                        break
                else:
                    place.end_epoch(hand.end.owed)
                    return

    def stats(self) -> str:
        return ray.get(self._desk.dealer.stats.remote())

    def schema(self) -> Any:
        return ray.get(self._desk.dealer.schema.remote(self._desk.feed))

    def get_context(self) -> DataContext:
        return DataContext.get_current()

    def state_dict(self) -> dict[str, Any]:
        return dict(self.value.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self.value.load_state_dict(state)

    def inherit(self, states: list[Any], is_new: bool) -> Any:
        for state in states:
            self.value.require_fit(state)
        if is_new:
            return emptied(states[0])
        return joined(states)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CheckpointError(
            "this method reads ahead of the loop, so the shard could not tell which rows were seen. "
            "Use iter_batches, iter_torch_batches or iter_rows"
        )

    to_tf = _refuse
    to_torch = _refuse
    iter_jax_batches = _refuse
    _to_ref_bundle_iterator = _refuse  # for `materialize`

    def __reduce__(self) -> NoReturn:
        raise TypeError("a dataset shard cannot go to another process, whose rows the state would not count")
