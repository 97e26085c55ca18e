"""A rank's keeper: owns its buffers, and hashes, uploads and replicates each as soon as it is full.

For one save the trainer calls `begin`, then `acquire` and `filled` for each buffer, and last `finish`
or `abort`. After `finish` the save needs nothing more from the trainer. A save has a leg for each tier
that it goes to, and neither leg waits for the other or fails with it. This never imports torch.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from ckpt_service.errors import CheckpointError, DamageError, ServiceError, StorageError, as_checkpoint_error
from ckpt_service.format.envelope import checksum_of
from ckpt_service.format.layout import Name
from ckpt_service.format.manifest import Manifest, Position
from ckpt_service.format.part import Part, block_checksums, data_name, part_name
from ckpt_service.memory.arena import Arena, ArenaHandle
from ckpt_service.protocol.buffers import Buffers
from ckpt_service.protocol.messages import Peers, Receipt, Ticket, Tier
from ckpt_service.protocol.settings import Settings
from ckpt_service.protocol.shelf import Inventory, Shelf
from ckpt_service.protocol.tasks import Tasks
from ckpt_service.storage.run import Attempt, Run
from ckpt_service.storage.store import THREADS
from ckpt_service.storage.writer import Claim, Writer

T = TypeVar("T")

# The trainer shares the cores. More are needed only to fill a network, or to hash a snapshot before the next is due.
_THREADS = 8
# Each takes a buffer's worth of Ray's object store, on both nodes.
_REPLICAS_IN_FLIGHT = 2


@dataclass
class _Leg:
    running: int = 0
    error: CheckpointError | None = None


@dataclass
class _Intake:
    ticket: Ticket
    part: Part
    legs: dict[Tier, _Leg]
    lent: set[int] = field(default_factory=set)  # buffers that the trainer may be writing to
    filled: set[int] = field(default_factory=set)  # by the number of the object
    checksums: dict[int, bytes] = field(default_factory=dict)
    uploaded_bytes: int = 0
    ending: tuple[dict[Name, bytes], bytes] | None = None  # values and digests
    tasks: list[asyncio.Task[None]] = field(default_factory=list)

    @property
    def error(self) -> CheckpointError | None:
        """Set once no leg is left."""
        errors = [leg.error for leg in self.legs.values()]
        return errors[0] if all(errors) else None

    def fail(self, error: CheckpointError) -> None:
        for leg in self.legs.values():
            leg.error = leg.error or error


class Keeper:
    """All methods run on one event loop. It outlives the generations of its trainer, which `attach` in turn."""

    def __init__(self, settings: Settings, peers: Peers, coordinator: str, node: str) -> None:
        self._settings, self._peers, self._coordinator, self._node = settings, peers, coordinator, node
        self._arena = Arena.create(settings.staging.host_bytes, fine=settings.has_memory_tier)
        self._buffers = Buffers(self._arena)
        self._shelf = Shelf(self._buffers)
        # Apart, so that uploads that hang hold no snapshot back.
        self._uploaders = ThreadPoolExecutor(
            _THREADS if settings.location.protocol == "file" else THREADS, "ckpt-upload"
        )
        self._hashers = ThreadPoolExecutor(THREADS if settings.has_memory_tier else _THREADS, "ckpt-hash")
        self._replicating = asyncio.Semaphore(_REPLICAS_IN_FLIGHT)
        self._intakes: dict[Position, _Intake] = {}
        self._for_storage = 0  # buffers that are lent for an upload, or in one
        self._changed = asyncio.Condition()
        self._tasks = Tasks()
        self._claim: Claim | None = None

    @functools.cached_property
    def _run(self) -> Run:
        return Run(self._settings.location.open(self._settings.timeout_s, is_known=True))

    # For its trainer

    async def attach(self, claim: Claim, rank: int, check_storage: bool) -> ArenaHandle:
        self._claim = claim
        if check_storage:
            await _on(self._uploaders, self._check_same_storage, rank)
        return self._arena.handle

    async def begin(self, ticket: Ticket, part: Part) -> list[int]:
        """`part` has the sizes and offsets, and as yet no values or checksums. Lends the buffers that are free."""
        position, shelving = ticket.attempt.position, ticket.shelving
        legs = {tier: _Leg() for tier, used in ((Tier.STORAGE, ticket.durable), (Tier.MEMORY, shelving)) if used}
        intake = self._intakes[position] = _Intake(ticket, part, legs)
        if shelving:
            self._shelf.advance(position, shelving.keep)
            try:
                replicas = sum(-(-nbytes // part.object_bytes) for nbytes in shelving.incoming_bytes)
                self._shelf.check_room(part.objects, replicas)
            except CheckpointError as error:
                legs[Tier.MEMORY].error = error
        intake.tasks = [asyncio.create_task(self._see_through(intake, tier)) for tier in legs]
        return self._lend(intake, part.objects)

    async def acquire(self, position: Position, wanted: int) -> list[int]:
        """Wait for a free buffer, and lend as many of those `wanted` as are free."""
        intake = self._intakes[position]
        await self._until(lambda: intake.error or self._room(intake) > 0)
        if intake.error:
            raise as_checkpoint_error(intake.error)
        return self._lend(intake, wanted)

    async def filled(self, position: Position, first: int, buffers: list[int]) -> None:
        """`buffers` hold the stream's objects from the `first` on. Never raises: nobody waits for it."""
        if intake := self._intakes.get(position):
            for number, buffer in enumerate(buffers, first):
                self._take_in(intake, number, buffer)

    async def finish(self, position: Position, buffers: list[int], values: dict[Name, bytes], digests: bytes) -> None:
        """Returns once the coordinator has been told, whether of success or failure.

        Calls overtake each other, so `buffers` says again which holds each object.
        """
        intake = self._intakes[position]
        await self.filled(position, 0, buffers)
        intake.ending = values, digests
        await self._end(intake)

    async def abort(self, position: Position, error: CheckpointError) -> bool:
        """The trainer has stopped writing to this save's buffers. False if it had not begun, or is over."""
        intake = self._intakes.get(position)
        if intake:
            intake.fail(error)
            await self._end(intake)
        return intake is not None

    async def give_up_upload(self, position: Position, error: CheckpointError) -> None:
        if intake := self._intakes.get(position):
            leg = intake.legs[Tier.STORAGE]
            leg.error = leg.error or error
            await self._notify()

    async def drain(self, why: str) -> None:
        """The trainer is gone: see staged saves through, and give up the others."""
        for intake in self._intakes.values():
            if intake.ending is None:
                intake.fail(ServiceError(f"it {why} before its shard was staged"))
        await asyncio.gather(*map(self._end, list(self._intakes.values())))

    # For the coordinator and other keepers

    async def is_busy_with(self, position: Position) -> bool:
        return position in self._intakes

    async def inventory(self) -> Inventory:
        return self._shelf.inventory(self._claim.run_id if self._claim else None, self._node)

    async def receive(self, position: Position, keep: Position | None, rank: int, number: int, data: Any) -> None:
        """Take one object of a replica."""
        self._shelf.advance(position, keep)
        shard, taken = self._shelf.filling(position, rank), self._buffers.take(1, for_trainer=False)
        if not taken:
            raise ServiceError("the keeper that holds its replica has no free buffer")
        shard.buffers[number] = taken[0]
        self._buffers.share(taken)
        try:
            await _on(self._hashers, self._arena.write, taken[0], data)
        finally:
            self._buffers.release(taken)

    async def receive_part(self, position: Position, keep: Position | None, rank: int, part: bytes) -> None:
        self._shelf.advance(position, keep)
        self._shelf.filling(position, rank).part = part

    async def seal(self, manifest: Manifest, index: bytes) -> None:
        self._shelf.seal(manifest, index)

    async def release(self, run_id: str, newer: Position) -> None:
        """A `newer` snapshot is complete in other keepers."""
        self._shelf.drop(newer if self._claim and self._claim.run_id == run_id else None)

    async def store(self, position: Position, rank: int, attempt: Attempt) -> None:
        """Upload a shard from the shelf."""
        shard, folder = self._shelf.shard(position, rank), self._run.folder_of(attempt)
        sealed, buffers = shard.part or b"", dict(shard.buffers)
        part = Part.decode(sealed, "a snapshot's part", checksum_of(sealed))

        def put(number: int) -> None:
            data = self._arena.view(buffers[number], part.size_of(number))
            if not part.matches(number * part.object_bytes, data):
                raise DamageError(f"the shard of rank {rank} is damaged in memory")
            folder.put(data_name(rank, number), data)

        self._buffers.share(buffers.values())
        results = await asyncio.gather(*(_on(self._uploaders, put, n) for n in buffers), return_exceptions=True)
        self._buffers.release(buffers.values())
        await self._notify()
        for error in filter(None, results):
            raise error
        await _on(self._uploaders, self._put_part, attempt, rank, sealed)

    # For ranks that restore

    async def metadata(self, position: Position, name: str) -> bytes:
        return self._shelf.metadata(position, name)

    async def locate(self, position: Position, rank: int) -> tuple[bytes | None, ArenaHandle, dict[int, int]]:
        """A shard's part, and where a process on this node finds its objects."""
        shard = self._shelf.shard(position, rank)
        return shard.part, self._arena.handle, shard.buffers

    async def read(self, position: Position, rank: int, number: int, start: int, count: int) -> np.ndarray:
        buffer = self._shelf.shard(position, rank).buffers[number]
        return np.frombuffer(self._arena.view(buffer, start + count)[start:], np.uint8)

    def _room(self, intake: _Intake) -> int:
        """Uploads have one shard's worth between them, or a budget that no snapshot needs."""
        settings, objects = self._settings, intake.part.objects
        if not intake.ticket.durable or (settings.staging.host_bytes and not settings.has_memory_tier):
            return self._buffers.free
        quota = objects if settings.has_memory_tier else max(objects, 2)
        return min(self._buffers.free, quota - self._for_storage)

    def _lend(self, intake: _Intake, wanted: int) -> list[int]:
        lent = self._buffers.take(0 if intake.error else min(wanted, self._room(intake)))
        intake.lent.update(lent)
        self._for_storage += len(lent) * intake.ticket.durable
        return lent

    def _take_in(self, intake: _Intake, number: int, buffer: int) -> None:
        if buffer in intake.lent and number not in intake.filled:
            intake.lent.remove(buffer)
            intake.filled.add(number)
            for tier, leg in intake.legs.items():
                leg.running += 1
                self._buffers.share([buffer])
                self._tasks.start(self._carry(intake, tier, number, buffer))
            self._tasks.start(self._hash(intake, number, buffer))

    async def _hash(self, intake: _Intake, number: int, buffer: int) -> None:
        data = self._arena.view(buffer, intake.part.size_of(number))
        try:
            intake.checksums[number] = await _on(self._hashers, block_checksums, data, intake.part.block_bytes)
        except Exception as error:
            intake.fail(as_checkpoint_error(error))
        self._buffers.release([buffer])
        await self._notify()

    async def _carry(self, intake: _Intake, tier: Tier, number: int, buffer: int) -> None:
        leg, ticket = intake.legs[tier], intake.ticket
        data = self._arena.view(buffer, intake.part.size_of(number))

        def upload() -> None:
            if not leg.error:
                self._run.folder_of(ticket.attempt).put(data_name(ticket.rank, number), data)

        try:
            if tier is Tier.STORAGE:
                await _on(self._uploaders, upload)
                intake.uploaded_bytes += len(data)
            elif not leg.error:
                self._shelf.filling(ticket.attempt.position, ticket.rank).buffers[number] = buffer
                self._buffers.share([buffer])
                await self._replicate(intake, "receive", number, np.frombuffer(data, np.uint8))
        except Exception as error:
            leg.error = leg.error or as_checkpoint_error(error)
        leg.running -= 1
        self._for_storage -= tier is Tier.STORAGE
        self._buffers.release([buffer])
        await self._notify()

    async def _replicate(self, intake: _Intake, method: str, *args: Any) -> None:
        ticket = intake.ticket
        async with self._replicating:
            if ticket.shelving and ticket.shelving.replica_to and not intake.legs[Tier.MEMORY].error:
                about = ticket.attempt.position, ticket.shelving.keep, ticket.rank
                timeout_s = self._settings.join_timeout_s
                await self._peers.call(ticket.shelving.replica_to, method, *about, *args, timeout_s=timeout_s)

    async def _see_through(self, intake: _Intake, tier: Tier) -> None:
        leg, ticket, timeout_s = intake.legs[tier], intake.ticket, self._settings.timeout_s

        def is_over() -> bool:
            is_staged = intake.ending is not None and len(intake.checksums) == intake.part.objects
            return not leg.running and (is_staged or leg.error is not None)

        report: Receipt | CheckpointError
        try:
            await asyncio.wait_for(self._until(is_over), timeout_s)
            receipt = leg.error or await self._conclude(intake, tier)
            report = leg.error or receipt
        except TimeoutError:
            late = CheckpointError(f"it did not finish writing within timeout_s={timeout_s:g}")
            report = leg.error = leg.error or late
        except Exception as error:
            report = leg.error = as_checkpoint_error(error)
        await self._tell("report", tier, ticket.attempt.position, ticket.rank, report)

    async def _conclude(self, intake: _Intake, tier: Tier) -> Receipt:
        ticket, (values, digests) = intake.ticket, intake.ending or ({}, b"")
        checksums = b"".join(intake.checksums[number] for number in range(intake.part.objects))
        sealed = replace(intake.part, values=values, checksums=checksums).encode()
        if tier is Tier.STORAGE:
            await _on(self._uploaders, self._put_part, ticket.attempt, ticket.rank, sealed)
        else:
            self._shelf.filling(ticket.attempt.position, ticket.rank).part = sealed
            await self._replicate(intake, "receive_part", sealed)
        return Receipt(checksum_of(sealed), intake.part.stream_bytes, digests)

    async def _end(self, intake: _Intake) -> None:
        self._buffers.release(intake.lent)
        self._for_storage -= len(intake.lent) * intake.ticket.durable
        intake.lent.clear()
        await self._notify()
        await asyncio.gather(*intake.tasks)
        self._intakes.pop(intake.ticket.attempt.position, None)

    async def _tell(self, method: str, *args: Any) -> Any:
        # If there is no coordinator, none is waiting for this, and the trainer hears so from its own call.
        with suppress(ServiceError):
            return await self._peers.deliver(self._coordinator, method, *args, timeout_s=self._settings.timeout_s)

    def _put_part(self, attempt: Attempt, rank: int, sealed: bytes) -> None:
        self._run.folder_of(attempt).put(part_name(rank), sealed)
        self._check_same_storage(rank)

    def _check_same_storage(self, rank: int) -> None:
        if not (self._claim and self._claim.is_in(self._run)):
            if self._claim and self._run.newest_epoch() > self._claim.epoch:
                Writer(self._run, self._claim).check()  # its successor has deleted the claim
            raise StorageError(
                f"rank {rank} does not find this job's claim in {self._run.folder.url}. Either it sees another "
                "disk under that path than the coordinator does, or the run was deleted. All ranks need one "
                "shared file system or bucket"
            )

    async def _until(self, holds: Callable[[], object]) -> None:
        async with self._changed:
            await self._changed.wait_for(holds)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()


def _on(threads: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> Awaitable[T]:
    return asyncio.get_running_loop().run_in_executor(threads, function, *args)
