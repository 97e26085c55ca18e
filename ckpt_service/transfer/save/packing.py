"""Laying a rank's pieces end to end, and copying them into one buffer after another."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ckpt_service.format.regions import Region, slabs
from ckpt_service.state.pieces import bits_of, bytes_of
from ckpt_service.transfer.host import cuda

# The most that goes through a temporary on the device at once.
SLICE_BYTES = 16 << 20
# Buffers that are enqueued together.
BATCH = 32
# Well below the number of copies after which the driver makes its caller wait for the device.
_QUEUE = 256


class Sink(Protocol):
    """Where a stream goes, buffer by buffer."""

    @property
    def has_buffer(self) -> bool:
        """Whether `take` would return without waiting for an upload."""

    def take(self, number: int) -> Tensor:
        """The bytes that will hold the stream's object `number`."""

    def filled(self, count: int) -> None:
        """The first `count` objects are complete."""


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
        yield (offset, tensor[tuple(slice(at, at + size) for at, size in zip(box.starts, box.sizes, strict=True))])


class Packer:
    """Copies tensors into a sink's buffers, on a thread whose current CUDA streams are `streams`.

    While `paced` says so, the copy engine is yielded after each buffer, since the training's own small copies
    (loss.item()) would queue behind ours. Otherwise training is waiting, and the rest is enqueued at once. Each time
    that this thread wakes it takes the GIL from the training thread, so it waits only once for a batch of buffers.
    """

    def __init__(
        self, sink: Sink, streams: Mapping[torch.device, torch.cuda.Stream], paced: Callable[[], bool]
    ) -> None:
        self._sink, self._streams, self._paced = sink, streams, paced
        self._handles = {device.index: stream.cuda_stream for device, stream in streams.items() if cuda.has_driver()}
        self._buffer: Tensor
        self._crumbs = {at: torch.empty(1, dtype=torch.uint8, device=torch.device("cuda", at)) for at in self._handles}
        self._batch = BATCH if self._handles else 1
        self._number = self._address = self._used = self._left = self._position = self._queued = 0
        self._landing: deque[tuple[int, list[torch.cuda.Event]]] = deque()  # batches that are not yet handed over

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
                self._enqueue(self._address + self._used, tensor.data_ptr() + done, count, handle)
            done += count
            self._used += count
            self._left -= count
            if not self._left:
                self._end_buffer()
        self._position += total

    def wait(self) -> None:
        """Wait until all that was added is in host memory."""
        self._end_batch()
        while self._landing:
            count, events = self._landing.popleft()
            for event in events:
                event.synchronize()
            self._sink.filled(count)
        self._queued = 0

    def synchronize(self) -> None:
        """Wait until nothing more is written to the buffers."""
        for stream in self._streams.values():
            stream.synchronize()

    def _take_buffer(self) -> None:
        if not self._sink.has_buffer:
            self.wait()
        self._buffer, self._used = self._sink.take(self._number), 0
        self._address, self._left = self._buffer.data_ptr(), self._buffer.numel()

    def _end_buffer(self) -> None:
        is_paced = self._paced()
        self._number += 1
        if self._number % self._batch:
            if is_paced:
                self._yield_engine()
        elif is_paced or not self._streams:
            self.wait()
        else:
            self._end_batch()

    def _end_batch(self) -> None:
        events = [stream.record_event(torch.cuda.Event(blocking=True)) for stream in self._streams.values()]
        self._landing.append((self._number, events))

    def _yield_engine(self) -> None:
        """Yield the copy engine by copying a byte the other way. A stream keeps it until it needs another."""
        for at, handle in self._handles.items():
            self._enqueue(self._crumbs[at].data_ptr(), self._address, 1, handle)

    def _enqueue(self, target: int, source: int, nbytes: int, handle: int) -> None:
        self._queued += 1
        cuda.copy(target, source, nbytes, handle, may_block=self._queued > _QUEUE)


def _copy(into: Tensor, tensor: Tensor, start_bytes: int) -> None:
    if tensor.is_contiguous():
        into.copy_(bytes_of(tensor)[start_bytes : start_bytes + len(into)], non_blocking=tensor.is_cuda)
        return
    bits, size = bits_of(tensor), tensor.itemsize
    for at, view in elements(bits, start_bytes // size, len(into) // size):
        target = into[at * size : (at + view.numel()) * size].view(bits.dtype).view(view.shape)
        target.copy_(view, non_blocking=tensor.is_cuda)
