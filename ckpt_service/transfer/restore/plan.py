"""Which stored bytes go where: the intersection of the regions that a rank wants with those saved."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckpt_service.errors import DamageError
from ckpt_service.format import Name, Saved, StoredPiece, Stream, TensorInfo, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.regions import Region, Shape, Slab, dense_strides, extent, intersect, slabs, tile_exactly
from ckpt_service.state.pieces import Shard, bytes_of, dtype_name, dtype_named
from ckpt_service.state.restore_plan import Read
from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.storage.stores import THREADS

# Copies keep to windows of this size, and so to one object. A request reads one window, or two.
FETCH_BYTES = 16 << 20
# A strided copy may lie across two windows, and is rounded out to blocks at both ends.
_STRIDED_BYTES = FETCH_BYTES // 2


class Copy(NamedTuple):
    """Elements of `dtype` that start at a byte offset of a stream, and the view that they fill."""

    start: int
    end: int
    dtype: torch.dtype
    strides: Shape
    target: Tensor
    name: Name = ()  # of its tensor, for the error of a cast

    @property
    def is_bytes(self) -> bool:
        return self.dtype is self.target.dtype is torch.uint8 and self.strides == self.target.stride() == (1,)


@dataclass
class Fetch:
    """One ranged read of whole blocks."""

    stream: Stream
    start: int
    end: int
    copies: list[Copy]


# Those of one read, by where they are stored.
Copies = dict[Stream, list[Copy]]


def plan_fetches(saved: Saved, reads: Sequence[Read]) -> list[Fetch]:
    """Turn reads into ranged requests. Raises as `plan_copies` does."""
    return fetches_for(plan_copies(saved, reads))


def plan_copies(saved: Saved, reads: Sequence[Read]) -> list[Copies]:
    """Find the copies that make up each read. Raises DamageError unless each wanted element is stored exactly once."""
    windows: Callable[[Any], Sequence[int]] = functools.cache(_windows)
    located = saved.locate([(read.name, read.shard.region) for read in reads])
    return [_copies_of(saved, read, pieces, windows) for read, pieces in zip(reads, located, strict=True)]


def fetches_for(reads: Iterable[Copies], nbytes: int | None = None) -> list[Fetch]:
    """Join copies into ranged requests. Ranks that want the same ranges, and give one `nbytes`, get the same ones.

    By default that is the bytes of the copies, which counts a range again for each target that it has.
    """
    merged: Copies = {}
    for copies in reads:
        for stream, its_copies in copies.items():
            merged.setdefault(stream, []).extend(its_copies)
    # Longer requests are faster, but only while there are enough of them to keep every thread busy.
    is_plenty = (nbytes or stored_bytes(merged)) >= 4 * THREADS * FETCH_BYTES
    return [fetch for stream, copies in merged.items() for fetch in _coalesce(stream, copies, is_plenty)]


def stored_bytes(copies: Copies) -> int:
    return sum(copy.end - copy.start for its_copies in copies.values() for copy in its_copies)


def _copies_of(
    saved: Saved, read: Read, pieces: Sequence[StoredPiece], windows: Callable[[Any], Sequence[int]]
) -> Copies:
    name, shard = read
    if _is_one_run(pieces, shard, saved.tensors[name]):
        return {pieces[0].stream: list(_cut_bytes(pieces[0].offset, shard.tensor, windows(pieces[0].stream)))}
    with parsing(saved.path):
        dtype = dtype_named(saved.tensors[name].dtype)
    copies: Copies = {}
    stored = [(piece, slab) for piece in pieces for slab in _stored_slabs(piece, shard.shape)]
    for wanted in slabs(shard.region, shard.shape):
        found = [(piece, slab, box) for piece, slab in stored if (box := intersect(slab.box, wanted.box)) is not None]
        if not _covers(tuple(box for _, _, box in found), wanted.box):
            raise DamageError(f"{saved.path} is malformed: its pieces of {format_name(name)} overlap or leave a gap")
        for piece, slab, box in found:
            start = piece.offset + slab.offset_of(box) * dtype.itemsize
            target = shard.view_of(wanted, box)
            stream = piece.stream
            cut = _cut(start, dtype, slab.strides, target, stream.block_bytes, windows(stream))
            copies.setdefault(stream, []).extend(copy._replace(name=name) for copy in cut)
    return copies


def _is_one_run(pieces: Sequence[StoredPiece], shard: Shard, info: TensorInfo) -> bool:
    """The usual case, in which nothing has changed since the save."""
    is_same = len(pieces) == 1 and pieces[0].strides is None and pieces[0].region == shard.region
    return is_same and info.dtype == dtype_name(shard.tensor.dtype) and shard.tensor.is_contiguous()


def _windows(stream: Stream) -> Sequence[int]:
    """The edges that no copy of plain bytes crosses."""
    if isinstance(stream, RankStream):
        return stream.part.windows(FETCH_BYTES)
    return range(0, stream.size, FETCH_BYTES)


def _cut_bytes(start: int, target: Tensor, windows: Sequence[int]) -> Iterator[Copy]:
    data = bytes_of(target)
    end = start + target.nbytes
    edges = [start, *windows[bisect.bisect_right(windows, start) : bisect.bisect_left(windows, end)], end]
    if end == start:
        return
    if len(edges) == 2:
        yield Copy(start, end, torch.uint8, (1,), data)
        return
    for low, high in itertools.pairwise(edges):
        yield Copy(low, high, torch.uint8, (1,), data[low - start : high - start])


def _stored_slabs(piece: StoredPiece, shape: Shape) -> Iterator[Slab]:
    for slab in slabs(piece.region, shape):
        if piece.strides is None:
            yield slab
        else:
            yield slab._replace(strides=piece.strides)


@functools.lru_cache(256)
def _covers(boxes: tuple[Region, ...], outer: Region) -> bool:
    if len(boxes) <= 1:
        return boxes == (outer,)
    return tile_exactly(np.array([box.starts for box in boxes]), np.array([box.sizes for box in boxes]), outer)


def _cut(
    start: int, dtype: torch.dtype, strides: Shape, target: Tensor, block_bytes: int, windows: Sequence[int]
) -> Iterator[Copy]:
    """Cut a copy until each part fits in a request, and skips no more than a block or two."""
    sizes = tuple(target.shape)
    size = dtype.itemsize
    end = start + extent(sizes, strides) * size
    long = [dim for dim in range(len(sizes)) if sizes[dim] > 1]
    dense = dense_strides(sizes)
    if dtype == target.dtype and target.is_contiguous() and all(strides[dim] == dense[dim] for dim in long):
        yield from _cut_bytes(start, target, windows)
        return
    if long:
        dim = max(long, key=lambda dim: strides[dim])
        stride_bytes = strides[dim] * size
        inner_bytes = end - start - (sizes[dim] - 1) * stride_bytes
        sparse = stride_bytes - inner_bytes >= 2 * block_bytes
        if sparse or end - start > _STRIDED_BYTES:
            count = 1
            if not sparse:
                count = max(1, (_STRIDED_BYTES - inner_bytes) // stride_bytes)
            for at in range(0, sizes[dim], count):
                part = target.narrow(dim, at, min(count, sizes[dim] - at))
                yield from _cut(start + at * stride_bytes, dtype, strides, part, block_bytes, windows)
            return
    yield Copy(start, end, dtype, strides, target)


def _coalesce(stream: Stream, copies: list[Copy], is_plenty: bool) -> list[Fetch]:
    fetches: list[Fetch] = []
    block = stream.block_bytes
    size = stream.size
    blocks: Sequence[int] = range(0, size + block, block)
    objects: Sequence[int] = ()
    longest = FETCH_BYTES
    if isinstance(stream, RankStream):
        blocks = stream.part.blocks.data
        objects = stream.part.objects.data
        if is_plenty:
            longest = 2 * FETCH_BYTES
    last: Fetch | None = None
    for copy in sorted(copies, key=lambda copy: copy.start):
        start = blocks[bisect.bisect_right(blocks, copy.start) - 1]
        end = min(blocks[min(bisect.bisect_left(blocks, copy.end), len(blocks) - 1)], size)
        if (
            last
            and start <= last.end
            and end - last.start <= longest
            and bisect.bisect_right(objects, start) == bisect.bisect_right(objects, last.start)
        ):
            last.end = max(last.end, end)
            last.copies.append(copy)
        else:
            last = Fetch(stream, start, end, [copy])
            fetches.append(last)
    return fetches
