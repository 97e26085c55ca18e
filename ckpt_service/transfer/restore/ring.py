"""Fetches that several ranks want: each is read by one of them, and passed round their ring.

The fetches are taken in rounds of one for each rank. A rank reads its own, and then takes the others from the rank
before it, while it passes on the last that it has. So each rank talks to two others, however many there are, and sends
and receives the bytes once. Each thread has its own rounds, and its own link.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing

import torch
from xxhash import xxh3_64_intdigest

from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.storage.stores import THREADS
from ckpt_service.transfer.restore.fetch import devices_of, synchronize
from ckpt_service.transfer.restore.lanes import Lane
from ckpt_service.transfer.restore.links import Link
from ckpt_service.transfer.restore.plan import Fetch


class Ring:
    """Some fetches, for the rank at `position` of the `size` that all want them."""

    def __init__(self, fetches: Sequence[Fetch], position: int, size: int) -> None:
        self._position = position
        self._size = size
        # All ranks get one order, in which those of a round take about as long as each other.
        ordered = sorted(fetches, key=lambda fetch: (fetch.start - fetch.end, fetch.stream.identity, fetch.start))
        self._rounds = [ordered[first : first + size] for first in range(0, len(ordered), size)]
        self._devices = devices_of(fetches)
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

    def _take_part(self, rounds: list[list[Fetch]], link: Link) -> None:
        largest = rounds[0][0]
        device: torch.device | None = next(iter(self._devices), None)
        with ExitStack() as stack:
            # One is filled while the other is sent.
            lanes = [stack.enter_context(closing(Lane(largest.end - largest.start, device))) for _ in range(2)]
            sender = stack.enter_context(futures.ThreadPoolExecutor(1, "ckpt-pass"))
            sending: dict[Lane, futures.Future[None]] = {}
            for lane, (hops, fetch) in zip(itertools.cycle(lanes), self._in_turn(rounds)):
                if lane in sending:
                    sending.pop(lane).result()
                if self._has_failed.is_set():
                    return
                data = lane.buffer[: fetch.end - fetch.start]
                digest = _receive(fetch, data, link) if hops else None
                if digest is None:
                    digest = _read(fetch, data)
                if hops < self._size - 1:
                    sending[lane] = sender.submit(link.send, _label(fetch), digest, data)
                lane.place(fetch)

    def _in_turn(self, rounds: list[list[Fetch]]) -> Iterator[tuple[int, Fetch]]:
        """Yield each fetch with the hops that it takes to get here, in the order in which they come."""
        for fetches in rounds:
            for hops in range(self._size):
                reader = (self._position - hops) % self._size
                if reader < len(fetches):
                    yield hops, fetches[reader]


def _label(fetch: Fetch) -> int:
    return xxh3_64_intdigest(f"{fetch.stream.identity} {fetch.start} {fetch.end}".encode())


def _read(fetch: Fetch, into: memoryview) -> int:
    """Read from storage, and give the digest to pass on. Our own format needs none, as it has its checksums."""
    fetch.stream.read_into(fetch.start, into)
    return 0 if isinstance(fetch.stream, RankStream) else xxh3_64_intdigest(into)


def _receive(fetch: Fetch, into: memoryview, link: Link) -> int | None:
    """Take a fetch from the rank before, and give its digest. None unless it has come, and is sound."""
    digest = link.receive(_label(fetch), into)
    if digest is None:
        return None
    if isinstance(fetch.stream, RankStream):
        return digest if fetch.stream.accept(fetch.start, into) else None
    return digest if xxh3_64_intdigest(into) == digest else None
