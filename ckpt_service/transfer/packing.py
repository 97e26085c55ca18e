"""Laying a rank's pieces end to end, and copying them into buffers one paced slice at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ckpt_service.format.regions import Region, slabs
from ckpt_service.state.pieces import bits_of, bytes_of

# With more than this in flight, the training's own small copies (loss.item()) queue behind ours.
SLICE_BYTES = 16 << 20


class Sink(Protocol):
    """Where a stream goes, buffer by buffer."""

    @property
    def has_buffer(self) -> bool:
        """Whether `take` would return without waiting for an upload."""

    def take(self, number: int) -> Tensor:
        """The bytes that will hold the stream's object `number`."""

    def filled(self, number: int) -> None: ...


def lay_out(tensors: Sequence[Tensor]) -> tuple[list[int], int]:
    """Each tensor's offset, aligned to its item size, and the length of the stream."""
    offsets, end = [], 0
    for tensor in tensors:
        offsets.append(end + -end % tensor.itemsize)
        end = offsets[-1] + tensor.nbytes
    return offsets, end


def elements(tensor: Tensor, start: int, count: int) -> Iterator[tuple[int, Tensor]]:
    """Views that make up a range of any tensor in row-major order, each with its place in the range."""
    if tensor.is_contiguous():
        yield 0, tensor.as_strided((count,), (1,), int(tensor.storage_offset()) + start)
        return
    for box, offset, _ in slabs(Region.span(start, count), tuple(tensor.shape)):
        yield (
            offset,
            tensor[tuple(slice(at, at + size) for at, size in zip(box.starts, box.sizes, strict=True))],
        )


class Packer:
    """Runs on a thread whose current CUDA streams are `streams`. `paced` is asked before each slice. Once it
    says no, training is waiting, and the rest is enqueued at once.
    """

    def __init__(
        self, sink: Sink, streams: Mapping[torch.device, torch.cuda.Stream], paced: Callable[[], bool]
    ) -> None:
        self._sink, self._streams, self._paced = sink, streams, paced
        self._buffer: Tensor | None = None
        self._number = self._used = self._position = self._in_flight = 0
        self._landing: deque[tuple[int, list[torch.cuda.Event]]] = deque()  # full buffers, not yet handed over

    def add(self, tensor: Tensor, offset: int) -> None:
        """Enqueue the copy of `tensor` to `offset`, which is at or just after the end of the last."""
        if offset > self._position:
            self._claim(offset - self._position).zero_()
            self._advance(offset - self._position)
        size, done, total = tensor.itemsize, 0, tensor.nbytes
        source = bytes_of(tensor) if tensor.is_contiguous() else None
        while done < total:
            paced = self._paced()
            if self._in_flight >= SLICE_BYTES:
                self._in_flight = 0
                if paced:
                    self.wait()
            # A strided copy goes through a temporary on the device, so it is never large.
            into = self._claim(total - done if source is not None and not paced else min(total - done, SLICE_BYTES))
            if source is not None:
                into.copy_(source[done : done + len(into)], non_blocking=tensor.is_cuda)
            else:
                bits = bits_of(tensor)
                for at, view in elements(bits, done // size, len(into) // size):
                    target = into[at * size : (at + view.numel()) * size].view(bits.dtype).view(view.shape)
                    target.copy_(view, non_blocking=tensor.is_cuda)
            done += len(into)
            self._in_flight += len(into)
            self._advance(len(into))

    def wait(self) -> None:
        """Wait until all that was added is in host memory."""
        for stream in self._streams.values():
            stream.synchronize()

    def finish(self) -> None:
        self._hand_over(wait=True)

    def _claim(self, wanted: int) -> Tensor:
        if self._buffer is None:
            if not self._sink.has_buffer:
                self._hand_over(wait=True)
            self._buffer, self._used = self._sink.take(self._number), 0
        return self._buffer[self._used : self._used + wanted]

    def _advance(self, nbytes: int) -> None:
        self._used += nbytes
        self._position += nbytes
        # Just after a copy was enqueued, so that the bus is busy while the keeper is told.
        self._hand_over(wait=False)
        if self._buffer is not None and self._used == len(self._buffer):
            self._landing.append((self._number, [stream.record_event() for stream in self._streams.values()]))
            self._buffer, self._number = None, self._number + 1

    def _hand_over(self, wait: bool) -> None:
        while self._landing and (wait or all(event.query() for event in self._landing[0][1])):
            number, events = self._landing.popleft()
            for event in events:
                event.synchronize()
            self._sink.filled(number)
