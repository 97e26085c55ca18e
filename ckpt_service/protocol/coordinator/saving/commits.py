"""The saves that are on their way to storage: receipts in, then the commit, then retention.

They belong to the job, and go on when the ranks that began them have died or regrouped.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from ckpt_service.errors import CheckpointError, DamageError, ServiceError, VanishedError, as_checkpoint_error
from ckpt_service.format import Manifest, Origin, Position
from ckpt_service.protocol import Patience, Settings, Tasks, Transport, is_set_in_time, is_set_within
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.saving.bases import Bases
from ckpt_service.protocol.coordinator.saving.tier_save import TierSave
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.results import CheckpointInfo, Upload
from ckpt_service.storage.run import Writer, drop_in, pointers
from ckpt_service.storage.run.pruning import Pruner
from ckpt_service.storage.run.retention import Selection
from ckpt_service.storage.run.standing import mark_damage

_KEPT_OUTCOMES = 64
_ASKING_S = 0.5


class Commits:
    """Sees each durable save through. `on_settled` is told of it once it is committed or has failed."""

    def __init__(
        self,
        writer: Writer,
        settings: Settings,
        patience: Patience,
        transport: Transport,
        journal: Journal,
        on_settled: Callable[[TierSave], None],
    ) -> None:
        self._writer = writer
        self._settings = settings
        self._transport = transport
        self._on_settled = on_settled
        self._journal = journal
        self._patience = patience
        self._selection = Selection(
            writer.run, settings.keep, check_finite=settings.check_finite, safety_saves=settings.safety_saves
        )
        self._pruner = Pruner(writer.run, self._selection, writer, self._log_removal)
        self._retaining = asyncio.Lock()
        self._withdrawals: set[asyncio.Task[None]] = set()
        self._tasks = Tasks(journal.warn)
        self.bases = Bases(settings, journal)
        self.saves: dict[Position, TierSave] = {}

    @property
    def unsettled(self) -> list[TierSave]:
        return [save for save in self.saves.values() if not save.settled.is_set()]

    @property
    def uploads(self) -> list[Upload]:
        def done(save: TierSave) -> int:
            return min(save.plan.nbytes, sum(save.uploaded_bytes.values()))

        return [Upload(save.request.step, done(save), save.plan.nbytes) for save in self.unsettled]

    def good_metrics(self) -> list[tuple[int, dict[str, float]]]:
        """Give the step and the metrics of each good checkpoint that this job knows of, and of each that is to come."""
        infos = self._selection.infos
        found = [(info.step, info.metrics) for info in infos.values() if info.is_good]
        for save in self.saves.values():
            if save.attempt not in infos and not (save.judgement.diverged or isinstance(save.result, CheckpointError)):
                found.append((save.request.step, save.request.metrics))
        return found

    def begin(self, save: TierSave, metadata: Awaitable[tuple[bytes, Manifest]] | None = None) -> None:
        """Begin to wait for a save. `metadata` stands in for its own, when its data does not come from the ranks."""
        self.saves[save.attempt.position] = save
        self.bases.on_begin(save)
        for position in list(self.saves)[:-_KEPT_OUTCOMES]:
            if self.saves[position].settled.is_set():
                del self.saves[position]
        metadata = metadata or save.metadata(self._writer.claim.run_id, self._patience.timeout_s)
        self._tasks.start(self._see_through(save, metadata))

    def ask_keepers(self, generation: int) -> None:
        """Find the keepers that died with a generation, since no trainer is left to report them."""
        for save in self.unsettled:
            if save.generation != generation:
                continue
            for rank in save.missing:
                self._tasks.start(self._ask_keeper(save, rank))

    async def settle(self, before: Position | None = None) -> None:
        """Wait until each save that has begun is committed or has failed."""
        for save in self.unsettled:
            if before is None or save.attempt.position < before:
                await save.settled.wait()

    async def hurry(self) -> None:
        """Settle all saves, for somebody who is waiting."""
        for save in self.unsettled:
            save.is_hurried = True
        await self.settle()

    async def await_commits_and_deletions(self) -> None:
        """Wait also until the checkpoints that those saves replace have gone, so that a restore does not pick one."""
        await self.hurry()
        if self._withdrawals:
            await asyncio.wait(self._withdrawals)

    async def await_clearing(self, position: Position) -> None:
        """Wait for the deletions that follow a save which is settled."""
        if save := self.saves.get(position):
            await save.cleared.wait()

    async def retain(self) -> None:
        await self._retain(self._pruner.withdraw)
        await self._tidy()

    def tidy_soon(self) -> None:
        """Clear what earlier jobs, saves and restores have left, in the background."""
        if not self._settings.keep.keeps_all:
            self._tasks.start(self._tidy())

    async def finish(self) -> None:
        """Wait also until the remains of failed saves are cleared."""
        await self._tasks.finish()

    async def _see_through(self, save: TierSave, metadata: Awaitable[tuple[bytes, Manifest]]) -> None:
        try:
            await self._commit(save, metadata)
        except Exception as error:
            save.fail("save", await self._blame_base(save, error))
        self.bases.on_settled(save, has_lost_base=isinstance(save.result, DamageError))
        save.settle()
        try:
            self._on_settled(save)
            await self._clear(save)
        finally:
            save.on_cleared()

    async def _commit(self, save: TierSave, metadata: Awaitable[tuple[bytes, Manifest]]) -> None:
        keep = self._settings.keep
        try:
            index, manifest = await metadata
            if keep.metric:
                manifest = replace(manifest, ranking=(keep.metric, keep.mode))
            if self._settings.is_drop_in:
                replaces = await asyncio.to_thread(drop_in.stock_checksum, self._writer.run)
                manifest = replace(manifest, origin=Origin.DROP_IN, replaces=replaces)
            await self.bases.before_commit(save, manifest, self.unsettled)
            save.result = await asyncio.to_thread(self._write_metadata, save, index, manifest)
            save.manifest = manifest
        except (VanishedError, DamageError) as error:
            raise await asyncio.to_thread(self._writer.cause_of, error, save.attempt) from None

    async def _blame_base(self, save: TierSave, error: Exception) -> Exception:
        """Mark the base if that is what is damaged. Returns the error with which the save fails."""
        if not (isinstance(error, DamageError) and save.base):
            return error
        await asyncio.to_thread(mark_damage, self._writer.run.folder_of(save.base.attempt), error)
        return DamageError(f"its base is not sound, so the next save will be whole: {error}")

    async def _clear(self, save: TierSave) -> None:
        if isinstance(save.result, CheckpointInfo):
            await self._make_way_for(save)
        elif await is_set_in_time(save.all_reported, self._patience.join_s):
            # Whatever stays is no checkpoint, and a later pass clears it.
            with suppress(CheckpointError):
                await asyncio.to_thread(self._writer.abandon, save.attempt)

    async def _make_way_for(self, save: TierSave) -> None:
        """Delete what a commit has replaced. With no rule, only a diverged save or a safety save replaces anything."""
        if not self._settings.keep.keeps_all or save.judgement.diverged or save.request.origin is Origin.SAFETY:
            withdrawal = self._tasks.start(self._retain(self._pruner.withdraw))
            self._withdrawals.add(withdrawal)
            await withdrawal
            self._withdrawals.remove(withdrawal)
            await self._tidy()

    async def _tidy(self) -> None:
        if self._settings.keep.keeps_all:
            await self._retain(lambda: self._pruner.sweep(lambda *_: False))
            return
        # Saves that begin from now on get later positions.
        busy = [save.attempt.position for save in self.unsettled]
        first_busy = min(busy, default=Position(self._writer.claim.epoch, self._writer.sequence + 1))
        await self._retain(lambda: self._pruner.sweep(lambda attempt, _: attempt.position < first_busy))
        await self._retain(self._pruner.drop_old_records)

    def _log_removal(self, url: str, reason: str) -> None:
        self._journal.info(f"removed {url}: {reason}")

    def _write_metadata(self, save: TierSave, index: bytes, manifest: Manifest) -> CheckpointInfo:
        run = self._writer.run
        if self._settings.writes_pointers and not manifest.diverged and manifest.origin is not Origin.SAFETY:
            # First, so that retention never sees the checkpoint without it.
            pointers.write(run, save.attempt)
        self._writer.commit(save.attempt, index, manifest)
        return manifest.info(run.folder_of(save.attempt).url)

    async def _retain(self, part: Callable[[], object]) -> None:
        try:
            async with self._retaining:
                await asyncio.to_thread(part)
        except Exception as error:
            cause = as_checkpoint_error(error)
            self._journal.warn(
                f"old files were not removed, and will be tried again after the next save: {cause}", "keep"
            )

    async def _ask_keeper(self, save: TierSave, rank: int) -> None:
        keeper = self._transport.peer(Keeper, save.keepers[rank], self._patience.join_s())
        with suppress(ServiceError):
            while await keeper.ask(Keeper.is_busy_with, save.attempt.position):
                if await is_set_within(save.settled, _ASKING_S):
                    return
        save.report(rank, ServiceError("it was lost before its shard was stored"))
