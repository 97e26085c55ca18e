"""Reading planned ranges on several threads, and copying the verified bytes into place."""

import mmap
import threading
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ckpt_service.progress import OnProgress, Tally
from ckpt_service.state.pieces import bits_of
from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.storage.stores import in_parallel
from ckpt_service.transfer.host import cuda
from ckpt_service.transfer.restore.plan import Copy, Fetch


def run_fetches(fetches: Sequence[Fetch], on_progress: OnProgress | None = None) -> None:
    """Read, check and place the bytes, and return when all are on their devices. Each thread needs one buffer."""
    devices = {copy.target.device for fetch in fetches for copy in fetch.copies if copy.target.is_cuda}
    scratch_bytes = max((fetch.end - fetch.start for fetch in fetches), default=0)
    local, tally = threading.local(), Tally(sum(fetch.end - fetch.start for fetch in fetches), on_progress)
    lanes: list[_Lane] = []

    def run(job: tuple[Fetch, memoryview | None]) -> None:
        fetch, view = job
        if not (view and isinstance(fetch.stream, RankStream) and fetch.stream.part.matches(fetch.start, view)):
            if not hasattr(local, "lane"):
                local.lane = _Lane(scratch_bytes, next(iter(devices), None))
                lanes.append(local.lane)
            if view:
                _synchronize(devices)
            local.lane.carry(fetch)
        tally.add(fetch.end - fetch.start)

    try:
        with torch.cuda.device(next(iter(devices), -1)):
            # Kernels still queued on other streams may be using, or about to initialise, the targets.
            _synchronize(devices)
            stream = torch.cuda.current_stream() if devices and cuda.has_driver() else None
            in_parallel(run, ((fetch, _place_unchecked(fetch, stream)) for fetch in fetches))
    finally:
        _synchronize(devices)
        for lane in lanes:
            lane.close()


class _Lane:
    """One thread's way from storage to the targets.

    It pins memory of its own. Torch's allocator would clear the pages one thread at a time, and keep them for good.
    """

    def __init__(self, nbytes: int, device: torch.device | None) -> None:
        self._device, self._stream = device, None
        self._bytes = memoryview(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE))
        self._scratch = torch.frombuffer(self._bytes, dtype=torch.uint8)
        if device is not None:
            torch.cuda.set_device(device)
            if cuda.has_driver():
                self._stream = torch.cuda.Stream(device)
                self._stream.synchronize()  # gives this thread the device's context
            self._scratch.numpy()[:: mmap.PAGESIZE] = 0
            cuda.pin(self._scratch, device)

    def close(self) -> None:
        if self._device is not None:
            cuda.unpin(self._scratch, self._device)

    def carry(self, fetch: Fetch) -> None:
        fetch.stream.read_into(fetch.start, self._bytes[: fetch.end - fetch.start])
        _place_all(fetch, self._scratch, self._stream)
        if self._stream:
            self._stream.synchronize()


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)


def _place_unchecked(fetch: Fetch, stream: torch.cuda.Stream | None) -> memoryview | None:
    """What is in memory already crosses the bus while it is being checked, and is written again if that fails."""
    stored = fetch.stream
    view = stored.unchecked_view(fetch.start, fetch.end - fetch.start) if isinstance(stored, RankStream) else None
    if view:
        _place_all(fetch, torch.frombuffer(view, dtype=torch.uint8), stream)
    return view


def _place_all(fetch: Fetch, data: Tensor, stream: torch.cuda.Stream | None = None) -> None:
    """Copy a fetch's bytes to their targets. With a `stream` they may only be enqueued, so `data` must stay."""
    for copy in fetch.copies:
        start = copy.start - fetch.start
        if stream and _is_bytes(copy) and copy.target.get_device() == stream.device_index:
            cuda.copy(copy.target.data_ptr(), data.data_ptr() + start, copy.end - copy.start, stream.cuda_stream, True)
        else:
            _place(copy, data[start : copy.end - fetch.start])


def _is_bytes(copy: Copy) -> bool:
    return copy.dtype is copy.target.dtype is torch.uint8 and copy.strides == copy.target.stride() == (1,)


def _place(copy: Copy, data: Tensor) -> None:
    if _is_bytes(copy):
        copy.target.copy_(data)
        return
    if data.storage_offset() % copy.dtype.itemsize:
        data = data.clone()
    source = data.view(copy.dtype).as_strided(copy.target.shape, copy.strides)
    if copy.dtype == copy.target.dtype:
        bits_of(copy.target).copy_(bits_of(source))
    else:
        copy.target.copy_(source)
