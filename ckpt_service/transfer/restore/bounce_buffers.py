"""The buffers through which a restore's threads take stored bytes to their targets."""

import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

from ckpt_service.state.casts import require_fit
from ckpt_service.state.pieces import bits_of
from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.restore.plan import Copy, Fetch


class BounceBuffer:
    """Host memory that one thread reads into, and copies to the targets from.

    It pins memory of its own. Torch's allocator would clear the pages one thread at a time, and keep them for good.
    """

    def __init__(self, nbytes: int, device: torch.device | None) -> None:
        self._device = device
        self._queue = None
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # far fewer pages to fault in and to pin
        self.buffer = memoryview(memory)
        self._scratch = torch.frombuffer(self.buffer, dtype=torch.uint8)
        if device is not None:
            torch.cuda.set_device(device)
            if cuda.has_driver():
                self._queue = cuda.Queue(torch.cuda.Stream(device))
                self._queue.stream.synchronize()  # gives this thread the device's context
            self._scratch.numpy()[:: mmap.PAGESIZE] = 0
            cuda.pin(self._scratch, device)

    def close(self) -> None:
        if self._device is not None:
            cuda.unpin(self._scratch, self._device)

    def read_and_place(self, fetch: Fetch) -> None:
        fetch.stream.read_into(fetch.start, self.buffer[: fetch.end - fetch.start])
        self.place(fetch)

    def place(self, fetch: Fetch) -> None:
        """Take a fetch from the start of the buffer to its targets."""
        place_all(fetch, self._scratch, self._queue)
        if self._queue:
            self._queue.stream.synchronize()

    def stream(self, neighbours: list[Fetch]) -> bool:
        """Take fetches of plain bytes from one object to the GPU, unchecked. Returns False if the object is short."""
        stored = neighbours[0].stream
        queue = self._queue
        scratch = self._scratch.data_ptr()
        assert isinstance(stored, RankStream) and queue
        copies = [(copy.start, copy.end, copy.target.data_ptr()) for fetch in neighbours for copy in fetch.copies]

        def take(low: int, count: int) -> None:
            for start, end, target in copies:
                first = max(start, low)
                last = min(end, low + count)
                if first < last:
                    queue.copy(target + first - start, scratch + first - low, last - first)
            queue.stream.synchronize()

        return stored.read_unchecked(range(neighbours[0].start, neighbours[-1].end), self.buffer, take)


class BounceBuffers:
    def __init__(self, nbytes: int, device: torch.device | None) -> None:
        self._nbytes = nbytes
        self._device = device
        self._buffers: dict[tuple[threading.Thread, int], BounceBuffer] = {}

    def for_thread(self, max_bytes: int | None = None) -> BounceBuffer:
        """Give one of this thread's, which by default has room for any fetch."""
        nbytes = min(self._nbytes, max_bytes or self._nbytes)
        key = threading.current_thread(), nbytes
        if key not in self._buffers:
            self._buffers[key] = BounceBuffer(nbytes, self._device)
        return self._buffers[key]

    def close(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close()


def place_all(fetch: Fetch, data: Tensor, queue: cuda.Queue | None = None) -> None:
    """Copy a fetch's bytes to their targets. With a `queue` they may only be enqueued, so `data` must stay."""
    for copy in fetch.copies:
        start = copy.start - fetch.start
        if queue and copy.is_bytes and copy.target.get_device() == queue.stream.device_index:
            queue.copy(copy.target.data_ptr(), data.data_ptr() + start, copy.end - copy.start)
        else:
            _place(copy, data[start : copy.end - fetch.start])


def _place(copy: Copy, data: Tensor) -> None:
    if copy.is_bytes:
        copy.target.copy_(data)
        return
    if data.storage_offset() % copy.dtype.itemsize:
        data = data.clone()
    source = data.view(copy.dtype).as_strided(copy.target.shape, copy.strides)
    if copy.dtype == copy.target.dtype:
        bits_of(copy.target).copy_(bits_of(source))
    else:
        require_fit(copy.name, source, copy.target.dtype)
        copy.target.copy_(source)
