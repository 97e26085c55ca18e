"""Copying a rank's stream into one buffer after another, and hashing the very bytes that were copied."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ckpt_service.format.blocks import coarser
from ckpt_service.format.part import Part
from ckpt_service.format.regions import Ints
from ckpt_service.transfer.host import cuda
from ckpt_service.transfer.host.pool import Lane
from ckpt_service.transfer.save.hashing import TASK_BYTES, Kernel, as_hashes, kernel_for, on_threads, table_on
from ckpt_service.transfer.save.spans import copy_span

# Buffers that are enqueued together.
BATCH = 32
# Well below the number of copies after which the driver makes its caller wait for the device.
_QUEUE = 256


class Sink(Protocol):
    """Where a stream goes, object by object."""

    @property
    def wanted(self) -> list[int]:
        """The numbers of the objects that it does not have yet."""

    @property
    def has_buffer(self) -> bool:
        """Whether `take` would return without waiting for an upload."""

    def take(self, number: int) -> Tensor:
        """The bytes that will hold an object."""

    def filled(self, numbers: list[int]) -> None:
        """These objects are complete."""


class _Run(NamedTuple):
    source: Tensor
    start: int  # in the source
    offset: int  # in the stream
    nbytes: int


class _Stage:
    """Hashes what passes through one GPU's stage."""

    def __init__(self, kernel: Kernel, memory: Tensor, stream: torch.cuda.Stream, part: Part) -> None:
        self.memory, self.address, self.handle = memory, memory.data_ptr(), stream.cuda_stream
        self._kernel, starts = kernel, part.blocks[:-1]
        in_object = starts - part.objects[part.objects.searchsorted(starts, "right") - 1]
        self._table = table_on(memory.device, self.address + in_object, np.diff(part.blocks))
        self._found = torch.empty(len(starts), dtype=torch.int64, device=memory.device)
        self._hashed: list[slice] = []

    def hash(self, blocks: slice) -> None:
        with torch.cuda.device(self.memory.device):
            self._kernel(self._table, self._found, blocks.start, blocks.stop - blocks.start)
        self._hashed.append(blocks)

    def collect(self, into: np.ndarray) -> None:
        found = as_hashes(self._found.cpu()) if self._hashed else into
        while self._hashed:
            blocks = self._hashed.pop()
            into[blocks] = found[blocks]


class Packer:
    """Fills a sink's buffers, on a thread whose current CUDA streams are those of `lanes`.

    The stream's piece `i` starts at byte `starts[i]` of `sources[i]`. A kernel runs between one buffer's copy and the
    next, so the training's own small copies (loss.item()) get the copy engine in between. While `paced` says so, it
    waits after each batch of buffers. Otherwise training is waiting, and the rest is enqueued at once. Each time that
    this thread wakes it takes the GIL from the training thread, so it does not wait for single buffers.
    """

    def __init__(
        self,
        part: Part,
        sources: list[Tensor],
        starts: Ints,
        sink: Sink,
        lanes: Mapping[torch.device, Lane],
        paced: Callable[[], bool],
    ) -> None:
        self._part, self.sources, self._starts = part, sources, starts.tolist()
        self._sink, self._lanes, self._paced = sink, lanes, paced
        self._edges = [*part.offsets.tolist(), part.stream_bytes]
        self._found = part.checksums.copy()
        self._stages = {
            device: _Stage(kernel, lane.stage, lane.stream, part)
            for device, lane in lanes.items()
            if lane.stage is not None and (kernel := kernel_for(device))
        }
        self._queued = 0
        self._batch: list[int] = []
        self._landing: deque[tuple[list[int], list[torch.cuda.Event]]] = deque()
        self._unhashed: dict[int, list[tuple[int, memoryview]]] = {}  # by object: offsets, and the bytes there

    def pieces_in(self, number: int) -> range:
        start, end = self._part.span_of(number)
        return range(bisect.bisect_right(self._edges, start) - 1, bisect.bisect_left(self._edges, end))

    def add(self, number: int) -> None:
        """Enqueue the copy of one object."""
        if not self._sink.has_buffer:
            self.wait()
        buffer, origin = self._sink.take(number), self._part.span_of(number)[0]
        for device, group in itertools.groupby(self._runs(number), lambda run: run.source.device):
            runs = list(group)
            low, high = runs[0].offset - origin, runs[-1].offset + runs[-1].nbytes - origin
            if stage := self._stages.get(device):
                self._gather(runs, origin, stage)
                stage.hash(self._part.blocks_in(origin + low, origin + high))
                self._enqueue(buffer.data_ptr() + low, stage.address + low, high - low, stage.handle)
            else:
                for source, start, offset, count in runs:
                    copy_span(buffer[offset - origin : offset - origin + count], source, start, source.is_cuda)
                self._unhashed.setdefault(number, []).append((origin + low, buffer.numpy().data[low:high]))
        self._batch.append(number)
        is_paced = self._paced()
        if not self._stages or (is_paced and len(self._batch) >= BATCH):
            self.wait()
        elif len(self._batch) >= BATCH:
            self._end_batch()

    def wait(self) -> None:
        """Wait until all that was added is in host memory."""
        self._end_batch()
        while self._landing:
            numbers, events = self._landing.popleft()
            for event in events:
                event.synchronize()
            self._hash_on_host([span for number in numbers for span in self._unhashed.pop(number, ())])
            self._sink.filled(numbers)
        self._queued = 0

    def spoiled(self) -> list[int]:
        """Wait as above, and list the pieces whose copies do not match the part's checksums."""
        self.wait()
        for stage in self._stages.values():
            stage.collect(self._found)
        starts = self._part.blocks[:-1][self._found != self._part.checksums]
        return np.unique(self._part.offsets.searchsorted(starts, "right") - 1).tolist()

    def _runs(self, number: int) -> list[_Run]:
        """Cut an object into runs of bytes. Neighbours in one clone make one run."""
        (low, high), edges, runs = self._part.span_of(number), self._edges, list[_Run]()
        for at in self.pieces_in(number):
            offset, source = max(low, edges[at]), self.sources[at]
            start, count = self._starts[at] + offset - edges[at], min(high, edges[at + 1]) - offset
            if runs and runs[-1].source is source and runs[-1].start + runs[-1].nbytes == start:
                runs[-1] = runs[-1]._replace(nbytes=runs[-1].nbytes + count)
            elif count:
                runs.append(_Run(source, start, offset, count))
        return runs

    def _gather(self, runs: list[_Run], origin: int, stage: _Stage) -> None:
        for source, start, offset, count in runs:
            if source.is_contiguous():
                self._enqueue(stage.address + offset - origin, source.data_ptr() + start, count, stage.handle)
            else:
                copy_span(stage.memory[offset - origin : offset - origin + count], source, start)

    def _hash_on_host(self, spans: list[tuple[int, memoryview]]) -> None:
        def tasks() -> Iterator[tuple[int, memoryview]]:
            for offset, data in spans:
                for low, high in itertools.pairwise(coarser(part.blocks.data, TASK_BYTES, offset, offset + len(data))):
                    yield low, data[low - offset : high - offset]

        def work(task: tuple[int, memoryview]) -> None:
            self._found[part.blocks_in(task[0], task[0] + len(task[1]))] = part.hash(*task)

        part = self._part
        on_threads(work, list(tasks()))

    def _end_batch(self) -> None:
        events = [lane.stream.record_event(torch.cuda.Event(blocking=True)) for lane in self._lanes.values()]
        self._landing.append((self._batch, events))
        self._batch = []

    def _enqueue(self, target: int, source: int, nbytes: int, handle: int) -> None:
        self._queued += 1
        cuda.copy(target, source, nbytes, handle, may_block=self._queued > _QUEUE)
