"""A rank's keeper: owns its buffers, and hashes and uploads each as soon as it is full.

For one save the trainer calls `begin`, then `acquire` and `filled` for each buffer, and last `finish`
or `abort`. After `finish` the save needs nothing more from the trainer. This never imports torch.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ckpt_service.errors import CheckpointError, StorageError, as_checkpoint_error
from ckpt_service.format.envelope import checksum_of
from ckpt_service.format.layout import Name
from ckpt_service.format.manifest import Position
from ckpt_service.format.part import Part, block_checksums, data_name, part_name
from ckpt_service.protocol.messages import Receipt
from ckpt_service.protocol.settings import Settings
from ckpt_service.storage.run import Attempt, Run
from ckpt_service.storage.store import Folder
from ckpt_service.storage.writer import Claim
from ckpt_service.transfer.arena import Arena, ArenaHandle

T = TypeVar("T")
Report = Callable[[Position, int, Receipt | CheckpointError], Awaitable[None]]

UPLOAD_THREADS = 8


@dataclass
class _Upload:
    folder: Folder
    part: Part
    lent: set[int] = field(default_factory=set)  # buffers that the trainer may be writing to
    checksums: dict[int, bytes] = field(default_factory=dict)
    running: int = 0
    ending: tuple[dict[Name, bytes], bytes] | None = None  # values and digests
    error: CheckpointError | None = None
    task: asyncio.Task[None] | None = None


class Keeper:
    """All methods run on one event loop. `report` tells the coordinator how each save has ended here."""

    def __init__(self, settings: Settings, rank: int, report: Report) -> None:
        self._settings, self._rank, self._report = settings, rank, report
        self._arena = Arena.create(settings.staging.host_bytes)
        self._threads = ThreadPoolExecutor(UPLOAD_THREADS, "ckpt-upload")
        self._busy: set[int] = set()
        self._uploads: dict[Position, _Upload] = {}
        self._changed = asyncio.Condition()
        self._run: Run
        self._claim: Claim

    async def attach(self, claim: Claim) -> ArenaHandle:
        self._run = Run(await self._in_thread(self._settings.location.open, self._settings.timeout_s))
        self._claim = claim
        await self._in_thread(self._check_same_storage)
        return self._arena.handle

    async def begin(self, attempt: Attempt, part: Part) -> list[int]:
        """`part` has the sizes and offsets, and as yet no values or checksums. Lends the buffers that are free."""
        upload = self._uploads[attempt.position] = _Upload(self._run.folder_of(attempt), part)
        upload.task = asyncio.create_task(self._see_through(attempt.position, upload))
        return self._lend(upload, part.objects)

    async def acquire(self, position: Position, wanted: int) -> list[int]:
        """Wait for a free buffer, and lend as many of those `wanted` as are free."""
        upload = self._uploads[position]
        await self._until(lambda: upload.error or self._free(upload))
        if upload.error:
            raise as_checkpoint_error(upload.error)
        return self._lend(upload, wanted)

    async def filled(self, position: Position, number: int, buffer: int) -> None:
        """`buffer` holds the stream's object `number`. Never raises: nobody waits for it."""
        upload = self._uploads.get(position)
        if upload is None or buffer not in upload.lent:
            return
        upload.lent.remove(buffer)
        upload.running += 1
        try:
            upload.checksums[number] = await self._in_thread(self._write_object, upload, number, buffer)
        except Exception as error:
            upload.error = upload.error or as_checkpoint_error(error)
        upload.running -= 1
        self._busy.remove(buffer)
        await self._notify()

    async def finish(self, position: Position, values: dict[Name, bytes], digests: bytes) -> None:
        """Returns once the coordinator has been told, whether of success or failure."""
        upload = self._uploads[position]
        upload.ending = values, digests
        await self._end(position, upload)

    async def abort(self, position: Position, error: CheckpointError) -> None:
        """The trainer has stopped writing to this save's buffers."""
        upload = self._uploads.get(position)
        if upload is None:
            await self._report(position, self._rank, error)
        else:
            upload.error = upload.error or error
            await self._end(position, upload)

    async def drain(self, why: str) -> None:
        """The trainer is gone: see staged saves through, and give up the others."""
        for position, upload in list(self._uploads.items()):
            if upload.ending is None:
                upload.error = upload.error or CheckpointError(f"it {why} before its shard was staged")
            await self._end(position, upload)

    def _free(self, upload: _Upload) -> list[int]:
        # Without a budget, a rank has one shard's worth.
        limit = self._arena.buffers if self._settings.staging.host_bytes else max(upload.part.objects, 2)
        return [number for number in range(min(limit, self._arena.buffers)) if number not in self._busy]

    def _lend(self, upload: _Upload, wanted: int) -> list[int]:
        lent = self._free(upload)[:wanted]
        self._busy.update(lent)
        upload.lent.update(lent)
        return lent

    async def _end(self, position: Position, upload: _Upload) -> None:
        await self._notify()
        try:
            if upload.task:
                await upload.task
        finally:
            self._busy -= upload.lent
            upload.lent.clear()
            self._uploads.pop(position, None)
            await self._notify()

    async def _see_through(self, position: Position, upload: _Upload) -> None:
        def is_over() -> bool:
            complete = upload.ending is not None and len(upload.checksums) == upload.part.objects
            return not upload.running and (complete or upload.error is not None)

        report: Receipt | CheckpointError
        try:
            await asyncio.wait_for(self._until(is_over), self._settings.timeout_s)
            report = upload.error or await self._in_thread(self._write_part, upload)
        except TimeoutError:
            late = CheckpointError(f"it did not finish writing within timeout_s={self._settings.timeout_s:g}")
            report = upload.error = upload.error or late
        except Exception as error:
            report = as_checkpoint_error(error)
        await self._report(position, self._rank, report)

    def _write_object(self, upload: _Upload, number: int, buffer: int) -> bytes:
        if upload.error:
            raise upload.error
        part = upload.part
        data = self._arena.view(buffer, min(part.object_bytes, part.stream_bytes - number * part.object_bytes))
        checksums = block_checksums(data, part.block_bytes)
        upload.folder.put(data_name(self._rank, number), data)
        return checksums

    def _write_part(self, upload: _Upload) -> Receipt:
        values, digests = upload.ending or ({}, b"")
        checksums = b"".join(upload.checksums[number] for number in range(upload.part.objects))
        sealed = replace(upload.part, values=values, checksums=checksums).encode()
        upload.folder.put(part_name(self._rank), sealed)
        self._check_same_storage()
        return Receipt(checksum_of(sealed), upload.part.stream_bytes, digests)

    def _check_same_storage(self) -> None:
        if not self._claim.is_in(self._run):
            raise StorageError(
                f"rank {self._rank} does not find this job's claim in {self._run.folder.url}. Either it sees another "
                "disk under that path than the coordinator does, or the run was deleted. All ranks need one "
                "shared file system or bucket"
            )

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    async def _until(self, holds: Callable[[], object]) -> None:
        async with self._changed:
            await self._changed.wait_for(holds)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
