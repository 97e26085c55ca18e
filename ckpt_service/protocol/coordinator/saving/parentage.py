"""A run's parent: what its lineage has started from, outside the run. Each of its checkpoints names that.

Until the run has a good checkpoint of its own, a restart needs the parent again. So the job holds it meanwhile.
"""

import asyncio
from collections.abc import Sequence

from ckpt_service.errors import CheckpointError
from ckpt_service.protocol import Settings, Tasks
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.messages.job import Parent
from ckpt_service.storage.run import LAPSE_S, Standings, Writer, holds
from ckpt_service.storage.run.holds import Hold
from ckpt_service.storage.run.marks import reader
from ckpt_service.storage.stores import Location


class Parentage:
    """`known` is what the ranks remember, if this coordinator replaces another."""

    def __init__(self, writer: Writer, known: Parent | None, settings: Settings, journal: Journal) -> None:
        self.parent = known
        self._writer = writer
        self._settings = settings
        self._tasks = Tasks(journal.warn)
        self._turn = asyncio.Lock()
        self._holds: dict[str, Hold] = {}
        if known:
            self._tasks.start(self._settle())

    @property
    def url(self) -> str | None:
        if self.parent is None:
            return None
        return self.parent.url

    async def on_branch(self, locations: Sequence[Location]) -> None:
        """Go on from outside the run, from the last of `locations` or their average. They are held on return."""
        self.parent = Parent(locations[-1].url, tuple(locations))
        await self._settle()

    def on_checkpoint(self, url: str | None) -> None:
        """Go on from a checkpoint of this run, whose parent is at `url`. Nothing outside is needed any more."""
        self.parent = None
        if url:
            self.parent = Parent(url)
        if self._holds:
            self._tasks.start(self._settle())

    def on_snapshot(self, url: str | None, near: Location) -> None:
        """Go on from a snapshot, which may be an earlier job's. `near` has the options by which to reach its parent."""
        if url is None:
            self.on_checkpoint(None)
        elif url != self.url:
            self.parent = Parent(url)
            self._tasks.start(self._hold_unless_saved(self.parent, near))

    async def end(self, has_failed: bool) -> None:
        """The marks of a job that has failed stay until they lapse, so that its restart finds the parent."""
        await self._tasks.finish()
        if has_failed:
            self.let_lapse()
        self.on_checkpoint(self.url)
        await self._tasks.finish()

    def let_lapse(self) -> None:
        while self._holds:
            self._holds.popitem()[1].let_lapse()

    async def _hold_unless_saved(self, parent: Parent, near: Location) -> None:
        newest = await asyncio.to_thread(Standings(self._writer.run).back_to_good)
        if self.parent is parent and not any(info.is_good for info in newest):
            await self.on_branch([near.beside(parent.url)])

    async def _settle(self) -> None:
        """Hold what is needed, and nothing else."""
        async with self._turn:
            needed = {}
            if self.parent:
                needed = {location.url: location for location in self.parent.needed}
            for url in needed.keys() - self._holds.keys():
                if hold := await asyncio.to_thread(self._hold, needed[url]):
                    self._holds[url] = hold
            for url in self._holds.keys() - needed.keys():
                if hold := self._holds.pop(url, None):
                    await asyncio.to_thread(self._release, hold)

    def _release(self, hold: Hold) -> None:
        try:
            self._writer.check()
        except CheckpointError:
            hold.let_lapse()  # the mark may be a newer job's by now
        else:
            hold.release()

    def _hold(self, location: Location) -> Hold | None:
        # In the run's name, so that a later job or coordinator takes the same mark over.
        owner = reader(self._writer.claim.run_id, int(LAPSE_S))
        return holds.hold_for_reading(location.open(self._settings.timeout_s, is_known=True), owner)
