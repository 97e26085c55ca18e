"""The coordinator of one job: it orders saves and restores, and is the run's only writer of metadata.

Tensor bytes never pass through it, and it holds nothing that storage, the ranks and their keepers do not:
when it dies the ranks start another and `enter` again, and only the saves then under way are lost.
"""

import asyncio
import functools
import uuid
from contextlib import suppress
from typing import Any

from ckpt_service.errors import CheckpointError, DamageError, MissingError, ServiceError, SpoiledError
from ckpt_service.format import Kind, Name, Position
from ckpt_service.options import Step
from ckpt_service.protocol import Service, Settings, Tasks, Transport, is_set_within, now
from ckpt_service.protocol.coordinator.barriers import common_error
from ckpt_service.protocol.coordinator.control.alarms import Alarms
from ckpt_service.protocol.coordinator.control.commands import Commands
from ckpt_service.protocol.coordinator.control.preemption_watch import PreemptionWatch
from ckpt_service.protocol.coordinator.control.silences import Silences
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.generations import Generations
from ckpt_service.protocol.coordinator.hangs.watch import HangWatch
from ckpt_service.protocol.coordinator.hearing import first_replies
from ckpt_service.protocol.coordinator.opening import Opened, Opening
from ckpt_service.protocol.coordinator.reporting.blame import Blame
from ckpt_service.protocol.coordinator.reporting.changes import Changes
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.reporting.latest import Latest
from ckpt_service.protocol.coordinator.reporting.recorder import Recorder
from ckpt_service.protocol.coordinator.reporting.status import JobState, Status
from ckpt_service.protocol.coordinator.reporting.store_watch import StoreWatch
from ckpt_service.protocol.coordinator.restoring.restores import Restores
from ckpt_service.protocol.coordinator.saving.joins import Answer, Joins
from ckpt_service.protocol.coordinator.saving.saves import Saves
from ckpt_service.protocol.coordinator.saving.scores import Scores
from ckpt_service.protocol.coordinator.saving.tier_save import TierSave
from ckpt_service.protocol.messages.commands import Action, Command
from ckpt_service.protocol.messages.faults import Cause, Fault
from ckpt_service.protocol.messages.job import (
    Call,
    Caller,
    Departure,
    JoinResult,
    LineageState,
    RankInfo,
    RankProgress,
    Reply,
    Resend,
)
from ckpt_service.protocol.messages.restoring import Phase, PhaseReport, RestoreRequest, Verdict
from ckpt_service.protocol.messages.saving import Offer, Receipt, Ruling, SaveJoin, SaveRequest, Ticket, Tier
from ckpt_service.results import CheckpointInfo, Hang, Recovery, Restored, RunStatus
from ckpt_service.source import Source
from ckpt_service.storage.run import Attempt, Candidate, Run, Snapshot, Standings, pointers
from ckpt_service.storage.run.record import Culprit, Ending

_READY_POLL_S = 0.05


class Coordinator(Service):
    """Serves one job. Every rank calls `enter` first, and `leave` last. It outlives them, so staged saves commit."""

    def __init__(self, transport: Transport, name: str, settings: Settings) -> None:
        self._settings = settings
        self._id = uuid.uuid4().hex
        self._journal = Journal()
        super().__init__(transport, name, Tasks(self._journal.warn))
        self._store_watch = StoreWatch(settings, lambda: self._run.newest_epoch(), self._journal)
        self._generations = Generations(settings, self._before_end, lambda old: self._status.on_replaced(old))
        self._patience = self._generations.patience
        self._commands = Commands(settings, self._ready_generation, self._journal)
        self._alarms = Alarms(settings, self._commands, self._journal)
        self._recorder = Recorder(self._journal)
        self._changes = Changes()
        self._latest = Latest(self._journal, settings.check_finite)
        self._scores = Scores(settings, self._journal)
        self._joins = Joins(self._id, self._begin_save, self._on_outcome)
        self._saves: Saves | None = None
        self._restores: Restores | None = None
        self._opening = Opening(settings, self._journal, self._start)
        self._silences = Silences()
        self._blame = Blame(settings, self._recorder)
        self._hangs = HangWatch(
            settings, transport, lambda: self._generation, self._journal, self._recorder, self._blame
        )
        self._status: Status = Status(settings, self._commands, self._silences, self._store_watch, self._hangs)
        if settings.read_only:
            return
        self._tasks.repeat("the watch for the job's end", self._end_if_orphaned)
        self._tasks.repeat("the watch on storage", self._store_watch.check)
        if not settings.is_drop_in:
            self._tasks.repeat("the watch for hangs", self._hangs.check)
        if not settings.is_supervised:
            preemption = PreemptionWatch(settings, transport, self._commands, self._is_running, self._nodes)
            self._tasks.repeat("the watch for preemption", preemption.check)

    async def exit(self) -> None:
        if self._saves:
            self._saves.parentage.let_lapse()

    # For the ranks

    async def enter(self, caller: Caller, member: RankInfo) -> JoinResult:
        """Wait for all ranks. The first generation takes the run over, unless the job only reads."""
        generation = self._generations.of(caller)
        admit = functools.partial(self._admit, generation)
        limit_s = self._patience.timeout_s
        joined = generation.joined
        if joined is None:
            joined = await generation.barriers.wait(caller.rank, "Checkpointer()", member, admit, limit_s)
        return joined._replace(speaker=generation.speaker_of(caller.rank))

    async def ready(self, caller: Caller, report: PhaseReport) -> None:
        """Wait until every rank has its keeper, or raise what one has met instead."""

        async def decide(reports: list[PhaseReport]) -> None:
            if errors := {rank: report.error for rank, report in enumerate(reports) if report.error}:
                raise common_error(errors, len(reports))

        barriers = (await self._generations.entered(caller)).barriers
        await barriers.wait(caller.rank, "Checkpointer()", report, decide, self._patience.timeout_s)

    async def poll(self, caller: Caller, progress: RankProgress, timeout_s: float) -> str | Resend | None:
        generation = self._generations.of(caller)
        await self.on_progress(caller, progress)
        if not generation.joined:
            return Resend.ENTER
        return await generation.ballots.poll(caller.rank, timeout_s)

    async def vote(self, caller: Caller, ballot: str, boundary: int) -> Command | Resend | None:
        generation = self._generations.of(caller)
        if not generation.joined:
            return Resend.ENTER
        return await generation.ballots.vote(caller.rank, ballot, boundary)

    async def on_progress(self, caller: Caller, progress: RankProgress) -> None:
        generation = self._generations.of(caller)
        generation.on_progress(caller.rank, progress)
        self._alarms.on_progress(caller.rank, generation.progress)
        if caller.rank == 0 and generation.joined:
            self._recorder.on_progress(progress, caller.world_size, generation.host_count)

    async def acted(self, caller: Caller, ballot: str, result: Any, progress: RankProgress) -> None:
        if caller.generation == self._generation.number:
            self._generation.on_progress(caller.rank, progress)
            self._generation.ballots.acted(caller.rank, ballot, result)

    async def join_save(self, caller: Caller, join: SaveJoin) -> Answer | Resend:
        """Wait for all ranks. Returns None if the save is deferred."""
        generation = await self._generations.entered(caller)
        answer = self._joins.join(generation, caller.rank, join)
        if (progress := join.request.progress) and caller.rank == 0:
            await self.on_progress(caller, progress)
            self._recorder.on_save(progress)
        if isinstance(answer, Resend):
            return answer
        return await answer

    async def offer(self, caller: Caller, offer: Offer) -> Ruling:
        return await self._scores.offer(await self._generations.entered(caller), self._writing, caller.rank, offer)

    async def check_save(
        self, position: Position, rank: int, spoilage: tuple[SpoiledError, list[Name]] | None
    ) -> list[Name] | None:
        """Note whether a rank's copy is sound. If any rank's is not, all get the names that it gave."""
        if save := self._find(Tier.STORAGE, position):
            return await save.check_copy(rank, spoilage, self._patience.stall_s)
        return None

    async def hurry(self, position: Position) -> None:
        if save := self._find(Tier.STORAGE, position):
            save.is_hurried = True

    async def outcome(self, tier: Tier, attempt: Attempt) -> CheckpointInfo:
        if save := self._find(tier, attempt.position):
            return await save.outcome()
        # It was our predecessor's, which may have got as far as the manifest.
        with suppress(MissingError):
            if tier is Tier.STORAGE:
                return await asyncio.to_thread(Standings(self._run).of, attempt)
        raise ServiceError(f"the save of step {attempt.step} failed: the coordinator died before it was complete")

    async def await_clearing(self, position: Position) -> None:
        await self._writing.commits.await_clearing(position)

    async def await_commits(self) -> None:
        if self._saves:
            await self._saves.commits.settle()

    async def has_lost_a_rank(self) -> bool:
        return any(why is not Departure.CLOSED for why in self._generation.barriers.gone.values())

    async def begin_restore(self, caller: Caller, request: RestoreRequest) -> Candidate | None:
        generation = await self._generations.entered(caller)
        assert self._restores
        return await self._restores.begin(generation, caller.rank, request)

    async def end_restore_phase(self, caller: Caller, phase: Phase, report: PhaseReport) -> Verdict:
        generation = await self._generations.entered(caller)
        assert self._restores
        return await self._restores.end_phase(generation, caller.rank, phase, report)

    async def pointed(self, caller: Caller) -> list[CheckpointInfo]:
        """Give all ranks the same list of the good checkpoints that have pointers, in the order saved."""

        async def decide(_: list[None]) -> list[CheckpointInfo]:
            infos = await asyncio.to_thread(lambda: Standings(self._run).among(pointers.attempts(self._run)))
            return [info for info in infos.values() if info.is_good]

        barriers = (await self._generations.entered(caller)).barriers
        return await barriers.wait(caller.rank, "a report of checkpoints", None, decide, self._patience.timeout_s)

    async def raise_on_all_ranks(self, error: CheckpointError) -> None:
        self._commands.raise_on_all_ranks(error)

    async def confirm(self, ballot: str) -> bool:
        return self._commands.confirm(ballot)

    async def request_stop(self, signal: int | None = None) -> None:
        self._commands.stop(signal)

    async def take_log(self) -> list[tuple[int, str]]:
        """Hand over the lines that rank 0 is to log, each with its level."""
        return self._journal.take()

    async def retain(self) -> None:
        await self._writing.commits.retain()

    async def on_fault(self, caller: Caller, fault: Fault) -> None:
        """Note the error with which a rank is about to leave."""
        self._blame.on_fault(self._generations.of(caller), caller.rank, fault)

    async def leave(self, caller: Caller, why: Departure) -> bool:
        """Note that a rank has left. The last of a job that no driver holds gets True, once no work is left."""
        if self._generations.is_past(caller):
            return False
        generation = self._generations.of(caller)
        if why is Departure.DIED:
            self._blame.on_abandoned(generation, caller.rank)
        generation.leave(caller.rank, why)
        if self._restores:
            self._restores.let_go()
        if not self._settings.is_supervised:
            self._recorder.end_job(self._commands.ending)
        is_last = generation.is_deserted and not self._settings.is_supervised
        if self._saves:
            self._saves.rank_left(generation.number, caller.rank, why)
            if is_last:
                await self.finish()
        return is_last

    # For the keepers

    async def report(self, tier: Tier, position: Position, rank: int, report: Receipt | CheckpointError) -> None:
        if save := self._find(tier, position):
            save.report(rank, report)

    async def heartbeat(self, uploaded: list[tuple[Position, int, int]]) -> list[Position]:
        """Note that a keeper lives, and the bytes that it has stored of each save, by position and rank.

        Returns those of the saves that somebody is waiting for.
        """
        self._silences.on_keeper_heard()
        hurried = []
        for position, rank, nbytes in uploaded:
            if save := self._find(Tier.STORAGE, position):
                save.uploaded_bytes[rank] = nbytes
                if save.is_hurried:
                    hurried.append(position)
        return hurried

    async def hear(self, coordinator_id: str, calls: list[Call]) -> dict[int, Reply]:
        """Serve the calls that a speaker has gathered. Those for a predecessor may be long out of date."""
        if coordinator_id != self._id:
            raise ServiceError("the coordinator has been replaced")
        return await first_replies(self, calls, self._tasks)

    async def on_exit(self, caller: Caller, exit_code: int | None) -> None:
        """Note how a rank's process has ended. Its keeper calls `on_rank_death` once it has finished its uploads."""
        if not self._generations.is_past(caller):
            self._blame.on_exit(self._generations.of(caller), caller.rank, exit_code)

    async def on_rank_death(self, caller: Caller) -> None:
        if await self.leave(caller, Departure.DIED):
            self._end_soon()

    # For the driver of a supervised job

    async def driver_heartbeat(self, recoveries: list[Recovery], timeout_s: float) -> bool:
        """Note that the driver lives. Returns True as soon as an operator is waiting for a boundary."""
        self._silences.on_driver_heard()
        self._status.on_recoveries(recoveries)
        return await is_set_within(self._commands.needs_boundary, timeout_s)

    async def on_training(self, caller: Caller) -> Hang | None:
        """Note that the driver is waiting for steps. Returns the hang that it is to end, if there is one."""
        return self._hangs.on_training(caller.generation)

    async def pause(self) -> None:
        await self._commands.give(Command(Action.PAUSE))

    async def end_generation(
        self, caller: Caller, why: str, ending: Ending | None = None, culprit: Culprit | None = None
    ) -> None:
        if not self._generations.is_past(caller):
            generation = self._generations.of(caller)
            if ending is Ending.FAILED:
                self._blame.on_driver(generation, Cause(why, culprit), ends_job=False)
            elif ending:
                self._recorder.end_stretch(ending, "")
            self._generations.end(why)

    async def persist(self, lineage: LineageState | None) -> CheckpointInfo | None:
        """Make the newest snapshot durable, between generations. `lineage` is the last that the driver knows."""
        if lineage:
            await self._opening.open_once([RankInfo("", None, lineage, None)])
        if self._saves and self._generation.ended:
            return await self._saves.persist()
        return None

    async def finish(self, failure: Cause | None = None) -> None:
        """End the job. Wait for its last commits, and for the answers to its operators."""
        self._status.is_over = True
        if failure:
            self._blame.on_driver(self._generation, failure, ends_job=True)
        self._recorder.end_job(self._commands.ending)
        if self._saves:
            await self._saves.commits.finish()
            await self._saves.parentage.end(self._recorder.has_failed)
            await self._commands.finish()
            await self._recorder.close()
        self._changes.announce()
        self._journal.flush()

    # For operators

    async def request_save(self, action: Action, kind: Kind | None, timeout_s: float) -> CheckpointInfo:
        return await self._commands.save(kind, timeout_s, action)

    async def request_restore(
        self, source: Source | None, step: Step, skip_data: tuple[str, ...], timeout_s: float
    ) -> Restored:
        return await self._commands.restore(source, step, skip_data, timeout_s)

    async def status(self) -> RunStatus:
        latest, diverged = await self._latest.get()
        return self._status.tell(self._generation, self._saves, latest, diverged)

    # For followers

    async def wait_for_change(self, seen: str | None, timeout_s: float) -> tuple[str, Snapshot | None] | None:
        """Wait until the run's newest version may be another than at `seen`. Returns None once the job is over.

        Otherwise it returns what to give as `seen` next time, and the newest snapshot if that leads to the present.
        """
        if self._status.is_over:
            return None
        seen = await self._changes.wait(seen, timeout_s)
        if self._status.is_over:
            return None
        if self._saves is None:
            return seen, None
        return seen, await self._saves.newest_snapshot()

    # Its own

    @property
    def _generation(self) -> Generation:
        return self._generations.current

    @property
    def _run(self) -> Run:
        return self._opening.run

    @property
    def _writing(self) -> Saves:
        if self._saves is None:
            raise CheckpointError("this job only reads")
        return self._saves

    def _find(self, tier: Tier, position: Position) -> TierSave | None:
        if self._saves is None:
            return None
        return self._saves.find(tier, position)

    def _state(self) -> JobState:
        return self._status.state(self._generation, self._saves)

    def _is_running(self) -> bool:
        return self._state() is JobState.RUNNING

    def _nodes(self) -> list[str]:
        return self._generation.nodes

    def _before_end(self, generation: Generation) -> None:
        if self._saves and not generation.ended:
            self._saves.commits.ask_keepers(generation.number)
        if self._restores:
            self._restores.let_go()

    async def _ready_generation(self) -> Generation:
        deadline = now() + self._settings.timeout_s
        while (state := self._state()) in (JobState.STARTING, JobState.RECOVERING):
            if now() > deadline:
                raise CheckpointError(f"the job is still {state} after {self._settings.timeout_s:g} s")
            await asyncio.sleep(_READY_POLL_S)
        return self._generation

    def _on_outcome(self, request: SaveRequest, tier: Tier, result: CheckpointInfo | CheckpointError | None) -> None:
        self._commands.on_outcome(request, tier, result)
        self._recorder.on_outcome(request, tier, result)
        if isinstance(result, CheckpointInfo):
            if tier is Tier.STORAGE:
                self._latest.on_commit(result)
            self._changes.announce()
        elif isinstance(result, DamageError):
            self._latest.find(self._run)

    def _on_head(self) -> None:
        self._latest.find(self._run)
        self._changes.announce()

    async def _begin_save(
        self, generation: Generation, payloads: list[SaveRequest | CheckpointError]
    ) -> list[Ticket] | None:
        requests = [item for item in payloads if isinstance(item, SaveRequest)]
        if len(requests) == len(payloads) and (location := requests[0].location):
            self._commands.saves = await self._writing.move_to(location, requests[0].overwrite)
            self._saves = self._commands.saves
        return await self._writing.begin(generation, payloads)

    async def _admit(self, generation: Generation, members: list[RankInfo]) -> JoinResult:
        opened = await self._opening.open_once(members)
        if opened is None and self._saves:
            await self._saves.snapshots.abandon()
        joined = JoinResult(
            self._id,
            lineage=self._saves.lineage if self._saves else None,
            is_new=opened is not None and opened.lineage is None,
            has_checkpoints=opened is not None and opened.has_checkpoints,
            is_stopped=self._commands.is_stopped,
        )
        return generation.admit(members, joined)

    async def _start(self, opened: Opened) -> None:
        """Begin to serve a run that has just been opened."""
        settings = self._settings
        run, writer, lineage, _ = opened
        if writer:
            saves = Saves(writer, lineage, settings, self._patience, self._transport, self._journal, self._on_outcome)
            self._saves = saves
            if lineage and settings.has_memory_tier:
                await saves.adopt_snapshot()
            self._commands.start(saves)
            saves.commits.tidy_soon()
            if settings.is_drop_in:
                await saves.commits.finish()  # nothing may change between its calls
            else:
                await self._recorder.open(run, writer.claim.epoch, is_new=not lineage)
            self._latest.find(run)
        self._restores = Restores(settings, run, self._saves, self._on_head, self._journal, self._recorder)

    async def _end_if_orphaned(self) -> None:
        await self._silences.tick()
        if self._settings.is_supervised and self._generation.is_deserted and self._silences.is_driver_lost:
            await self.finish(Cause("its driver was lost"))
            self._end_soon()
        elif self._silences.is_job_lost:
            self._recorder.end_job(Ending.FAILED, "its ranks and their keepers were lost")
            await self._recorder.close()
            self._journal.flush()
            self._end_soon()
