"""Copying a rank's stream into one buffer after another, and hashing the very bytes that were copied."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ckpt_service.format.blocks import coarser
from ckpt_service.format.part import Part
from ckpt_service.transfer.gpu.cuda import Queue
from ckpt_service.transfer.gpu.kernels import Kernels, Placed, as_hashes, kernels_for
from ckpt_service.transfer.host.pool import Lane
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.hashing import TASK_BYTES, on_threads
from ckpt_service.transfer.save.route import Route, Segment
from ckpt_service.transfer.save.spans import copy_span

# Buffers that are enqueued together.
BATCH = 32
# As many as fit in 256 MiB with the tables of their blocks.
STAGE_OBJECTS = 3
# Well below the number of calls after which the driver makes its caller wait for the device.
_QUEUE = 256
ALIGNMENT = 256


def stage_bytes(part: Part) -> int:
    """Give the GPU memory that a part's objects pass through."""
    largest = int(np.diff(part.objects).max(initial=0))
    return (largest + -largest % ALIGNMENT) * min(STAGE_OBJECTS, part.object_count)


class Sink(Protocol):
    """Where a stream goes, object by object."""

    @property
    def wanted(self) -> list[int]:
        """The numbers of the objects that it does not have yet."""

    @property
    def has_buffer(self) -> bool:
        """Whether `take` would return without waiting for an upload."""

    def take(self, number: int) -> Tensor:
        """The bytes whose start will hold an object."""

    def filled(self, numbers: list[int]) -> None:
        """These objects are complete."""


class _Run(NamedTuple):
    source: Tensor | int  # or the address of a direct piece
    start: int  # in the source
    offset: int  # in the object
    nbytes: int


class _Stage:
    """Gathers objects on one GPU, and hashes them there. `places` has the memory for each, and the offset in that."""

    def __init__(
        self, kernels: Kernels, queue: Queue, boundary: Boundary, route: Route, places: list[tuple[Tensor, int]]
    ) -> None:
        self._kernels, self._queue, self.places, self._device = kernels, queue, places, places[0][0].device
        self._addresses = [memory.data_ptr() + offset for memory, offset in places]
        in_pieces, in_objects = route.tables_on(self._device)
        self._sources = Placed(in_pieces, boundary.addresses)
        self._targets = Placed(in_objects, np.array(self._addresses))
        self._found = torch.empty(len(in_pieces) + 1, dtype=torch.int64, device=self._device)
        self._unused = self._found.data_ptr() + 8 * len(in_pieces)
        self._hashed: list[range] = []

    def gather(self, segments: list[Segment]) -> None:
        """Enqueue the copy of the direct pieces of some segments, and the hashing of all their pieces."""
        spans: list[range] = []
        for blocks in sorted((segment.blocks for segment in segments), key=lambda blocks: blocks.start):
            is_next = spans and spans[-1].stop == blocks.start
            spans.append(range(spans.pop().start, blocks.stop) if is_next else blocks)
        with torch.cuda.device(self._device.index):
            for blocks in spans:
                self._kernels.copy(self._queue, self._sources, self._targets, blocks)
                self._kernels.hash(self._queue, self._targets, self._found, blocks)
        self._hashed += spans

    def send(self, number: int, segment: Segment, buffer: int) -> None:
        self._queue.copy(buffer + segment.low, self._addresses[number] + segment.low, segment.high - segment.low)
        # The copy engine serves no other stream until this one turns to another engine.
        self._queue.copy(self._unused, buffer + segment.low, 1)

    def collect(self, into: np.ndarray) -> None:
        found = as_hashes(self._found.cpu()) if self._hashed else into
        while self._hashed:
            blocks = self._hashed.pop()
            into[blocks.start : blocks.stop] = found[blocks.start : blocks.stop]


class Packer:
    """Fills a sink's buffers, on a thread whose current CUDA streams are those of `lanes`.

    Objects are gathered a stage at a time, since each kernel costs training more than its running time. After each
    buffer the training's own small copies (loss.item()) get the copy engine. While `paced` says so, it keeps two
    batches of buffers enqueued. Otherwise training is waiting, and the rest is enqueued at once. Each time that this
    thread wakes it takes the GIL from the training thread, so it does not wait for single buffers.

    `spared` has the offsets in `spare` of the objects that are to be set aside there.
    """

    def __init__(
        self,
        boundary: Boundary,
        route: Route,
        part: Part,
        sink: Sink,
        lanes: Mapping[torch.device, Lane],
        paced: Callable[[], bool],
        spare: Tensor | None,
        spared: Mapping[int, int],
    ) -> None:
        self._boundary, self._route, self._part, self._sink, self._paced = boundary, route, part, sink, paced
        self._found = part.checksums.copy()
        self._queues = {device: Queue(lane.stream, _QUEUE) for device, lane in lanes.items()}
        self._stages: dict[torch.device, _Stage] = {}
        self._spare_device, self._spared = None if spare is None else spare.device, spared
        slot_bytes = stage_bytes(part) // min(STAGE_OBJECTS, part.object_count or 1)
        for device, lane in lanes.items():
            if part.object_count and lane.stage is not None and (kernels := kernels_for(device)):
                places = [(lane.stage, number % STAGE_OBJECTS * slot_bytes) for number in range(part.object_count)]
                if spare is not None and device == spare.device:
                    for number, offset in spared.items():
                        places[number] = spare, offset
                self._stages[device] = _Stage(kernels, self._queues[device], boundary, route, places)
        self._freed: list[int] = []
        self._batch: list[int] = []
        self._landing: deque[tuple[list[int], list[torch.cuda.Event]]] = deque()
        self._unhashed: dict[int, list[tuple[int, memoryview]]] = {}  # by object: offsets, and the bytes there

    def set_aside(self) -> None:
        """Enqueue the copy of what the spared objects have on the GPU to their places, from where `add` takes it."""
        if self._spare_device and self._spared:
            self._gather(self._spare_device, self._spared)

    def add(self, numbers: Iterable[int]) -> None:
        """Enqueue the copies of some objects, which are in order."""
        for _, neighbours in itertools.groupby(numbers, lambda number: number // STAGE_OBJECTS):
            staged = list(neighbours)
            for device in self._stages:
                self._gather(device, [one for one in staged if device != self._spare_device or one not in self._spared])
            for number in staged:
                self._send(number)

    def wait(self) -> None:
        """Wait until all that was added is in host memory."""
        self._end_batch()
        while self._landing:
            self._land()

    def spoiled(self) -> list[int]:
        """Wait as above, and list the pieces of the description whose copies do not match the part's checksums."""
        self.wait()
        for stage in self._stages.values():
            stage.collect(self._found)
        blocks = self._route.blocks[np.flatnonzero(self._found != self._part.checksums)]
        return sorted({*self._route.geometry.blocks.pieces[blocks].tolist(), *self._freed})

    def _gather(self, device: torch.device, numbers: Iterable[int]) -> None:
        stage, segments = self._stages[device], self._route.segments
        wanted = [(number, segment) for number in numbers for segment in segments[number] if segment.device == device]
        for number, segment in wanted:
            memory, origin = stage.places[number]
            for source, start, offset, count in (
                self._runs(number, segment) if len(segment.direct) < len(segment.pieces) else ()
            ):
                if isinstance(source, Tensor):
                    copy_span(memory[origin + offset : origin + offset + count], source, start)
        if wanted:
            stage.gather([segment for _, segment in wanted if self._is_there(segment)])

    def _send(self, number: int) -> None:
        if not self._sink.has_buffer:
            self.wait()
        buffer = self._sink.take(number)
        for segment in self._route.segments[number]:
            if stage := self._stages.get(segment.device):
                stage.send(number, segment, buffer.data_ptr())
            else:
                self._copy_to_host(number, segment, buffer)
        self._batch.append(number)
        is_paced = self._paced()
        if not self._stages:
            self.wait()
        elif len(self._batch) >= BATCH:
            self._end_batch()
            while is_paced and len(self._landing) > 1:
                self._land()

    def _copy_to_host(self, number: int, segment: Segment, buffer: Tensor) -> None:
        for source, start, offset, count in self._runs(number, segment) if self._is_there(segment) else ():
            if isinstance(source, Tensor):
                copy_span(buffer[offset : offset + count], source, start, source.is_cuda)
            else:
                self._queues[segment.device].copy(buffer.data_ptr() + offset, source + start, count)
        span = self._part.span_of(number)[0] + segment.low, buffer.numpy().data[segment.low : segment.high]
        self._unhashed.setdefault(number, []).append(span)

    def _is_there(self, segment: Segment) -> bool:
        self._freed += (freed := self._boundary.freed(segment.direct))
        return not freed

    def _runs(self, number: int, segment: Segment) -> list[_Run]:
        """Cut a segment into runs of bytes. Neighbours in one clone make one run."""
        boundary, edges, origin, runs = self._boundary, self._route.edges, self._part.span_of(number)[0], list[_Run]()
        pieces = self._route.pieces[segment.pieces.start : segment.pieces.stop]
        columns = pieces.tolist(), boundary.addresses[pieces].tolist(), boundary.starts[pieces].tolist()
        for at, piece, address, first in zip(segment.pieces, *columns, strict=True):
            offset, source = max(origin + segment.low, edges[at]), boundary.sources.get(piece, address)
            start, count = first + offset - edges[at], min(origin + segment.high, edges[at + 1]) - offset
            if runs and runs[-1].source is source and runs[-1].start + runs[-1].nbytes == start:
                runs[-1] = runs[-1]._replace(nbytes=runs[-1].nbytes + count)
            elif count:
                runs.append(_Run(source, start, offset - origin, count))
        return runs

    def _land(self) -> None:
        numbers, events = self._landing.popleft()
        for event in events:
            event.synchronize()
        self._hash_on_host([span for number in numbers for span in self._unhashed.pop(number, ())])
        self._sink.filled(numbers)
        for queue in self._queues.values():
            queue.room = _QUEUE - 3 * BATCH * len(self._landing)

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
        events = [queue.stream.record_event(torch.cuda.Event(blocking=True)) for queue in self._queues.values()]
        self._landing.append((self._batch, events))
        self._batch = []
