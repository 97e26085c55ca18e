"""The coordinator's side of restoring: one checkpoint for all, and one outcome.

The ranks pass four barriers: to learn which checkpoint to try, and when each has planned its reads, has checked the
checkpoint against its state, and has written it. Damage sends all of them back to the checkpoint before, and one that
has diverged is passed over.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ckpt_service.errors import CheckpointError, DamageError, DivergedError, ServiceError, divergence, name_ranks
from ckpt_service.options import Best
from ckpt_service.protocol import Settings
from ckpt_service.protocol.coordinator.barriers import common_error
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.restoring.leftovers import judge_leftovers
from ckpt_service.protocol.coordinator.restoring.rings import seats_for
from ckpt_service.protocol.coordinator.saving.saves import Saves
from ckpt_service.protocol.coordinator.saving.tier_save import TierSave
from ckpt_service.protocol.messages.restoring import Phase, PhaseReport, RestoreRequest, Seat, Verdict
from ckpt_service.storage.run import LAPSE_S, Attempt, Candidate, Purpose, Run, Snapshot, choice, holds
from ckpt_service.storage.run.holds import Hold
from ckpt_service.storage.run.standing import mark_damage
from ckpt_service.storage.stores import Folder

T = TypeVar("T")


@dataclass
class _Restore:
    generation: Generation
    request: RestoreRequest
    candidates: AsyncIterator[Candidate] = field(init=False)
    current: Candidate | None = None
    needs_head: bool = True  # whether the run must record where it now goes on from
    holds: list[Hold] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    damaged: int = 0  # checkpoints in storage
    diverged: str = ""  # how the last that was passed over has


class Restores:
    """Leads restores. `saves` is None for a job that only reads. `on_head` is told when the latest may have changed."""

    def __init__(self, settings: Settings, run: Run, saves: Saves | None, on_head: Callable[[], None]) -> None:
        self._settings = settings
        self._run = run
        self._saves = saves
        self._on_head = on_head
        self._restore: _Restore | None = None

    async def begin(self, generation: Generation, rank: int, request: RestoreRequest) -> Candidate | None:
        """Wait for all ranks, and pick the first checkpoint to try. Returns None if there is nothing to restore."""

        async def decide(requests: list[RestoreRequest]) -> Candidate | None:
            self.let_go()
            restore = _Restore(generation, requests[0])
            self._restore = restore
            restore.candidates = self._offer(restore)
            if self._saves:
                self._saves.commits.bases.on_restore(None)
            return await self._guarded(restore, self._next(restore))

        return await generation.barriers.wait(rank, request.label, request, decide, generation.patience.timeout_s)

    async def end_phase(self, generation: Generation, rank: int, phase: Phase, report: PhaseReport) -> Verdict:
        """Wait for all ranks' reports, and decide how the restore goes on."""
        restore = self._restore
        if restore is None or restore.generation is not generation:
            raise ServiceError("the coordinator died during the restore. Restore again")

        async def decide(reports: list[PhaseReport]) -> tuple[Verdict, list[list[Seat]]]:
            if phase is Phase.WRITE:
                judge = self._end
            else:
                judge = self._judge
            verdict = await self._guarded(restore, judge(restore, reports))
            wants = [report.wants for report in reports]
            if verdict.fallback or not any(wants):
                return verdict, [[] for _ in reports]
            return verdict, await asyncio.to_thread(seats_for, wants, generation.nodes)

        try:
            verdict, seats = await generation.barriers.wait(rank, phase, report, decide, generation.patience.timeout_s)
            return verdict._replace(seats=seats[rank])
        except CheckpointError:
            _let_lapse(restore)  # if a rank has stayed away
            raise

    def let_go(self) -> None:
        """Stop renewing the marks of a restore that its ranks have left."""
        if self._restore:
            _let_lapse(self._restore)

    async def _guarded(self, restore: _Restore, work: Awaitable[T]) -> T:
        try:
            return await work
        except CheckpointError:
            await self._release(restore)
            raise

    async def _next(self, restore: _Restore) -> Candidate | None:
        request = restore.request
        found = await anext(restore.candidates, None)
        if found:
            only = request.only or found.source.only
            strict = request.strict and found.source.strict
            found = replace(found, source=replace(found.source, only=only, strict=strict))
        elif restore.diverged and not restore.damaged:
            raise DivergedError(
                f"there is no good checkpoint to restore: {restore.diverged}. Give a new run a new URL. If those "
                "values are meant, pass check_finite=False"
            )
        restore.current = found
        return found

    async def _offer(self, restore: _Restore) -> AsyncIterator[Candidate]:
        request = restore.request
        saves = self._saves
        location = self._settings.location
        snapshots: list[Snapshot] = []
        if saves and self._settings.has_memory_tier and request.from_memory and request.source is None:
            await saves.snapshots.is_free(patient=not request.recovering)
            snapshots = await saves.snapshots.survey()
        if saves and request.recovering:
            restore.needs_head = False
            for snapshot in [item for item in snapshots if saves.is_current(item)]:
                if snapshot.lost:
                    loss = f"step {snapshot.manifest.step} has lost the shard of {name_ranks(snapshot.lost)}"
                    restore.notes.append(f"fell back, since the snapshot of {loss}")
                else:
                    snapshots.remove(snapshot)
                    yield choice.in_run(location, self._run, snapshot.attempt, snapshot)
            restore.needs_head = True
        if saves:
            await saves.commits.await_commits_and_deletions()
        found = self._find(restore, {snapshot.attempt: snapshot for snapshot in snapshots})
        while candidate := await asyncio.to_thread(next, found, None):
            yield candidate

    def _find(self, restore: _Restore, snapshots: dict[Attempt, Snapshot]) -> Iterator[Candidate]:
        request = restore.request
        settings = self._settings
        if request.source is not None:
            yield from self._usable(restore, choice.from_source(*request.source, request.step))
        elif request.step is not None:
            keep = settings.keep
            step = request.step
            if step == Best() and keep.metric:
                step = Best(keep.metric, keep.mode)
            found = choice.at_step(settings.location, self._run, step, snapshots, settings.check_finite)
            yield from self._usable(restore, found)
        else:
            yield from self._usable(restore, choice.latest(settings.location, self._run, snapshots))
            # A run whose checkpoints are all bad must not start again from the beginning.
            if request.init_from is not None and not (restore.damaged or restore.diverged):
                restore.needs_head = False
                yield from self._usable(restore, choice.from_source(*request.init_from, None))

    def _usable(self, restore: _Restore, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """Hold each in turn. One that has diverged is taken only if it was asked for by name."""
        for candidate in candidates:
            if not self._hold(restore, candidate):
                continue
            info = candidate.standing(self._settings.check_finite)
            if info and info.diverged:
                how = divergence(info.step, info.diverged)
                if not candidate.is_named:
                    restore.diverged = how
                    restore.notes.append(f"fell back past a checkpoint that is not good: {how}")
                    continue
                restore.notes.append(how)
            yield candidate

    def _hold(self, restore: _Restore, candidate: Candidate) -> bool:
        """Keep deletions away from it. Returns False if a live job has just replaced it with a newer one.

        Even the run's own latest needs that, since a replaced writer may yet commit another.
        """
        if self._saves and (attempt := self._run.attempt_at(candidate.location.url)):
            restore.holds.append(Hold(self._saves.writer.markers, Purpose.RESTORING, attempt))
            if holds.is_being_deleted(self._run, attempt):
                raise CheckpointError(
                    f"{candidate.location.url} is being removed. If that was cut short, it can be restored again "
                    f"{LAPSE_S / 60:.0f} minutes after, or from a copy of its folder"
                )
            return True
        folder = self._open(candidate)
        if hold := holds.hold_for_reading(folder):
            restore.holds.append(hold)
        return candidate.is_named or not holds.is_too_late(folder)

    def _open(self, candidate: Candidate) -> Folder:
        return candidate.location.open(self._settings.timeout_s, is_known=True)

    async def _release(self, restore: _Restore) -> None:
        while restore.holds:
            await asyncio.to_thread(restore.holds.pop().release)

    def _note_damage(self, restore: _Restore, error: DamageError) -> None:
        candidate = restore.current
        assert candidate
        if candidate.snapshot:
            restore.notes.append(f"fell back past a damaged snapshot: {error}")
        elif candidate.is_named or not holds.is_gone(self._open(candidate)):  # or else a newer one has replaced it
            mark_damage(self._open(candidate), error)
            restore.damaged += 1
            restore.notes.append(f"fell back past a damaged checkpoint: {error}")

    async def _judge(self, restore: _Restore, reports: list[PhaseReport]) -> Verdict:
        errors = {rank: report.error for rank, report in enumerate(reports) if report.error}
        if not errors:
            left = await asyncio.to_thread(judge_leftovers, restore.current, reports)
            notes = dict.fromkeys(restore.notes + [note for report in reports for note in report.notes] + left)
            return Verdict(None, list(notes), any(report.used_storage for report in reports))
        lasting = {rank: error for rank, error in errors.items() if not isinstance(error, DamageError)}
        error = common_error(lasting or errors, len(reports))
        if not isinstance(error, DamageError):
            raise error
        await asyncio.to_thread(self._note_damage, restore, error)
        if await self._next(restore) is None:
            if not restore.damaged:
                raise ServiceError(f"the snapshot was lost during the restore, and there is no checkpoint: {error}")
            if restore.damaged == 1:
                raise error
            raise DamageError(f"all {restore.damaged} checkpoints are damaged; the oldest: {error}")
        return Verdict(restore.current, [])

    async def _end(self, restore: _Restore, reports: list[PhaseReport]) -> Verdict:
        verdict = await self._judge(restore, reports)
        saves = self._saves
        if verdict.fallback:
            return verdict
        if saves is None or restore.current is None:
            await self._release(restore)
            return verdict
        saves.divergence.on_restore()
        if restore.needs_head:
            await self._record(saves, restore, restore.current)
            # The head now leads to that base, so no pruning takes it.
            base = reports[0].base
            if base and all(report.base for report in reports):
                info = base.info(self._run.folder_of(base.attempt).url)
                saves.commits.bases.on_restore(TierSave.of_checkpoint(base, info, restore.generation.number))
        if snapshot := restore.current.snapshot:
            saves.snapshots.newest = snapshot.manifest
        elif restore.needs_head:
            saves.snapshots.newest = None
        await self._release(restore)
        if restore.needs_head:
            saves.commits.tidy_soon()
        return verdict._replace(lineage=saves.lineage)

    async def _record(self, saves: Saves, restore: _Restore, restored: Candidate) -> None:
        """Make the restore survive a crash. Even from the latest: a replaced writer may yet commit another."""
        source = restored.source
        attempt = self._run.attempt_at(restored.location.url)
        as_saved = source.start_step is None and not (source.keys or source.rename)
        position = None
        if attempt and as_saved:
            position = attempt.position
        # Part of a source says nothing of the other keys: going on from it alone would reset them.
        if position is None and source.only is not None:
            return
        target = position or replace(source, path=restored.location.url)
        try:
            await asyncio.to_thread(saves.writer.record_head, target, saves.writer.next_position())
        except CheckpointError as error:
            if not self._run.folder.store.is_local:  # the request may yet arrive, so what it names stays marked
                _let_lapse(restore)
            raise type(error)(f"the state was restored, but the run could not record it: {error}") from None
        saves.moved_head(position)
        self._on_head()


def _let_lapse(restore: _Restore) -> None:
    while restore.holds:
        restore.holds.pop().let_lapse()
