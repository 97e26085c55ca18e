"""The snapshots in one keeper: its own rank's shards, replicas of other ranks', and perhaps their metadata."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt_service.errors import BudgetError, MissingError, ServiceError
from ckpt_service.format.index import INDEX
from ckpt_service.format.manifest import MANIFEST, Manifest, Position
from ckpt_service.protocol.buffers import Buffers


class Inventory(NamedTuple):
    run_id: str | None
    node: str
    shards: list[tuple[Position, int]]
    manifests: list[Manifest]


@dataclass
class Shard:
    """One rank's data objects, by number. It is whole once it has its part."""

    buffers: dict[int, int] = field(default_factory=dict)
    part: bytes | None = None


class Shelf:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._shards: dict[tuple[Position, int], Shard] = {}
        self._seals: dict[Position, tuple[Manifest, bytes]] = {}
        self._current: Position | None = None

    @property
    def is_empty(self) -> bool:
        return not self._shards

    def inventory(self, run_id: str | None, node: str) -> Inventory:
        whole = [key for key, shard in self._shards.items() if shard.part]
        return Inventory(run_id, node, whole, [manifest for manifest, _ in self._seals.values()])

    def advance(self, position: Position, keep: Position | None) -> None:
        """The snapshot at `position` is being taken, so of the older ones only `keep` can be of use."""
        if self._current is None or position > self._current:
            self._current = position
            self.drop(position, keep)

    def drop(self, before: Position | None = None, keep: Position | None = None) -> None:
        def goes(position: Position) -> bool:
            return position != keep and (before is None or position < before)

        for key in [key for key in self._shards if goes(key[0])]:
            self._buffers.release(self._shards.pop(key).buffers.values())
        self._seals = {position: seal for position, seal in self._seals.items() if not goes(position)}

    def check_room(self, own: int, replicas: int) -> None:
        """In buffers. Beside the last snapshot and the next, an upload may hold on to one more shard of its own."""
        held = sum(len(shard.buffers) for (at, _), shard in self._shards.items() if at != self._current)
        needed, arena = max(held, own + replicas) + 2 * own + replicas, self._buffers.arena
        if needed > arena.buffers:
            raise BudgetError(
                f"the memory tier needs Staging(host_bytes={needed * arena.buffer_bytes}) or more, and has "
                f"{arena.buffers * arena.buffer_bytes}: three of this rank's shards, and two of each replica it holds"
            )

    def filling(self, position: Position, rank: int) -> Shard:
        if position != self._current:
            raise ServiceError("a newer snapshot has begun")
        return self._shards.setdefault((position, rank), Shard())

    def shard(self, position: Position, rank: int) -> Shard:
        shard = self._shards.get((position, rank))
        if shard is None or shard.part is None:
            raise MissingError(f"the shard of rank {rank} is no longer in memory")
        return shard

    def seal(self, manifest: Manifest, index: bytes) -> None:
        self._seals[manifest.position] = manifest, index

    def metadata(self, position: Position, name: str) -> bytes:
        if position not in self._seals:
            raise MissingError(f"the snapshot's {name} is no longer in memory")
        manifest, index = self._seals[position]
        return {MANIFEST: manifest.encode(), INDEX: index}[name]
