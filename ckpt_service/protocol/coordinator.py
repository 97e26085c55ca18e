"""The coordinator of one job: it orders saves and restores, and is the run's only writer of metadata.

Tensor bytes never pass through it, and it holds nothing that storage and the ranks do not.
"""

import asyncio

from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.format.manifest import Position
from ckpt_service.protocol.meetings import Meetings, common_error
from ckpt_service.protocol.messages import (
    Holdings,
    Opened,
    Progress,
    Receipt,
    RestoreRequest,
    SaveRequest,
    Ticket,
    Verdict,
)
from ckpt_service.protocol.restores import Restores
from ckpt_service.protocol.saves import Saves
from ckpt_service.protocol.settings import Settings
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage import choice
from ckpt_service.storage.choice import Candidate
from ckpt_service.storage.run import Run
from ckpt_service.storage.writer import Writer


class Coordinator:
    """All methods run on one event loop. Every rank calls `open` first, and `leave` last."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._meetings = Meetings(settings.world_size)
        self._opening: asyncio.Future[Opened] | None = None
        self._saves: Saves
        self._restores: Restores
        self._is_writing = False

    async def open(self) -> Opened:
        """The first call takes the run over, unless the job only reads."""
        if self._opening is None:
            self._opening = asyncio.ensure_future(asyncio.to_thread(self._open))
        try:
            return await self._opening
        except Exception as error:
            raise as_checkpoint_error(error) from None

    async def ready(self, rank: int, progress: Progress) -> None:
        """Wait until every rank has its keeper, or raise what one has met instead."""

        async def decide(reports: list[Progress]) -> None:
            if errors := {rank: report.error for rank, report in enumerate(reports) if report.error}:
                raise common_error(errors, len(reports))

        await self._meetings.attend(rank, "Checkpointer()", progress, decide, self._settings.timeout_s)

    async def join_save(
        self, rank: int, request: SaveRequest, holdings: Holdings | CheckpointError | None
    ) -> Ticket | None:
        return await self._saves.join(rank, request, holdings)

    async def may_catch_up(self, boundary: int) -> bool:
        return self._saves.may_catch_up(boundary)

    async def report(self, position: Position, rank: int, report: Receipt | CheckpointError) -> None:
        self._saves.report(position, rank, report)

    async def outcome(self, position: Position) -> CheckpointInfo:
        return await self._saves.outcome(position)

    async def begin_restore(self, rank: int, request: RestoreRequest) -> Candidate | None:
        return await self._restores.begin(rank, request)

    async def restore_checked(self, rank: int, progress: Progress) -> Verdict:
        return await self._restores.checked(rank, progress)

    async def restore_written(self, rank: int, progress: Progress) -> Verdict:
        return await self._restores.written(rank, progress)

    async def leave(self, rank: int, why: str) -> bool:
        """Returns True to the last rank, once no work is left."""
        self._meetings.leave(rank, why)
        is_last = len(self._meetings.gone) == self._settings.world_size
        if self._is_writing:
            self._saves.rank_left(rank, why)
            if is_last:
                await self._saves.finish()
        return is_last

    def _open(self) -> Opened:
        settings = self._settings
        run = Run(settings.location.open(settings.timeout_s))
        writer = None if settings.read_only else Writer(run)
        if writer is not None:
            self._saves = Saves(writer, self._meetings, settings)
            self._is_writing = True
        self._restores = Restores(
            settings.location, run, writer, self._meetings, self._settle_saves, settings.timeout_s
        )
        return Opened(writer.claim if writer else None, next(choice.latest(settings.location, run), None) is not None)

    async def _settle_saves(self) -> None:
        if self._is_writing:
            await self._saves.settle()
