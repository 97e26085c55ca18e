"""Regions of a tensor. Resharding is their intersection."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# The test for an exact tiling looks at 2**n corners of each box.
MAX_SPLIT_DIMS = 8


class Region(NamedTuple):
    """A box of a tensor or, if `flat`, a range of its elements.

    Elements are counted in row-major order, after the dimensions have been put in `order` if that is
    given: FSDP1 flattens a channels-last parameter as it lies in memory.
    """

    starts: Shape
    sizes: Shape
    flat: bool = False
    order: Shape = ()

    @classmethod
    def whole(cls, shape: Shape) -> "Region":
        return cls((0,) * len(shape), shape)

    @classmethod
    def span(cls, start: int, size: int, order: Shape = ()) -> "Region":
        return cls((start,), (size,), True, order)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)


class Slab(NamedTuple):
    """A box, and where its elements lie among those of the region that it is part of."""

    box: Region
    offset: int
    strides: Shape

    def offset_of(self, box: Region) -> int:
        """Give where the first element of a box inside it lies."""
        return self.offset + dot(box.starts, self.strides) - dot(self.box.starts, self.strides)


def dense_strides(shape: Shape, order: Shape = ()) -> Shape:
    """The strides of a tensor with no gaps, whose dimensions lie in `order` from the outermost."""
    strides = [1] * len(shape)
    stride = 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = stride
        stride = stride * shape[dim]
    return tuple(strides)


def memory_order(shape: Shape, strides: Shape) -> Shape:
    """Give the dimensions from the outermost, or nothing if the tensor is row-major."""
    order = tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    long = [dim for dim in order if shape[dim] > 1]
    if long == sorted(long):
        return ()
    return order


def dot(index: Shape, strides: Shape) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def extent(sizes: Shape, strides: Shape) -> int:
    """Count the elements from the first to the last of a non-empty strided box, gaps included."""
    return dot(sizes, strides) - sum(strides) + 1


def slabs(region: Region, shape: Shape) -> Iterator[Slab]:
    """Cut a region of a tensor of `shape` into boxes."""
    if region.numel == 0:
        return
    if not region.flat or not shape:
        box = Region((), ()) if region.flat else region
        yield Slab(box, 0, dense_strides(box.sizes))
        return
    order = region.order or tuple(range(len(shape)))
    strides = dense_strides(shape, order)
    first = region.starts[0]
    at = first
    end = first + region.sizes[0]
    while at < end:
        starts = tuple(at // stride % size for stride, size in zip(strides, shape, strict=True))
        sizes = list(shape)
        for dim in order:
            if at % strides[dim] == 0 and strides[dim] <= end - at:
                sizes[dim] = min((end - at) // strides[dim], shape[dim] - starts[dim])
                break
            sizes[dim] = 1
        yield Slab(Region(starts, tuple(sizes)), at - first, strides)
        at += math.prod(sizes)


def intersect(a: Region, b: Region) -> Region | None:
    """The common part of two boxes, or None if it is empty."""
    starts = []
    sizes = []
    for a_start, a_size, b_start, b_size in zip(a.starts, a.sizes, b.starts, b.sizes, strict=True):
        start = max(a_start, b_start)
        size = min(a_start + a_size, b_start + b_size) - start
        if size <= 0:
            return None
        starts.append(start)
        sizes.append(size)
    return Region(tuple(starts), tuple(sizes))


def touching(starts: Ints, sizes: Ints, flat_order: Shape | None, region: Region, shape: Shape) -> Mask:
    """Mark which of many regions, one a row, may share elements with `region`.

    They are boxes if `flat_order` is None, and otherwise ranges in that order.
    """
    probes = [slab.box for slab in slabs(region, shape)]
    if flat_order is not None:
        strides = dense_strides(shape, flat_order)
        probes = [Region.span(dot(box.starts, strides), extent(box.sizes, strides)) for box in probes]
    marks = np.zeros(len(starts), np.bool_)
    for probe in probes:
        low = np.array(probe.starts, np.int64)
        marks |= ((starts < low + np.array(probe.sizes, np.int64)) & (starts + sizes > low)).all(axis=1)
    return marks


def tile_exactly(starts: Ints, sizes: Ints, outer: Region) -> bool:
    """Whether non-empty boxes, one a row, hold each element of `outer` once and nothing else.

    Give a box's corners alternating signs. Two sets of boxes cover every point equally often if
    and only if their signed corners cancel, which takes a sort and no pairwise comparison.
    """
    if outer.numel == 0 or len(starts) == 0:
        return outer.numel == 0 and len(starts) == 0
    low = np.vstack([starts, np.array(outer.starts, np.int64)])
    high = low + np.vstack([sizes, np.array(outer.sizes, np.int64)])
    split = ((low != low[-1]) | (high != high[-1])).any(axis=0)
    if not split.any():
        return len(starts) == 1
    if split.sum() > MAX_SPLIT_DIMS:
        return False
    low = low[:, split]
    high = high[:, split]
    weights = np.ones(len(low), np.int64)
    weights[-1] = -1
    choices = list(itertools.product((False, True), repeat=low.shape[1]))
    corners = np.vstack([np.where(choice, high, low) for choice in choices])
    signs = np.concatenate([weights * (-1) ** sum(choice) for choice in choices])
    return not np.bincount(group_rows(corners), signs).any()


def group_rows(rows: Ints) -> Ints:
    """Number the distinct rows, and return each row's number."""
    groups = np.zeros(len(rows), np.int64)
    if rows.size:
        order = np.lexsort(rows.T)
        ordered = rows[order]
        groups[order[1:]] = np.cumsum((ordered[1:] != ordered[:-1]).any(axis=1))
    return groups


def best_of_groups(groups: Ints, cost: Ints) -> Ints:
    """The index of the cheapest row of each group, the first among equals, in ascending order."""
    order = np.lexsort((cost, groups))
    return np.sort(order[np.diff(groups[order], prepend=-1) != 0])
