"""Copying a rank's stream into one buffer after another, and hashing the very bytes that were copied."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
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
# Well below the number of calls after which the driver makes its caller wait for the device.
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
        """The bytes whose start will hold an object."""

    def filled(self, numbers: list[int]) -> None:
        """These objects are complete."""


class _Run(NamedTuple):
    source: Tensor | int  # or the address of a direct piece
    start: int  # in the source
    offset: int  # in the object
    nbytes: int


class _Stage:
    """Gathers objects on one GPU, and hashes them there. Each goes to the start of `memory`, or has a spare place."""

    def __init__(
        self, kernels: Kernels, queue: Queue, boundary: Boundary, route: Route, places: list[tuple[Tensor, int]]
    ) -> None:
        self._kernels, self._queue, self.places, device = kernels, queue, places, places[0][0].device
        self._addresses = [memory.data_ptr() + offset for memory, offset in places]
        in_pieces, in_objects = route.tables_on(device)
        self._sources, self._targets = (
            Placed(in_pieces, boundary.addresses),
            Placed(in_objects, np.array(self._addresses)),
        )
        self._found = torch.empty(len(in_pieces), dtype=torch.int64, device=device)
        self._hashed: list[range] = []

    def gather(self, segment: Segment) -> None:
        """Enqueue the copy of a segment's direct pieces, and the hashing of all of it."""
        if segment.direct:
            self._kernels.copy(self._queue, self._sources, self._targets, segment.blocks)
        self._kernels.hash(self._queue, self._targets, self._found, segment.blocks)
        self._hashed.append(segment.blocks)

    def pause(self, segment: Segment) -> None:
        """Enqueue a kernel that changes nothing, so that the copy engine is free for a moment."""
        self._kernels.hash(self._queue, self._targets, self._found, segment.blocks[-1:])

    def send(self, number: int, segment: Segment, buffer: int) -> None:
        self._queue.copy(buffer + segment.low, self._addresses[number] + segment.low, segment.high - segment.low)

    def collect(self, into: np.ndarray) -> None:
        found = as_hashes(self._found.cpu()) if self._hashed else into
        while self._hashed:
            blocks = self._hashed.pop()
            into[blocks.start : blocks.stop] = found[blocks.start : blocks.stop]


class Packer:
    """Fills a sink's buffers, on a thread whose current CUDA streams are those of `lanes`.

    A kernel runs between one buffer's copy and the next, so the training's own small copies (loss.item()) get the copy
    engine in between. While `paced` says so, it keeps two batches of buffers enqueued. Otherwise training is waiting,
    and the rest is enqueued at once. Each time that this thread wakes it takes the GIL from the training thread, so it
    does not wait for single buffers. `spared` has the offsets in `spare` of the objects that may be gathered there.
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
        self._spare_device = None if spare is None else spare.device
        for device, lane in lanes.items():
            if part.object_count and lane.stage is not None and (kernels := kernels_for(device)):
                places = [(lane.stage, 0)] * part.object_count
                for number, offset in spared.items() if spare is not None and device == spare.device else ():
                    places[number] = spare, offset  # type: ignore[assignment]
                self._stages[device] = _Stage(kernels, self._queues[device], boundary, route, places)
        self._gathered: set[int] = set()
        self._freed: list[int] = []
        self._batch: list[int] = []
        self._landing: deque[tuple[list[int], list[torch.cuda.Event]]] = deque()
        self._unhashed: dict[int, list[tuple[int, memoryview]]] = {}  # by object: offsets, and the bytes there

    def set_aside(self, number: int) -> None:
        """Enqueue the copy of what an object has on the GPU to its spare place, from where `add` will take it."""
        for segment in self._route.segments[number]:
            if segment.device == self._spare_device:
                self._gather(number, segment)
        self._gathered.add(number)

    def add(self, number: int) -> None:
        """Enqueue the copy of one object."""
        if not self._sink.has_buffer:
            self.wait()
        buffer = self._sink.take(number)
        for segment in self._route.segments[number]:
            if stage := self._stages.get(segment.device):
                if number in self._gathered and segment.device == self._spare_device:
                    self._on_device(segment.device, stage.pause, segment)
                else:
                    self._gather(number, segment)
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

    def _gather(self, number: int, segment: Segment) -> None:
        stage = self._stages[segment.device]
        if len(segment.direct) < len(segment.pieces):
            memory, origin = stage.places[number]
            for source, start, offset, count in self._runs(number, segment):
                if isinstance(source, Tensor):
                    copy_span(memory[origin + offset : origin + offset + count], source, start)
        if self._is_there(segment):
            self._on_device(segment.device, stage.gather, segment)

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

    @staticmethod
    def _on_device(device: torch.device, launch: Callable[[Segment], None], segment: Segment) -> None:
        with torch.cuda.device(device.index):
            launch(segment)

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
