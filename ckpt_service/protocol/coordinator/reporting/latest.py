"""The run's latest checkpoint, for a job's status. No save or restore waits for it to be known."""

import asyncio
from contextlib import suppress

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Position
from ckpt_service.protocol import Tasks, now
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import Run, Standings, position_of
from ckpt_service.storage.run.standing import latest_and_diverged

# How long after a restore a status waits for storage to name it.
_FINDING_S = 5.0


class Latest:
    """Knows the latest good checkpoint, and a newer one that has diverged."""

    def __init__(self, journal: Journal, check_finite: bool) -> None:
        self._tasks = Tasks(journal.warn)
        self._check_finite = check_finite
        self._found: list[CheckpointInfo] = []  # in storage
        self._committed: dict[bool, CheckpointInfo] = {}  # since that look began: the newest, by whether it is good
        self._finding: tuple[asyncio.Task[None], float] | None = None  # with a deadline

    async def get(self) -> tuple[CheckpointInfo | None, CheckpointInfo | None]:
        if self._finding:
            task, deadline = self._finding
            await asyncio.wait([task], timeout=max(0, deadline - now()))
        return latest_and_diverged(sorted([*self._found, *self._committed.values()], key=_position, reverse=True))

    def on_commit(self, info: CheckpointInfo) -> None:
        self._committed[info.is_good] = max(info, self._committed.get(info.is_good, info), key=_position)

    def find(self, run: Run) -> None:
        """Ask storage in the background: when a job starts, a restore has moved the head, or damage has shown."""
        if self._finding:
            self._finding[0].cancel()  # its answer is out of date, and might come last
        self._found += self._committed.values()
        self._committed = {}
        self._finding = self._tasks.start(self._find(run)), now() + _FINDING_S

    async def _find(self, run: Run) -> None:
        with suppress(CheckpointError):
            self._found = await asyncio.to_thread(Standings(run, self._check_finite).back_to_good)


def _position(info: CheckpointInfo) -> Position:
    return position_of(info.path)
