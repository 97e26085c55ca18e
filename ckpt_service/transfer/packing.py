"""Laying a rank's pieces end to end, and copying them into one buffer after another."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ckpt_service.format.regions import Region, slabs
from ckpt_service.state.pieces import bits_of, bytes_of
from ckpt_service.transfer import dma

# The most that goes through a temporary on the device at once.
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
    """Runs on a thread whose current CUDA streams are `streams`.

    While `paced` says so, one buffer is in flight at a time, since the training's own small copies (loss.item())
    queue behind ours. Otherwise training is waiting, and the rest is enqueued at once. All that this does for a
    tensor or a buffer takes the GIL from the training thread.
    """

    def __init__(
        self, sink: Sink, streams: Mapping[torch.device, torch.cuda.Stream], paced: Callable[[], bool]
    ) -> None:
        self._sink, self._streams, self._paced = sink, streams, paced
        self._handles = {device.index: stream.cuda_stream for device, stream in streams.items() if dma.is_available()}
        self._buffer: Tensor
        self._is_paced = True
        self._number = self._address = self._used = self._left = self._position = 0
        self._landing: deque[tuple[int, list[torch.cuda.Event]]] = deque()  # full buffers, not yet handed over

    def add(self, tensor: Tensor, offset: int) -> None:
        """Enqueue the copy of `tensor` to `offset`, which is at or just after the end of the last."""
        if offset > self._position:
            self.add(torch.zeros(offset - self._position, dtype=torch.uint8, device="cpu"), self._position)
        done, total, is_dense = 0, tensor.nbytes, tensor.is_contiguous()
        handle = self._handles.get(tensor.get_device()) if is_dense else None
        while done < total:
            if not self._left:
                self._take_buffer()
            count = min(total - done, self._left, total if is_dense else SLICE_BYTES)
            if handle is None:
                _copy(self._buffer[self._used : self._used + count], tensor, done)
            else:
                dma.copy(self._address + self._used, tensor.data_ptr() + done, count, handle, not self._is_paced)
            done += count
            self._used += count
            self._left -= count
            if not self._left:
                self._end_buffer()
        self._position += total

    def wait(self) -> None:
        """Wait until all that was added is in host memory."""
        self._hand_over()
        self.synchronize()

    def synchronize(self) -> None:
        """Afterwards nothing more is written to the buffers."""
        for stream in self._streams.values():
            stream.synchronize()

    def _take_buffer(self) -> None:
        if not self._sink.has_buffer:
            self._hand_over()
        self._buffer, self._used = self._sink.take(self._number), 0
        self._address, self._left = self._buffer.data_ptr(), self._buffer.numel()

    def _end_buffer(self) -> None:
        self._is_paced = self._paced()
        if self._is_paced or not self._streams:
            self.wait()
            self._sink.filled(self._number)
        else:
            self._landing.append((self._number, [stream.record_event() for stream in self._streams.values()]))
        self._number += 1

    def _hand_over(self) -> None:
        while self._landing:
            number, events = self._landing.popleft()
            for event in events:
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
