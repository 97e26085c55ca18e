"""Copying a rank's stream into one buffer after another, and hashing the very bytes that were copied."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ckpt_service.format.blocks import coarser
from ckpt_service.format.part import RankPart
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.copy_plan import CopyPlan, Segment
from ckpt_service.transfer.save.hashing import TASK_BYTES, on_threads
from ckpt_service.transfer.save.spans import copy_span
from ckpt_service.transfer.save.stage import Stage

# Objects that are enqueued together. A `torch.cuda.synchronize()` of the program's waits for two such batches.
BATCH = 30
# With no stage, the host hashes one batch while the next crosses the bus, and training's own copies wait for both.
_UNSTAGED_BATCH = 3


class Sink(Protocol):
    """Where a stream goes, object by object."""

    @property
    def wanted(self) -> list[int]:
        """The numbers of the objects that it does not have yet."""

    @property
    def has_buffer(self) -> bool:
        """Whether `take` would return without waiting for an upload."""

    def take(self, numbers: Sequence[int]) -> list[Tensor]:
        """Give buffers for the first of these objects, and for as many more as it can with no wait."""

    def filled(self, numbers: Sequence[int]) -> None:
        """These objects are complete."""


class Packer:
    """Fills a sink's buffers, on a thread whose current CUDA streams are the side streams.

    What lies on a GPU with a stage is hashed there, and all else on the host. While `paced` says so, it keeps two
    batches enqueued. Otherwise training is waiting, and the rest is enqueued at once. Each time that this thread wakes
    it takes the GIL from the training thread, so it does not wait for single buffers.
    """

    def __init__(
        self,
        boundary: Boundary,
        plan: CopyPlan,
        part: RankPart,
        sink: Sink,
        stages: Mapping[torch.device, Stage],
        paced: Callable[[], bool],
    ) -> None:
        self._boundary = boundary
        self._plan = plan
        self._part = part
        self._sink = sink
        self._stages = stages
        self._paced = paced
        self._found = part.checksums.copy()
        self._queues = {device: cuda.Queue(cuda.side_stream(device)) for device in boundary.reached}
        if not self._queues:
            self._batch = 1
        elif stages:
            self._batch = BATCH
        else:
            self._batch = _UNSTAGED_BATCH
        is_staged = np.array([device in stages for device in plan.geometry.devices], np.bool_)
        self._unstaged = plan.objects_with(~is_staged[plan.geometry.places])
        self._freed: list[int] = []
        self._landing: deque[tuple[Sequence[int], list[torch.cuda.Event]]] = deque()
        self._unhashed: dict[int, list[tuple[int, memoryview]]] = {}  # by object: offsets, and the bytes there

    def add(self, numbers: Sequence[int]) -> None:
        """Enqueue the copies of some objects, which are in order."""
        while numbers:
            while self._paced() and len(self._landing) > 1:
                self._land()
            if not self._sink.has_buffer:
                self.wait()
            buffers = self._sink.take(numbers[: self._batch])
            self._send(numbers[: len(buffers)], buffers)
            numbers = numbers[len(buffers) :]
            if not self._queues:
                self.wait()

    def wait(self) -> None:
        """Wait until all that was added is in host memory."""
        while self._landing:
            self._land()

    def spoiled(self) -> list[int]:
        """Wait as above, and list the pieces of the description whose copies do not match the part's checksums."""
        self.wait()
        freed = list(self._freed)
        for stage in self._stages.values():
            stage.collect(self._found)
            freed += stage.freed
        blocks = self._plan.blocks[np.flatnonzero(self._found != self._part.checksums)]
        return sorted({*self._plan.geometry.blocks.pieces[blocks].tolist(), *freed})

    def _send(self, numbers: Sequence[int], buffers: list[Tensor]) -> None:
        for stage in self._stages.values():
            stage.send(numbers, list(map(Tensor.data_ptr, buffers)))
        for number, buffer in zip(numbers, buffers, strict=True):
            if number not in self._unstaged:
                continue
            for segment in self._plan.segments[number]:
                if segment.device not in self._stages:
                    self._copy_to_host(number, segment, buffer)
        events = [queue.stream.record_event(torch.cuda.Event(blocking=True)) for queue in self._queues.values()]
        self._landing.append((numbers, events))

    def _copy_to_host(self, number: int, segment: Segment, buffer: Tensor) -> None:
        if freed := self._boundary.freed(segment.direct):
            self._freed += freed
            return
        for source, start, offset, count in self._plan.runs(self._boundary, number, segment):
            if isinstance(source, Tensor):
                copy_span(buffer[offset : offset + count], source, start, source.is_cuda)
            else:
                self._queues[segment.device].copy(buffer.data_ptr() + offset, source + start, count)
        span = self._part.span_of(number)[0] + segment.low, buffer.numpy().data[segment.low : segment.high]
        self._unhashed.setdefault(number, []).append(span)

    def _land(self) -> None:
        numbers, events = self._landing.popleft()
        for event in events:
            event.synchronize()
        if self._unhashed:
            self._hash_on_host([span for number in numbers for span in self._unhashed.pop(number, ())])
        self._sink.filled(numbers)

    def _hash_on_host(self, spans: list[tuple[int, memoryview]]) -> None:
        def tasks() -> Iterator[tuple[int, memoryview]]:
            for offset, data in spans:
                for low, high in itertools.pairwise(coarser(part.blocks.data, TASK_BYTES, offset, offset + len(data))):
                    yield low, data[low - offset : high - offset]

        def work(task: tuple[int, memoryview]) -> None:
            self._found[part.blocks_in(task[0], task[0] + len(task[1]))] = part.hash(*task)

        part = self._part
        on_threads(work, list(tasks()))
