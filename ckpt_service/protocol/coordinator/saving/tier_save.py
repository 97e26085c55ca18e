"""One save in one tier, as the coordinator sees it: every rank's report, and then the metadata or a failure."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, cast

from ckpt_service.errors import CheckpointError, ServiceError, SpoiledError, as_checkpoint_error, name_ranks
from ckpt_service.format import Manifest, Name
from ckpt_service.format.manifest import Base
from ckpt_service.protocol import Limit, is_set_in_time, now
from ckpt_service.protocol.coordinator.barriers import common_error
from ckpt_service.protocol.coordinator.saving.assembly import assemble
from ckpt_service.protocol.coordinator.saving.copy_check import CopyCheck
from ckpt_service.protocol.coordinator.saving.divergence import Judgement
from ckpt_service.protocol.coordinator.saving.planner import SavePlan
from ckpt_service.protocol.coordinator.saving.states import TRANSITIONS, TierState
from ckpt_service.protocol.lifecycle import Lifecycle
from ckpt_service.protocol.messages.saving import Receipt, SaveRequest
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import Attempt

# A save this small for each rank is about to end, so the next one waits for it and is not deferred.
_SMALL_BYTES = 64 << 20
_SMALL_S = 2.0


@dataclass
class TierSave:
    attempt: Attempt
    request: SaveRequest
    plan: SavePlan
    keepers: Sequence[str]  # by rank
    generation: int
    began: float = 0.0  # by the loop's clock
    judgement: Judgement = field(default_factory=Judgement)
    reports: dict[int, Receipt | CheckpointError] = field(default_factory=dict)
    uploaded_bytes: dict[int, int] = field(default_factory=dict)
    is_hurried: bool = False  # somebody is waiting for it
    result: CheckpointInfo | CheckpointError | None = None
    manifest: Manifest | None = None  # once it is committed
    base: "TierSave | None" = None  # for as long as it may come to name that
    has_left_base: asyncio.Event = field(default_factory=asyncio.Event)  # it is sure to name none any more
    all_reported: asyncio.Event = field(default_factory=asyncio.Event)  # so no keeper writes for it any more

    def __post_init__(self) -> None:
        self._lifecycle = Lifecycle(TRANSITIONS, TierState.COLLECTING, asyncio.Event)
        self._copy_check = CopyCheck(len(self.keepers))

    @classmethod
    def of_checkpoint(cls, manifest: Manifest, info: CheckpointInfo, generation: int) -> Self:
        """Stand for a save that another job has made."""
        request = SaveRequest(manifest.step, manifest.kind)
        plan = SavePlan(b"", [], [], manifest.nbytes)
        save = cls(manifest.attempt, request, plan, [], generation, result=info, manifest=manifest)
        save.settle()
        return save

    @property
    def state(self) -> TierState:
        return self._lifecycle.state

    @property
    def settled(self) -> asyncio.Event:
        """Is set once it has a result."""
        return self._lifecycle.past(TierState.DECIDING)

    @property
    def cleared(self) -> asyncio.Event:
        return self._lifecycle.past(TierState.SETTLED)

    @property
    def missing(self) -> set[int]:
        return set(range(len(self.keepers))) - self.reports.keys()

    @property
    def worth_waiting_s(self) -> float:
        is_small = self.plan.nbytes <= _SMALL_BYTES * len(self.keepers)
        if not is_small:
            return 0.0
        return max(0.0, self.began + _SMALL_S - now())

    def report(self, rank: int, report: Receipt | CheckpointError) -> None:
        """Note that a rank's keeper writes no more for this save. Only its first report counts."""
        if rank in self.reports:
            return
        self.reports[rank] = report
        if len(self.reports) == len(self.keepers):
            self.all_reported.set()
        if self.all_reported.is_set() or isinstance(report, CheckpointError):
            self._stop_collecting()

    async def check_copy(
        self, rank: int, spoilage: tuple[SpoiledError, list[Name]] | None, limit_s: Limit
    ) -> list[Name] | None:
        """Note whether a rank's copy is sound. If any rank's is not, all get the names that it gave."""
        self._copy_check.note(rank, spoilage)
        if self._copy_check.spoilage:
            self._stop_collecting()
        verdict = await self._copy_check.verdict(limit_s)
        if verdict is None:
            return None
        await self.settled.wait()  # or the save that makes up for it would be deferred
        return verdict.changed_tensors

    def settle(self) -> None:
        """Let those who wait hear its result."""
        self._copy_check.close()
        self._lifecycle.move_to(TierState.SETTLED)

    def on_cleared(self) -> None:
        self._lifecycle.move_to(TierState.CLEARED)

    def _stop_collecting(self) -> None:
        if self.state is TierState.COLLECTING:
            self._lifecycle.move_to(TierState.DECIDING)

    def leave_base(self) -> None:
        self.base = None
        self.has_left_base.set()

    def fail(self, what: str, error: Exception) -> None:
        failure = as_checkpoint_error(error)
        self.result = type(failure)(f"the {what} of step {self.request.step} failed: {failure}")

    async def outcome(self) -> CheckpointInfo:
        await self.settled.wait()
        if isinstance(self.result, CheckpointInfo):
            return self.result
        raise as_checkpoint_error(self.result or CheckpointError("the save has no outcome"))

    async def metadata(self, run_id: str, limit_s: Limit) -> tuple[bytes, Manifest]:
        """Wait for all ranks, and return the index and the manifest."""
        if not await is_set_in_time(self._lifecycle.past(TierState.COLLECTING), limit_s):
            raise CheckpointError(f"{name_ranks(self.missing)} did not finish writing within timeout_s={limit_s():g}")
        if self._copy_check.spoilage:
            raise self._copy_check.spoilage.error
        errors = {rank: report for rank, report in self.reports.items() if isinstance(report, CheckpointError)}
        if errors:
            raise common_error(errors, len(self.keepers))
        # By rank, so that one that is missing can never pass for a smaller world.
        receipts = [cast(Receipt, self.reports[rank]) for rank in range(len(self.keepers))]
        base = await self._await_base(sum(receipt.base_bytes for receipt in receipts))
        return await asyncio.to_thread(
            assemble, run_id, self.attempt, self.request, self.plan, receipts, base, self.judgement
        )

    async def _await_base(self, nbytes: int) -> Base | None:
        if not (nbytes and self.base):
            return None
        await self.base.settled.wait()
        if self.base.manifest is None:
            text = f"its base was not committed: {self.base.result}"
            if isinstance(self.base.result, ServiceError):
                raise ServiceError(text)
            raise CheckpointError(text)
        return Base(self.base.attempt, self.base.manifest.index_checksum, nbytes)
