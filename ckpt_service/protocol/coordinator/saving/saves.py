"""A job's saves, as the coordinator begins them: which tiers each goes to, and a ticket for every rank."""

import asyncio
import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ckpt_service.errors import CheckpointError, DamageError, DivergedError, ServiceError, StorageError, divergence
from ckpt_service.format import Position
from ckpt_service.format.index import INDEX, MAX_INDEX_BYTES, Index
from ckpt_service.format.manifest import Baseline
from ckpt_service.protocol import Patience, Settings, Transport, now
from ckpt_service.protocol.coordinator.barriers import common_error
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.saving.commits import Commits
from ckpt_service.protocol.coordinator.saving.divergence import Divergence, Judgement
from ckpt_service.protocol.coordinator.saving.parentage import Parentage
from ckpt_service.protocol.coordinator.saving.planner import SavePlan
from ckpt_service.protocol.coordinator.saving.snapshots import Snapshots
from ckpt_service.protocol.coordinator.saving.tier_save import TierSave
from ckpt_service.protocol.messages.job import Departure, LineageState
from ckpt_service.protocol.messages.saving import ReplicaAssignment, SaveRequest, Ticket, Tier
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import Attempt, Run, Snapshot, Standings, Writer, drop_in, skips
from ckpt_service.storage.run.heads import Head, Skip
from ckpt_service.storage.stores.location import Location

# What was asked, the tier, and how it ended there: None if it was deferred.
Listener = Callable[[SaveRequest, Tier, CheckpointInfo | CheckpointError | None], None]


class Saves:
    def __init__(
        self,
        writer: Writer,
        lineage: LineageState | None,
        settings: Settings,
        patience: Patience,
        transport: Transport,
        journal: Journal,
        listener: Listener,
    ) -> None:
        self.writer = writer
        self._settings = settings
        self._listener = listener
        self._transport = transport
        self._journal = journal
        self._patience = patience
        self.commits = Commits(writer, settings, patience, transport, journal, self._on_commit)
        self.snapshots = Snapshots(
            writer.claim.run_id,
            settings,
            patience,
            transport,
            journal,
            lambda one: listener(one.request, Tier.MEMORY, one.result),
        )
        self.divergence = Divergence(settings.check_finite, self._last_good_index)
        # The snapshots that lead to the present are those with a sequence past the floor, and the head's own.
        self._floor = 0
        self._head_snapshot: Position | None = None
        self._head_skip: Skip | None = None
        parent = None
        if lineage:
            parent = lineage.parent
            self._floor = lineage.floor
            self._head_snapshot = lineage.base
            self._head_skip = lineage.skip
        self.parentage = Parentage(writer, parent, settings, journal)
        self._origins: dict[Position, Position] = {}  # of checkpoints that are made from snapshots
        self._survey: tuple[Position, asyncio.Future[list[Snapshot]]] | None = None
        self.last_began = now()

    @property
    def lineage(self) -> LineageState:
        return LineageState(
            claim=self.writer.claim,
            sequence=self.writer.sequence,
            floor=self._floor,
            base=self._head_snapshot,
            skip=self._head_skip,
            parent=self.parentage.parent,
        )

    async def move_to(self, location: Location, overwrite: bool) -> "Saves":
        """Wait for these saves to end, and take the run at `location` over for those that follow."""
        settings = replace(self._settings, location=location)
        await self.commits.finish()
        run = Run(await asyncio.to_thread(location.open, settings.timeout_s))
        await asyncio.to_thread(drop_in.require_no_other_run, run)
        writer = await asyncio.to_thread(Writer.take_over, run, None, not settings.keep.keeps_all)
        if not overwrite:  # now that no other process can commit there
            await asyncio.to_thread(drop_in.require_no_checkpoint, run)
        writer.sequence = self.writer.sequence  # the keepers know a save by its position
        return Saves(writer, None, settings, self._patience, self._transport, self._journal, self._listener)

    async def move_head(self, head: Head) -> None:
        """Record it. Of the snapshots before it, only its target then leads to the present."""
        await self._record(head)
        self._floor = self.writer.sequence
        self._head_snapshot = head.target if isinstance(head.target, Position) else None
        self.last_began = now()

    def skip_for(self, snapshot: Snapshot) -> Skip | None:
        """Say which keys do not go back with a snapshot that is current, with no need of storage."""
        if snapshot.attempt.position == self._head_snapshot:
            return self._head_skip
        return None

    def is_current(self, snapshot: Snapshot) -> bool:
        position = snapshot.attempt.position
        return position == self._head_snapshot or (
            position.epoch == self.writer.claim.epoch and position.sequence > self._floor
        )

    async def newest_snapshot(self) -> Snapshot | None:
        """Find the newest complete snapshot, if it leads to the present. Followers share one survey of its holders."""
        if (newest := self.snapshots.newest) is None:
            return None
        if not (self._survey and self._survey[0] == newest.position):
            self._survey = newest.position, asyncio.ensure_future(self.snapshots.survey())
        return self._first_usable(await asyncio.shield(self._survey[1]))

    async def adopt_snapshot(self) -> None:
        """Ask the keepers for the newest snapshot that the coordinator before this one took."""
        found = self._first_usable(await self.snapshots.survey())
        self.snapshots.newest = found.manifest if found else None

    async def begin(self, generation: Generation, payloads: list[SaveRequest | CheckpointError]) -> list[Ticket] | None:
        """Begin a save that all ranks have joined. Returns None if it is deferred in every tier."""
        errors = {rank: item for rank, item in enumerate(payloads) if isinstance(item, CheckpointError)}
        request = payloads[0]
        if errors or not isinstance(request, SaveRequest):
            raise common_error(errors, generation.world_size)
        request = replace(request, baseline=_baseline_of(payloads), parent=self.parentage.url)
        plan = await generation.plan(request.kind)
        in_memory = self._settings.has_memory_tier and await self.snapshots.is_free(patient=not request.scheduled)
        durable = request.durable and (not request.scheduled or request.wins or await self.has_caught_up())
        judgement = Judgement()
        if durable or in_memory:
            judgement = await self.divergence.judge(plan.layout, list(generation.sightings.values()))
        if generation.ended:
            raise generation.ended
        if judgement.diverged and not request.durable:
            raise DivergedError(f"{divergence(request.step, judgement.diverged)}, so it has no snapshot")
        if judgement.diverged:
            in_memory = False  # the last good one stays there
        if request.durable and not durable:
            self._listener(request, Tier.STORAGE, None)
        if not (durable or in_memory):
            return None
        attempt = Attempt(self.writer.next_position(), request.step)
        keepers = list(generation.keepers)
        assignments: list[ReplicaAssignment] | list[None] = [None] * generation.world_size
        if in_memory:
            snapshot = TierSave(attempt, request, plan, keepers, generation.number, now(), judgement)
            assignments = self.snapshots.begin(snapshot, generation.replicas)
        base = None
        stored_base = None
        if durable:
            self.last_began = now()
            save = TierSave(attempt, request, plan, keepers, generation.number, now(), judgement)
            self.commits.begin(save)
            if save.base:
                base = save.base.attempt.position
                if save.base.manifest:
                    stored_base = save.base.attempt
        for rank, why in generation.barriers.gone.items():
            self.rank_left(generation.number, rank, why)
        common = self.lineage, base, request.location, stored_base, judgement.diverged
        return [
            Ticket(attempt, rank, writes, durable, replicas, *common, generation.speaker_of(rank))
            for rank, (writes, replicas) in enumerate(zip(plan.writes, assignments, strict=True))
        ]

    def find(self, tier: Tier, position: Position) -> TierSave | None:
        if tier is Tier.STORAGE:
            return self.commits.saves.get(position)
        taking = self.snapshots.taking
        if taking and taking.attempt.position == position:
            return taking
        return None

    def rank_left(self, generation: int, rank: int, why: Departure) -> None:
        for save in (*self.commits.saves.values(), self.snapshots.taking):
            if save and save.generation == generation:
                save.report(rank, ServiceError(f"it {why} before its shard was copied to host memory"))

    async def persist(self) -> CheckpointInfo | None:
        """Make the newest snapshot durable, with no rank's help. None if there is none, or storage has it."""
        sequence = self.writer.sequence
        await self.snapshots.abandon()
        if (found := self._first_usable(await self.snapshots.survey())) is None:
            return None
        manifest = found.manifest
        position = found.attempt.position
        for save in list(self.commits.saves.values()):
            if position in (save.attempt.position, self._origins.get(save.attempt.position)):
                with suppress(CheckpointError):
                    await save.outcome()
                    return None
        if self.writer.sequence != sequence or not self.is_current(found):
            return None  # training has gone on meanwhile
        attempt = Attempt(self.writer.next_position(), manifest.step)
        self._origins = {attempt.position: position}
        if skip := self.skip_for(found):
            head = await asyncio.to_thread(skips.head_with, self.writer.run, attempt.position, skip)
            last = await asyncio.to_thread(self.writer.run.heads.last)
            await self._record(head._replace(tries=last.tries, is_chosen=last.is_chosen))
        request = SaveRequest(manifest.step, manifest.kind, metrics=manifest.metrics)
        save = TierSave(attempt, request, SavePlan(b"", [], [], manifest.nbytes), [], -1)
        self.commits.begin(save, self.snapshots.upload(found, attempt))
        return await save.outcome()

    async def _record(self, head: Head) -> None:
        position = self.writer.next_position()
        await asyncio.to_thread(self.writer.record_head, head, position)
        self._head_skip = head.skip
        if head.skip and head.values:
            self._head_skip = head.skip._replace(place=position)

    def _first_usable(self, snapshots: list[Snapshot]) -> Snapshot | None:
        return next((item for item in snapshots if self.is_current(item) and not item.lost), None)

    async def _last_good_index(self) -> Index | None:
        """Read that of the newest good snapshot or checkpoint. Training waits, so storage is given little time."""
        if self.snapshots.newest and (snapshot := self._first_usable(await self.snapshots.survey())):
            with suppress(CheckpointError):
                index = await self.snapshots.index_of(snapshot)
                return Index.decode(index, "a snapshot's index", snapshot.manifest.index_checksum)
        try:
            async with asyncio.timeout(self._patience.join_s() / 2):
                return await asyncio.to_thread(_stored_index, self.writer.run)
        except TimeoutError:
            raise StorageError("storage did not say in time what the last good checkpoint holds") from None

    async def has_caught_up(self) -> bool:
        """Whether no upload is under way. It waits for a small one."""
        # With a memory tier the wait would hold a snapshot back.
        if self.commits.unsettled and not self._settings.has_memory_tier:
            with suppress(TimeoutError):
                wait_s = min(save.worth_waiting_s for save in self.commits.unsettled)
                await asyncio.wait_for(self.commits.settle(), wait_s)
        return not self.commits.unsettled

    def _on_commit(self, save: TierSave) -> None:
        position = save.attempt.position
        if isinstance(save.result, CheckpointInfo) and save.result.is_good and position.sequence > self._floor:
            self._floor = position.sequence - 1
            self._head_snapshot = self._origins.get(position)
            self.parentage.on_checkpoint(save.result.parent)
        self._listener(save.request, Tier.STORAGE, save.result)


def _baseline_of(payloads: list[SaveRequest | CheckpointError]) -> Baseline | None:
    """Take that of the lowest rank that has the metric. Until one has, all have the one that was restored."""
    requests = [item for item in payloads if isinstance(item, SaveRequest)]
    judges = (request for request in requests if request.progress and request.progress.has_metric)
    return next(judges, requests[0]).baseline


def _stored_index(run: Run) -> Index | None:
    standings = Standings(run)
    for attempt, info in standings.lineage():
        if info.is_good:
            decode = functools.partial(Index.decode, checksum=standings.manifests[attempt].index_checksum)
            with suppress(DamageError):
                return run.folder_of(attempt).read(INDEX, decode, MAX_INDEX_BYTES)
    return None
