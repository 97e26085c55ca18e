"""Fetches that several ranks want: each is read by one of them, and passed round their ring.

The fetches are taken in rounds of at most one for each rank. A rank reads its own, and then takes the others from the
rank before it, while it passes on the last that it has. So each rank talks to two others, however many there are, and
sends and receives the bytes once. Each thread has its own rounds, and its own link.
"""

import itertools
import math
import threading
from collections.abc import Sequence
from concurrent import futures
from contextlib import ExitStack, closing, suppress

from xxhash import xxh3_64_intdigest

from ckpt_service.errors import DamageError
from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.storage.stores import THREADS
from ckpt_service.transfer.gpu.kernels import kernels_for
from ckpt_service.transfer.restore.bounce_buffers import BounceBuffer
from ckpt_service.transfer.restore.checking import landing_device, unsound_on_gpu
from ckpt_service.transfer.restore.fetch import devices_of, run_fetches, synchronize
from ckpt_service.transfer.restore.links import Link
from ckpt_service.transfer.restore.plan import Fetch

# Its fetches in the order in which they come to a rank, each with the hops that it takes to get there.
Round = list[tuple[int, Fetch]]


class Ring:
    """Some fetches, for the rank at `position` of the `size` that all want them."""

    def __init__(self, fetches: Sequence[Fetch], position: int, size: int) -> None:
        self._size = size
        self._rounds = _rounds(fetches, position, size)
        self._devices = devices_of(fetches)
        self._device = next(iter(self._devices), None)
        self._kernels = None
        if self._device:
            self._kernels = kernels_for(self._device)
        self._unchecked: list[Fetch] = []  # that are to be checked on the GPU, where they have landed
        self._has_failed = threading.Event()
        self.threads = min(THREADS, len(self._rounds))

    def run(self, links: Sequence[Link]) -> None:
        """Return when all the bytes are checked and on their devices. It takes a link for each of its `threads`."""
        # Kernels still queued on other streams may be using, or about to initialise, the targets.
        synchronize(self._devices)
        with futures.ThreadPoolExecutor(self.threads, "ckpt-io") as threads:
            work = [
                threads.submit(self._take_part, self._rounds[number :: self.threads], link)
                for number, link in enumerate(links)
            ]
            try:
                for done in futures.as_completed(work):
                    done.result()
            except BaseException:
                self._has_failed.set()
                for link in links:
                    link.end()
                raise
        synchronize(self._devices)
        if self._kernels and self._device:
            run_fetches(unsound_on_gpu(self._unchecked, self._device, self._kernels))

    def _take_part(self, rounds: list[Round], link: Link) -> None:
        turns = [turn for one in rounds for turn in one]
        nbytes = max(fetch.end - fetch.start for _, fetch in turns)
        with ExitStack() as stack:
            # One is filled while the other is sent.
            bounces = [stack.enter_context(closing(BounceBuffer(nbytes, self._device))) for _ in range(2)]
            sender = stack.enter_context(futures.ThreadPoolExecutor(1, "ckpt-pass"))
            sending: dict[BounceBuffer, futures.Future[None]] = {}
            try:
                for bounce, (hops, fetch) in zip(itertools.cycle(bounces), turns):
                    if bounce in sending:
                        sending.pop(bounce).result()
                    if self._has_failed.is_set():
                        return
                    data = bounce.buffer[: fetch.end - fetch.start]
                    received = None
                    if hops:
                        received = link.receive(_label(fetch), data)
                    digest = self._check_or_read(fetch, data, received)
                    if hops < self._size - 1:
                        sending[bounce] = sender.submit(link.send, _label(fetch), digest, data)
                    bounce.place(fetch)
            except BaseException:
                link.end()  # the next rank may have failed too, and would never take what is being sent
                raise

    def _check_or_read(self, fetch: Fetch, into: memoryview, digest: int | None) -> int:
        """Keep what came from the rank before with a `digest`, or else read storage. Returns the digest to pass on."""
        stream = fetch.stream
        if not isinstance(stream, RankStream):  # another format has no checksums, so its reader makes one
            if digest is not None and xxh3_64_intdigest(into) == digest:
                return digest
            stream.read_into(fetch.start, into)
            return xxh3_64_intdigest(into)
        if self._kernels and landing_device(fetch) == self._device:
            if digest is not None or _read_unchecked(stream, fetch, into):
                self._unchecked.append(fetch)
                return 0
        elif digest is not None and stream.accept(fetch.start, into):
            return 0
        stream.read_into(fetch.start, into)
        return 0


def _rounds(fetches: Sequence[Fetch], position: int, size: int) -> list[Round]:
    """Deal the fetches out, alike on all ranks. Rounds are short if there would be too few for the threads."""
    # Those of a round take about as long as each other.
    ordered = sorted(fetches, key=lambda fetch: (fetch.start - fetch.end, fetch.stream.identity, fetch.start))
    length = min(size, math.ceil(len(ordered) / THREADS))
    rounds = []
    for number, first in enumerate(range(0, len(ordered), length)):
        turns = []
        for at, fetch in enumerate(ordered[first : first + length]):
            reader = number + at * size // length
            turns.append(((position - reader) % size, fetch))
        rounds.append(sorted(turns, key=lambda turn: turn[0]))
    return rounds


def _label(fetch: Fetch) -> int:
    return xxh3_64_intdigest(f"{fetch.stream.identity} {fetch.start} {fetch.end}".encode())


def _read_unchecked(stream: RankStream, fetch: Fetch, into: memoryview) -> bool:
    """Returns False if the object is short or missing. A checked read then tries again, or says what is wrong."""
    with suppress(DamageError):
        return stream.read_unchecked(range(fetch.start, fetch.end), into, lambda *_: None)
    return False
