"""Reading planned ranges on several threads, and copying the verified bytes into place."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import torch

from ckpt_service.errors import DamageError
from ckpt_service.format import Saved
from ckpt_service.progress import OnProgress, Tally
from ckpt_service.state.restore_plan import Read
from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.storage.stores import in_parallel
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.gpu.kernels import kernels_for
from ckpt_service.transfer.restore.bounce_buffers import BounceBuffers, place_all
from ckpt_service.transfer.restore.checking import landing_device, unsound_on_gpu
from ckpt_service.transfer.restore.plan import Fetch, plan_fetches

# From a file, a read of this much is worth a call of its own.
_OWN_READ_BYTES = 256 << 10
# Less than this is checked on the host sooner than the kernels could be built.
_GPU_CHECK_BYTES = 1 << 20
# What a GPU will check passes through a buffer that is quick to pin, and that stays in the CPU's cache.
_STREAM_BYTES = 8 << 20
# From this much on, there are whole objects enough to keep every thread busy.
_STREAMED_BYTES = 2 << 30


def run_reads(saved: Saved, reads: Sequence[Read], on_progress: OnProgress | None = None) -> None:
    """Make reads that no other rank shares."""
    run_fetches(plan_fetches(saved, reads), on_progress)


def run_fetches(fetches: Sequence[Fetch], on_progress: OnProgress | None = None) -> None:
    """Read, check and place the bytes, and return when all are on their devices. Each thread needs one buffer."""
    devices = devices_of(fetches)
    device = next(iter(devices), None)
    nbytes = [fetch.end - fetch.start for fetch in fetches]
    kernels = None
    if device and sum(nbytes) >= _GPU_CHECK_BYTES:
        kernels = kernels_for(device)
    bounces = BounceBuffers(max(nbytes, default=0), device)
    tally = Tally(sum(nbytes), on_progress)
    unchecked: list[Fetch] = []  # that are to be checked on the GPU

    def jobs(queue: cuda.Queue | None) -> Iterator[Callable[[], None]]:
        streamed: list[Fetch] = []
        for fetch in fetches:
            view = _place_unchecked(fetch, queue)
            landing = landing_device(fetch)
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
        if streamed:
            yield functools.partial(stream, streamed)

    def stream(neighbours: list[Fetch]) -> None:
        is_whole = False
        with suppress(DamageError):
            is_whole = bounces.for_thread(_STREAM_BYTES).stream(neighbours)
        if not is_whole:
            for fetch in neighbours:  # a checked read tries again, or says what is wrong
                bounces.for_thread().read_and_place(fetch)
        tally.add(neighbours[-1].end - neighbours[0].start)

    def check_on_host(fetch: Fetch, view: memoryview | None, landing: torch.device | None) -> None:
        if view and isinstance(fetch.stream, RankStream) and fetch.stream.part.matches(fetch.start, view):
            pass
        elif landing and landing.type == "cpu" and _has_long_reads(fetch):
            for copy in fetch.copies:
                fetch.stream.read_into(copy.start, copy.target.numpy().data)
        else:
            if view:
                synchronize(devices)
            bounces.for_thread().read_and_place(fetch)
        tally.add(fetch.end - fetch.start)

    try:
        with torch.cuda.device(device or -1):
            # Kernels still queued on other streams may be using, or about to initialise, the targets.
            synchronize(devices)
            queue = None
            if devices and cuda.has_driver():
                queue = cuda.Queue(torch.cuda.current_stream())
            in_parallel(operator.call, jobs(queue))
            if kernels and device and (unsound := unsound_on_gpu(unchecked, device, kernels)):
                bounces.close()
                in_parallel(lambda fetch: bounces.for_thread().read_and_place(fetch), unsound)
    finally:
        synchronize(devices)
        bounces.close()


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


def devices_of(fetches: Iterable[Fetch]) -> set[torch.device]:
    """Give the GPUs that they write to."""
    return {copy.target.device for fetch in fetches for copy in fetch.copies if copy.target.is_cuda}


def synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)


def _place_unchecked(fetch: Fetch, queue: cuda.Queue | None) -> memoryview | None:
    """What is in memory already crosses the bus while it is being checked, and is written again if that fails."""
    stored = fetch.stream
    if not isinstance(stored, RankStream):
        return None
    view = stored.unchecked_view(fetch.start, fetch.end - fetch.start)
    if view:
        place_all(fetch, torch.frombuffer(view, dtype=torch.uint8), queue)
    return view
