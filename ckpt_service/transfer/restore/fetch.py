"""Reading planned ranges on several threads, and copying the verified bytes into place."""

import functools
import mmap
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ckpt_service.errors import DamageError
from ckpt_service.progress import OnProgress, Tally
from ckpt_service.state.casts import require_fit
from ckpt_service.state.pieces import bits_of
from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.storage.stores import in_parallel
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.gpu.kernels import kernels_for
from ckpt_service.transfer.restore.checking import landing_device, unsound_on_gpu
from ckpt_service.transfer.restore.plan import Copy, Fetch

# From a file, a read of this much is worth a call of its own.
_OWN_READ_BYTES = 256 << 10
# Less than this is checked on the host sooner than the kernels could be built.
_GPU_CHECK_BYTES = 1 << 20
# What a GPU will check passes through a buffer that is quick to pin, and that stays in the CPU's cache.
_STREAM_BYTES = 8 << 20
# From this much on, there are whole objects enough to keep every thread busy.
_STREAMED_BYTES = 2 << 30


def run_fetches(fetches: Sequence[Fetch], on_progress: OnProgress | None = None) -> None:
    """Read, check and place the bytes, and return when all are on their devices. Each thread needs one buffer."""
    devices = {copy.target.device for fetch in fetches for copy in fetch.copies if copy.target.is_cuda}
    device, nbytes = next(iter(devices), None), [fetch.end - fetch.start for fetch in fetches]
    kernels = kernels_for(device) if device and sum(nbytes) >= _GPU_CHECK_BYTES else None
    lanes, tally = _Lanes(max(nbytes, default=0), device), Tally(sum(nbytes), on_progress)
    unchecked: list[Fetch] = []  # that are to be checked on the GPU

    def jobs(queue: cuda.Queue | None) -> Iterator[Callable[[], None]]:
        streamed: list[Fetch] = []
        for fetch in fetches:
            view, landing = _place_unchecked(fetch, queue), landing_device(fetch)
            if not (kernels and landing == device):
                yield functools.partial(check_on_host, fetch, view, landing)
                continue
            unchecked.append(fetch)
            if view:
                tally.add(len(view))
                continue
            if streamed and not (_follows(streamed[-1], fetch) and sum(nbytes) >= _STREAMED_BYTES):
                yield functools.partial(stream, streamed)
                streamed = []
            streamed.append(fetch)
        yield from [functools.partial(stream, streamed)] * bool(streamed)

    def stream(neighbours: list[Fetch]) -> None:
        is_whole = False
        with suppress(DamageError):
            is_whole = lanes.own(_STREAM_BYTES).stream(neighbours)
        for fetch in () if is_whole else neighbours:  # a checked read tries again, or says what is wrong
            lanes.own().carry(fetch)
        tally.add(neighbours[-1].end - neighbours[0].start)

    def check_on_host(fetch: Fetch, view: memoryview | None, landing: torch.device | None) -> None:
        if view and isinstance(fetch.stream, RankStream) and fetch.stream.part.matches(fetch.start, view):
            pass
        elif landing and landing.type == "cpu" and _has_long_reads(fetch):
            for copy in fetch.copies:
                fetch.stream.read_into(copy.start, copy.target.numpy().data)
        else:
            _synchronize(devices if view else ())
            lanes.own().carry(fetch)
        tally.add(fetch.end - fetch.start)

    try:
        with torch.cuda.device(device or -1):
            # Kernels still queued on other streams may be using, or about to initialise, the targets.
            _synchronize(devices)
            queue = cuda.Queue(torch.cuda.current_stream()) if devices and cuda.has_driver() else None
            in_parallel(operator.call, jobs(queue))
            if kernels and device and (unsound := unsound_on_gpu(unchecked, device, kernels)):
                lanes.close()
                in_parallel(lambda fetch: lanes.own().carry(fetch), unsound)
    finally:
        _synchronize(devices)
        lanes.close()


class _Lane:
    """One thread's way from storage to the targets.

    It pins memory of its own. Torch's allocator would clear the pages one thread at a time, and keep them for good.
    """

    def __init__(self, nbytes: int, device: torch.device | None) -> None:
        self._device, self._queue = device, None
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # far fewer pages to fault in and to pin
        self._bytes = memoryview(memory)
        self._scratch = torch.frombuffer(self._bytes, dtype=torch.uint8)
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

    def carry(self, fetch: Fetch) -> None:
        fetch.stream.read_into(fetch.start, self._bytes[: fetch.end - fetch.start])
        _place_all(fetch, self._scratch, self._queue)
        if self._queue:
            self._queue.stream.synchronize()

    def stream(self, neighbours: list[Fetch]) -> bool:
        """Take fetches of plain bytes from one object to the GPU, unchecked. Returns False if the object is short."""
        stored, queue, scratch = neighbours[0].stream, self._queue, self._scratch.data_ptr()
        assert isinstance(stored, RankStream) and queue
        copies = [(copy.start, copy.end, copy.target.data_ptr()) for fetch in neighbours for copy in fetch.copies]

        def take(low: int, count: int) -> None:
            for start, end, target in copies:
                if (first := max(start, low)) < (last := min(end, low + count)):
                    queue.copy(target + first - start, scratch + first - low, last - first)
            queue.stream.synchronize()

        return stored.read_unchecked(range(neighbours[0].start, neighbours[-1].end), self._bytes, take)


class _Lanes:
    def __init__(self, nbytes: int, device: torch.device | None) -> None:
        self._nbytes, self._device = nbytes, device
        self._lanes: dict[tuple[threading.Thread, int], _Lane] = {}

    def own(self, max_bytes: int | None = None) -> _Lane:
        """Give one of this thread's, which by default has room for any fetch."""
        key = threading.current_thread(), min(self._nbytes, max_bytes or self._nbytes)
        if key not in self._lanes:
            self._lanes[key] = _Lane(key[1], self._device)
        return self._lanes[key]

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()


def _follows(before: Fetch, fetch: Fetch) -> bool:
    """Whether one request could read both."""
    stream = fetch.stream
    assert isinstance(stream, RankStream)
    is_next = before.stream is stream and before.end == fetch.start
    return is_next and stream.part.object_at(before.start) == stream.part.object_at(fetch.start)


def _has_long_reads(fetch: Fetch) -> bool:
    """Whether it pays to read each of its targets straight into place."""
    is_local = isinstance(fetch.stream, RankStream) and fetch.stream.folder.store.is_local
    return len(fetch.copies) == 1 or (is_local and fetch.end - fetch.start >= len(fetch.copies) * _OWN_READ_BYTES)


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)


def _place_unchecked(fetch: Fetch, queue: cuda.Queue | None) -> memoryview | None:
    """What is in memory already crosses the bus while it is being checked, and is written again if that fails."""
    stored = fetch.stream
    view = stored.unchecked_view(fetch.start, fetch.end - fetch.start) if isinstance(stored, RankStream) else None
    if view:
        _place_all(fetch, torch.frombuffer(view, dtype=torch.uint8), queue)
    return view


def _place_all(fetch: Fetch, data: Tensor, queue: cuda.Queue | None = None) -> None:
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
