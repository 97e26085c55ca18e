"""Making a checkpoint's index and manifest from the receipts of all its ranks."""

import time
from collections.abc import Sequence

from ckpt_service.errors import CheckpointError, UnshardableError, abbreviate
from ckpt_service.format import Kind, Manifest, Name, format_name
from ckpt_service.format.envelope import checksum_of, unpack
from ckpt_service.format.index import encode_index
from ckpt_service.format.manifest import Base
from ckpt_service.protocol.coordinator.saving.divergence import Judgement
from ckpt_service.protocol.coordinator.saving.planner import SavePlan
from ckpt_service.protocol.messages.saving import Receipt, SaveRequest
from ckpt_service.storage.run import Attempt


def assemble(
    run_id: str,
    attempt: Attempt,
    request: SaveRequest,
    plan: SavePlan,
    receipts: Sequence[Receipt],
    base: Base | None = None,
    judgement: Judgement | None = None,
) -> tuple[bytes, Manifest]:
    """Returns the encoded index and the manifest. Raises if state that must be equal differs between ranks."""
    parts = [item.part_checksum for item in receipts]
    unequal = dict.fromkeys([*plan.unequal, *_unequal(receipts, request.kind)])
    findings, diverged = judgement or Judgement()
    base_attempt = base.attempt if base else None
    index = encode_index(plan.layout, parts, unequal, base_attempt, findings)
    return index, Manifest(
        run_id,
        attempt.position,
        attempt.step,
        request.kind,
        len(receipts),
        sum(receipt.nbytes for receipt in receipts),
        request.metrics,
        time.time(),
        checksum_of(index),
        base,
        diverged=diverged,
        origin=request.origin,
        baseline=request.baseline,
        parent=request.parent,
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
            if digest == first_digest:
                continue
            where = f"ranks {first_rank} and {rank}"
            if first_rank == rank:
                where = f"two parts of rank {rank}"
            unequal = required if must_match else expected
            unequal.setdefault(name, f"{format_name(name)} ({where})")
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
