"""Where a keeper takes a save's objects: to storage, and to its own cache and its replica's."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ckpt_service.errors import CheckpointError, DamageError, StorageError, as_checkpoint_error
from ckpt_service.format import Position
from ckpt_service.format.envelope import checksum_of
from ckpt_service.format.part import RankPart, data_name, part_name
from ckpt_service.memory.arena import Arena
from ckpt_service.protocol import Peer, Settings, Transport
from ckpt_service.protocol.keeper.base_check import BaseCheck
from ckpt_service.protocol.keeper.buffers import SnapshotCache
from ckpt_service.protocol.keeper.pace import Pace
from ckpt_service.protocol.messages.saving import Receipt, Staged, Ticket, Tier
from ckpt_service.storage.run import Attempt, Claim, Run, Writer
from ckpt_service.storage.stores import THREADS, Location

T = TypeVar("T")

# The trainer shares the cores. More are needed only to fill a network, or to take in replicas as fast as they come.
FEW_THREADS = 8
# Each takes a buffer's worth of the transport's memory, on both nodes.
_REPLICAS_IN_FLIGHT = 2


class Replica(NamedTuple):
    """A rank's shard of a snapshot, and the older snapshot that stays meanwhile."""

    position: Position
    rank: int
    keep: Position | None


class ReplicaHolder(Protocol):
    """Another keeper, as the one whose replica it holds knows it."""

    async def receive(self, replica: Replica, number: int, content: int, data: Any) -> bool: ...

    async def receive_part(self, replica: Replica, sealed: bytes) -> None: ...


@dataclass
class Target:
    """A run that the coordinator has claimed."""

    location: Location
    claim: Claim
    timeout_s: float

    @functools.cached_property
    def run(self) -> Run:
        return Run(self.location.open(self.timeout_s, is_known=True))

    def put_part(self, attempt: Attempt, rank: int, sealed: bytes) -> None:
        self.run.folder_of(attempt).put(part_name(rank), sealed)
        self.check(rank)

    def check(self, rank: int) -> None:
        """Raise unless this host sees that very run."""
        if not self.claim.is_in(self.run):
            if self.run.newest_epoch() > self.claim.epoch:
                Writer(self.run, self.claim).check()  # its successor has deleted the claim
            raise StorageError(
                f"rank {rank} does not find this job's claim in {self.run.folder.url}. Either it sees another "
                "disk under that path than the coordinator does, or the run was deleted. All ranks need one "
                "shared file system or bucket"
            )


@dataclass
class TierUpload:
    part: RankPart  # with no values yet
    running: int = 0
    error: CheckpointError | None = None


@dataclass
class IncomingSave:
    ticket: Ticket
    target: Target
    uploads: dict[Tier, TierUpload]
    pace: Pace  # of the upload to storage
    lent: set[int] = field(default_factory=set)  # buffers that the trainer may be writing to
    filled: set[int] = field(default_factory=set)  # by the number of the object
    uploaded_bytes: int = 0
    staged: Staged | None = None
    tasks: list[asyncio.Task[None]] = field(default_factory=list)

    @property
    def part(self) -> RankPart:
        """All that the trainer gives. An incremental upload takes only the start of it."""
        return max((upload.part for upload in self.uploads.values()), key=lambda part: part.object_count)

    @property
    def error(self) -> CheckpointError | None:
        """Set once no upload is left."""
        errors = [upload.error for upload in self.uploads.values()]
        if not all(errors):
            return None
        return errors[0]

    def fail(self, error: CheckpointError) -> None:
        for upload in self.uploads.values():
            upload.error = upload.error or error
        self.pace.hurried.set()


class Uploader:
    """Moves the objects that it is given. Who holds their buffers meanwhile is the keeper's business."""

    def __init__(self, settings: Settings, transport: Transport, arena: Arena, cache: SnapshotCache) -> None:
        self._settings = settings
        self._transport = transport
        self._arena = arena
        self._cache = cache
        threads = THREADS
        if settings.location.protocol == "file":
            threads = FEW_THREADS
        self._threads = ThreadPoolExecutor(threads, "ckpt-upload")
        self._replicating = asyncio.Semaphore(_REPLICAS_IN_FLIGHT)
        self._base_check = BaseCheck()

    async def check_storage(self, target: Target, rank: int) -> None:
        await on(self._threads, lambda: target.claim.wait_until_seen(target.run))
        await on(self._threads, target.check, rank)

    async def carry(self, save: IncomingSave, tier: Tier, number: int, buffer: int) -> None:
        """Take one object to a tier. A failure becomes that upload's error."""
        upload = save.uploads[tier]
        ticket = save.ticket
        data = self._arena.view(buffer, upload.part.size_of(number))

        def put() -> None:
            if not upload.error:
                save.target.run.folder_of(ticket.attempt).put(data_name(ticket.rank, number), data)

        try:
            if tier is Tier.STORAGE:
                await save.pace.admit(len(data))
                await on(self._threads, put)
                save.uploaded_bytes += len(data)
            elif not upload.error:
                await self._keep_in_memory(save, number, buffer, data)
        except Exception as error:
            upload.error = upload.error or as_checkpoint_error(error)

    async def conclude(self, save: IncomingSave, tier: Tier) -> Receipt:
        """Add the part, once all the objects are in the tier."""
        ticket = save.ticket
        staged = save.staged
        part = save.uploads[tier].part
        assert staged is not None
        sealed = replace(part, values=staged.values).encode()
        if tier is Tier.STORAGE:
            if ticket.location:
                await self.check_storage(save.target, ticket.rank)
            if ticket.stored_base and len(part.inherited):
                base = save.target.run.folder_of(ticket.stored_base)
                await on(self._threads, self._base_check.check, base, ticket.rank)
            await on(self._threads, save.target.put_part, ticket.attempt, ticket.rank, sealed)
        else:
            self._cache.complete(ticket.attempt.position, ticket.rank, sealed)
            if found := self._replica_of(ticket):
                other, replica = found
                await other.ask(ReplicaHolder.receive_part, replica, sealed)
        base_bytes = 0
        if tier is Tier.STORAGE:
            base_bytes = staged.base_bytes
        return Receipt(checksum_of(sealed), part.stream_bytes, staged.digests, base_bytes, staged.unchanged_bytes)

    async def store(
        self, target: Target, sealed: bytes, buffers: Mapping[int, int], rank: int, attempt: Attempt
    ) -> None:
        """Upload a shard of a snapshot, given its part and its objects' buffers."""
        part = RankPart.decode(sealed, "a snapshot's part", checksum_of(sealed))
        folder = target.run.folder_of(attempt)

        def put(number: int) -> None:
            data = self._arena.view(buffers[number], part.size_of(number))
            if not part.matches(part.span_of(number)[0], data):
                raise DamageError(f"the shard of rank {rank} is damaged in memory")
            folder.put(data_name(rank, number), data)

        # No thread may be reading a buffer any more when this ends.
        results = await asyncio.gather(*(on(self._threads, put, n) for n in buffers), return_exceptions=True)
        for error in filter(None, results):
            raise error
        await on(self._threads, target.put_part, attempt, rank, sealed)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _keep_in_memory(self, save: IncomingSave, number: int, buffer: int, data: memoryview) -> None:
        ticket = save.ticket
        content = save.part.content_of(number)
        is_old = ticket.replicas and self._cache.find(ticket.replicas.keep, content) is not None
        self._cache.hold(self._cache.filling(ticket.attempt.position, ticket.rank), number, content, buffer)
        if found := self._replica_of(ticket):
            other, replica = found
            if not (is_old and await other.ask(ReplicaHolder.receive, replica, number, content, None)):
                async with self._replicating:
                    if not save.uploads[Tier.MEMORY].error:
                        await other.ask(ReplicaHolder.receive, replica, number, content, np.frombuffer(data, np.uint8))

    def _replica_of(self, ticket: Ticket) -> tuple[Peer[ReplicaHolder], Replica] | None:
        """Find the keeper that holds this rank's replica."""
        if not (ticket.replicas and ticket.replicas.replica_to):
            return None
        other = self._transport.peer(ReplicaHolder, ticket.replicas.replica_to, ticket.replicas.timeout_s)  # type: ignore[type-abstract]
        return other, Replica(ticket.attempt.position, ticket.rank, ticket.replicas.keep)


def on(threads: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> Awaitable[T]:
    return asyncio.get_running_loop().run_in_executor(threads, function, *args)
