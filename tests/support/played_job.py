"""The coordinator's watch for hangs and its blame, over ranks and keepers that a test plays."""

import asyncio
import itertools

from ckpt_service.errors import GoneError
from ckpt_service.protocol import Patience, Settings
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.hangs.watch import HangWatch
from ckpt_service.protocol.coordinator.reporting.blame import Blame
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.reporting.recorder import Recorder
from ckpt_service.protocol.messages.job import JoinResult, RankInfo, RankProgress, StretchStart


class _Keeper:
    def __init__(self, job, rank):
        self._job, self._rank = job, rank

    async def ask(self, method, *args):
        job, rank = self._job, self._rank
        job.calls += 1
        if (look := job.look(rank)) is None:
            raise GoneError("a keeper is gone")
        if method.__name__ == "warn":
            job.warnings.append((rank, *args))
        elif method.__name__ == "kill_trainer":
            job.killed[rank] = asyncio.get_running_loop().time()
        return look


class PlayedJob:
    """Each rank has a host of its own. `look(rank)` gives what its keeper finds, or None if that is gone."""

    def __init__(self, ranks, **options):
        self.settings = Settings(**vars(Settings.of("/nowhere")) | options)
        self.journal = Journal()
        self.recorder = Recorder(self.journal)
        self.record = self.recorder._job
        self.blame = Blame(self.settings, self.recorder)
        self.calls, self.warnings, self.killed, self.look = 0, [], {}, None
        self._serials, self._starts = itertools.count(), itertools.count(1)
        self.step = 0
        self.form(ranks)
        self.watch = HangWatch(self.settings, self, lambda: self.generation, self.journal, self.recorder, self.blame)

    def form(self, ranks):
        number = next(self._starts)
        self.generation = Generation(number, ranks, Patience(self.settings))
        members = [RankInfo(str(rank), str(rank), None, None, host=f"host-{rank}") for rank in range(ranks)]
        self.generation.admit(members, JoinResult("id", None, True, False))
        self._since = StretchStart(number, self.step, 0.0)
        self.report()

    def peer(self, kind, name, timeout_s):
        return _Keeper(self, int(name))

    def report(self, ranks=None):
        for rank in range(self.generation.world_size) if ranks is None else ranks:
            at = self._since.at + self.step / 1000
            progress = RankProgress(next(self._serials), self.step, 0.0, None, at, self._since, boundaries=self.step)
            self.generation.on_progress(rank, progress)
            if rank == 0:
                self.recorder.on_progress(progress, self.generation.world_size, self.generation.host_count)

    async def wait(self, seconds):
        """Let time pass with no step, until the job is ended. Returns how much has."""
        for waited_s in range(seconds):
            if self.killed:
                return waited_s
            await self.watch.check()
        return seconds

    async def train(self, steps, step_s=1):
        for _ in range(steps):
            await self.wait(step_s)
            self.step += 1
            self.report()
