"""What ranks, keepers and the coordinator tell each other. None of it needs torch to be read."""

import uuid
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Entry, Kind, Manifest, Name, Origin, Position, Region, TensorInfo
from ckpt_service.format.blocks import BLOCK_BYTES
from ckpt_service.format.envelope import pack, unpack
from ckpt_service.options import Source, Step
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import Attempt, Candidate, Claim
from ckpt_service.storage.stores import Location


class Caller(NamedTuple):
    """A rank. A job has a new generation for each process group that it forms."""

    generation: int
    rank: int
    world_size: int
    group_timeout_s: float | None = None  # as it is now, if the rank itself is calling


class Speaker(NamedTuple):
    """The keeper that makes one call to the coordinator for all the `ranks` of its node."""

    keeper: str
    ranks: int


class Call(NamedTuple):
    """A rank's call to the coordinator, as its speaker passes it on."""

    method: str
    args: tuple[Any, ...]


class Reply(NamedTuple):
    """What the coordinator has returned or raised for a `Call`."""

    result: Any = None
    error: CheckpointError | None = None


class Resend(Enum):
    """What a coordinator asks for when it lacks what its predecessor was told."""

    ENTER = "enter"
    INVENTORY = "inventory"


class Postponement(Enum):
    """The answer to a save that waits, since a rank is inside a window of gradient accumulation."""

    POSTPONED = "postponed"


class Departure(StrEnum):
    """Why a rank has left its job."""

    CLOSED = "closed its Checkpointer"
    FAILED = "failed"
    DIED = "died"


class LineageState(NamedTuple):
    """What the ranks remember for the coordinator, so that its replacement need not ask storage.

    The snapshots that descend from the run's head are `base`, and those of this epoch past the sequence `floor`.
    """

    claim: Claim
    sequence: int
    floor: int
    base: Position | None

    @property
    def recency(self) -> tuple[int, int, int]:
        return self.claim.epoch, self.sequence, self.floor


class Action(Enum):
    SAVE = "save"
    STOP = "stop"  # save, and once that is committed, stop
    RESTORE = "restore"
    TIMED = "timed"  # every_s has passed, or the run needs a checkpoint now
    CATCH_UP = "catch up"  # storage is free for a save that was deferred
    RAISE = "raise"
    ANNOUNCE = "announce"  # hear of a commit
    PAUSE = "pause"  # the group is about to change


@dataclass(frozen=True)
class Command:
    """What all ranks do at one boundary, which is counted in calls to `step`."""

    action: Action
    kind: Kind | None = None
    source: Source | None = None
    step: Step = None
    error: CheckpointError | None = None
    checkpoint: CheckpointInfo | None = None
    overlap: bool = True  # as in a SaveRequest
    is_final: bool = False  # a stop that holds even if its save fails
    signal: int | None = None  # that a rank has received, if that is why it stops
    is_revocable: bool = False  # the ranks confirm it before they act, since its caller may have given up
    boundary: int = 0
    ballot: str = field(default_factory=lambda: uuid.uuid4().hex)


class RankInfo(NamedTuple):
    """A rank as it enters a generation, or enters it again under a new coordinator."""

    node: str
    keeper: str | None
    lineage: LineageState | None
    command: Command | None  # the last that it heard
    known_claim: Claim | None = None  # from its driver, if it has no lineage
    block_bytes: int = BLOCK_BYTES  # the largest that suits its buffers


class JoinResult(NamedTuple):
    """What a rank is told when all have entered."""

    coordinator_id: str  # a replacement has another
    lineage: LineageState | None  # None for a reader
    is_new: bool  # the run was claimed just now
    has_checkpoints: bool
    is_stopped: bool = False
    commands: tuple[Command, ...] = ()
    block_bytes: int = BLOCK_BYTES  # one for all ranks, so that equal replicas have equal checksums
    is_on_one_node: bool = True
    speaker: Speaker | None = None  # of the rank that is told


class StretchStart(NamedTuple):
    """Where a rank began to train, at its start or after a restore. `at` is Unix time."""

    at: float
    step: int
    lost_s: float
    restore_s: float = 0.0
    tier: str | None = None


class RankProgress(NamedTuple):
    """How far a rank has got, for the status and the job's record."""

    serial: int  # two threads of a rank send these, so they may arrive out of order
    step: int
    lost_s: float
    save_cost_s: float | None = None  # what a save costs training, if the schedule asks and it has been measured
    at: float = 0.0  # when it reached that step
    since: StretchStart | None = None  # None during a restore
    unscored: int = 0  # the last boundary at which it will make no `Offer`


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


class Tier(Enum):
    MEMORY = "memory"
    STORAGE = "storage"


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

    async def on_rank_death(self, caller: Caller) -> None: ...

    async def hear(self, coordinator_id: str, calls: list[Call]) -> dict[int, Reply]: ...


@dataclass(frozen=True)
class RestoreRequest:
    """What a rank asks for. `source` is what the caller named, and `init_from` what an empty run starts from."""

    source: tuple[Location, Source] | None = None
    init_from: tuple[Location, Source] | None = None
    step: Step = None
    only: tuple[str, ...] | None = None
    strict: bool = True
    from_memory: bool = True
    recovering: bool = False  # inside a supervised job, which knows the run's head without asking storage

    @property
    def label(self) -> str:
        source = self.source and self.source[0].url
        return f"restore({source!r}, step={self.step}, only={self.only and list(self.only)}, strict={self.strict})"


class Inlet(NamedTuple):
    """Where a rank takes the bytes that other ranks have read for it, from those who know the secret."""

    host: str
    port: int
    secret: bytes


class Wants(NamedTuple):
    """What a rank is about to read that others may too. `keys` has a uint64 for each read, made of its ranges."""

    keys: bytes
    inlet: Inlet


class Seat(NamedTuple):
    """A rank's place in a ring of `size` ranks, which all make the reads with these `keys`."""

    keys: bytes
    position: int
    size: int
    successor: Inlet


class Phase(StrEnum):
    PLAN = "the plan of a restore"
    CHECK = "the check of a restore"
    WRITE = "the end of a restore"


class PhaseReport(NamedTuple):
    """How one phase of a restore ended on one rank."""

    error: CheckpointError | None
    notes: list[str]
    used_storage: bool = False  # for some of a snapshot
    base: Manifest | None = None  # of a whole checkpoint, if the rank has now read all of its stream there
    leftovers: dict[str, bytes] | None = None  # for each key that it restores: see `Leftover`
    wants: Wants | None = None  # in the next phase


class Leftover(NamedTuple):
    """Something in the checkpoint that a rank has no place for. It matters only if no other rank has one either."""

    what: str
    item: str
    is_mismatch: bool = True

    @staticmethod
    def encode(found: Sequence[tuple[str, str, bool]]) -> bytes:
        return zlib.compress(pack(found), 1)

    @staticmethod
    def common(encoded: Iterable[bytes]) -> "list[Leftover]":
        first, *others = (unpack(zlib.decompress(data)) for data in dict.fromkeys(encoded))
        shared = set(first).intersection(*others)
        return [Leftover(*fields) for fields in first if fields in shared]


class Verdict(NamedTuple):
    """How a phase ended for all: go on, or else try `fallback`."""

    fallback: Candidate | None
    notes: list[str]
    used_storage: bool = False
    lineage: LineageState | None = None
    seats: Sequence[Seat] = ()  # of the rank that is told, for the next phase
