"""A rank's keeper: owns its buffers, and uploads and replicates each as soon as it is full.

For one save the trainer calls `begin`, then `acquire` and `filled` for each buffer, then `stage` and `finish`, or else
`abort`. Once `stage` has answered, the save needs nothing more from the trainer. A save has an upload for each tier
that it goes to, and neither upload waits for the other or fails with it. This never imports torch.
"""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.format import Manifest, Position
from ckpt_service.format.part import RankPart
from ckpt_service.memory.arena import Arena, ArenaHandle
from ckpt_service.protocol import Retry, Settings, Transport, call_spacing_s, now
from ckpt_service.protocol.keeper.death import DeathWatch
from ckpt_service.protocol.keeper.gathering import Gathering
from ckpt_service.protocol.keeper.holder import Holder
from ckpt_service.protocol.keeper.observer import Observer
from ckpt_service.protocol.keeper.pace import Pace
from ckpt_service.protocol.keeper.uploads import FEW_THREADS, IncomingSave, Replica, Target, TierUpload, Uploader, on
from ckpt_service.protocol.messages.hangs import Condition, Look, WitnessHandle
from ckpt_service.protocol.messages.job import Call, Caller, Reply
from ckpt_service.protocol.messages.saving import KeeperListener, Receipt, Staged, Ticket, Tier
from ckpt_service.protocol.processes import Process
from ckpt_service.storage.run import Attempt, Claim

HEARTBEAT_S = 2
_PROGRESS_S = 0.5
_WATCH_S = 0.2


class Keeper(Holder):
    """Serves one trainer, through each of its generations. If the trainer dies, the keeper finishes its uploads,
    holds its snapshots for a successor, and exits.
    """

    def __init__(self, transport: Transport, name: str, settings: Settings, coordinator: str, trainer_pid: int) -> None:
        arena = Arena.create(settings.staging.host_bytes, settings.has_memory_tier, transport.memory_threshold)
        super().__init__(transport, name, arena)
        self._settings = settings
        self._coordinator = transport.peer(KeeperListener, coordinator, settings.timeout_s, Retry.ALWAYS)  # type: ignore[type-abstract]
        self._gathering = Gathering(transport, settings, coordinator, self._tasks)
        self._trainer = Process(trainer_pid)
        self._death = DeathWatch(self._trainer)
        self._observer: Observer | None = None
        self._linger_s = settings.staging.linger_s
        self._caller: Caller | None = None
        # Apart, so that uploads that hang hold no snapshot back.
        self._uploader = Uploader(settings, transport, self._arena, self._cache)
        self._receivers = ThreadPoolExecutor(FEW_THREADS, "ckpt-receive")
        self._saves: dict[Position, IncomingSave] = {}
        self._for_storage = 0  # buffers that are lent for an upload, or in one
        self._shard_objects = 0  # the most that a save has had
        self._target: Target
        self._tasks.start(self._outlive_trainer(self._tasks.repeat("a keeper's heartbeat", self._send_heartbeat)))

    # For its trainer

    async def attach(
        self, caller: Caller, claim: Claim, check_storage: bool, witness: WitnessHandle | None
    ) -> ArenaHandle:
        """Begin to serve a generation. Returns where the trainer finds the buffers."""
        self._caller = caller
        if witness:
            self._observer = Observer(self._trainer.pid, witness)
        self._target = Target(self._settings.location, claim, self._settings.timeout_s)
        self._cache.run_id = claim.run_id
        if check_storage:
            await self._uploader.check_storage(self._target, caller.rank)
        return self._arena.handle

    async def keep_ledger(self) -> None:
        """Write down from now on what the buffers hold, since a custodian has them too."""
        self._cache.keeps_ledger = True

    async def begin(
        self, ticket: Ticket, parts: Mapping[Tier, RankPart], within_s: float = 0
    ) -> tuple[list[int], list[int]]:
        """Begin a save, whose upload may be spread over `within_s`.

        Returns the objects that the trainer must copy, and lends it the buffers that are free.
        """
        position = ticket.attempt.position
        replicas = ticket.replicas
        uploads = {tier: TierUpload(part) for tier, part in parts.items()}
        stored_bytes = 0
        stored_objects = 0
        if ticket.durable:
            stored_bytes = parts[Tier.STORAGE].stream_bytes
            stored_objects = parts[Tier.STORAGE].object_count
        target = self._target
        if ticket.location:
            target = Target(ticket.location, ticket.lineage.claim, target.timeout_s)
        save = IncomingSave(ticket, target, uploads, Pace(stored_bytes, within_s))
        self._saves[position] = save
        part = save.part
        self._shard_objects = max(self._shard_objects, part.object_count)
        if replicas:
            self._cache.advance(position, replicas.keep)
            try:
                self._cache.check_room(part, replicas.incoming_bytes)
            except CheckpointError as error:
                uploads[Tier.MEMORY].error = error
            # Storage gets fresh copies, since nothing has checked what has been lying in memory.
            for number in range(stored_objects, part.object_count):
                buffer = self._cache.find(replicas.keep, part.content_of(number))
                if buffer is not None:
                    self._distribute(save, number, buffer)
        save.tasks = [asyncio.create_task(self._see_through(save, tier)) for tier in uploads]
        wanted = [number for number in range(part.object_count) if number not in save.filled]
        lent = self._lend(save, len(wanted))
        if len(lent) < len(wanted):
            await self.hurry()
        return wanted, lent

    async def acquire(self, position: Position, wanted: int) -> list[int]:
        """Wait for a free buffer, and lend as many of those `wanted` as are free."""
        save = self._saves[position]
        await self._until(lambda: save.error or self._room(save) > 0)
        if save.error:
            raise as_checkpoint_error(save.error)
        return self._lend(save, wanted)

    async def filled(self, position: Position, buffers: dict[int, int]) -> None:
        """Take back `buffers`, which are listed by the object that each holds. Never raises: nobody waits."""
        if save := self._saves.get(position):
            for number, buffer in buffers.items():
                if buffer in save.lent and number not in save.filled:
                    save.lent.remove(buffer)
                    if save.ticket.durable:
                        self._for_storage -= 1
                    self._distribute(save, number, buffer)
                    self._buffers.release([buffer])

    async def stage(self, position: Position, buffers: dict[int, int], staged: Staged) -> None:
        """Take the rest of a save. Calls overtake each other, so `buffers` says again which holds each object."""
        save = self._saves[position]
        await self.filled(position, buffers)
        save.staged = staged
        await self._notify()

    async def finish(self, position: Position) -> None:
        """End a staged save. Returns once the coordinator has been told, whether of success or failure."""
        if save := self._saves.get(position):
            await self._end(save)

    async def abort(self, position: Position, error: CheckpointError) -> bool:
        """Fail a save whose buffers the trainer has stopped writing to. False if it had not begun, or is over."""
        save = self._saves.get(position)
        if save:
            save.fail(error)
            await self._end(save)
        return save is not None

    async def give_up_upload(self, position: Position, error: CheckpointError) -> None:
        if save := self._saves.get(position):
            upload = save.uploads[Tier.STORAGE]
            upload.error = upload.error or error
            save.pace.hurried.set()
            await self._notify()

    async def hurry(self, position: Position | None = None) -> None:
        """Upload a save, or else all, as fast as storage allows, since somebody is waiting."""
        for at, save in self._saves.items():
            if position in (None, at):
                save.pace.hurried.set()

    async def stay_on(self, cpus: set[int]) -> None:
        """Keep to the cores that are near the trainer's GPU, if it has a process of its own."""

    async def retire(self, linger: bool = True) -> None:
        """Go on as if the trainer had died. Unless it is to `linger`, it ends with its uploads."""
        if not linger:
            self._linger_s = 0
        self._death.cancel()

    async def exit(self) -> None:
        self._uploader.close()
        self._receivers.shutdown(wait=False, cancel_futures=True)
        await super().exit()

    # For the ranks of its node

    async def speak(self, coordinator_id: str, ranks: int, call: Call) -> Reply:
        return await self._gathering.speak(coordinator_id, ranks, call)

    # For the coordinator, other keepers and a driver

    async def kill_trainer(self) -> None:
        """Kill it at once. Ray would first ask a frozen one to exit, and wait."""
        self._trainer.kill()

    async def is_trainer_running(self) -> bool:
        """Whether it lives and is not stopped."""
        return self._trainer.is_alive and not self._trainer.is_stopped

    async def look(self, training_thread: int) -> Look:
        """Find out where the trainer is. It takes a few seconds if that holds the GIL."""
        if self._observer is None or not self._trainer.is_alive:
            return Look(Condition.UNSEEN)
        return await asyncio.to_thread(self._observer.look, training_thread)

    async def warn(self, text: str) -> None:
        """Have the trainer log a warning now, or else write it to the trainer's standard error."""
        if self._observer and self._trainer.is_alive:
            await asyncio.to_thread(self._observer.warn, text)

    async def is_busy_with(self, position: Position) -> bool:
        return position in self._saves

    async def receive(self, replica: Replica, number: int, content: int, data: Any) -> bool:
        """Take one object of a replica. With no `data`, take it from the last snapshot, or else return False."""
        self._cache.advance(replica.position, replica.keep)
        shard = self._cache.filling(replica.position, replica.rank)
        if data is None:
            if (buffer := self._cache.find(replica.keep, content)) is not None:
                self._cache.hold(shard, number, content, buffer)
            return buffer is not None
        if not (taken := self._buffers.take(1, for_trainer=False)):
            raise ServiceError("the keeper that holds its replica has no free buffer")
        self._cache.hold(shard, number, content, taken[0])
        try:
            await on(self._receivers, self._arena.write, taken[0], data)
        finally:
            self._buffers.release(taken)
        return True

    async def receive_part(self, replica: Replica, sealed: bytes) -> None:
        self._cache.advance(replica.position, replica.keep)
        self._cache.complete(replica.position, replica.rank, sealed)

    async def keep_metadata(self, manifest: Manifest, index: bytes) -> None:
        self._cache.keep_metadata(manifest, index)

    async def store(self, position: Position, rank: int, attempt: Attempt) -> None:
        """Upload a shard from the cache."""
        shard = self._cache.shard(position, rank)
        buffers = dict(shard.buffers)
        self._buffers.share(buffers.values())
        try:
            await self._uploader.store(self._target, shard.part or b"", buffers, rank, attempt)
        finally:
            self._buffers.release(buffers.values())
            await self._notify()

    def _room(self, save: IncomingSave) -> int:
        """Uploads have one shard's worth between them, or a budget that no snapshot needs."""
        settings = self._settings
        objects = self._shard_objects
        if not save.ticket.durable or (settings.staging.host_bytes and not settings.has_memory_tier):
            return self._buffers.free
        if settings.has_memory_tier:
            quota = objects
        else:
            quota = max(objects, 2)
        return min(self._buffers.free, quota - self._for_storage)

    def _lend(self, save: IncomingSave, wanted: int) -> list[int]:
        if save.error:
            return []
        lent = self._buffers.take(min(wanted, self._room(save)))
        save.lent.update(lent)
        if save.ticket.durable:
            self._for_storage += len(lent)
        return lent

    def _distribute(self, save: IncomingSave, number: int, buffer: int) -> None:
        """Send an object on its way to each tier that wants it."""
        save.filled.add(number)
        for tier, upload in save.uploads.items():
            if number < upload.part.object_count:
                upload.running += 1
                if tier is Tier.STORAGE:
                    self._for_storage += 1
                self._buffers.share([buffer])
                self._tasks.start(self._carry(save, tier, number, buffer))

    async def _carry(self, save: IncomingSave, tier: Tier, number: int, buffer: int) -> None:
        await self._uploader.carry(save, tier, number, buffer)
        save.uploads[tier].running -= 1
        if tier is Tier.STORAGE:
            self._for_storage -= 1
        self._buffers.release([buffer])
        await self._notify()

    async def _see_through(self, save: IncomingSave, tier: Tier) -> None:
        upload = save.uploads[tier]
        ticket = save.ticket
        timeout_s = self._settings.timeout_s

        def is_over() -> bool:
            is_staged = save.staged is not None and len(save.filled) == save.part.object_count
            return not upload.running and (is_staged or upload.error is not None)

        report: Receipt | CheckpointError
        try:
            await asyncio.wait_for(self._until(is_over), timeout_s)
            receipt = upload.error or await self._uploader.conclude(save, tier)
            report = upload.error or receipt
        except TimeoutError:
            late = CheckpointError(f"it did not finish writing within timeout_s={timeout_s:g}")
            report = upload.error or late
            upload.error = report
        except Exception as error:
            report = as_checkpoint_error(error)
            upload.error = report
        # If there is no coordinator, none is waiting for this, and the trainer learns so from its own call.
        with suppress(ServiceError):
            await self._coordinator.ask(KeeperListener.report, tier, ticket.attempt.position, ticket.rank, report)

    async def _end(self, save: IncomingSave) -> None:
        self._buffers.release(save.lent)
        if save.ticket.durable:
            self._for_storage -= len(save.lent)
        save.lent.clear()
        await self._notify()
        await asyncio.gather(*save.tasks)
        self._saves.pop(save.ticket.attempt.position, None)

    async def _send_heartbeat(self) -> None:
        saves = [save for save in self._saves.values() if save.ticket.durable]
        uploaded = [(save.ticket.attempt.position, save.ticket.rank, save.uploaded_bytes) for save in saves]
        with suppress(ServiceError):
            for position in await self._coordinator.ask(KeeperListener.heartbeat, uploaded):
                await self.hurry(position)
        pause_s = _PROGRESS_S if saves else HEARTBEAT_S
        if self._caller:
            pause_s = max(pause_s, call_spacing_s(self._caller.world_size))
        await asyncio.sleep(pause_s)

    async def _outlive_trainer(self, heartbeats: asyncio.Task[None]) -> None:
        notices = []
        if await self._death.wait():
            notices.append(self._tasks.start(self._tell_death()))
        try:
            await self.hurry()
            for save in self._saves.values():
                if save.staged is None:
                    save.fail(ServiceError("it died before its shard was copied to host memory"))
            await asyncio.gather(*notices, *map(self._end, list(self._saves.values())))
            heartbeats.cancel()
            with suppress(ServiceError):
                if self._caller:
                    await self._coordinator.ask(KeeperListener.on_rank_death, self._caller)
            deadline = now() + self._linger_s
            if not self._cache.is_empty:
                self._buffers.give_back_free()
            while not self._cache.is_empty and now() < deadline:
                await asyncio.sleep(_WATCH_S)
        finally:
            asyncio.get_running_loop().call_later(0.01, self._end_soon)  # after an error has been logged

    async def _tell_death(self) -> None:
        """Do not wait for the uploads, since the order of the ranks' ends tells which was the cause."""
        with suppress(ServiceError):
            if self._caller:
                await self._coordinator.ask(KeeperListener.on_exit, self._caller, self._death.exit_code)

    async def _until(self, holds: Callable[[], object]) -> None:
        async with self._changed:
            await self._changed.wait_for(holds)
