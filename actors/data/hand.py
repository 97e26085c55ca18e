"""One rank's side of a pass: it fetches the rows that it is dealt, and makes batches of them."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data.block import Block, BlockAccessor
from ray.exceptions import RayError, RayTaskError

from ckpt_service.actors.data import internals
from ckpt_service.actors.data.dealer import Desk, End
from ckpt_service.actors.data.keys import Keys
from ckpt_service.actors.data.place import PlaceState
from ckpt_service.actors.data.split import Batching
from ckpt_service.actors.data.unseen import Portion
from ckpt_service.actors.runtime.transport import cause_of
from ckpt_service.errors import CheckpointError, ServiceError
from ckpt_service.protocol.messages.job import Caller

_KEY_COLUMN = "__ckpt_service_key"  # it takes the keys through a local shuffle
_POLL_S = 0.1


class Hand:
    """Building it waits for the other ranks. Every wait ends with a ServiceError once `stop` is done."""

    end: End  # once `batches` has yielded the last

    def __init__(self, desk: Desk, caller: Caller, stop: Future[None], place: PlaceState, batching: Batching) -> None:
        self._desk = desk
        self._rank = caller.rank
        self._stop = stop
        self._batching = batching
        self._is_closed = False
        join = desk.dealer.join.options(max_task_retries=-1)  # a dealer that has died may still be starting
        self._label = self._get(join.remote(desk.feed, caller, place, batching))

    def batches(
        self, size: int, shuffle_rows: int | None = None, shuffle_seed: int | None = None
    ) -> Iterator[tuple[Block, Keys]]:
        """Yield each batch with its keys. It runs on a thread of Ray's, ahead of the loop.

        Every rank gets as many, unless they are of another `size` than the loop takes, which then cuts them up.
        """
        count = 0
        last = None
        for batch in internals.batched(self._blocks(), size, self._batching.drop_last, shuffle_rows, shuffle_seed):
            if last is not None:
                yield self._apart(last)
            last = batch
            count += 1
        if last is None:
            return
        if count == self.end.batches or size != self._batching.size:
            yield self._apart(last)
            return
        # Other ranks have one row more, which is a batch more.
        rows = BlockAccessor.for_block(last)
        half = rows.num_rows() // 2
        yield self._apart(rows.slice(0, half, copy=False))
        yield self._apart(rows.slice(half, rows.num_rows(), copy=False))

    def close(self) -> None:
        self._is_closed = True
        if ray.is_initialized():  # or the call would start a cluster
            self._desk.dealer.leave.remote(self._label, self._rank)

    def _blocks(self) -> Iterator[Block]:
        while isinstance(dealt := self._get(self._desk.dealer.take.remote(self._label, self._rank)), Portion):
            block = BlockAccessor.for_block(self._get(dealt.block))
            if (np.diff(dealt.rows) == 1).all():
                rows = block.slice(int(dealt.rows[0]), int(dealt.rows[-1]) + 1, copy=False)
            else:
                rows = block.take(dealt.rows)
            yield BlockAccessor.for_block(rows).upsert_column(_KEY_COLUMN, pa.array(dealt.keys))
        self.end = dealt

    def _apart(self, batch: Block) -> tuple[Block, Keys]:
        rows: Any = BlockAccessor.for_block(batch)
        hidden = {_KEY_COLUMN}
        if self._desk.generates_ids:
            hidden.add(self._desk.id_column)
        shown = rows.select([column for column in rows.column_names() if column not in hidden])
        return shown, batch[_KEY_COLUMN].to_numpy()

    def _get(self, reference: Any) -> Any:
        while not (self._is_closed or self._stop.done()):
            try:
                if ray.wait([reference], timeout=_POLL_S)[0]:
                    return ray.get(reference)
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, CheckpointError):
                    raise error.cause from None
                raise ServiceError(f"the dataset {self._desk.name!r} was lost: {cause_of(error)}") from None
        raise ServiceError("the group has ended")
