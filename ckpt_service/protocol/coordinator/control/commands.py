"""Why the coordinator asks the ranks to act: an operator's request, the clock, or how a save has ended."""

import asyncio
import math
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckpt_service.errors import (
    BudgetError,
    CheckpointError,
    DamageError,
    DivergedError,
    ServiceError,
    SilenceError,
    SpoiledError,
    UnshardableError,
)
from ckpt_service.format import Kind, Origin, Position
from ckpt_service.options import Step
from ckpt_service.protocol import Settings, T, Tasks, now
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.saving.saves import Saves
from ckpt_service.protocol.messages.commands import Action, Command
from ckpt_service.protocol.messages.saving import SaveRequest, Tier
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.source import Source
from ckpt_service.storage.run import position_of
from ckpt_service.storage.run.record import Ending

MAX_WAITING = 64
_KEPT_FATES = 4096
# Between saves, until the ranks have said what one costs.
_UNMEASURED_S = 3.0


class Commands:
    """Gives commands, and counts how saves end. `generation` waits for one that can take a command."""

    def __init__(self, settings: Settings, generation: Callable[[], Awaitable[Generation]], journal: Journal) -> None:
        self._settings = settings
        self._generation = generation
        self._journal = journal
        self._turn = asyncio.Lock()
        self._requests = 0  # from operators
        self._requested = 0  # that have been put to the ranks
        self._fates: dict[str, bool] = {}
        self._tasks = Tasks(journal.warn)
        self._is_deferred = False
        self._has_warned_of_writes = False
        self._raising: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._hastening: asyncio.Task[None] | None = None
        self._timed_kind = Kind(settings.schedule.kind)
        self._unannounced: dict[Position, CheckpointInfo] = {}
        self._announcing = asyncio.Lock()
        self.saves: Saves
        self.needs_boundary = asyncio.Event()  # an operator is waiting for one
        self.is_stopped = False
        self.is_preempted = False
        self._is_stopping = False
        self.commits = 0
        self.failed_saves = 0
        self.deferred_saves = 0
        self.last_error: str | None = None

    @property
    def ending(self) -> Ending:
        """How the job ends if it does not fail."""
        if self.is_preempted:
            return Ending.PREEMPTED
        if self.is_stopped or self._is_stopping:
            return Ending.STOPPED
        return Ending.FINISHED

    def start(self, saves: Saves) -> None:
        self.saves = saves
        if self._settings.schedule.every_s or self._settings.schedule.overhead or self._settings.safety_s:
            self._tasks.repeat("a timed save", self._keep_time)

    async def save(self, kind: Kind | None, timeout_s: float, action: Action = Action.SAVE) -> CheckpointInfo:
        command = Command(action, kind, is_revocable=True)
        return await self._in_turn(command, self._save_after_others, timeout_s)

    async def restore(
        self, source: Source | None, step: Step, skip_data: tuple[str, ...], timeout_s: float
    ) -> Restored:
        command = Command(Action.RESTORE, source=source, step=step, skip_data=skip_data, is_revocable=True)
        return await self._in_turn(command, self._request, timeout_s)

    def stop(self, signal: int | None) -> None:
        """Have the ranks save and stop, whether or not that save commits. Asking again changes nothing."""
        self._is_stopping = True
        self.is_preempted = self.is_preempted or signal is not None
        if not self.is_stopped and (self._stopping is None or self._stopping.done()):
            self._stopping = self._tasks.start(self._stop(signal))

    def confirm(self, ballot: str, is_wanted: bool = True) -> bool:
        """Say whether a revocable command is carried out. The first rank or timeout to ask settles that for all."""
        if len(self._fates) > _KEPT_FATES:
            del self._fates[next(iter(self._fates))]
        return self._fates.setdefault(ballot, is_wanted)

    async def finish(self) -> None:
        """Wait until the operators have had their answers."""
        async with self._turn:
            return

    async def give(self, command: Command) -> None:
        """Give a command of our own, again and again until the ranks have acted on it or have ended."""
        while True:
            generation = await self._generation()
            try:
                await generation.ballots.carry_out(replace(command, ballot=uuid.uuid4().hex))
                return
            except CheckpointError as error:
                if generation.ended or generation.barriers.gone:
                    return
                self.last_error = f"the ranks could not agree on a step ({command.action.value}): {error}"
                self._journal.warn(self.last_error, "ballot")

    def on_outcome(self, request: SaveRequest, tier: Tier, result: CheckpointInfo | CheckpointError | None) -> None:
        """Note that a save has ended in a tier, or with None that it was deferred."""
        if isinstance(result, SpoiledError) and request.overlap and not request.is_explicit:
            if tier is Tier.STORAGE:
                self.deferred_saves += 1
            self._warn_of_writes(result)
        elif tier is Tier.MEMORY:
            if isinstance(result, CheckpointError):
                self._snapshot_failed(result)
        elif result is None:
            self.deferred_saves += 1
            self._journal.warn(
                f"the save of step {request.step} is deferred until the one before has ended: storage is slower "
                "than the schedule",
                "deferred",
            )
            if not self._is_deferred:
                self._is_deferred = True
                self._tasks.start(self._catch_up())
        elif isinstance(result, CheckpointError):
            self._save_failed(request, result)
        else:
            self.commits += 1
            if self._settings.announces_commits and result.is_good and request.origin is not Origin.SAFETY:
                self._unannounced[position_of(result.path)] = result
                self._tasks.start(self._announce())

    def raise_on_all_ranks(self, error: CheckpointError) -> None:
        """Make the ranks raise at one boundary, unless they are about to."""
        if self._raising is None or self._raising.done():
            self._raising = self._tasks.start(self.give(Command(Action.RAISE, error=error)))

    async def _stop(self, signal: int | None) -> None:
        """Wait for no upload and no operator: a signal's deadline runs for as long as the ranks train."""
        # The ranks report a failure themselves, and ask again for as long as they have not stopped.
        with suppress(CheckpointError):
            await self._save(Command(Action.STOP, overlap=False, is_final=True, signal=signal))
            self.is_stopped = True

    async def _save_after_others(self, command: Command) -> CheckpointInfo:
        await self._generation()
        # Training would have to wait for the buffers of a save that is under way.
        await self.saves.commits.hurry()
        try:
            info = await self._save(command)
        except SpoiledError:
            info = await self._save(Command(command.action, command.kind, overlap=False))
        self.is_stopped |= command.action is Action.STOP
        return info

    async def _save(self, command: Command) -> CheckpointInfo:
        position = await self._request(command)
        return await self.saves.commits.saves[position].outcome()

    def _warn_of_writes(self, error: SpoiledError) -> None:
        if self._has_warned_of_writes:
            self._journal.info(str(error))
            return
        self._has_warned_of_writes = True
        self._journal.warn(
            f"{error}. The job goes on saving: such a save is made up at the next step, and those tensors are copied "
            "before step() returns from now on. That costs training their copy, as a call of fence() would"
        )

    def _save_failed(self, request: SaveRequest, error: CheckpointError) -> None:
        self.failed_saves += 1
        self.last_error = str(error)
        # Nobody has said which kind a safety save should be.
        if isinstance(error, UnshardableError) and request.origin is Origin.SAFETY and request.kind is Kind.SHARDED:
            if self._settings.safety_s:  # or else it was the first save of a job that rolls back
                self._timed_kind = Kind.LOCAL
            self._save_soon(Kind.LOCAL)
        elif isinstance(error, DamageError) and request.scheduled:
            self._save_soon()  # with its base, the run may have lost every checkpoint

    def _save_soon(self, kind: Kind | None = None) -> None:
        if self._hastening is None or self._hastening.done():
            self._hastening = self._tasks.start(self.give(Command(Action.TIMED, kind or self._timed_kind)))

    def _snapshot_failed(self, error: CheckpointError) -> None:
        self.last_error = str(error)
        if isinstance(error, DivergedError) and not self._settings.rollback:
            self._save_soon()  # which is kept for the post-mortem, and counts towards max_failures
        if isinstance(error, BudgetError):
            self.raise_on_all_ranks(error)
        elif not isinstance(error, ServiceError):
            self._journal.warn(str(error), "snapshot")

    async def _in_turn(self, command: Command, serve: Callable[[Command], Awaitable[T]], timeout_s: float) -> T:
        """Serve requests one at a time, in the order in which they came. One that times out unbegun never acts."""

        async def when_free() -> T | CheckpointError:
            try:
                async with self._turn:
                    return await serve(command)
            except CheckpointError as error:
                return error
            finally:
                self._requests -= 1

        if self._requests > MAX_WAITING:
            raise CheckpointError(f"{MAX_WAITING} requests are waiting already")
        self._requests += 1
        task = self._tasks.start(when_free())
        await asyncio.wait([task], timeout=timeout_s)
        if not task.done():
            if self.confirm(command.ballot, is_wanted=False):
                raise SilenceError(f"the job has begun the {command.action.value}, and not ended it in {timeout_s:g} s")
            task.cancel()
            raise SilenceError(
                f"the job did not get to the {command.action.value} within {timeout_s:g} s, so it was withdrawn. "
                "It acts only in step(), and after earlier requests"
            )
        result = task.result()
        if isinstance(result, CheckpointError):
            raise result
        return result

    async def _request(self, command: Command) -> Any:
        generation = await self._generation()
        self._requested += 1
        self.needs_boundary.set()
        try:
            return await generation.ballots.carry_out(command)
        finally:
            self._requested -= 1
            if not self._requested:
                self.needs_boundary.clear()

    async def _keep_time(self) -> None:
        await self.saves.commits.settle()
        schedule = self._settings.schedule
        every_s = schedule.every_s or self._settings.safety_s or math.inf
        if schedule.overhead:
            costs = [progress.save_cost_s or 0 for progress in (await self._generation()).progress.values()]
            every_s = min(every_s, max(costs, default=0) / schedule.overhead or _UNMEASURED_S)
        left_s = self.saves.last_began + every_s - now()
        if left_s <= 0:
            await self.give(Command(Action.TIMED, self._timed_kind))
            self.saves.last_began = now()
            return
        if schedule.overhead:
            left_s = min(left_s, _UNMEASURED_S)  # a new cost may come meanwhile
        await asyncio.sleep(left_s)

    async def _catch_up(self) -> None:
        await self.saves.commits.settle()
        self._is_deferred = False
        await self.give(Command(Action.CATCH_UP))

    async def _announce(self) -> None:
        """Announce the oldest commit, since a listener takes the last that it hears of for the latest."""
        async with self._announcing:
            await self.saves.commits.settle(before=min(self._unannounced))
            await self.give(Command(Action.ANNOUNCE, checkpoint=self._unannounced.pop(min(self._unannounced))))
