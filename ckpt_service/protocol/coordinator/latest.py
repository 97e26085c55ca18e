"""The run's latest checkpoint, for a job's status. No save or restore waits for it to be known."""

import asyncio
from contextlib import suppress

from ckpt_service.errors import CheckpointError
from ckpt_service.protocol import Tasks, now
from ckpt_service.protocol.coordinator.journal import Journal
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import Attempt, Run, position_of

# How long after a restore a status waits for storage to name it.
_FINDING_S = 5.0


class Latest:
    def __init__(self, journal: Journal) -> None:
        self._tasks = Tasks(journal.warn)
        self._info: CheckpointInfo | None = None
        self._commits = 0
        self._finding: tuple[asyncio.Task[None], float] | None = None  # with a deadline

    async def get(self) -> CheckpointInfo | None:
        if self._finding:
            task, deadline = self._finding
            await asyncio.wait([task], timeout=max(0, deadline - now()))
        return self._info

    def on_commit(self, info: CheckpointInfo) -> None:
        self._commits += 1
        if self._info is None or position_of(info.path) > position_of(self._info.path):
            self._info = info

    def find(self, run: Run) -> None:
        """Ask storage in the background, when a job starts and whenever a restore has moved the head."""
        if self._finding:
            self._finding[0].cancel()  # its answer is out of date, and might come last
        self._finding = self._tasks.start(self._find(run, self._commits)), now() + _FINDING_S

    async def _find(self, run: Run, commits: int) -> None:
        with suppress(CheckpointError):
            info = await asyncio.to_thread(_read, run)
            if commits == self._commits:
                self._info = info


def _read(run: Run) -> CheckpointInfo | None:
    attempts = (item for item in run.lineage() if isinstance(item, Attempt))
    return next((run.info(item) for item in attempts if run.is_committed(item)), None)
