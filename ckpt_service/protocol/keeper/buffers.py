"""What a keeper's buffers hold. One may be uploading, replicating and part of a snapshot at once."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt_service.errors import BudgetError, MissingError, ServiceError
from ckpt_service.format import MANIFEST, Manifest, Position
from ckpt_service.format.envelope import seal, unseal
from ckpt_service.format.index import INDEX
from ckpt_service.format.part import RankPart
from ckpt_service.memory.arena import Arena
from ckpt_service.memory.ledger import MAX_LEDGER_BYTES

# Followers may hold this many snapshots at a keeper, or more if that takes no more than so many buffers.
LEASED_SNAPSHOTS = 2
LEASED_BUFFERS = 16
_LEDGER = "a keeper's list of its snapshots"


class Buffers:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._users: Counter[int] = Counter()

    @property
    def free(self) -> int:
        return self.arena.buffers - len(self._users)

    def take(self, count: int, *, for_trainer: bool = True) -> list[int]:
        """Up to `count` free ones. The trainer pins those it is given, so it always gets the lowest."""
        numbers = range(self.arena.buffers)
        if not for_trainer:
            numbers = numbers[::-1]
        free = (number for number in numbers if number not in self._users)
        taken = list(itertools.islice(free, max(count, 0)))
        self._users.update(taken)
        return taken

    def share(self, buffers: Iterable[int]) -> None:
        self._users.update(buffers)

    def release(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            self._users[buffer] -= 1
            if not self._users[buffer]:
                del self._users[buffer]

    def give_back_free(self) -> None:
        """Return the free buffers' memory to the host, once no trainer will write again."""
        for number in range(self.arena.buffers):
            if number not in self._users:
                self.arena.discard(number)


class CacheInventory(NamedTuple):
    run_id: str | None
    node: str
    shards: list[tuple[Position, int]]
    manifests: list[Manifest]


@dataclass
class CachedShard:
    """One rank's data objects, by number. It is whole once it has its part."""

    buffers: dict[int, int] = field(default_factory=dict)
    contents: dict[int, int] = field(default_factory=dict)  # the same buffers, by `RankPart.content_of`
    part: bytes | None = None


class SnapshotCache:
    """Holds its own rank's shards, replicas of other ranks', and perhaps their metadata."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.run_id: str | None = None
        self.keeps_ledger = False
        self._shards: dict[tuple[Position, int], CachedShard] = {}
        self._metadata: dict[Position, tuple[Manifest, bytes]] = {}
        self._current: Position | None = None
        self._leases: set[tuple[str, Position]] = set()  # each with its follower
        self._spared: set[Position] = set()  # that only a lease keeps

    @property
    def is_empty(self) -> bool:
        return not self._shards

    def inventory(self, node: str) -> CacheInventory:
        whole = [key for key, shard in self._shards.items() if shard.part and key[0] not in self._spared]
        manifests = [manifest for at, (manifest, _) in self._metadata.items() if at not in self._spared]
        return CacheInventory(self.run_id, node, whole, manifests)

    def advance(self, position: Position, keep: Position | None) -> None:
        """The snapshot at `position` is being taken, so of the older ones only `keep` can be of use."""
        if self._current is None or position > self._current:
            self._current = position
            self.drop(position, keep)

    def drop(self, before: Position | None = None, keep: Position | None = None) -> None:
        held = {position for position, _ in self._shards} | self._metadata.keys()
        self._spared |= {position for position in held if position != keep and (before is None or position < before)}
        self._drop_spared()

    def lease(self, follower: str, position: Position) -> bool:
        """Keep a snapshot for a follower, if it is here, and the host has room for another in its place."""
        wanted = {position, *(at for _, at in self._leases)}
        own = self._buffers_of({position})
        leased = self._buffers_of(wanted)
        if not any(at == position and shard.part for (at, _), shard in self._shards.items()):
            return False
        if len(wanted) > 1 and len(leased) > max(LEASED_SNAPSHOTS * len(own), LEASED_BUFFERS):
            return False
        if not self._buffers.arena.has_room_for(len(leased)):
            return False
        self._leases.add((follower, position))
        return True

    def end_lease(self, follower: str, position: Position) -> None:
        self._leases.discard((follower, position))
        self._drop_spared()

    def _buffers_of(self, positions: set[Position]) -> set[int]:
        shards = [shard for (at, _), shard in self._shards.items() if at in positions]
        return {buffer for shard in shards for buffer in shard.buffers.values()}

    def _drop_spared(self) -> None:
        going = self._spared - {position for _, position in self._leases}
        for key in [key for key in self._shards if key[0] in going]:
            self._buffers.release(self._shards.pop(key).buffers.values())
        self._metadata = {position: item for position, item in self._metadata.items() if position not in going}
        self._spared -= going
        if going:
            self._write_ledger()

    def check_room(self, part: RankPart, replica_sizes: list[int]) -> None:
        """Raise unless there are buffers for the last snapshot, the next, and a shard that an upload holds on to."""
        arena = self._buffers.arena
        held = sum(len(shard.buffers) for (at, _), shard in self._shards.items() if at != self._current)

        def at_most(nbytes: int) -> int:
            """An object ends before a block that does not fit, and one may end early, before the unchanged pieces."""
            return -(-nbytes // (arena.buffer_bytes - part.block_bytes)) + 1

        def needed(own: int) -> int:
            replicas = sum(map(at_most, replica_sizes))
            return max(held, own + replicas) + 2 * own + replicas

        if self._spared and needed(part.object_count) > arena.buffers:
            self._leases.clear()  # training comes first
            self._drop_spared()
            return self.check_room(part, replica_sizes)
        if needed(part.object_count) > arena.buffers:
            enough = needed(at_most(part.stream_bytes)) * arena.buffer_bytes
            raise BudgetError(
                f"snapshots need Staging(host_bytes={enough}) or more, and it is "
                f"{arena.buffers * arena.buffer_bytes}: three of this rank's shards, and two of each replica it holds"
            )

    def filling(self, position: Position, rank: int) -> CachedShard:
        if position != self._current:
            raise ServiceError("a newer snapshot has begun")
        return self._shards.setdefault((position, rank), CachedShard())

    def hold(self, shard: CachedShard, number: int, content: int, buffer: int) -> None:
        shard.buffers[number] = buffer
        shard.contents[content] = buffer
        self._buffers.share([buffer])

    def complete(self, position: Position, rank: int, part: bytes) -> None:
        self.filling(position, rank).part = part
        self._write_ledger()

    def find(self, position: Position | None, content: int) -> int | None:
        """Find the buffer in which a complete snapshot has an object with this content."""
        shards = (shard for (at, _), shard in self._shards.items() if at == position and shard.part)
        return next((shard.contents[content] for shard in shards if content in shard.contents), None)

    def shard(self, position: Position, rank: int) -> CachedShard:
        shard = self._shards.get((position, rank))
        if shard is None or shard.part is None:
            raise MissingError(f"the shard of rank {rank} is no longer in memory")
        return shard

    def keep_metadata(self, manifest: Manifest, index: bytes) -> None:
        self._metadata[manifest.position] = manifest, index
        self._write_ledger()

    def metadata(self, position: Position, name: str) -> bytes:
        if position not in self._metadata:
            raise MissingError(f"the snapshot's {name} is no longer in memory")
        manifest, index = self._metadata[position]
        return {MANIFEST: manifest.encode(), INDEX: index}[name]

    def inherit(self) -> None:
        """Take what the arena's ledger lists, and keep that from now on."""
        self.keeps_ledger = True
        if not (text := self._buffers.arena.ledger.read()):
            return
        self.run_id, shards, metadata = unseal(text, _LEDGER)
        for position, rank, buffers, part in shards:
            shard = CachedShard(dict(buffers), part=part)
            self._shards[Position(*position), rank] = shard
            self._buffers.share(shard.buffers.values())
        for sealed, index in metadata:
            manifest = Manifest.decode(sealed, _LEDGER)
            self._metadata[manifest.position] = manifest, index

    def _write_ledger(self) -> None:
        if not self.keeps_ledger:
            return
        shards = [(*key, list(shard.buffers.items()), shard.part) for key, shard in self._shards.items() if shard.part]
        metadata = [(manifest.encode(), index) for manifest, index in self._metadata.values()]
        text = b""
        if shards:
            text = seal((self.run_id, shards, metadata), _LEDGER, MAX_LEDGER_BYTES)
        self._buffers.arena.ledger.write(text)
