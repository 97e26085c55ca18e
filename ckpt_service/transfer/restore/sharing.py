"""Replicas share the reading of a checkpoint, as they share its writing.

At a barrier each rank lists the stored ranges that it is about to read, and the coordinator seats the ranks that want
the same ones in a ring. So it goes by the bytes, whatever the layout and the format, and needs no collective.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from xxhash import xxh3_64_intdigest

from ckpt_service.format import Saved
from ckpt_service.format.envelope import pack
from ckpt_service.protocol.messages.restoring import Seat, Wants
from ckpt_service.state.restore_plan import Read
from ckpt_service.transfer.restore.fetch import run_fetches
from ckpt_service.transfer.restore.links import LinkName, Links, Listener
from ckpt_service.transfer.restore.plan import Copies, fetches_for, plan_copies, stored_bytes
from ckpt_service.transfer.restore.ring import Ring

# Less than this is read sooner than the ranks could link up.
MIN_SHARED_BYTES = 1 << 20


class ReadBatch:
    """Reads that are made together. Building it raises if the checkpoint lacks any of their bytes.

    Replicas share them only with their own batch of the same `label`, since they must all be at it at one time.
    """

    def __init__(self, saved: Saved, reads: Sequence[Read], label: str) -> None:
        self._label = label
        self._copies = plan_copies(saved, reads)
        self._may_be_replicas = [read.shard.replicas != 1 for read in reads]
        self._keys: dict[int, list[int]] = {}  # the reads that each stands for
        self._shared: set[int] = set()
        self._rings: list[tuple[Ring, list[LinkName]]] = []

    def offer(self) -> list[int]:
        """Give a number for each read that another rank may make too, unless they are too small to be worth it."""
        offered = [
            at
            for at, copies in enumerate(self._copies)
            if self._may_be_replicas[at] and all(stream.identity for stream in copies)
        ]
        if self._bytes_of(offered) >= MIN_SHARED_BYTES:
            for at in offered:
                self._keys.setdefault(self._key_of(self._copies[at]), []).append(at)
        return list(self._keys)

    def take_seat(self, seat: Seat) -> list[LinkName]:
        """Make a ring of those of a seat's reads that are here, and name the links that it needs."""
        keys = [key for key in np.frombuffer(seat.keys, np.uint64).tolist() if key in self._keys]
        nbytes = self._bytes_of([self._keys[key][0] for key in keys])
        if nbytes < MIN_SHARED_BYTES:
            return []
        reads = [at for key in keys for at in self._keys[key]]
        ring = Ring(fetches_for((self._copies[at] for at in reads), nbytes), seat.position, seat.size)
        names = [(min(keys), thread) for thread in range(ring.threads)]
        self._shared.update(reads)
        self._rings.append((ring, names))
        return names

    def run(self, links: Links) -> None:
        """Make the reads. All ranks go through their rings in one order, so none waits for another in a circle."""
        for ring, names in sorted(self._rings, key=lambda item: item[1]):
            ring.run([links[name] for name in names])
        run_fetches(fetches_for(copies for at, copies in enumerate(self._copies) if at not in self._shared))

    def _bytes_of(self, reads: Sequence[int]) -> int:
        return sum(stored_bytes(self._copies[at]) for at in reads)

    def _key_of(self, copies: Copies) -> int:
        ranges = [(stream.identity, [copy[:2] for copy in its_copies]) for stream, its_copies in copies.items()]
        return xxh3_64_intdigest(pack((self._label, ranges)))


class ReadSharing:
    """One rank's part in sharing reads. It shares nothing unless it has a `host` to listen at."""

    def __init__(self) -> None:
        self.host: str | None = None
        self._listener: Listener | None = None
        self._links: Links = {}

    def wants(self, batches: Sequence[ReadBatch]) -> Wants | None:
        """Say what the coordinator needs to know of the next batches, if there is anything to share."""
        if self.host and (keys := [key for batch in batches for key in batch.offer()]):
            with suppress(OSError):
                self._listener = self._listener or Listener(self.host)
                return Wants(np.array(sorted(keys), np.uint64).tobytes(), self._listener.inlet)
        return None

    @contextmanager
    def seated(self, batches: Sequence[ReadBatch], seats: Sequence[Seat]) -> Iterator[Links]:
        """Link up with the other ranks of these seats, and give the links with which to run the batches."""
        successors = {name: seat.successor for seat in seats for one in batches for name in one.take_seat(seat)}
        links: Links = {}
        if self._listener:
            links = self._listener.link_up(successors)
        self._links = links
        try:
            yield links
        finally:
            self._links = {}
            for link in links.values():
                link.close()

    def stop_waiting(self, *_: object) -> None:
        """Give the other ranks up. Any thread may call it."""
        for link in self._links.values():
            link.end()

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
        self.host = None
        self._listener = None
