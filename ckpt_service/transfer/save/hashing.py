"""Hashing the blocks of live tensors where they are: on a GPU by a kernel, in stream order, and else on the host."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ckpt_service.errors import CheckpointError
from ckpt_service.format.blocks import Blocks, Hashes, checksums_of, edges_of
from ckpt_service.format.regions import Ints
from ckpt_service.state.pieces import bytes_of
from ckpt_service.storage.stores import in_parallel
from ckpt_service.transfer.save.spans import SLICE_BYTES, copy_span

log = logging.getLogger("ckpt_service")

T = TypeVar("T")
# A table of addresses and sizes, where the checksums go, the first row, and the number of rows.
Kernel = Callable[[Tensor, Tensor, int, int], None]

# What a thread of the host takes at a time.
TASK_BYTES = 4 << 20
_THREADS = min(8, len(os.sched_getaffinity(0)))
_MAX_ITEMSIZE = 16
_DEVICE = attrgetter("device")


@functools.cache
def kernel_for(device: torch.device) -> Kernel | None:
    """Build the kernel, which can take seconds, and check it against the host. None if `device` has to do without."""
    if device.type != "cuda":
        return None
    try:
        from ckpt_service.transfer.save.kernel import hash_blocks

        sample, edges = (np.arange(5000) ** 2 % 251).astype(np.uint8), [3, 2500, 5000]
        with torch.cuda.device(device):
            there, found = torch.from_numpy(sample).to(device), torch.empty(2, dtype=torch.int64, device=device)
            hash_blocks(table_on(device, there.data_ptr() + np.array(edges[:-1]), np.diff(edges)), found, 0, 2)
        if as_hashes(found.cpu()).tolist() != checksums_of(sample[edges[0] :].data, edges):
            raise ArithmeticError("it gives wrong checksums")
        return hash_blocks
    except Exception as error:
        log.warning(
            "the checksum kernel cannot be built for %s (%s: %s). Saves are as safe, but slower, since all bytes are "
            "checked on the host. It needs Triton and a C compiler",
            *(device, type(error).__name__, error),
        )
        return None


def table_on(device: torch.device, addresses: Ints, sizes: Ints) -> Tensor:
    """Enqueue the copy of a kernel's table. From memory that is not pinned, it would wait for the stream."""
    table = torch.empty((len(sizes), 2), dtype=torch.int64, device="cpu", pin_memory=True)
    np.stack([addresses, sizes], axis=1, out=table.numpy())
    return table.to(device, non_blocking=True)


def as_hashes(found: Tensor) -> Hashes:
    return found.numpy().view(np.uint64)


def on_threads(work: Callable[[T], None], tasks: Sequence[T]) -> None:
    """Do tasks of up to about TASK_BYTES each. A few are not worth the threads."""
    if len(tasks) > 2 and _THREADS > 1:
        in_parallel(work, tasks, _THREADS)
    else:
        for task in tasks:
            work(task)


class _Batch(NamedTuple):
    blocks: Ints
    found: Tensor  # on the host, once `landed` has passed
    landed: torch.cuda.Event


class Hashing:
    """The checksums of some pieces, as they are when this is made. Piece `i` starts at byte `starts[i]` of its source.

    Making it waits for no GPU that has the kernel: it hashes after all that is on its current stream, and before all
    that comes later.
    """

    def __init__(self, sources: Sequence[Tensor], starts: Ints, blocks: Blocks, block_bytes: int) -> None:
        self._blocks, self._block_bytes = blocks, block_bytes
        self._checksums = np.zeros(len(blocks.sizes), np.uint64)
        self._batches: list[_Batch] = []
        devices = list(map(_DEVICE, sources))
        numbers = {device: number for number, device in enumerate(dict.fromkeys(devices))}
        places = np.array(list(map(numbers.__getitem__, devices)))
        for device, number in numbers.items():
            pieces = np.flatnonzero((places == number) & (np.diff(blocks.firsts) > 0))
            if kernel := kernel_for(device):
                with torch.cuda.device(device):
                    self._on_device(kernel, device, sources, starts, pieces)
            else:
                self._on_host(device, sources, starts, pieces)

    def result(self) -> Hashes:
        """Wait for the devices, and give the checksum of each block."""
        for blocks, found, landed in self._batches:
            landed.synchronize()
            self._checksums[blocks] = as_hashes(found)
        return self._checksums

    def _on_device(
        self, kernel: Kernel, device: torch.device, sources: Sequence[Tensor], starts: Ints, pieces: Ints
    ) -> None:
        blocks, held = self._blocks, list(map(sources.__getitem__, pieces.tolist()))

        def launch(numbers: Ints, addresses: Ints) -> None:
            found = torch.empty(len(numbers), dtype=torch.int64, device=device)
            kernel(table_on(device, addresses, blocks.sizes[numbers]), found, 0, len(numbers))
            landing = found.to("cpu", non_blocking=True)
            landed = torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))
            self._batches.append(_Batch(numbers, landing, landed))

        origins, is_dense = starts.copy(), np.array(list(map(Tensor.is_contiguous, held)), np.bool_)
        origins[pieces] += addresses_of(held)
        if len(numbers := blocks.within(pieces[is_dense])):
            launch(numbers, origins[blocks.pieces[numbers]] + blocks.starts[numbers])
        for numbers, spans in self._in_batches(pieces[~is_dense], SLICE_BYTES):
            edges = edges_of(blocks.sizes[numbers])
            scratch = torch.empty(int(edges[-1]), dtype=torch.uint8, device=device)
            for piece, start, rows in spans:
                copy_span(scratch[edges[rows.start] : edges[rows.stop]], sources[piece], start)
            launch(numbers, scratch.data_ptr() + edges[:-1])

    def _on_host(self, device: torch.device, sources: Sequence[Tensor], starts: Ints, pieces: Ints) -> None:
        local, sizes = threading.local(), self._blocks.sizes
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()

        def host_bytes(source: Tensor, start: int, count: int) -> memoryview:
            if device.type == "cpu" and source.is_contiguous():
                return bytes_of(source).numpy().data[start : start + count]
            if not hasattr(local, "scratch"):
                nbytes, pin = TASK_BYTES + self._block_bytes, device.type == "cuda"
                with torch.inference_mode(False):
                    local.scratch = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pin)
            copy_span(local.scratch[:count], source, start)
            return local.scratch.numpy().data[:count]

        def work(batch: tuple[Ints, list[tuple[int, int, range]]]) -> None:
            numbers, spans = batch
            edges, found = edges_of(sizes[numbers]).tolist(), []
            # Pieces that lie side by side in one source, as hundreds of step counters do, are read together.
            for source, start, rows in _joined(spans, sources, starts, edges):
                data = host_bytes(source, start, edges[rows.stop] - edges[rows.start])
                found += checksums_of(data, edges[rows.start : rows.stop + 1])
            self._checksums[numbers] = found

        on_threads(work, list(self._in_batches(pieces, TASK_BYTES)))

    def _in_batches(self, pieces: Ints, limit: int) -> Iterator[tuple[Ints, list[tuple[int, int, range]]]]:
        """Yield the numbers of about `limit` bytes of blocks at a time, and the spans that they make up.

        A span is a piece, the byte of it that the span starts at, and which of those blocks it has.
        """
        blocks = self._blocks
        wanted = blocks.within(pieces)
        for numbers in np.split(wanted, _changes(edges_of(blocks.sizes[wanted])[:-1] // limit)) if len(wanted) else ():
            firsts = [0, *_changes(blocks.pieces[numbers])]
            rows = map(range, firsts, [*firsts[1:], len(numbers)])
            found = blocks.pieces[numbers[firsts]].tolist(), blocks.starts[numbers[firsts]].tolist(), rows
            yield numbers, list(zip(*found, strict=True))


def addresses_of(tensors: Sequence[Tensor]) -> Ints:
    """Raises if a tensor has no memory, since a kernel that read there would end the process's use of its GPU."""
    addresses = np.array(list(map(Tensor.data_ptr, tensors)), np.int64)
    offsets = np.array(list(map(Tensor.storage_offset, tensors)), np.int64)
    if (addresses <= offsets * _MAX_ITEMSIZE).any() and any(not item.untyped_storage().nbytes() for item in tensors):
        raise CheckpointError("the storage of a tensor has been freed")
    return addresses


def _changes(numbers: Ints) -> list[int]:
    return (np.flatnonzero(np.diff(numbers)) + 1).tolist()


def _joined(
    spans: list[tuple[int, int, range]], sources: Sequence[Tensor], starts: Ints, edges: list[int]
) -> list[tuple[Tensor, int, range]]:
    joined: list[tuple[Tensor, int, range]] = []
    for piece, start, rows in spans:
        source, start = sources[piece], start + int(starts[piece])
        if joined and (last := joined[-1])[0] is source and start - last[1] == edges[rows.start] - edges[last[2].start]:
            joined[-1] = source, last[1], range(last[2].start, rows.stop)
        else:
            joined.append((source, start, rows))
    return joined
