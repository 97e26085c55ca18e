"""The coordinator's side of saving: tickets out, receipts in, then the commit."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ckpt_service.errors import CheckpointError, as_checkpoint_error, name_ranks, some
from ckpt_service.format.envelope import checksum_of, unpack
from ckpt_service.format.index import encode_index
from ckpt_service.format.layout import Name, spell
from ckpt_service.format.manifest import Kind, Manifest, Position
from ckpt_service.protocol.meetings import Meetings, common_error
from ckpt_service.protocol.messages import Holdings, Receipt, SaveRequest, Ticket
from ckpt_service.protocol.planner import SavePlan, make_plan
from ckpt_service.protocol.settings import Settings
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.retention import Retention
from ckpt_service.storage.run import Attempt
from ckpt_service.storage.writer import Writer

log = logging.getLogger("ckpt_service")

# A save this small for each rank is about to end, so a scheduled one waits for it and is not put off.
_SMALL_BYTES = 64 << 20
_SMALL_WAIT_S = 2.0
_KEPT_OUTCOMES = 64


@dataclass
class _Save:
    attempt: Attempt
    request: SaveRequest
    plan: SavePlan
    reports: dict[int, Receipt | CheckpointError] = field(default_factory=dict)
    decisive: asyncio.Event = field(default_factory=asyncio.Event)  # all have reported, or one has failed
    all_reported: asyncio.Event = field(default_factory=asyncio.Event)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: CheckpointInfo | CheckpointError | None = None


class Saves:
    def __init__(self, writer: Writer, meetings: Meetings, settings: Settings) -> None:
        self._writer = writer
        self._meetings = meetings
        self._world_size = settings.world_size
        self._timeout_s, self._join_timeout_s = settings.timeout_s, settings.join_timeout_s
        self._retention = None if settings.keep.keeps_all else Retention(writer, settings.keep)
        self._retaining = asyncio.Lock()
        self._holdings: dict[int, Holdings] = {}
        self._plans: dict[Kind, SavePlan] = {}
        self._saves: dict[Position, _Save] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._put_off_through = -1

    async def join(self, rank: int, request: SaveRequest, holdings: Holdings | CheckpointError | None) -> Ticket | None:
        """Wait for all ranks. `holdings` is None if unchanged. Returns None if the save is put off."""
        if isinstance(holdings, Holdings) and holdings != self._holdings.get(rank):
            self._holdings[rank] = holdings
            self._plans.clear()
        payload = holdings if isinstance(holdings, CheckpointError) else request
        save = await self._meetings.attend(rank, request.label, payload, self._begin, self._join_timeout_s)
        return Ticket(save.attempt, save.plan.writes[rank]) if save else None

    def may_catch_up(self, boundary: int) -> bool:
        """Whether a save that was put off can follow `boundary`. Ranks ask in order, and all hear the same."""
        if self._unsettled():
            self._put_off_through = max(self._put_off_through, boundary)
        return boundary > self._put_off_through

    def report(self, position: Position, rank: int, report: Receipt | CheckpointError) -> None:
        """A rank's keeper writes no more for this save."""
        save = self._saves.get(position)
        if save is not None:
            save.reports.setdefault(rank, report)
            if len(save.reports) == self._world_size:
                save.all_reported.set()
            if save.all_reported.is_set() or isinstance(report, CheckpointError):
                save.decisive.set()

    def rank_left(self, rank: int, why: str) -> None:
        for position in self._saves:
            self.report(position, rank, CheckpointError(f"it {why} before its shard was staged"))

    async def outcome(self, position: Position) -> CheckpointInfo:
        save = self._saves[position]
        await save.settled.wait()
        if isinstance(save.outcome, CheckpointInfo):
            return save.outcome
        raise as_checkpoint_error(save.outcome or CheckpointError("the save has no outcome"))

    async def settle(self) -> None:
        """Wait until each save that has begun is committed or has failed."""
        for save in self._unsettled():
            await save.settled.wait()

    async def finish(self) -> None:
        """Wait also until the remains of failed saves are cleared."""
        await asyncio.gather(*self._tasks)

    def _unsettled(self) -> list[_Save]:
        return [save for save in self._saves.values() if not save.settled.is_set()]

    async def _begin(self, payloads: list[SaveRequest | CheckpointError]) -> _Save | None:
        errors = {rank: item for rank, item in enumerate(payloads) if isinstance(item, CheckpointError)}
        request = payloads[0]
        if errors or not isinstance(request, SaveRequest):
            raise common_error(errors, self._world_size)
        if request.scheduled and not await self._has_caught_up():
            return None
        plan = self._plans.get(request.kind)
        if plan is None:
            holdings = [self._holdings[rank] for rank in range(self._world_size)]
            plan = self._plans[request.kind] = await asyncio.to_thread(make_plan, holdings, request.kind)
        save = _Save(Attempt(self._writer.next_position(), request.step), request, plan)
        self._saves[save.attempt.position] = save
        for position in list(self._saves)[:-_KEPT_OUTCOMES]:
            del self._saves[position]
        for rank, why in self._meetings.gone.items():
            self.rank_left(rank, why)
        task = asyncio.create_task(self._see_through(save))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return save

    async def _has_caught_up(self) -> bool:
        if all(save.plan.nbytes <= _SMALL_BYTES * self._world_size for save in self._unsettled()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.settle(), _SMALL_WAIT_S)
        return not self._unsettled()

    async def _see_through(self, save: _Save) -> None:
        try:
            save.outcome = await asyncio.to_thread(self._commit, save, await self._receipts(save))
        except Exception as error:
            failure = as_checkpoint_error(error)
            save.outcome = type(failure)(f"the save of step {save.request.step} failed: {failure}")
        # Before the save settles, so that a restore, which waits for that, never picks what is about to go.
        if self._retention and isinstance(save.outcome, CheckpointInfo):
            await self._retain(self._retention.withdraw)
        save.settled.set()
        if self._retention:
            await self._retain(self._retention.clear)
        if isinstance(save.outcome, CheckpointError):
            # Whatever stays is no checkpoint, and pruning clears it.
            with suppress(TimeoutError, CheckpointError):
                await asyncio.wait_for(save.all_reported.wait(), self._join_timeout_s)
                await asyncio.to_thread(self._writer.discard, save.attempt)

    async def _retain(self, part: Callable[[], None]) -> None:
        try:
            async with self._retaining:
                await asyncio.to_thread(part)
        except CheckpointError as error:
            log.warning("old checkpoints were not removed, and will be tried again after the next save: %s", error)

    async def _receipts(self, save: _Save) -> list[Receipt]:
        try:
            await asyncio.wait_for(save.decisive.wait(), self._timeout_s)
        except TimeoutError:
            missing = name_ranks(set(range(self._world_size)) - save.reports.keys())
            raise CheckpointError(f"{missing} did not finish writing within timeout_s={self._timeout_s:g}") from None
        errors = {rank: report for rank, report in save.reports.items() if isinstance(report, CheckpointError)}
        if errors:
            raise common_error(errors, self._world_size)
        return [report for _, report in sorted(save.reports.items()) if isinstance(report, Receipt)]

    def _commit(self, save: _Save, receipts: list[Receipt]) -> CheckpointInfo:
        request = save.request
        diverged = _diverged(receipts, request.kind)
        index = encode_index(save.plan.layout, [receipt.part_checksum for receipt in receipts], diverged)
        manifest = Manifest(
            run_id=self._writer.claim.run_id,
            position=save.attempt.position,
            step=request.step,
            kind=request.kind,
            world_size=self._world_size,
            nbytes=sum(receipt.nbytes for receipt in receipts),
            metrics=request.metrics,
            created_at=time.time(),
            index_checksum=checksum_of(index),
        )
        self._writer.commit(save.attempt, index, manifest)
        return manifest.info(self._writer.run.folder_of(save.attempt).url)


def _diverged(receipts: Sequence[Receipt], kind: Kind) -> list[Name]:
    """The names whose copies differ. Raises for those that the save cannot hold."""
    # Ranks nearly always send the same bytes, which are then parsed once.
    senders: dict[bytes, int] = {}
    for rank, receipt in enumerate(receipts):
        senders.setdefault(receipt.digests, rank)
    seen: dict[Name, tuple[int, int]] = {}
    required: dict[Name, str] = {}
    expected: dict[Name, str] = {}
    for digests, rank in senders.items():
        for name, digest, must_match in unpack(digests):
            first_digest, first_rank = seen.setdefault(name, (digest, rank))
            if digest != first_digest:
                (required if must_match else expected).setdefault(
                    name, f"{spell(name)} (ranks {first_rank} and {rank})"
                )
    if required:
        raise CheckpointError(
            f"state differs between ranks: {some(required.values())}. Make it equal, mark it with PerRank, or "
            "give each pipeline stage state keys of its own"
        )
    if expected and kind is Kind.SHARDED:
        raise CheckpointError(
            f"replicas differ between ranks: {some(expected.values())}. A sharded save would keep only one of "
            "each: synchronise them, or save with kind='local'"
        )
    return list(expected)
