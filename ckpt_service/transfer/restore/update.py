"""Bringing live modules up to a newer checkpoint: only what differs is read, and all of it before any is written."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from xxhash import xxh3_64

from ckpt_service.format import Name, Region, Saved
from ckpt_service.format.blocks import BLOCK_BYTES
from ckpt_service.format.envelope import pack
from ckpt_service.state import entries
from ckpt_service.state.pieces import bits_of
from ckpt_service.state.restore_plan import Read, RestorePlan
from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.transfer.restore.fetch import run_fetches
from ckpt_service.transfer.restore.plan import plan_fetches
from ckpt_service.transfer.save.boundary import digests_of

# For each region that was loaded: the number for the stored bytes, and the digest of the live bytes that they gave.
Loaded = dict[tuple[Name, Region, torch.dtype], tuple[int, int]]


def contents_of(saved: Saved, wanted: Sequence[tuple[Name, Region]]) -> list[int]:
    """Give for each region a number that is equal in two checkpoints of ours only if the stored bytes are."""
    found = []
    for (name, _), pieces in zip(wanted, saved.locate(wanted), strict=True):
        info = saved.tensors[name]
        content = xxh3_64(pack(info[:3]))
        for piece in pieces:
            assert isinstance(piece.stream, RankStream)
            part = piece.stream.part
            held = part.blocks_in(piece.offset, piece.offset + piece.region.numel * info.itemsize)
            content.update(pack([piece.region, piece.offset - int(part.blocks[held.start])]))
            content.update(part.checksums[held].tobytes())
        found.append(content.intdigest())
    return found


class Update:
    """Building it checks and reads, into spare memory. `loaded` remembers earlier updates, and `write` adds to it."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        saved: Saved,
        state: entries.State,
        only: Collection[str],
        strict: bool,
        loaded: Loaded,
        buffers: str | None,
    ) -> None:
        self._plan = (plan := RestorePlan(saved, 0, 1, strict, buffers))
        self._loaded = loaded
        try:
            self._prepare, _ = entries.plan_restore(plan, state, only)
            # A cast that overflows shows in the spare memory.
            run_fetches(plan_fetches(saved, [probe for probe in plan.probes if not probe.shard.tensor.is_meta]))
            for check in plan.checks:
                check()
            plan.raise_problems()
            self._contents = contents_of(saved, [(read.name, read.shard.region) for read in plan.reads])
            self._places = [(read.name, read.shard.region, read.shard.tensor.dtype) for read in plan.reads]
            self._stale = self._find_stale()
            self._spares = _spares([read.shard.tensor for read in self._stale])
            reads = zip(self._stale, self._spares, strict=True)
            run_fetches(
                plan_fetches(saved, [Read(name, shard._replace(tensor=spare)) for (name, shard), spare in reads])
            )
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        while self._plan.undo:
            self._plan.undo.pop(0)()

    def write(self) -> None:
        plan = self._plan
        targets = [read.shard.tensor for read in self._stale]
        may_fail = bool(plan.load_code or plan.finishers)
        with torch.inference_mode(any(target.is_inference() for target in targets)), torch.no_grad():
            self._prepare()
            for target, spare in zip(targets, self._spares, strict=True):
                before = target.clone() if may_fail else spare
                bits_of(target).copy_(bits_of(spare))
                bits_of(spare).copy_(bits_of(before)) if may_fail else None
            try:
                for label, function in plan.load_code:
                    entries.run_load_code(label, function)
                for finish in plan.finishers:
                    finish()
            except BaseException:
                for target, before in zip(targets, self._spares, strict=True):
                    bits_of(target).copy_(bits_of(before))
                raise
        self._spares = []
        self._loaded.update(zip(self._places, zip(self._contents, _digests(plan.reads), strict=True), strict=True))

    def _find_stale(self) -> list[Read]:
        """Pick the reads whose stored bytes have changed, or whose live bytes have: the program may write to them."""
        reads = self._plan.reads
        known = [self._loaded.get(place, (None, None)) for place in self._places]
        alike = [at for at, (content, _) in enumerate(known) if content == self._contents[at]]
        digests = _digests([reads[at] for at in alike])
        fresh = {at for at, digest in zip(alike, digests, strict=True) if digest == known[at][1]}
        return [read for at, read in enumerate(reads) if at not in fresh]


def _digests(reads: Sequence[Read]) -> list[int]:
    return digests_of([read.shard.tensor for read in reads], BLOCK_BYTES).tolist()


def _spares(tensors: Sequence[Tensor]) -> list[Tensor]:
    try:
        return [torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in tensors]
    except torch.OutOfMemoryError:
        return [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in tensors]
