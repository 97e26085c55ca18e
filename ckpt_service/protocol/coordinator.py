"""The coordinator of one job: it orders saves and restores, and is the run's only writer of metadata.

Tensor bytes never pass through it, and it holds nothing that storage, the ranks and their keepers do not:
when it dies the ranks start another and `enter` again, and only the saves then under way are lost.
"""

import asyncio
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ckpt_service.errors import CheckpointError, MissingError, ServiceError
from ckpt_service.format.manifest import Kind, Position
from ckpt_service.options import Source
from ckpt_service.protocol.generation import Generation
from ckpt_service.protocol.journal import Journal
from ckpt_service.protocol.meetings import common_error
from ckpt_service.protocol.messages import (
    Action,
    Again,
    Caller,
    Holdings,
    Member,
    Opened,
    Order,
    Peers,
    Progress,
    Pulse,
    Receipt,
    RestoreRequest,
    SaveRequest,
    Standing,
    Ticket,
    Tier,
    Verdict,
)
from ckpt_service.protocol.orders import Orders
from ckpt_service.protocol.restores import Restores
from ckpt_service.protocol.saves import Saves
from ckpt_service.protocol.settings import Launcher, Settings
from ckpt_service.protocol.snapshots import replica_ranks
from ckpt_service.protocol.store_watch import StoreWatch
from ckpt_service.protocol.tasks import Tasks, is_set_within
from ckpt_service.results import CheckpointInfo, Recovery, Restored, RunStatus
from ckpt_service.storage import choice, pointers
from ckpt_service.storage.choice import Candidate
from ckpt_service.storage.run import Attempt, Run, read_manifest
from ckpt_service.storage.writer import Writer

# Enough that requests to storage which hang leave some for planning.
_THREADS = 32
# More positions than a coordinator can have given out with no rank hearing of it.
_UNHEARD = 16
_READY_POLL_S = 0.05
# How long after a restore a status waits for storage to name the latest checkpoint.
_FINDING_S = 5.0


class Coordinator:
    """All methods run on one event loop. Every rank calls `enter` first, and `leave` last."""

    def __init__(self, settings: Settings, peers: Peers) -> None:
        self._settings, self._peers = settings, peers
        self._journal = Journal()
        self._store_watch = StoreWatch(settings.location.url, self._probe, settings.timeout_s, self._journal)
        self._generation = Generation(-1, 0, settings)
        self._orders = Orders(settings, self._ready_generation, self._journal)
        self._saves: Saves | None = None
        self._restores: Restores
        self._admitting = asyncio.Lock()
        self._tasks = Tasks(self._journal.warn)
        self._recoveries: list[Recovery] = []
        self._failed_label = ""
        self._is_over = False
        self._earlier = Pulse(0, 0, 0.0)  # where the generations before ended
        self._finding: tuple[asyncio.Task[None], float] | None = None  # the latest checkpoint, with a deadline

    @functools.cached_property
    def _run(self) -> Run:
        return Run(self._settings.location.open(self._settings.timeout_s))

    def _probe(self) -> None:
        self._run.newest_epoch()

    # For the ranks

    async def enter(self, caller: Caller, member: Member) -> Opened:
        """Wait for all ranks. The first generation takes the run over, unless the job only reads."""
        generation = self._generation_of(caller)
        admit = functools.partial(self._admit, generation)
        timeout_s = self._settings.timeout_s
        return generation.opened or await generation.meetings.attend(
            caller.rank, "Checkpointer()", member, admit, timeout_s
        )

    async def ready(self, caller: Caller, progress: Progress) -> None:
        """Wait until every rank has its keeper, or raise what one has met instead."""

        async def decide(reports: list[Progress]) -> None:
            if errors := {rank: report.error for rank, report in enumerate(reports) if report.error}:
                raise common_error(errors, len(reports))

        meetings = (await self._entered(caller)).meetings
        await meetings.attend(caller.rank, "Checkpointer()", progress, decide, self._settings.timeout_s)

    async def poll(self, caller: Caller, pulse: Pulse, timeout_s: float) -> str | Again | None:
        generation = self._generation_of(caller)
        generation.hear_pulse(caller.rank, pulse)
        return await generation.ballots.poll(caller.rank, timeout_s) if generation.opened else Again.ENTER

    async def vote(self, caller: Caller, ballot: str, boundary: int) -> Order | Again | None:
        generation = self._generation_of(caller)
        return await generation.ballots.vote(caller.rank, ballot, boundary) if generation.opened else Again.ENTER

    async def stands_at(self, caller: Caller, pulse: Pulse) -> None:
        self._generation_of(caller).hear_pulse(caller.rank, pulse)

    async def acted(self, caller: Caller, ballot: str, result: Any, pulse: Pulse) -> None:
        if caller.generation == self._generation.number:
            self._generation.hear_pulse(caller.rank, pulse)
            self._generation.ballots.acted(caller.rank, ballot, result)

    async def join_save(
        self, caller: Caller, request: SaveRequest, holdings: Holdings | int | CheckpointError, keeper: str, again: bool
    ) -> Ticket | Again | None:
        """Wait for all ranks. None if the save is put off. `again` if this was sent to the coordinator before."""
        generation, rank, settings = await self._entered(caller), caller.rank, self._settings
        if not isinstance(holdings, CheckpointError) and not generation.hear_holdings(rank, holdings):
            return Again.SEND_HOLDINGS
        was_behind = rank in generation.behind
        generation.behind.discard(rank)
        if again and was_behind:
            raise ServiceError(f"{request.label} failed: the coordinator died as it began")
        generation.keepers[rank] = keeper
        payload = holdings if isinstance(holdings, CheckpointError) else request
        begin = functools.partial(self._writing.begin, generation)
        timeout_s = settings.stall_s if request.ballot else settings.join_timeout_s
        try:
            tickets = await generation.meetings.attend(rank, request.label, payload, begin, timeout_s)
        except CheckpointError as error:
            if self._failed_label != request.label:
                self._failed_label = request.label
                self._orders.hear(request, Tier.STORAGE if request.durable else Tier.MEMORY, error)
            generation.ballots.acted(rank, request.ballot or "", error)
            raise
        generation.ballots.acted(rank, request.ballot or "", tickets and tickets[0].attempt.position)
        return tickets[rank] if tickets else None

    async def outcome(self, tier: Tier, attempt: Attempt) -> CheckpointInfo:
        if self._saves and (save := self._saves.find(tier, attempt.position)):
            return await save.outcome()
        # It was our predecessor's, which may have got as far as the manifest.
        with suppress(MissingError):
            if tier is Tier.STORAGE:
                return await asyncio.to_thread(self._read_info, attempt)
        raise ServiceError(f"the save of step {attempt.step} failed: the coordinator died before it was complete")

    async def begin_restore(self, caller: Caller, request: RestoreRequest) -> Candidate | None:
        generation = await self._entered(caller)
        return await self._restores.begin(generation, caller.rank, request)

    async def restore_checked(self, caller: Caller, progress: Progress) -> Verdict:
        generation = await self._entered(caller)
        return await self._restores.checked(generation, caller.rank, progress)

    async def restore_written(self, caller: Caller, progress: Progress) -> Verdict:
        generation = await self._entered(caller)
        return await self._restores.written(generation, caller.rank, progress)

    async def pointed(self, caller: Caller) -> list[CheckpointInfo]:
        """For Ray Train: the same list on all ranks of the checkpoints that have pointers, in the order saved."""

        async def decide(_: list[None]) -> list[CheckpointInfo]:
            return await asyncio.to_thread(pointers.checkpoints, self._run)

        meetings = (await self._entered(caller)).meetings
        return await meetings.attend(caller.rank, "a report to Ray Train", None, decide, self._settings.timeout_s)

    async def take_log(self) -> list[tuple[int, str]]:
        """For rank 0 to log: the level and the text of each line."""
        return self._journal.take()

    async def retain(self) -> None:
        await self._writing.commits.retain()

    async def leave(self, caller: Caller, why: str) -> bool:
        """Returns True to the last rank of a job that no driver holds, once no work is left."""
        if caller.generation < self._generation.number:
            return False
        generation = self._generation_of(caller)
        generation.leave(caller.rank, why)
        is_last = len(generation.meetings.gone) == generation.world_size
        is_last &= self._settings.launcher is not Launcher.GROUP
        if self._saves:
            self._saves.rank_left(generation.number, caller.rank, why)
            if is_last:
                await self.finish()
        return is_last

    # For the keepers

    async def report(self, tier: Tier, position: Position, rank: int, report: Receipt | CheckpointError) -> None:
        if self._saves:
            self._saves.report(tier, position, rank, report)

    async def heartbeat(self, uploaded: list[tuple[Position, int, int]]) -> None:
        """With the bytes that a keeper has stored of each save, by position and rank."""
        for position, rank, nbytes in uploaded:
            if self._saves and (save := self._saves.find(Tier.STORAGE, position)):
                save.uploaded_bytes[rank] = nbytes

    # For a TrainerGroup's driver

    async def attend(self, recoveries: list[Recovery], timeout_s: float) -> bool:
        """Returns True as soon as an operator is waiting for a boundary."""
        self._recoveries = max(recoveries, self._recoveries, key=len)
        return await is_set_within(self._orders.needs_boundary, timeout_s)

    async def pause(self) -> None:
        await self._orders.give(Order(Action.PAUSE))

    async def end_generation(self, caller: Caller, why: str) -> None:
        if caller.generation >= self._generation.number:
            self._generation_of(caller)
            self._end(why)

    async def persist(self, standing: Standing | None) -> CheckpointInfo | None:
        """Call between generations. `standing` is the last that the driver has heard of."""
        if self._saves is None and standing:
            async with self._admitting:
                await self._open([Member("", None, standing, None)])
        return await self._saves.persist() if self._saves and self._generation.ended else None

    async def finish(self) -> None:
        """The job is over. Wait for its last commits, and for the answers to its operators."""
        self._is_over = True
        if self._saves:
            await self._saves.commits.finish()
            await self._orders.finish()
        self._journal.flush()

    # For operators

    async def request_save(self, kind: Kind | None, timeout_s: float) -> CheckpointInfo:
        await self._ready_generation()
        return await self._orders.save(kind, timeout_s)

    async def request_stop(self, timeout_s: float) -> CheckpointInfo:
        await self._ready_generation()
        return await self._orders.save(None, timeout_s, Action.STOP)

    async def request_restore(self, source: Source | None, step: int | None, timeout_s: float) -> Restored:
        return await self._orders.restore(source, step, timeout_s)

    async def status(self) -> RunStatus:
        if self._finding:
            task, deadline = self._finding
            await asyncio.wait([task], timeout=max(0, deadline - time.monotonic()))
        generation, orders, saves = self._generation, self._orders, self._saves
        snapshot, pulse = saves.snapshots.newest if saves else None, self._pulse()
        return RunStatus(
            url=self._settings.location.url,
            state=self._state(),
            epoch=saves.writer.claim.epoch if saves else 0,
            step=pulse.step,
            world_size=generation.world_size,
            latest=orders.latest,
            snapshot_step=snapshot.step if snapshot else None,
            uploads=saves.commits.uploads if saves else [],
            commits=orders.commits,
            failed_saves=orders.failed_saves,
            last_error=orders.last_error,
            lost_s=pulse.lost_s,
            recoveries=self._recoveries,
            deferred_saves=orders.deferred_saves,
            store_unreachable_s=self._store_watch.unreachable_s,
        )

    @property
    def _writing(self) -> Saves:
        if self._saves is None:
            raise CheckpointError("this job only reads")
        return self._saves

    def _state(self) -> str:
        generation = self._generation
        if self._is_over:
            return "ended"
        if generation.ended or generation.meetings.gone:
            return "recovering" if self._settings.launcher is Launcher.GROUP else "ended"
        if generation.opened is None:
            return "recovering" if self._saves else "starting"
        return "stopping" if self._orders.is_stopped else "running"

    def _pulse(self) -> Pulse:
        pulses = self._generation.pulses
        lost_s = self._earlier.lost_s + max((pulse.lost_s for pulse in pulses.values()), default=0.0)
        return pulses.get(0, self._earlier)._replace(lost_s=lost_s)

    def _generation_of(self, caller: Caller) -> Generation:
        if caller.generation < self._generation.number:
            raise ServiceError("the group has ended")
        if caller.generation > self._generation.number:
            self._end("a new one has formed")
            self._earlier = self._pulse()
            self._generation = Generation(caller.generation, caller.world_size, self._settings)
        return self._generation

    def _end(self, why: str) -> None:
        if self._saves and not self._generation.ended:
            self._saves.commits.ask_keepers(self._generation.number)
        self._generation.end(why)

    async def _entered(self, caller: Caller) -> Generation:
        generation = self._generation_of(caller)
        await generation.wait_until_entered()
        return generation

    async def _ready_generation(self) -> Generation:
        deadline = time.monotonic() + self._settings.timeout_s
        while (state := self._state()) in ("starting", "recovering"):
            if time.monotonic() > deadline:
                raise CheckpointError(f"the job is still {state} after {self._settings.timeout_s:g} s")
            await asyncio.sleep(_READY_POLL_S)
        return self._generation

    async def _admit(self, generation: Generation, members: list[Member]) -> Opened:
        async with self._admitting:
            is_new = has_checkpoints = False
            if not hasattr(self, "_restores"):
                is_new, has_checkpoints = await self._open(members)
            elif self._saves:
                await self._saves.snapshots.abandon()
        generation.nodes = [member.node for member in members]
        generation.keepers = [member.keeper or "" for member in members]
        generation.replicas = replica_ranks(generation.nodes)
        heard = [member.standing.sequence if member.standing else 0 for member in members]
        generation.behind = {rank for rank, sequence in enumerate(heard) if sequence < max(heard)}
        orders = {member.order.ballot: member.order for member in members if member.order}
        standing = self._saves.standing if self._saves else None
        opened = Opened(standing, is_new, has_checkpoints, self._orders.is_stopped, tuple(orders.values()))
        generation.open(opened)
        return opened

    async def _open(self, members: list[Member]) -> tuple[bool, bool]:
        """Returns whether the run was claimed, and if so whether it has checkpoints."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "ckpt-coordinator"))
        settings, run = self._settings, await asyncio.to_thread(lambda: self._run)
        standing = max((item.standing for item in members if item.standing), key=lambda s: s.recency, default=None)
        if standing:
            await asyncio.to_thread(settings.location.open, settings.timeout_s, is_known=True)
            writer = Writer(run, standing.claim, standing.sequence + _UNHEARD)
        elif not settings.read_only:
            writer = await asyncio.to_thread(Writer.take_over, run, members[0].known_claim, not settings.keep.keeps_all)
        latest = None if standing else await asyncio.to_thread(next, choice.latest(settings.location, run), None)
        if not settings.read_only:
            self._saves = saves = Saves(writer, standing, settings, self._peers, self._journal, self._orders.hear)
            if standing and settings.has_memory_tier:
                found = [item for item in await saves.snapshots.survey() if saves.is_current(item) and not item.lost]
                saves.snapshots.newest = found[0].manifest if found else None
            self._orders.start(saves)
            saves.commits.tidy_soon()
            self._find_latest()
        self._restores = Restores(settings, run, self._saves, self._find_latest)
        return not standing, latest is not None

    def _find_latest(self) -> None:
        """For the status, in the background."""

        def read() -> CheckpointInfo | None:
            attempts = (item for item in self._run.lineage() if isinstance(item, Attempt))
            return next((self._read_info(item) for item in attempts if self._run.is_committed(item)), None)

        async def find(commits: int) -> None:
            with suppress(CheckpointError):
                latest = await asyncio.to_thread(read)
                if commits == self._orders.commits:
                    self._orders.latest = latest

        if self._finding:
            self._finding[0].cancel()  # its answer is out of date, and might come last
        self._finding = self._tasks.start(find(self._orders.commits)), time.monotonic() + _FINDING_S

    def _read_info(self, attempt: Attempt) -> CheckpointInfo:
        folder = self._run.folder_of(attempt)
        return read_manifest(folder).info(folder.url)
