"""Keeping a job's record, from rank 0's progress and from how saves and generations end. It never fails a save."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from ckpt_service.errors import CheckpointError
from ckpt_service.protocol import Tasks, is_set_within
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.messages.faults import Cause
from ckpt_service.protocol.messages.job import RankProgress
from ckpt_service.protocol.messages.saving import SaveRequest, Tier
from ckpt_service.results import CheckpointInfo, Hang
from ckpt_service.storage.run import Run
from ckpt_service.storage.run.record import (
    MAX_JOBS,
    Ending,
    Fate,
    Incident,
    IncidentKind,
    JobRecord,
    Sample,
    SaveEvent,
    Stretch,
    drop_old_records,
    newest_record,
    read_record,
    write_record,
)

T = TypeVar("T")

# So much of a job is missing from its record if its coordinator's host is lost.
WRITE_EVERY_S = 5.0
MAX_SAMPLES = 1024
MAX_STRETCHES = 256
MAX_SAVES = 256
MAX_INCIDENTS = 64
MAX_HANGS = 16
MAX_TEXT = 300
_HANGS_WITH_STACKS = 3
_FEWEST_SAMPLES = 8
# A job's end does not wait for longer on storage that is out.
_LAST_WRITE_S = 5.0


class Recorder:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._tasks = Tasks(journal.warn)
        self._job = JobRecord(0, time.time(), time.time())
        self._run: Run | None = None
        self._is_urgent = asyncio.Event()
        self._writing = asyncio.Lock()
        self._has_dropped = False
        self._last_write: asyncio.Task[None] | None = None
        self._last_save: RankProgress | None = None  # which is charged with all waits until the next
        self._costs_s: dict[float, float] = {}  # by the time of the save's boundary, until they are in the record

    async def open(self, run: Run, epoch: int, is_new: bool) -> None:
        """Begin to write. A coordinator that replaces another goes on with its record."""
        self._run = run
        self._job.epoch = epoch
        with suppress(CheckpointError):
            if not is_new and (job := await asyncio.to_thread(read_record, run, epoch)):
                self._job = job
        self._is_urgent.set()
        self._tasks.repeat("writing the job's record", self._write_in_time)

    async def earlier_job(self) -> JobRecord:
        """Give the record that knows how long steps take: our predecessor's, or else that of the job before."""
        job: JobRecord | None = self._job
        if self._run and not self._job.longest_step_s:
            with suppress(CheckpointError):
                job = await asyncio.to_thread(newest_record, self._run, self._job.epoch)
        return job or self._job

    def on_steps(self, usual_s: float, longest_s: float) -> None:
        self._job.usual_step_s = usual_s
        self._job.longest_step_s = longest_s

    def on_parent(self, url: str | None) -> None:
        self._job.parent = url or ""

    @property
    def has_failed(self) -> bool:
        return self._job.ending is Ending.FAILED

    @property
    def is_training(self) -> bool:
        """Whether the last stretch is still open."""
        return any(stretch.ending is None for stretch in self._job.stretches[-1:])

    def is_stored(self, step: int) -> bool:
        """Whether the job's last save was of `step`, and has been committed."""
        return any(save.step == step and not save.error for save in self._job.saves[-1:])

    def on_progress(self, progress: RankProgress, world_size: int, hosts: int = 1) -> None:
        """Note rank 0's progress, which may come out of order."""
        start = progress.since
        stretches = self._job.stretches
        if start is None or (stretches and start.at < stretches[-1].samples[0].at):
            return
        if not stretches or start.at > stretches[-1].samples[0].at:
            self.end_stretch(Ending.RESTORED, at=start.at - start.restore_s)
            if stretches and len(stretches[-1].samples) == 1 and not (stretches[-1].tier or stretches[-1].cause):
                stretches.pop()  # it was only waiting for this restore
            stretches.append(Stretch(world_size, [Sample(start.at, start.step, 0.0)], start.tier, start.restore_s))
            self._is_urgent.set()
        stretch = stretches[-1]
        stretch.hosts = hosts
        held_s = max(0.0, progress.lost_s - start.lost_s)
        stretch.held_s = max(stretch.held_s, held_s)
        if (save := self._last_save) and save.since == start and progress.serial > save.serial:
            self._costs_s[save.at] = max(self._costs_s.get(save.at, 0.0), progress.lost_s - save.lost_s)
        if progress.step > stretch.samples[-1].step and progress.at > stretch.samples[-1].at:
            stretch.samples.append(Sample(progress.at, progress.step, held_s))
        self._stay_small()

    def on_save(self, progress: RankProgress) -> None:
        """Note rank 0's boundary at which a save or a snapshot begins."""
        self._last_save = progress
        if len(self._costs_s) > MAX_SAVES:
            self._add_costs()

    def on_outcome(self, request: SaveRequest, tier: Tier, result: CheckpointInfo | CheckpointError | None) -> None:
        job = self._job
        if request.progress and request.progress.at:
            at = request.progress.at
        else:
            at = time.time()
        if tier is Tier.MEMORY:
            if isinstance(result, CheckpointInfo) and not request.durable:
                job.snapshots += 1
        elif isinstance(result, CheckpointInfo):
            job.commits += 1
            took_s = max(0.0, time.time() - at)
            job.saves.append(SaveEvent(at, request.step, took_s, result.nbytes, diverged=tuple(result.diverged)))
        elif result:
            job.failed_saves += 1
            job.saves.append(SaveEvent(at, request.step, max(0.0, time.time() - at), 0, error=_brief(str(result))))
        if len(job.saves) > MAX_SAVES:
            job.saves = _thinned(job.saves)

    def on_incident(self, kind: IncidentKind, step: int, cause: str) -> None:
        incidents = self._job.incidents
        incidents.append(Incident(time.time(), step, kind, _brief(cause)))
        del incidents[:-MAX_INCIDENTS]
        self._is_urgent.set()

    def on_hang(self, hang: Hang) -> None:
        """Note a hang, or what has become of the last one."""
        hangs = self._job.hangs
        hang = replace(hang, cause=_brief(hang.cause))
        if hangs and hangs[-1].at == hang.at:
            hangs.pop()
        hangs.append(hang)
        del hangs[:-MAX_HANGS]
        hangs[:-_HANGS_WITH_STACKS] = [replace(older, stacks=[]) for older in hangs[:-_HANGS_WITH_STACKS]]
        for stretch in self._job.stretches[-1:]:
            if stretch.ending is None:
                stretch.hung_at = None if hang.has_passed else hang.at

    async def flush(self) -> None:
        """Write the record now, since the job is about to be ended."""
        await asyncio.wait([self._tasks.start(self._write(is_last=False))], timeout=_LAST_WRITE_S)

    def on_cause(self, cause: Cause, ends_job: bool) -> None:
        """Note a failure, or a better account of the one that has ended the last stretch."""
        job = self._job
        text = _brief(cause.text)
        if ends_job:
            self.end_job(Ending.FAILED, text)
            if job.ending is Ending.FAILED:
                job.cause = text
                job.culprit = cause.culprit
        else:
            self.end_stretch(Ending.FAILED, text)
        for stretch in job.stretches[-1:]:
            if stretch.ending is Ending.FAILED:
                stretch.cause = text
                stretch.culprit = cause.culprit
                if cause.culprit and cause.culprit.fate is Fate.HUNG and stretch.hung_at is None:
                    stretch.hung_at = stretch.samples[-1].at
                self._is_urgent.set()

    def end_stretch(self, ending: Ending, cause: str = "", at: float | None = None) -> None:
        """End the present stretch. The first reason counts."""
        if not self._job.stretches or self._job.stretches[-1].ending is not None:
            return
        if at is None:
            at = time.time()
        stretch = self._job.stretches[-1]
        if stretch.hung_at is not None and ending is not Ending.FAILED and self._job.hangs:
            self.on_hang(replace(self._job.hangs[-1], has_passed=True))
        stretch.ending = ending
        stretch.cause = _brief(cause)
        stretch.ended_at = max(at, stretch.samples[-1].at)
        self._is_urgent.set()

    def end_job(self, ending: Ending, cause: str = "") -> None:
        """Note how the job ends. The first reason counts, but that any failure outweighs a plain finish."""
        self.end_stretch(ending, cause)
        if self._job.ending is None or (self._job.ending is Ending.FINISHED and ending is Ending.FAILED):
            self._job.ending = ending
            self._job.cause = _brief(cause)

    async def close(self) -> None:
        """Write the record with its ending, once no commit is to come.

        A rank and its keeper may both end the job. Both wait for that write, since either may then end the process.
        """
        self._tasks.stop_repeating()
        if self._last_write is None:
            self._last_write = self._tasks.start(self._write(is_last=True))
        await asyncio.wait([self._last_write], timeout=_LAST_WRITE_S)

    async def _write_in_time(self) -> None:
        await is_set_within(self._is_urgent, WRITE_EVERY_S)
        self._is_urgent.clear()
        await asyncio.shield(self._tasks.start(self._write(is_last=False)))
        await asyncio.sleep(WRITE_EVERY_S / 5)

    async def _write(self, is_last: bool) -> None:
        async with self._writing:
            run = self._run
            job = self._job
            if run is None:
                return
            self._add_costs()
            job.seen_at = time.time()
            if is_last:
                self._run = None
                data = job.encode()
            else:
                data = replace(job, ending=None).encode()
            try:
                await asyncio.to_thread(write_record, run, job.epoch, data)
                if not self._has_dropped and job.epoch > MAX_JOBS:
                    self._has_dropped = True
                    await asyncio.to_thread(drop_old_records, run)
            except CheckpointError as error:
                self._journal.info(f"the job's record, for `ckpt-service report`, was not written: {error}")

    def _add_costs(self) -> None:
        costs = self._costs_s
        self._job.saves = [save._replace(cost_s=costs.get(save.at, save.cost_s)) for save in self._job.saves]
        self._costs_s = dict(list(costs.items())[-MAX_SAVES // 2 :])

    def _stay_small(self) -> None:
        job = self._job
        if len(job.stretches) > MAX_STRETCHES:
            del job.stretches[0]
            job.began_at = job.stretches[0].samples[0].at - job.stretches[0].restore_s
        if sum(len(stretch.samples) for stretch in job.stretches) > MAX_SAMPLES:
            longest = max(job.stretches, key=lambda stretch: len(stretch.samples))
            if len(longest.samples) > _FEWEST_SAMPLES:
                longest.samples = _thinned(longest.samples)


def _thinned(events: list[T]) -> list[T]:
    """Drop a quarter of the events, where they lie closest in time. The first stays, and the newest, for a rollback."""
    times = [event[0] for event in events]  # type: ignore[index]
    places = range(1, len(events) * 3 // 4, 2)
    going = set(sorted(places, key=lambda at: times[at + 1] - times[at - 1])[: len(events) // 4])
    return [event for at, event in enumerate(events) if at not in going]


def _brief(text: str) -> str:
    return re.sub(r":\n\s*", ": ", text, count=1).partition("\n")[0][:MAX_TEXT]
