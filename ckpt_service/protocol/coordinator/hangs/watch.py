"""The coordinator's watch for hangs. While steps end in time, it only reads the ranks' progress once a second.

When one does not, it has every keeper look at its trainer, again and again. It tells of a hang once two looks agree.
With `on_hang="exit"` it ends one that has stood still for long enough: a driver replaces the ranks that are named, and
in any other job the keepers kill all trainers, and keep their snapshots for the next start.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckpt_service.errors import CheckpointError
from ckpt_service.hang_lines import hang_lines
from ckpt_service.protocol import Peer, Settings, Tasks, Transport, call_spacing_s, now
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.hangs.account import hang_of
from ckpt_service.protocol.coordinator.hangs.pace import Gaps, Pace
from ckpt_service.protocol.coordinator.hangs.stall import ALIKE_S, Stall
from ckpt_service.protocol.coordinator.reporting.blame import Blame
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.reporting.recorder import Recorder
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.protocol.messages.hangs import Condition, Look, Place
from ckpt_service.results import Hang, Lag

TICK_S = 1.0
LOOK_EVERY_S = 5.0
_KEEPER_S = 10.0
# A driver that has not asked for this long is between two calls of `train`.
_DRIVER_IDLE_S = 5.0
# A step that has an excuse is told of once it has stood still for so many times the limit.
_TIMES_LIMIT_TO_TELL = 10


@dataclass
class _Case:
    """A step that is past the limit."""

    began_at: float  # Unix time
    opened_at_s: float
    stall: Stall = field(default_factory=Stall)
    look_at_s: float = 0.0
    has_shown_work: bool = False
    hang: Hang | None = None  # once it has been told of
    verdict: Hang | None = None  # once it is to be ended
    serials: dict[int, int] = field(default_factory=dict)  # of the ranks' reports, at the last look


class HangWatch:
    """`generation` gives the present one."""

    def __init__(
        self,
        settings: Settings,
        transport: Transport,
        generation: Callable[[], Generation],
        journal: Journal,
        recorder: Recorder,
        blame: Blame,
    ) -> None:
        self._settings = settings
        self._transport = transport
        self._generation = generation
        self._journal = journal
        self._recorder = recorder
        self._blame = blame
        self._tasks = Tasks(journal.warn)
        self._gaps = Gaps()
        self._pace = Pace(generation(), self._gaps)
        self._case: _Case | None = None
        self._recalling: asyncio.Task[None] | None = None
        self._looking: asyncio.Task[None] | None = None
        self._driver_asked_at = -math.inf

    @property
    def hang(self) -> Hang | None:
        if self._is_watching and self._case and self._case.hang:
            return replace(self._case.hang, seconds=self._pace.stalled_s)
        return None

    @property
    def lags(self) -> list[Lag]:
        if not self._is_watching:
            return []
        return self._pace.lags()

    def on_training(self, generation: int) -> Hang | None:
        """Note that a driver is waiting for steps. Returns the hang that it is to end, if there is one."""
        self._driver_asked_at = now()
        if self._case and self._is_watching and generation == self._pace.generation.number:
            return self._case.verdict
        return None

    async def check(self) -> None:
        """Pause, and then go over the ranks once."""
        await asyncio.sleep(TICK_S)
        self._blame.tick(TICK_S)
        if self._pace.generation is not self._generation():
            self._pace = Pace(self._generation(), self._gaps)
            self._case = None
        if not self._is_watching:
            return
        pace = self._pace
        self._recalling = self._recalling or self._tasks.start(self._recall())
        pace.tick(TICK_S)
        if self._settings.is_supervised and now() > self._driver_asked_at + _DRIVER_IDLE_S:
            pace.rest()
        if self._recalling.done():
            self._recorder.on_steps(self._gaps.usual_s, self._gaps.longest_s)
        if self._case and pace.stalled_s <= pace.clock_s - self._case.opened_at_s:
            self._close_case(self._case)
        if not self._case and pace.stalled_s >= pace.limit_s:
            self._case = _Case(time.time() - pace.stalled_s, pace.clock_s)
        case = self._case
        if case and not case.verdict and pace.clock_s >= case.look_at_s and (not self._looking or self._looking.done()):
            case.look_at_s = pace.clock_s + max(LOOK_EVERY_S, call_spacing_s(pace.generation.world_size))
            self._looking = self._tasks.start(self._look(case, pace))

    @property
    def _is_watching(self) -> bool:
        """Once a rank has left, the job is ending, and what the others do may take as long as it likes."""
        generation = self._pace.generation
        if generation is not self._generation() or generation.joined is None:
            return False
        return not (generation.ended or generation.barriers.gone or self._blame.has_failed(generation))

    async def _recall(self) -> None:
        job = await self._recorder.earlier_job()
        self._gaps.usual_s = self._gaps.usual_s or job.usual_step_s
        self._gaps.longest_s = max(self._gaps.longest_s, job.longest_step_s)
        if job.hangs and not job.hangs[-1].has_passed:
            self._gaps.ended_step = job.hangs[-1].step

    def _close_case(self, case: _Case) -> None:
        self._case = None
        if case.hang:
            seconds = max(case.hang.seconds, time.time() - case.began_at)
            self._recorder.on_hang(replace(case.hang, seconds=seconds, has_passed=True))
            self._blame.on_hang(self._pace.generation, None)
            self._journal.warn(f"the job has gone on after {seconds:.0f} s, so it did not hang after all")

    async def _look(self, case: _Case, pace: Pace) -> None:
        generation = pace.generation
        at_s = pace.clock_s
        looks = await asyncio.gather(*(self._look_at(case, generation, rank) for rank in range(generation.world_size)))
        case.serials = {rank: progress.serial for rank, progress in generation.progress.items()}
        if case is not self._case or not self._is_watching:
            return
        stall = case.stall
        stall.on_looks(looks, at_s)
        if any(
            look.condition in (Condition.STOPPED, Condition.SILENT) or look.place is Place.OUTSIDE for look in looks
        ):
            pace.taint()
        if not (case.hang or _is_worth_telling(stall, pace)):
            await self._show_work(case, pace)
            return
        told = case.hang
        hang = hang_of(stall, generation.hosts, case.began_at, pace.step, pace.stalled_s)
        case.hang = hang
        self._recorder.on_hang(hang)
        self._blame.on_hang(generation, hang if stall.still_s else None)
        if stall.still_s >= self._patience_s(stall, pace):
            case.verdict = hang
            self._gaps.ended_step = hang.step
            if not self._settings.is_supervised:
                await self._end_job(generation, stall, hang)
        elif told is None or (told.ranks != hang.ranks and stall.still_s):
            usual = ""
            if self._gaps.longest_s:
                usual = f", and the longest so far took {self._gaps.longest_s:.0f} s"
            summary = f"no step has ended for {hang.seconds:.0f} s{usual}: {hang.cause}"
            await self._warn(generation, stall, "\n  ".join([summary, *hang_lines(hang)]))

    def _patience_s(self, stall: Stall, pace: Pace) -> float:
        """Say how long the job must stand still before it is ended."""
        if self._settings.on_hang != "exit" or pace.is_in_first_step:
            return math.inf
        # A driver that is waiting for steps knows that the job has not finished.
        may_have_finished = self._recorder.is_stored(pace.step) and not self._settings.is_supervised
        patience_s = stall.patience_s(may_have_finished)
        if pace.has_hung_here:
            return max(patience_s, ALIKE_S)  # the wait may be meant, and no restart would then get past it
        return patience_s

    async def _show_work(self, case: _Case, pace: Pace) -> None:
        """Log the stacks of a very long step that keeps moving, once. It is an evaluation, or an endless loop."""
        stall = case.stall
        if case.has_shown_work or stall.still_s or pace.stalled_s < _TIMES_LIMIT_TO_TELL * pace.limit_s:
            return
        case.has_shown_work = True
        account = hang_of(stall, pace.generation.hosts, case.began_at, pace.step, pace.stalled_s)
        summary = f"no step has ended for {account.seconds:.0f} s, though the ranks are at work, as in an evaluation"
        await self._warn(pace.generation, stall, "\n  ".join([summary, *hang_lines(account)]))

    async def _look_at(self, case: _Case, generation: Generation, rank: int) -> Look:
        progress = generation.progress.get(rank)
        if progress is None:
            return Look(Condition.UNSEEN)
        try:
            return await self._keeper(generation, rank).ask(Keeper.look, progress.thread)
        except CheckpointError:
            if generation.progress[rank].serial == case.serials.get(rank):
                return Look(Condition.SILENT)
            return Look(Condition.UNSEEN)

    async def _warn(self, generation: Generation, stall: Stall, text: str) -> None:
        """Have the first rank that can do so log it. The journal would wait for rank 0, which may hang."""
        conditions = [look.condition for look in stall.looks]
        for wanted in (Condition.ANSWERS, Condition.HOLDS_GIL, Condition.STOPPED):
            if wanted in conditions:
                with suppress(CheckpointError):
                    await self._keeper(generation, conditions.index(wanted)).ask(Keeper.warn, text)
                    return
        self._journal.warn(text)

    async def _end_job(self, generation: Generation, stall: Stall, hang: Hang) -> None:
        self._blame.on_verdict(generation, hang)
        await self._recorder.flush()
        await self._warn(
            generation, stall, f"on_hang='exit' now ends the job, after {hang.seconds:.0f} s: {hang.cause}"
        )
        keepers = (self._keeper(generation, rank) for rank in range(generation.world_size))
        await asyncio.gather(*(keeper.ask(Keeper.kill_trainer) for keeper in keepers), return_exceptions=True)

    def _keeper(self, generation: Generation, rank: int) -> Peer[Keeper]:
        timeout_s = _KEEPER_S + call_spacing_s(generation.world_size)
        return self._transport.peer(Keeper, generation.keepers[rank], timeout_s)


def _is_worth_telling(stall: Stall, pace: Pace) -> bool:
    """A rank that uses the CPU may be found on the same line twice by chance, so it takes more looks."""
    if stall.is_excused or (pace.is_in_first_step and stall.is_busy):
        is_outside = any(look.place is Place.OUTSIDE for look in stall.looks)
        return not is_outside and stall.still_s >= _TIMES_LIMIT_TO_TELL * pace.limit_s
    if stall.is_busy:
        return stall.still_s >= min(pace.limit_s, stall.patience_s(is_step_stored=False))
    return stall.still_s > 0
