"""What a rank, its keeper and the coordinator tell each other of a save."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Protocol, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Entry, Kind, Name, Origin, Position, Region, TensorInfo
from ckpt_service.format.envelope import pack, unpack
from ckpt_service.format.manifest import Baseline
from ckpt_service.protocol.messages.job import Call, Caller, LineageState, RankProgress, Reply, Speaker
from ckpt_service.storage.run import Attempt
from ckpt_service.storage.stores import Location


class Tier(Enum):
    MEMORY = "memory"
    STORAGE = "storage"


@dataclass(frozen=True)
class SaveRequest:
    """What a rank asks for. With a memory tier each save is a snapshot too; if not `durable`, it is only that."""

    step: int
    kind: Kind
    scheduled: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    durable: bool = True
    ballot: str | None = None  # of the command that asked for it
    overlap: bool = True  # if false, nothing is copied late, so no write can spoil it
    is_final: bool = False  # as in its command
    location: Location | None = None  # of a run that it takes over, in place of the job's own
    overwrite: bool = True  # whether that run may have a checkpoint
    progress: RankProgress | None = None  # at its boundary
    origin: Origin = Origin.ASKED
    wins: bool = False  # its score ranks among the best, so no later step can stand in for it
    is_accumulating: bool = False  # this rank has gradients that the save would lose, so it is postponed
    is_periodic: bool = False  # a framework has called `save` by a schedule of its own
    baseline: Baseline | None = None
    parent: str | None = None  # the coordinator fills it in

    @property
    def recurs(self) -> bool:
        """Whether nobody has asked for this very step, so that a later save makes up for its failure."""
        return self.scheduled or self.is_periodic

    @property
    def is_explicit(self) -> bool:
        """Whether the loop has called `save`."""
        return not (self.scheduled or self.ballot)

    @property
    def is_for_an_operator(self) -> bool:
        """Whether somebody outside the job has asked for it, and waits to hear how it ends."""
        return self.ballot is not None and not self.is_final

    @property
    def is_retried_if_spoiled(self) -> bool:
        """Whether the ranks make another at the next boundary if this one is spoiled."""
        return self.scheduled and self.durable and self.overlap

    @property
    def label(self) -> str:
        if self.location:
            return f"a save to {self.location.url}"
        what = "save" if self.durable else "snapshot"
        if self.scheduled:
            what = f"a scheduled {what}"
        return f"{what}({self.step}, kind={self.kind.value!r})"


class Sightings(NamedTuple):
    """What a rank has seen in its tensors at a boundary."""

    not_finite: Sequence[tuple[Name, bool]] = ()  # each with whether it is trained
    varying: Sequence[Name] = ()  # as in `Findings`

    def encode(self) -> bytes:
        if not any(self):
            return b""
        return pack(self)

    @classmethod
    def merged(cls, encoded: Iterable[bytes]) -> Self:
        """Merge those of all ranks, who nearly always send the same."""
        found = [cls(*unpack(data)) for data in dict.fromkeys(encoded) if data]
        not_finite = dict.fromkeys(item for one in found for item in one.not_finite)
        return cls(list(not_finite), list(dict.fromkeys(name for one in found for name in one.varying)))


class ValueListing(NamedTuple):
    name: Name
    is_own: bool = False  # each rank stores its own
    scope: int = 0  # it is stored once for each scope that a rank gives


class RankInventory(NamedTuple):
    """A rank's pieces and values. Ranks that hold the same names have the very same `catalog`.

    It is msgpack: the entries, then (name, TensorInfo, flat, order, dimensions) for each piece, then
    a `ValueListing` for each value. `regions` has each piece's starts and sizes, as int64.
    """

    catalog: bytes
    regions: bytes

    @classmethod
    def of(
        cls,
        entries: Mapping[str, Entry],
        pieces: Sequence[tuple[Name, TensorInfo, Region]],
        values: Sequence[ValueListing],
    ) -> Self:
        forms = [(name, info, region.flat, region.order, len(region.sizes)) for name, info, region in pieces]
        numbers = [number for _, _, region in pieces for number in region.starts + region.sizes]
        return cls(pack((entries, forms, values)), np.array(numbers, np.int64).tobytes())

    @property
    def digest(self) -> int:
        return xxh3_64_intdigest(self.regions, xxh3_64_intdigest(self.catalog))


class SaveJoin(NamedTuple):
    """What a rank brings to a save."""

    request: SaveRequest
    # Or the digest of one that it has sent, or why it cannot save. A rank that is accumulating has none.
    inventory: RankInventory | int | CheckpointError | None
    keeper: str
    coordinator: str  # the id of the one that the rank knew when the save began
    rank_specific_digests: bytes
    serial: int  # the same if the call is repeated, and higher for the rank's next save
    sightings: bytes = b""


class Postponement(Enum):
    """The answer to a save that waits, since a rank is inside a window of gradient accumulation."""

    POSTPONED = "postponed"


class ReplicaAssignment(NamedTuple):
    """A keeper's part in a snapshot. It may drop every older one but `keep`."""

    keep: Position | None
    replica_to: str | None
    incoming_bytes: list[int]  # of each replica that it will be sent
    timeout_s: float  # for the holder of its replica to answer


class Ticket(NamedTuple):
    """A rank's part in a save. `writes` has a flag for each of its pieces, then for each of its values."""

    attempt: Attempt
    rank: int
    writes: bytes
    durable: bool
    replicas: ReplicaAssignment | None
    lineage: LineageState
    base: Position | None = None  # the checkpoint that it may inherit pieces from
    location: Location | None = None  # as in the request. The lineage is then that run's.
    stored_base: Attempt | None = None  # the base, if it is committed by now, so that its files can be checked
    diverged: tuple[str, ...] = ()  # as in the manifest
    speaker: Speaker | None = None  # from now on, since the one before may have been replaced


class Staged(NamedTuple):
    """What a rank gives its keeper at the end. `digests` is msgpack: (name, region, digest, must be equal)."""

    values: dict[Name, bytes]
    digests: bytes
    base_bytes: int  # that it inherits in storage
    unchanged_bytes: int  # since the save before


class Receipt(NamedTuple):
    """A rank's data and part are in a tier. The last three fields are those of `Staged`."""

    part_checksum: int
    nbytes: int
    digests: bytes
    base_bytes: int = 0
    unchanged_bytes: int = 0


class KeeperListener(Protocol):
    """The coordinator, as a keeper knows it."""

    async def report(self, tier: Tier, position: Position, rank: int, report: Receipt | CheckpointError) -> None: ...

    async def heartbeat(self, uploaded: list[tuple[Position, int, int]]) -> list[Position]: ...

    async def on_exit(self, caller: Caller, exit_code: int | None) -> None: ...

    async def on_rank_death(self, caller: Caller) -> None: ...

    async def hear(self, coordinator_id: str, calls: list[Call]) -> dict[int, Reply]: ...


class Offer(NamedTuple):
    """A rank has been given the metric of the job's `Keep` at a boundary."""

    boundary: int
    step: int
    metrics: dict[str, float]  # only that one
    streak: int  # how many boundaries in a row have had it just before
    step_s: float


class Ruling(NamedTuple):
    """Whether the ranks save for a score, and how many they pass over next if one comes at every boundary."""

    wins: bool = False
    skips: int = 0
