"""Laying a rank's pieces end to end, and copying them into buffers one paced slice at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ckpt_service.format.regions import Region, slabs
from ckpt_service.state.pieces import bits_of, bytes_of
from ckpt_service.transfer import dma

# With more than this in flight, the training's own small copies (loss.item()) queue behind ours.
SLICE_BYTES = 16 << 20


class Sink(Protocol):
    """Where a stream goes, buffer by buffer."""

    @property
    def has_buffer(self) -> bool:
        """Whether `take` would return without waiting for an upload."""

    def take(self, number: int) -> Tensor:
        """The bytes that will hold the stream's object `number`."""

    def filled(self, number: int) -> None:
        """Called in order."""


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
        self._number = self._size = self._used = self._position = self._in_flight = 0
        self._landing: deque[tuple[int, list[torch.cuda.Event]]] = deque()  # full buffers, not yet handed over

    def add(self, tensor: Tensor, offset: int) -> None:
        """Enqueue the copy of `tensor` to `offset`, which is at or just after the end of the last."""
        if gap := offset - self._position:
            self._room()[self._used : self._used + gap].zero_()
            self._advance(gap)
        done, total, is_dense = 0, tensor.nbytes, tensor.is_contiguous()
        stream = self._streams[tensor.device] if is_dense and tensor.is_cuda and dma.is_available() else None
        while done < total:
            paced = self._paced()
            if self._in_flight >= SLICE_BYTES:
                self._in_flight = 0
                if paced:
                    self._synchronize()
            buffer = self._room()
            # A strided copy goes through a temporary on the device, so it is never large.
            count = min(total - done, self._size - self._used, total if is_dense and not paced else SLICE_BYTES)
            if stream is not None:
                dma.copy(buffer.data_ptr() + self._used, tensor.data_ptr() + done, count, stream)
            else:
                _copy(buffer[self._used : self._used + count], tensor, done)
            done += count
            self._in_flight += count
            self._advance(count)

    def wait(self) -> None:
        """Wait until all that was added is in host memory."""
        self._hand_over(wait=True)
        self._synchronize()

    def abandon(self) -> None:
        """Afterwards nothing more is written to the buffers."""
        self._synchronize()

    def _synchronize(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def _room(self) -> Tensor:
        if self._buffer is None:
            self._hand_over(wait=not self._sink.has_buffer)
            self._buffer, self._used = self._sink.take(self._number), 0
            self._size = self._buffer.numel()
        return self._buffer

    def _advance(self, nbytes: int) -> None:
        self._used += nbytes
        self._position += nbytes
        if self._used == self._size:
            self._landing.append((self._number, [stream.record_event() for stream in self._streams.values()]))
            self._buffer, self._number = None, self._number + 1

    def _hand_over(self, wait: bool) -> None:
        while self._landing and (wait or all(event.query() for event in self._landing[0][1])):
            number, events = self._landing.popleft()
            for event in events if wait else ():
                event.synchronize()
            self._sink.filled(number)


def _copy(into: Tensor, tensor: Tensor, start_bytes: int) -> None:
    if tensor.is_contiguous():
        into.copy_(bytes_of(tensor)[start_bytes : start_bytes + len(into)], non_blocking=tensor.is_cuda)
        return
    bits, size = bits_of(tensor), tensor.itemsize
    for at, view in elements(bits, start_bytes // size, len(into) // size):
        target = into[at * size : (at + view.numel()) * size].view(bits.dtype).view(view.shape)
        target.copy_(view, non_blocking=tensor.is_cuda)
