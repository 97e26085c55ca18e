"""One save in one tier, as the coordinator sees it: every rank's report, and then the metadata or a failure."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, cast

from ckpt_service.errors import (
    CheckpointError,
    ServiceError,
    SpoiledError,
    UnshardableError,
    abbreviate,
    as_checkpoint_error,
    name_ranks,
)
from ckpt_service.format import Kind, Manifest, Name, format_name
from ckpt_service.format.envelope import checksum_of, unpack
from ckpt_service.format.index import encode_index
from ckpt_service.format.manifest import Base
from ckpt_service.protocol import Limit, is_set_in_time, now
from ckpt_service.protocol.coordinator.barriers import common_error
from ckpt_service.protocol.coordinator.saving.divergence import Judgement
from ckpt_service.protocol.coordinator.saving.planner import SavePlan
from ckpt_service.protocol.messages import Receipt, SaveRequest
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
    decisive: asyncio.Event = field(default_factory=asyncio.Event)  # all have reported, or one has failed
    all_reported: asyncio.Event = field(default_factory=asyncio.Event)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    cleared: asyncio.Event = field(default_factory=asyncio.Event)  # what it replaced, or its remains, have been deleted
    result: CheckpointInfo | CheckpointError | None = None
    manifest: Manifest | None = None  # once it is committed
    base: "TierSave | None" = None  # for as long as it may come to name that
    has_left_base: asyncio.Event = field(default_factory=asyncio.Event)
    # Whether the ranks are to make it up is decided once, so that all hear the same.
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    spoilage: tuple[CheckpointError, list[Name]] | None = None
    _sound: set[int] = field(default_factory=set)

    @classmethod
    def of_checkpoint(cls, manifest: Manifest, info: CheckpointInfo, generation: int) -> Self:
        """Stand for a save that another job has made."""
        request = SaveRequest(manifest.step, manifest.kind)
        plan = SavePlan(b"", [], [], manifest.nbytes)
        save = cls(manifest.attempt, request, plan, [], generation, result=info, manifest=manifest)
        save.settled.set()
        return save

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
            self.decisive.set()

    def on_check(self, rank: int, spoilage: tuple[SpoiledError, list[Name]] | None) -> None:
        """Note whether a rank's copy has matched its boundary."""
        self._sound.add(rank)
        if spoilage and not self.decided.is_set():
            self.spoilage = common_error({rank: spoilage[0]}, len(self.keepers)), spoilage[1]
            self.decisive.set()
        if spoilage or len(self._sound) == len(self.keepers):
            self.decided.set()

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
        if not await is_set_in_time(self.decisive, limit_s):
            raise CheckpointError(f"{name_ranks(self.missing)} did not finish writing within timeout_s={limit_s():g}")
        if self.spoilage:
            raise self.spoilage[0]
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
            if isinstance(self.base.result, ServiceError):
                kind = ServiceError
            else:
                kind = CheckpointError
            raise kind(f"its base was not committed: {self.base.result}")
        return Base(self.base.attempt, self.base.manifest.index_checksum, nbytes)


def assemble(
    run_id: str,
    attempt: Attempt,
    request: SaveRequest,
    plan: SavePlan,
    receipts: Sequence[Receipt],
    base: Base | None = None,
    judgement: Judgement | None = None,
) -> tuple[bytes, Manifest]:
    """Make a checkpoint's index and manifest from the receipts of all its ranks."""
    parts = [item.part_checksum for item in receipts]
    unequal = dict.fromkeys([*plan.unequal, *_unequal(receipts, request.kind)])
    findings, diverged = judgement or Judgement()
    index = encode_index(plan.layout, parts, unequal, base.attempt if base else None, findings)
    sizes = len(receipts), sum(receipt.nbytes for receipt in receipts)
    return index, Manifest(
        run_id,
        attempt.position,
        attempt.step,
        request.kind,
        *sizes,
        request.metrics,
        time.time(),
        checksum_of(index),
        base,
        diverged=diverged,
        origin=request.origin,
    )


def _unequal(receipts: Sequence[Receipt], kind: Kind) -> list[Name]:
    """The names whose copies differ. Raises for those that the save cannot hold."""
    # Ranks nearly always send the same bytes, which are then parsed once.
    senders: dict[bytes, int] = {}
    for rank, receipt in enumerate(receipts):
        senders.setdefault(receipt.digests, rank)
    seen: dict[tuple[Name, object], tuple[int, int]] = {}
    required: dict[Name, str] = {}
    expected: dict[Name, str] = {}
    for digests, rank in senders.items():
        for name, region, digest, must_match in unpack(digests):
            first_digest, first_rank = seen.setdefault((name, region), (digest, rank))
            if digest != first_digest:
                if first_rank != rank:
                    where = f"ranks {first_rank} and {rank}"
                else:
                    where = f"two parts of rank {rank}"
                (required if must_match else expected).setdefault(name, f"{format_name(name)} ({where})")
    if required:
        raise CheckpointError(
            f"state differs between ranks: {abbreviate(required.values())}. Make it equal, mark it with PerRank, or "
            "give it names of its own with Parts(rename=...)"
        )
    if expected and kind is Kind.SHARDED:
        raise UnshardableError(
            f"replicas differ between ranks: {abbreviate(expected.values())}. A sharded save would keep only one of "
            "each: synchronise them, or save with kind='local'. If they are different stages or experts, give them "
            "names of their own with Parts(rename=...)"
        )
    return list(expected)
