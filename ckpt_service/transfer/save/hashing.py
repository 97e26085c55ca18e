"""Hashing the blocks of live tensors where they are: on a GPU by a kernel, in stream order, and else on the host.

The same pass finds the blocks that hold NaN or an infinity.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ckpt_service.errors import CheckpointError
from ckpt_service.format.blocks import Hashes, checksums_of, edges_of
from ckpt_service.format.regions import Ints, Mask
from ckpt_service.storage.stores import in_parallel
from ckpt_service.transfer.gpu import finite
from ckpt_service.transfer.gpu.cuda import Queue
from ckpt_service.transfer.gpu.kernels import Kernels, Placed, as_hashes, kernels_for, upload
from ckpt_service.transfer.save.geometry import Geometry
from ckpt_service.transfer.save.spans import SLICE_BYTES, copy_span, host_view

T = TypeVar("T")
Sources = Mapping[int, Tensor]

# What a thread of the host takes at a time.
TASK_BYTES = 4 << 20
_THREADS = min(8, len(os.sched_getaffinity(0)))


def on_threads(work: Callable[[T], None], tasks: Sequence[T]) -> None:
    """Do tasks of up to about TASK_BYTES each. A few are not worth the threads."""
    if len(tasks) > 2 and _THREADS > 1:
        in_parallel(work, tasks, _THREADS)
    else:
        for task in tasks:
            work(task)


class _Batch(NamedTuple):
    blocks: Ints
    found: Tensor  # a row of checksums and one of flags, on the host once `landed` has passed
    landed: torch.cuda.Event


class Hashed(NamedTuple):
    """What was found in each block."""

    checksums: Hashes
    is_not_finite: Mask


class Hashing:
    """The checksums of the pieces, as they are when this is made. They lie as in a `Boundary`.

    Making it waits for no GPU that has the kernel: it hashes after all that is on its current stream, and before all
    that comes later.
    """

    def __init__(self, geometry: Geometry, addresses: Ints, sources: Sources, starts: Ints, check_finite: bool) -> None:
        self._blocks = geometry.blocks
        self._block_bytes = geometry.block_bytes
        self._kinds = geometry.kinds
        self._check_finite = check_finite
        self._is_not_finite = np.zeros(len(self._blocks.sizes), np.bool_)
        self._checksums = np.zeros(len(self._blocks.sizes), np.uint64)
        self._batches: list[_Batch] = []
        for device in geometry.devices:
            others = np.flatnonzero(geometry.lies_on(device) & ~geometry.is_direct)
            if device.type == "cuda" and any(not sources[at].untyped_storage().nbytes() for at in others.tolist()):
                raise CheckpointError("the storage of a tensor has been freed")
            if kernels := kernels_for(device):
                with torch.cuda.device(device):
                    if table := geometry.tables.get(device):
                        self._launch(kernels, device, table.numbers, Placed(table.rows, addresses), table.kinds)
                    self._through_scratch(kernels, device, sources, others)
            else:
                self._on_host(device, sources, starts, others)

    def result(self) -> Hashed:
        """Wait for the devices."""
        for blocks, found, landed in self._batches:
            landed.synchronize()
            self._checksums[blocks], self._is_not_finite[blocks] = as_hashes(found)
        return Hashed(self._checksums, self._is_not_finite)

    def _launch(self, kernels: Kernels, device: torch.device, numbers: Ints, placed: Placed, kinds: Tensor) -> None:
        stream = torch.cuda.current_stream()
        found = torch.empty((2, len(numbers)), dtype=torch.int64, device=device)
        if self._check_finite:
            kernels.scan(Queue(stream), placed, kinds, found)
        else:
            kernels.hash(Queue(stream), placed, found.zero_())
        landing = found.to("cpu", non_blocking=True)
        self._batches.append(_Batch(numbers, landing, stream.record_event(torch.cuda.Event(blocking=True))))

    def _through_scratch(self, kernels: Kernels, device: torch.device, sources: Sources, pieces: Ints) -> None:
        for numbers, spans in self._in_batches(pieces, SLICE_BYTES):
            sizes = self._blocks.sizes[numbers]
            edges = edges_of(sizes)
            scratch = torch.empty(int(edges[-1]), dtype=torch.uint8, device=device)
            for piece, start, rows in spans:
                copy_span(scratch[edges[rows.start] : edges[rows.stop]], sources[piece], start)
            table = upload(device, np.zeros_like(sizes), edges[:-1], sizes)
            kinds = upload(device, self._kinds[self._blocks.pieces[numbers]])
            self._launch(kernels, device, numbers, Placed(table, np.array([scratch.data_ptr()])), kinds)

    def _on_host(self, device: torch.device, sources: Sources, starts: Ints, pieces: Ints) -> None:
        local = threading.local()
        sizes = self._blocks.sizes
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()

        def host_bytes(source: Tensor, start: int, count: int) -> memoryview:
            if device.type == "cpu" and source.is_contiguous():
                return host_view(source, start, count)
            if not hasattr(local, "scratch"):
                nbytes = TASK_BYTES + self._block_bytes
                pin = device.type == "cuda"
                with torch.inference_mode(False):
                    local.scratch = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pin)
            copy_span(local.scratch[:count], source, start)
            return local.scratch.numpy().data[:count]

        def work(batch: tuple[Ints, list[tuple[int, int, range]]]) -> None:
            numbers, spans = batch
            edges = edges_of(sizes[numbers]).tolist()
            found = []
            # Pieces that lie side by side in one source, as hundreds of step counters do, are read together.
            for source, start, rows in _joined(spans, sources, starts, edges):
                data = host_bytes(source, start, edges[rows.stop] - edges[rows.start])
                found += checksums_of(data, edges[rows.start : rows.stop + 1])
                if self._check_finite:
                    self._scan(data, numbers[rows.start : rows.stop])
            self._checksums[numbers] = found

        on_threads(work, list(self._in_batches(pieces, TASK_BYTES)))

    def _scan(self, data: memoryview, numbers: Ints) -> None:
        """Flag those blocks in host memory that are not finite. They have one dtype, and lie end to end in `data`."""
        pattern = finite.KINDS[self._kinds[self._blocks.pieces[numbers[0]]]]
        if pattern and pattern.is_in(data):
            spans = itertools.pairwise(edges_of(self._blocks.sizes[numbers]).tolist())
            self._is_not_finite[numbers] = [pattern.is_in(data[start:end]) for start, end in spans]

    def _in_batches(self, pieces: Ints, limit: int) -> Iterator[tuple[Ints, list[tuple[int, int, range]]]]:
        """Yield the numbers of about `limit` bytes of blocks at a time, and the spans that they make up.

        A span is a piece, the byte of it that the span starts at, and which of those blocks it has.
        """
        blocks = self._blocks
        wanted = blocks.within(pieces)
        if not len(wanted):
            return
        for numbers in np.split(wanted, _changes(edges_of(blocks.sizes[wanted])[:-1] // limit)):
            firsts = [0, *_changes(blocks.pieces[numbers])]
            rows = map(range, firsts, [*firsts[1:], len(numbers)])
            found = blocks.pieces[numbers[firsts]].tolist(), blocks.starts[numbers[firsts]].tolist(), rows
            yield numbers, list(zip(*found, strict=True))


def _changes(numbers: Ints) -> list[int]:
    return (np.flatnonzero(np.diff(numbers)) + 1).tolist()


def _joined(
    spans: list[tuple[int, int, range]], sources: Sources, starts: Ints, edges: list[int]
) -> list[tuple[Tensor, int, range]]:
    joined: list[tuple[Tensor, int, range]] = []
    for piece, start, rows in spans:
        source = sources[piece]
        start += int(starts[piece])
        if joined:
            last_source, last_start, last_rows = joined[-1]
            if last_source is source and start - last_start == edges[rows.start] - edges[last_rows.start]:
                joined[-1] = source, last_start, range(last_rows.start, rows.stop)
                continue
        joined.append((source, start, rows))
    return joined
