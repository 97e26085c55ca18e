"""The actor that executes a dataset and deals its rows to the ranks. It holds nothing that a checkpoint needs."""

import asyncio
import os
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.data import Dataset
from ray.exceptions import RayError, RayTaskError, UserCodeException
from ray.train import DataConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ckpt_service.actors.data import internals
from ckpt_service.actors.data.feed import Feed
from ckpt_service.actors.data.place import PlaceState, joined
from ckpt_service.actors.data.split import Batching, Split
from ckpt_service.actors.data.unseen import Portion, Unseen
from ckpt_service.errors import CheckpointError, ServiceError, abbreviate
from ckpt_service.protocol.messages.job import Caller

# As long as a process group waits by default, since one rank may be evaluating.
_GATHERING_S = 1800.0


class Desk(NamedTuple):
    """What a rank needs in order to reach a dataset."""

    name: str
    id_column: str
    generates_ids: bool
    dealer: Any
    # Calls bring it along, since Ray cannot promise to restart an actor that was given large arguments. It is in a
    # list, so that it is fetched only once.
    feed: list[ray.ObjectRef]


class End(NamedTuple):
    """The epoch has no more rows. Each rank makes so many batches in this pass, and the next epoch gets `owed`."""

    batches: int
    owed: list[int]


def start_dealer(name: str, dataset: Dataset, config: DataConfig) -> Desk:
    """Start one on this node, which ends with this process. It takes no resources, and is replaced if it dies."""
    feed = Feed.of(name, dataset, config)
    actor: Any = ray.remote(Dealer).options(
        num_cpus=0,
        max_restarts=-1,
        max_concurrency=1 << 16,  # every rank may be waiting in a call
        scheduling_strategy=NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
    )
    return Desk(name, feed.id_column, feed.generates_ids, actor.remote(name), [ray.put(feed)])


@dataclass
class _Gathering:
    """The ranks that wait for the next pass."""

    generation: int
    arrivals: dict[int, tuple[PlaceState, Batching]] = field(default_factory=dict)
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    label: str = field(default_factory=lambda: uuid.uuid4().hex)


class Dealer:
    """Serves one pass at a time. A failure that a new group may get over is a ServiceError."""

    def __init__(self, name: str) -> None:
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # Ray would warn of it on any thread
        self._name = name
        self._feed: Feed | None = None
        self._gathering = _Gathering(0)
        self._pass: _Pass | None = None
        self._last: _Pass | None = None

    async def join(self, stored: list[ray.ObjectRef], caller: Caller, place: PlaceState, batching: Batching) -> str:
        """Wait until every rank has brought its place, and return the label of the pass that then begins."""
        feed = await self._fetch(stored)
        if caller.generation < self._gathering.generation:
            raise ServiceError("the group has ended")
        if caller.generation > self._gathering.generation:
            self._gather_anew(caller.generation)
        gathering = self._gathering
        gathering.arrivals[caller.rank] = place, batching
        if len(gathering.arrivals) == caller.world_size:
            await self.shutdown_executor()
            self._pass = _Pass(feed, gathering)
            self._last = self._pass
            self._gather_anew(caller.generation)
        try:
            await asyncio.wait_for(gathering.is_over.wait(), _GATHERING_S)
        except TimeoutError:
            missing = [rank for rank in range(caller.world_size) if rank not in gathering.arrivals]
            raise CheckpointError(
                f"ranks {abbreviate(missing)} have not begun to iterate over the dataset {self._name!r} within "
                f"{_GATHERING_S:g} s. All ranks must iterate over it together"
            ) from None
        return gathering.label

    async def take(self, label: str, rank: int) -> Portion | End:
        if not (self._pass and self._pass.label == label):
            raise ServiceError(f"the pass over the dataset {self._name!r} has been ended")
        return await self._pass.take(rank)

    async def leave(self, label: str, rank: int) -> None:
        """Deal no more to this rank. With the last one, the execution ends."""
        if self._pass and self._pass.label == label:
            self._pass.queues.pop(rank, None)
            if not self._pass.queues:
                await self.shutdown_executor()

    async def shutdown_executor(self) -> None:
        """End the pass, and wait for nothing. Ray Train calls it by this name, once its workers have ended."""
        if self._pass:
            self._pass.stop()
        self._pass = None

    async def stats(self) -> str:
        if not self._last:
            return ""
        return await asyncio.to_thread(self._last.execution.stats)

    async def schema(self, stored: list[ray.ObjectRef]) -> Any:
        feed = await self._fetch(stored)
        return await asyncio.to_thread(feed.dataset.schema)

    async def _fetch(self, stored: list[ray.ObjectRef]) -> Feed:
        feed = self._feed or await stored[0]
        self._feed = feed
        return feed

    def _gather_anew(self, generation: int) -> None:
        self._gathering.is_over.set()
        self._gathering = _Gathering(generation)


class _Pass:
    """It executes the dataset only as far as some rank is waiting for rows."""

    def __init__(self, feed: Feed, gathering: _Gathering) -> None:
        self.label = gathering.label
        self._feed = feed
        self._arrivals = [arrival for _, arrival in sorted(gathering.arrivals.items())]
        self.queues = {rank: deque[Portion]() for rank in gathering.arrivals}
        self.execution = internals.Execution(feed.name, feed.dataset, feed.options, len(self.queues))
        self._deals = self._deal()
        self._end: End | None = None
        self._advance: asyncio.Task[None] | None = None

    async def take(self, rank: int) -> Portion | End:
        while not self.queues.get(rank):
            if rank not in self.queues:
                raise ServiceError(f"the pass over the dataset {self._feed.name!r} has been ended")
            if self._end and rank > 0:
                return self._end._replace(owed=[])  # one place holds them
            if self._end:
                return self._end
            if self._advance is None:
                self._advance = asyncio.create_task(self._deal_one())
            await asyncio.shield(self._advance)
        return self.queues[rank].popleft()

    def stop(self) -> None:
        self.queues.clear()
        asyncio.get_running_loop().run_in_executor(None, self.execution.stop)

    async def _deal_one(self) -> None:
        """If this fails it stays in `_advance`, so that every rank gets its error."""
        try:
            dealt = await asyncio.to_thread(next, self._deals)
        except Exception as error:
            asyncio.get_running_loop().run_in_executor(None, self.execution.stop)
            raise _reworded(error, self._feed.name) from None
        if isinstance(dealt, End):
            self._end = dealt
        elif (queue := self.queues.get(dealt[0])) is not None:
            queue.append(dealt[1])
        self._advance = None

    def _deal(self) -> Iterator[tuple[int, Portion] | End]:
        name = self._feed.name
        places, batchings = zip(*self._arrivals, strict=True)
        if len(set(batchings)) > 1:
            raise CheckpointError(f"all ranks must iterate over the dataset {name!r} with one batch_size and drop_last")
        if len({place["epoch"] for place in places}) > 1:
            raise CheckpointError(
                f"some ranks have left an epoch of the dataset {name!r} that others have finished. "
                "All ranks must take the same number of batches"
            )
        place = joined(places)
        unseen = Unseen(self._feed, place)
        split = Split(len(places), batchings[0])
        yield from split.deal(unseen.portions(self.execution.blocks(place["epoch"])))
        if not (split.batches or place["merged"] or place["recent"]):
            raise CheckpointError(f"the dataset {name!r} has too few rows for a batch on each of {len(places)} ranks")
        yield End(split.batches, unseen.own_keys(split.left))


def _reworded(error: BaseException, name: str) -> CheckpointError:
    cause = error
    if isinstance(error, RayTaskError):
        cause = error.cause
    if isinstance(cause, CheckpointError):
        return cause
    if isinstance(cause, RayError) and not isinstance(cause, UserCodeException):
        return ServiceError(f"Ray could not execute the dataset {name!r}: {error}")
    return CheckpointError(f"the dataset {name!r} has failed: {type(error).__name__}: {error}")
