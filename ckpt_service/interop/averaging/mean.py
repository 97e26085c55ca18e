"""The mean of one region of a tensor. It is worked out as it is read, a little at a time."""

import mmap
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ckpt_service.format import Name, Region, Saved
from ckpt_service.format.envelope import parsing
from ckpt_service.format.regions import slabs
from ckpt_service.state.pieces import Shard, bits_of, dtype_named
from ckpt_service.state.restore_plan import Read
from ckpt_service.transfer.restore.fetch import run_reads

# A thread has a few tensors of this many elements at a time.
BATCH_ELEMENTS = 512 << 10
_BLOCK_BYTES = 64 << 10


class Term(NamedTuple):
    """One checkpoint's part in a mean, and what it calls the tensor."""

    saved: Saved
    name: Name

    @property
    def dtype(self) -> torch.dtype:
        with parsing(self.saved.path):
            return dtype_named(self.saved.tensors[self.name].dtype)

    def read(self, region: Region, start: int, into: Tensor) -> Tensor:
        """Read the elements of a region from `start` on."""
        run_reads(self.saved, [Read(self.name, shard) for shard in self._shards(region, start, into)])
        return into

    def _shards(self, region: Region, start: int, into: Tensor) -> Iterator[Shard]:
        shape = self.saved.tensors[self.name].shape
        if region.flat:
            yield Shard(shape, Region.span(region.starts[0] + start, len(into), region.order), into)
            return
        for box, offset, _ in slabs(Region.span(start, len(into)), region.sizes):
            starts = tuple(outer + inner for outer, inner in zip(region.starts, box.starts, strict=True))
            yield Shard(shape, Region(starts, box.sizes), into[offset : offset + box.numel].view(box.sizes))


class _Scratch(NamedTuple):
    """The tensors in which one thread works out a mean."""

    newest: Tensor
    total: Tensor
    values: Tensor
    rounded: Tensor
    differs: Tensor
    has_differed: Tensor

    @classmethod
    def of(cls, count: int, dtype: torch.dtype) -> Self:
        """They are mapped, since malloc would keep them for each thread that has had any."""
        wide = torch.promote_types(dtype, torch.float32)
        dtypes = wide, wide, wide, dtype, torch.bool, torch.bool
        maps = [mmap.mmap(-1, count * one.itemsize, mmap.MAP_PRIVATE) for one in dtypes]
        return cls(*(torch.frombuffer(memory, dtype=one) for memory, one in zip(maps, dtypes, strict=True)))


class Mean:
    """Implements `Stream`, in the dtype that the last of the `terms` has."""

    block_bytes = _BLOCK_BYTES

    def __init__(self, terms: Sequence[Term], region: Region) -> None:
        self._terms = terms
        self._region = region
        self._dtype = terms[-1].dtype
        self.size = region.numel * self._dtype.itemsize
        saved, name = terms[-1]
        self.identity: str | None = f"the mean of {len(terms)} up to {saved.path}: {name} {region}"
        if any(term.name in term.saved.differing for term in terms):
            self.identity = None  # each rank reads its own

    def read_into(self, offset: int, into: memoryview) -> None:
        first = offset // self._dtype.itemsize
        whole = torch.frombuffer(into, dtype=self._dtype)
        scratch = _Scratch.of(min(len(whole), BATCH_ELEMENTS), self._dtype)
        for start in range(0, len(whole), BATCH_ELEMENTS):
            mean = whole[start : start + BATCH_ELEMENTS]
            self._fill(first + start, mean, _Scratch(*(tensor[: len(mean)] for tensor in scratch)))

    def _fill(self, start: int, mean: Tensor, scratch: _Scratch) -> None:
        """An element that is the same in all keeps its bits, which a sum and a division might not leave it."""
        newest, total, values, rounded, differs, has_differed = scratch
        newest.copy_(self._terms[-1].read(self._region, start, mean))
        total.zero_()
        has_differed.zero_()
        for term in self._terms[:-1]:
            total += term.read(self._region, start, values)
            has_differed |= torch.ne(bits_of(values), bits_of(newest), out=differs)
        total += newest
        total /= len(self._terms)
        rounded.copy_(total)
        torch.where(has_differed, bits_of(rounded), bits_of(mean), out=bits_of(mean))


def are_equal(terms: Sequence[Term], region: Region) -> bool:
    """Whether all have the same bytes there."""
    if len({term.dtype for term in terms}) > 1:
        return False
    for start in range(0, region.numel, BATCH_ELEMENTS):
        first = torch.empty(min(BATCH_ELEMENTS, region.numel - start), dtype=terms[0].dtype, device="cpu")
        other = torch.empty_like(first)
        terms[0].read(region, start, first)
        if not all(bits_of(term.read(region, start, other)).equal(bits_of(first)) for term in terms[1:]):
            return False
    return True
