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
from ckpt_service.transfer.restore.base import BaseRestore
from ckpt_service.transfer.restore.fetch import run_reads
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


class AtomicRestore(BaseRestore):
    """Building it checks, and reads into copies. `loaded` remembers earlier restores, and `write` adds to it."""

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
        plan = RestorePlan(saved, 0, 1, strict, buffers)
        super().__init__(plan, state, only)
        self._loaded = loaded
        with self._abandoning_on_error():
            # A cast that overflows shows in the copies.
            run_reads(saved, [probe for probe in plan.probes if not probe.shard.tensor.is_meta])
            self._run_checks()
            self._contents = contents_of(saved, [(read.name, read.shard.region) for read in plan.reads])
            self._places = [(read.name, read.shard.region, read.shard.tensor.dtype) for read in plan.reads]
            self._stale = self._find_stale()
            self._copies = _empty_like([read.shard.tensor for read in self._stale])
            reads = zip(self._stale, self._copies, strict=True)
            run_reads(saved, [Read(name, shard._replace(tensor=copy)) for (name, shard), copy in reads])

    def write(self) -> None:
        plan = self._plan
        targets = [read.shard.tensor for read in self._stale]
        may_fail = bool(plan.load_code or plan.finishers)
        with torch.inference_mode(any(target.is_inference() for target in targets)), torch.no_grad():
            self._prepare()
            for target, copy in zip(targets, self._copies, strict=True):
                if may_fail:
                    _swap(target, copy)
                else:
                    bits_of(target).copy_(bits_of(copy))
            try:
                self._run_load_code()
                self._run_finishers()
            except BaseException:
                for target, before in zip(targets, self._copies, strict=True):
                    bits_of(target).copy_(bits_of(before))
                raise
        self._copies = []
        fingerprints = zip(self._contents, _digests(plan.reads), strict=True)
        self._loaded.update(zip(self._places, fingerprints, strict=True))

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


def _swap(target: Tensor, copy: Tensor) -> None:
    before = target.clone()
    bits_of(target).copy_(bits_of(copy))
    bits_of(copy).copy_(bits_of(before))


def _empty_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Make them on the same devices, or else all on the host."""
    try:
        return [torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in tensors]
    except torch.OutOfMemoryError:
        return [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in tensors]
