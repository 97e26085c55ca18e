"""What ranks, keepers and the coordinator tell each other. None of it needs torch to be read."""

import uuid
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from ckpt_service.errors import CheckpointError
from ckpt_service.format.manifest import Kind, Position
from ckpt_service.options import Source
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.choice import Candidate
from ckpt_service.storage.location import Location
from ckpt_service.storage.run import Attempt
from ckpt_service.storage.writer import Claim


class Peers(Protocol):
    """How the coordinator and the keepers reach each other, by name."""

    async def keepers(self) -> list[str]:
        """Those of this run that may hold snapshots, whichever job started them."""

    async def call(self, name: str, method: str, *args: Any, timeout_s: float) -> Any:
        """Raises ServiceError if it is gone or silent."""

    async def deliver(self, name: str, method: str, *args: Any, timeout_s: float) -> Any:
        """A call that may be made twice. It follows the name to a replacement, and outlasts a broken connection."""


class Caller(NamedTuple):
    """A rank. A job has a new generation for each process group that it forms."""

    generation: int
    rank: int
    world_size: int


class Again(Enum):
    """A coordinator's answer when it lacks what its predecessor was told."""

    ENTER = "enter"
    SEND_HOLDINGS = "send holdings"


class Standing(NamedTuple):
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
    TIMED = "timed"  # every_s has passed
    CATCH_UP = "catch up"  # storage is free for a save that was put off
    RAISE = "raise"
    ANNOUNCE = "announce"  # tell Ray Train of a commit
    PAUSE = "pause"  # the group is about to change


@dataclass(frozen=True)
class Order:
    """What all ranks do at one boundary, which is counted in calls to `step`."""

    action: Action
    kind: Kind | None = None
    source: Source | None = None
    step: int | None = None
    error: CheckpointError | None = None
    checkpoint: CheckpointInfo | None = None
    boundary: int = 0
    ballot: str = field(default_factory=lambda: uuid.uuid4().hex)


class Member(NamedTuple):
    """A rank as it enters a generation, or enters it again under a new coordinator."""

    node: str
    keeper: str | None
    standing: Standing | None
    order: Order | None  # the last that it heard
    known_claim: Claim | None = None  # from its driver, if it has no standing


class Opened(NamedTuple):
    standing: Standing | None  # None for a reader
    is_new: bool  # the run was claimed just now
    has_checkpoints: bool
    is_stopped: bool = False
    orders: tuple[Order, ...] = ()


class Pulse(NamedTuple):
    serial: int  # two threads of a rank send these, so they may arrive out of order
    step: int
    lost_s: float


class Holdings(NamedTuple):
    """A rank's pieces and values. Ranks that hold the same names have the very same `catalog`.

    It is msgpack: the entries, then (name, TensorInfo, flat, order, dimensions) for each piece, then
    (name, is per rank) for each value. `regions` has each piece's starts and sizes, as int64.
    """

    catalog: bytes
    regions: bytes

    @property
    def digest(self) -> int:
        return xxh3_64_intdigest(self.regions, xxh3_64_intdigest(self.catalog))


@dataclass(frozen=True)
class SaveRequest:
    """With a memory tier each save is a snapshot too, and one that is not `durable` is only that."""

    step: int
    kind: Kind
    scheduled: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    durable: bool = True
    ballot: str | None = None  # of the order that asked for it

    @property
    def label(self) -> str:
        what = "save" if self.durable else "snapshot"
        return f"{'a scheduled ' if self.scheduled else ''}{what}({self.step}, kind={self.kind.value!r})"


class Shelving(NamedTuple):
    """A keeper's part in a snapshot. It may drop every older one but `keep`."""

    keep: Position | None
    replica_to: str | None
    incoming_bytes: list[int]  # of each replica that it will be sent


class Ticket(NamedTuple):
    """A rank's part in a save. `writes` has a flag for each of its pieces, then for each of its values."""

    attempt: Attempt
    rank: int
    writes: bytes
    durable: bool
    shelving: Shelving | None
    standing: Standing


class Tier(Enum):
    MEMORY = "memory"
    STORAGE = "storage"


class Receipt(NamedTuple):
    """A rank's data and part are in a tier. `digests` is msgpack: (name, region, digest, must be equal) rows."""

    part_checksum: int
    nbytes: int
    digests: bytes


@dataclass(frozen=True)
class RestoreRequest:
    """`source` is what the caller named, and `init_from` what a run with no checkpoints starts from."""

    source: tuple[Location, Source] | None = None
    init_from: tuple[Location, Source] | None = None
    step: int | None = None
    only: tuple[str, ...] | None = None
    strict: bool = True
    from_memory: bool = True
    recovering: bool = False  # inside a live TrainerGroup, which knows the run's head without asking storage

    @property
    def label(self) -> str:
        source = self.source and self.source[0].url
        return f"restore({source!r}, step={self.step}, only={self.only and list(self.only)}, strict={self.strict})"


class Progress(NamedTuple):
    """How one phase of a restore ended on one rank."""

    error: CheckpointError | None
    notes: list[str]


class Verdict(NamedTuple):
    """How a phase ended for all: go on, or else try `fallback`."""

    fallback: Candidate | None
    notes: list[str]
    standing: Standing | None = None
