"""A coordinator's opening of its run: claiming it, or going on with the claim of the coordinator before."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ckpt_service.protocol import Settings
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.reporting.takeover import warn_if_live
from ckpt_service.protocol.messages.job import LineageState, RankInfo
from ckpt_service.storage.run import Claim, Run, Writer, choice

# Enough that requests to storage which hang leave some for planning.
_THREADS = 32
# More positions than a coordinator can have given out with no rank hearing of it.
_UNHEARD = 16


class Opened(NamedTuple):
    run: Run
    writer: Writer | None  # None for a job that only reads
    lineage: LineageState | None  # as the ranks remember it. None if the job is new.
    has_checkpoints: bool  # known only for a job that is new


class Opening:
    """Opens the run once, for whichever call needs it first. `start` then builds what serves the job."""

    def __init__(self, settings: Settings, journal: Journal, start: Callable[[Opened], Awaitable[None]]) -> None:
        self._settings = settings
        self._journal = journal
        self._start = start
        self._is_open = False
        self._turn = asyncio.Lock()

    @functools.cached_property
    def run(self) -> Run:
        """The first use blocks on storage."""
        return Run(self._settings.location.open(self._settings.timeout_s))

    async def open_once(self, members: list[RankInfo]) -> Opened | None:
        """Return once the run is open. Only the call that opens it gets a result. After a failure, the next tries."""
        async with self._turn:
            if self._is_open:
                return None
            opened = await self._open(members)
            await self._start(opened)
            self._is_open = True
            return opened

    async def _open(self, members: list[RankInfo]) -> Opened:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "ckpt-coordinator"))
        settings = self._settings
        run = await asyncio.to_thread(lambda: self.run)
        lineages = [member.lineage for member in members if member.lineage]
        if lineages:
            lineage = max(lineages, key=lambda lineage: lineage.recency)
            await asyncio.to_thread(settings.location.open, settings.timeout_s, is_known=True)
            return Opened(run, Writer(run, lineage.claim, lineage.sequence + _UNHEARD), lineage, False)
        writer = None
        if not settings.read_only:
            writer = await self._take_over(run, members[0].known_claim)
        latest = await asyncio.to_thread(next, choice.latest(settings.location, run), None)
        return Opened(run, writer, None, latest is not None)

    async def _take_over(self, run: Run, known_claim: Claim | None) -> Writer:
        writer = await asyncio.to_thread(Writer.take_over, run, known_claim, not self._settings.keep.keeps_all)
        if known_claim is None:  # or else the job before is this one
            await asyncio.to_thread(warn_if_live, run, writer.claim.epoch, self._journal)
        return writer
