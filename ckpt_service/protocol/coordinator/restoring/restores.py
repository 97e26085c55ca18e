"""The coordinator's side of restoring: one checkpoint for all, and one outcome.

The ranks pass four barriers: to learn which checkpoint to try, and when each has planned its reads, has checked the
checkpoint against its state, and has written it. Damage sends all of them back to the checkpoint before, and one that
has diverged is passed over.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from ckpt_service.errors import CheckpointError, DamageError, ServiceError
from ckpt_service.protocol import Settings
from ckpt_service.protocol.coordinator.barriers import common_error
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.reporting.recorder import Recorder
from ckpt_service.protocol.coordinator.restoring.leftovers import judge_leftovers
from ckpt_service.protocol.coordinator.restoring.offers import Offers
from ckpt_service.protocol.coordinator.restoring.rings import seats_for
from ckpt_service.protocol.coordinator.saving.saves import Saves
from ckpt_service.protocol.coordinator.saving.tier_save import TierSave
from ckpt_service.protocol.messages.restoring import Phase, PhaseReport, RestoreRequest, Seat, Verdict
from ckpt_service.source import makes_new_state
from ckpt_service.storage.run import Candidate, Run
from ckpt_service.storage.run.averages import as_recorded
from ckpt_service.storage.run.heads import Target, require_room
from ckpt_service.storage.run.record import IncidentKind

T = TypeVar("T")


@dataclass
class _Restore:
    generation: Generation
    request: RestoreRequest
    offers: Offers
    skipped: tuple[bytes, ...] = ()  # each rank's live values of the keys that are not taken back


class Restores:
    """Leads restores. `saves` is None for a job that only reads. `on_head` is told when the latest may have changed."""

    def __init__(
        self,
        settings: Settings,
        run: Run,
        saves: Saves | None,
        on_head: Callable[[], None],
        journal: Journal,
        recorder: Recorder,
    ) -> None:
        self._settings = settings
        self._run = run
        self._saves = saves
        self._on_head = on_head
        self._journal = journal
        self._recorder = recorder
        self._restore: _Restore | None = None

    async def begin(self, generation: Generation, rank: int, request: RestoreRequest) -> Candidate | None:
        """Wait for all ranks, and pick the first checkpoint to try. Returns None if there is nothing to restore."""

        async def decide(requests: list[RestoreRequest]) -> Candidate | None:
            self.let_go()
            offers = Offers(self._settings, self._run, self._saves, requests[0])
            restore = _Restore(generation, requests[0], offers)
            self._restore = restore
            if self._saves:
                self._saves.commits.bases.on_restore(None)
            return await self._guarded(restore, offers.next())

        return await generation.barriers.wait(rank, request.label, request, decide, generation.patience.timeout_s)

    async def end_phase(self, generation: Generation, rank: int, phase: Phase, report: PhaseReport) -> Verdict:
        """Wait for all ranks' reports, and decide how the restore goes on."""
        restore = self._restore
        if restore is None or restore.generation is not generation:
            raise ServiceError("the coordinator died during the restore. Restore again")

        async def decide(reports: list[PhaseReport]) -> tuple[Verdict, list[list[Seat]]]:
            if phase is Phase.PLAN:
                restore.skipped = tuple(report.skipped for report in reports if report.skipped)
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
            restore.offers.let_lapse()  # if a rank has stayed away
            raise

    def let_go(self) -> None:
        """Stop renewing the marks of a restore that its ranks have left."""
        if self._restore:
            self._restore.offers.let_lapse()

    async def _guarded(self, restore: _Restore, work: Awaitable[T]) -> T:
        try:
            return await work
        except CheckpointError:
            await restore.offers.release()
            raise

    async def _judge(self, restore: _Restore, reports: list[PhaseReport]) -> Verdict:
        offers = restore.offers
        errors = {rank: report.error for rank, report in enumerate(reports) if report.error}
        if not errors:
            require_room(sum(map(len, set(restore.skipped))))
            left = await asyncio.to_thread(judge_leftovers, offers.current, reports)
            notes = dict.fromkeys(offers.notes + [note for report in reports for note in report.notes] + left)
            return Verdict(None, list(notes), any(report.used_storage for report in reports))
        lasting = {rank: error for rank, error in errors.items() if not isinstance(error, DamageError)}
        error = common_error(lasting or errors, len(reports))
        if not isinstance(error, DamageError):
            raise error
        if await asyncio.to_thread(offers.note_damage, error):
            self._tell_of_damage(restore, error)
        return Verdict(await offers.fall_back(error), [])

    async def _end(self, restore: _Restore, reports: list[PhaseReport]) -> Verdict:
        verdict = await self._judge(restore, reports)
        saves = self._saves
        offers = restore.offers
        if verdict.fallback:
            return verdict
        if saves is None or offers.current is None:
            await offers.release()
            return verdict
        saves.divergence.on_restore()
        if offers.needs_head:
            await self._record(saves, restore, offers.current)
            # The head now leads to that base, so no pruning takes it.
            base = reports[0].base
            if base and all(report.base for report in reports):
                info = base.info(self._run.folder_of(base.attempt).url)
                saves.commits.bases.on_restore(TierSave.of_checkpoint(base, info, restore.generation.number))
        await self._note_parent(saves, restore, offers.current)
        if snapshot := offers.current.snapshot:
            saves.snapshots.newest = snapshot.manifest
        elif offers.needs_head:
            saves.snapshots.newest = None
        await offers.release()
        if offers.needs_head:
            saves.commits.tidy_soon()
        return verdict._replace(lineage=saves.lineage)

    async def _record(self, saves: Saves, restore: _Restore, restored: Candidate) -> None:
        """Make the restore survive a crash. Even from the latest: a replaced writer may yet commit another."""
        source = restored.source
        attempt = restore.offers.attempt
        as_saved = not (makes_new_state(source) or source.keys or source.rename)
        target: Target = as_recorded(restored)
        if attempt and as_saved:
            target = attempt.position
        elif source.only is not None:
            return  # part of a source says nothing of the other keys: going on from it alone would reset them
        try:
            await saves.move_head(await asyncio.to_thread(restore.offers.head, target, restore.skipped))
        except CheckpointError as error:
            if not self._run.folder.store.is_local:  # the request may yet arrive, so what it names stays marked
                restore.offers.let_lapse()
            raise type(error)(f"the state was restored, but the run could not record it: {error}") from None
        self._on_head()
        if attempt:
            self._tell_of_rollback(restore, attempt.step)

    async def _note_parent(self, saves: Saves, restore: _Restore, restored: Candidate) -> None:
        parentage = saves.parentage
        if restored.snapshot:
            near = self._settings.location
            if restore.request.init_from:
                near = restore.request.init_from[0]
            parentage.on_snapshot(restored.snapshot.manifest.parent, near)
        elif restore.offers.attempt:
            parentage.on_checkpoint(restore.offers.parent)
        elif await self._is_a_start(saves, restore, restored):
            await parentage.on_branch(restored.locations)
        self._recorder.on_parent(parentage.url)

    async def _is_a_start(self, saves: Saves, restore: _Restore, restored: Candidate) -> bool:
        """Whether the run goes on from this outside source. A few keys of one, as a teacher's, start only a new run."""
        if restored.source.only is None or restore.request.is_for_latest:
            return True
        is_first = saves.parentage.url is None or "model" in restored.source.only
        return is_first and not await asyncio.to_thread(self._run.attempts)

    def _tell_of_rollback(self, restore: _Restore, restored_step: int) -> None:
        request = restore.request
        if retreat := restore.offers.retreat:
            account = retreat.account(restored_step)
            self._journal.warn(account)
        elif request.names_a_step or request.skip_data:
            account = f"went to step {restored_step} on request"
        else:
            return
        self._recorder.on_incident(IncidentKind.ROLLBACK, request.from_step, account)

    def _tell_of_damage(self, restore: _Restore, error: DamageError) -> None:
        if (attempt := restore.offers.attempt) is not None:
            account = f"fell back past the damaged checkpoint of step {attempt.step}: {error}"
            self._recorder.on_incident(IncidentKind.DAMAGE, attempt.step, account)
