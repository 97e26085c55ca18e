"""Whole tensors of any checkpoint, end to end, through a buffer of fixed size."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ckpt_service.format import Name, Region, Saved
from ckpt_service.memory.arena import BUFFER_BYTES
from ckpt_service.state.pieces import Shard
from ckpt_service.state.restore_plan import Read
from ckpt_service.transfer.restore.fetch import run_fetches
from ckpt_service.transfer.restore.plan import plan_fetches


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


def stream(saved: Saved, tensors: Sequence[Wanted]) -> Iterator[memoryview]:
    """Yield the bytes of `aligned` tensors, BUFFER_BYTES at a time. Each view is valid until the next."""
    buffer = torch.empty(min(BUFFER_BYTES, sum(tensor.nbytes for tensor in tensors)), dtype=torch.uint8, device="cpu")
    reads: list[Read] = []
    used = 0
    for name, dtype, shape in tensors:
        done, numel = 0, math.prod(shape)
        while done < numel:
            count = min(numel - done, (len(buffer) - used) // dtype.itemsize)
            target = buffer[used : used + count * dtype.itemsize].view(dtype)
            reads.append(Read(name, Shard(shape, Region.span(done, count), target)))
            done, used = done + count, used + target.nbytes
            if used == len(buffer):
                run_fetches(plan_fetches(saved, reads))
                yield buffer.numpy().data
                reads, used = [], 0
    if used:
        run_fetches(plan_fetches(saved, reads))
        yield buffer[:used].numpy().data
