"""Hashing, scanning and gathering blocks on a GPU, thousands of them with one launch."""

import functools
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckpt_service.format.blocks import Hashes, checksums_of
from ckpt_service.format.regions import Ints
from ckpt_service.transfer.gpu import cuda, finite
from ckpt_service.transfer.gpu.graph import Graph

log = logging.getLogger("ckpt_service")

# Blocks at multiples of this are read and written at the memory's full rate.
ALIGNED_BYTES = 16
_ROW_BYTES = 24


def upload(device: torch.device, *columns: Ints) -> Tensor:
    """Enqueue the copy of a table to a GPU."""
    return _pinned(*columns).to(device, non_blocking=True)


def _pinned(*columns: Ints) -> Tensor:
    """A copy from memory that is not pinned would wait for the stream."""
    table = torch.empty((len(columns[0]), len(columns)), dtype=torch.int64, device="cpu", pin_memory=True)
    np.stack(columns, axis=1, out=table.numpy())
    return table


def as_hashes(found: Tensor) -> Hashes:
    return found.numpy().view(np.uint64)


class Placed:
    """Where blocks lie. A row of `table` has the number of an address among the `origins`, an offset, and a size."""

    def __init__(self, table: Tensor, origins: Ints) -> None:
        self._held = table, upload(table.device, origins)
        self._table = table.data_ptr()
        self._origins = self._held[1].data_ptr()
        self.rows = range(len(table))

    def move_to(self, origins: Ints) -> None:
        """Enqueue a change of the origins, which holds for the graphs that use this too."""
        self._held[1].copy_(_pinned(origins), non_blocking=True)

    def starting_at(self, row: int) -> tuple[int, int]:
        return self._table + _ROW_BYTES * row, self._origins


class Kernels:
    """Those of one device. Building them can take seconds, and ends with a check against the host."""

    def __init__(self, device: torch.device) -> None:
        from ckpt_service.transfer.gpu import triton_kernels

        if not cuda.has_driver():
            raise OSError("libcuda.so.1 is not there")
        self._constants = torch.frombuffer(bytearray(triton_kernels.constants()), dtype=torch.int64).to(device)
        sample = (np.arange(30_000) ** 2 % 251).astype(np.uint8)
        sample[-1] = 0xFF  # the one NaN, for a dtype of that kind
        edges = np.array([3, 2560, 30_000])  # one block at an odd address, and one that is aligned
        there = torch.from_numpy(sample).to(device)
        copied = torch.zeros_like(there)
        table = upload(device, np.zeros(2, np.int64), edges[:-1], np.diff(edges))
        source, target = (Placed(table, np.array([tensor.data_ptr()])) for tensor in (there, copied))
        kinds = torch.full((2,), finite.kind_of(torch.float8_e8m0fnu), device=device)
        found = torch.zeros((4, 2), dtype=torch.int64, device=device)
        hashing = *target.starting_at(0), found.data_ptr(), self._constants.data_ptr()
        self._hash = _loaded(triton_kernels.hash_block, *hashing)
        self._scan = _loaded(triton_kernels.scan_block, *hashing, kinds.data_ptr(), found[3].data_ptr())
        self._gather = _loaded(triton_kernels.gather_block, *target.starting_at(0), *hashing)
        queue = cuda.Queue(torch.cuda.current_stream())
        self.gather(queue, source, target, found[0], source.rows)
        self.hash(queue, target, found[1])
        self.scan(queue, target, kinds, found[2:])
        checksums = checksums_of(sample[edges[0] :].data, edges.tolist())
        if as_hashes(found.cpu()).tolist() != [checksums, checksums, checksums, [0, 1]]:
            raise ArithmeticError("it gives wrong results")

    def hash(self, queue: cuda.Queue, blocks: Placed, found: Tensor) -> None:
        """Enqueue the hashing of all blocks into `found`."""
        arguments = *blocks.starting_at(0), found.data_ptr(), self._constants.data_ptr()
        queue.launch(self._hash, len(blocks.rows), arguments)

    def scan(self, queue: cuda.Queue, blocks: Placed, kinds: Tensor, found: Tensor) -> None:
        """Enqueue the hashing of all blocks into `found[0]`. Those that are not finite get a 1 in `found[1]`."""
        flags = found.data_ptr() + 8 * len(blocks.rows)
        arguments = *blocks.starting_at(0), found.data_ptr(), self._constants.data_ptr(), kinds.data_ptr(), flags
        queue.launch(self._scan, len(blocks.rows), arguments)

    def gather(self, queue: cuda.Queue | Graph, source: Placed, target: Placed, found: Tensor, rows: range) -> None:
        """Enqueue the copy of some blocks, and hash the copies. One whose source has the origin 0 is only hashed."""
        places = *source.starting_at(rows.start), *target.starting_at(rows.start)
        queue.launch(self._gather, len(rows), (*places, found.data_ptr() + 8 * rows.start, self._constants.data_ptr()))


@functools.cache
def kernels_for(device: torch.device) -> Kernels | None:
    """Build the kernels, once. None if `device` has to do without."""
    if device.type != "cuda":
        return None
    try:
        with torch.cuda.device(device):
            return Kernels(device)
    except Exception as error:
        log.warning(
            "the checksum kernel cannot be built for %s (%s: %s). Saves are as safe, but slower, since all bytes are "
            "checked on the host. It needs Triton and a C compiler",
            *(device, type(error).__name__, error),
        )
        return None


def _loaded(kernel: Any, *arguments: int) -> cuda.Function:
    """Have Triton compile and load a kernel, by running it once. Triton keeps it loaded."""
    compiled = kernel[(1,)](*arguments, num_warps=1)
    return cuda.Function(compiled.function, 32, compiled.metadata.shared)
