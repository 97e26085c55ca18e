"""Whole tensors of any checkpoint, end to end, through a buffer of fixed size."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ckpt_service.format import Name, Region, Saved
from ckpt_service.memory.arena import BUFFER_BYTES
from ckpt_service.state.pieces import Shard
from ckpt_service.state.restore_plan import Read
from ckpt_service.transfer.restore.fetch import run_reads


class Wanted(NamedTuple):
    name: Name
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def aligned(tensors: Sequence[Wanted]) -> list[Wanted]:
    """The order in which each tensor starts at a multiple of its item size, with no padding."""
    return sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)


def fill(saved: Saved, tensors: Sequence[Wanted], offset: int, into: memoryview) -> None:
    """Read the bytes from `offset` on of `aligned` tensors. The range must hold whole elements."""
    buffer = torch.frombuffer(into, dtype=torch.uint8)
    reads = []
    start = -offset
    for tensor in tensors:
        low = max(start, 0)
        high = min(start + tensor.nbytes, len(into))
        size = tensor.dtype.itemsize
        if low < high:
            region = Region.span((low - start) // size, (high - low) // size)
            reads.append(Read(tensor.name, Shard(tensor.shape, region, buffer[low:high].view(tensor.dtype))))
        start += tensor.nbytes
    run_reads(saved, reads)


def stream(saved: Saved, tensors: Sequence[Wanted]) -> Iterator[memoryview]:
    """Yield the bytes of `aligned` tensors, BUFFER_BYTES at a time. Each view is valid until the next."""
    total = sum(tensor.nbytes for tensor in tensors)
    buffer = np.empty(min(BUFFER_BYTES, total), np.uint8).data
    for offset in range(0, total, BUFFER_BYTES):
        data = buffer[: total - offset]
        fill(saved, tensors, offset, data)
        yield data
