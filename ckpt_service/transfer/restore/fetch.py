"""Reading planned ranges on several threads, and copying the verified bytes into place."""

import mmap
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ckpt_service.errors import DamageError
from ckpt_service.progress import OnProgress, Tally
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


def run_fetches(fetches: Sequence[Fetch], on_progress: OnProgress | None = None) -> None:
    """Read, check and place the bytes, and return when all are on their devices. Each thread needs one buffer."""
    devices = {copy.target.device for fetch in fetches for copy in fetch.copies if copy.target.is_cuda}
    device, nbytes = next(iter(devices), None), [fetch.end - fetch.start for fetch in fetches]
    kernels = kernels_for(device) if device and sum(nbytes) >= _GPU_CHECK_BYTES else None
    lanes, tally = _Lanes(max(nbytes, default=0), device), Tally(sum(nbytes), on_progress)
    unchecked: list[Fetch] = []

    def run(job: tuple[Fetch, memoryview | None]) -> None:
        (fetch, view), stream = job, job[0].stream
        landing = landing_device(fetch)
        if kernels and landing == device and (view or lanes.own().carry_unchecked(fetch)):
            unchecked.append(fetch)
        elif view and isinstance(stream, RankStream) and stream.part.matches(fetch.start, view):
            pass
        elif landing and landing.type == "cpu" and _has_long_reads(fetch):
            for copy in fetch.copies:
                stream.read_into(copy.start, copy.target.numpy().data)
        else:
            _synchronize(devices if view else ())
            lanes.own().carry(fetch)
        tally.add(fetch.end - fetch.start)

    try:
        with torch.cuda.device(device or -1):
            # Kernels still queued on other streams may be using, or about to initialise, the targets.
            _synchronize(devices)
            queue = cuda.Queue(torch.cuda.current_stream()) if devices and cuda.has_driver() else None
            in_parallel(run, ((fetch, _place_unchecked(fetch, queue)) for fetch in fetches))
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
        self._place(fetch)

    def carry_unchecked(self, fetch: Fetch) -> bool:
        """Returns False if it is plain already that the bytes are damaged."""
        assert isinstance(fetch.stream, RankStream)
        try:
            fetch.stream.read_unchecked(fetch.start, self._bytes[: fetch.end - fetch.start])
        except DamageError:
            return False
        self._place(fetch)
        return True

    def _place(self, fetch: Fetch) -> None:
        _place_all(fetch, self._scratch, self._queue)
        if self._queue:
            self._queue.stream.synchronize()


class _Lanes:
    def __init__(self, nbytes: int, device: torch.device | None) -> None:
        self._nbytes, self._device = nbytes, device
        self._by_thread: dict[threading.Thread, _Lane] = {}

    def own(self) -> _Lane:
        if (thread := threading.current_thread()) not in self._by_thread:
            self._by_thread[thread] = _Lane(self._nbytes, self._device)
        return self._by_thread[thread]

    def close(self) -> None:
        while self._by_thread:
            self._by_thread.popitem()[1].close()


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
        copy.target.copy_(source)
