"""A job's members and their progress, and how a speaker passes their calls on."""

from enum import Enum, StrEnum
from typing import Any, NamedTuple

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Position
from ckpt_service.format.blocks import BLOCK_BYTES
from ckpt_service.protocol.messages.commands import Command, Trouble
from ckpt_service.storage.run import Claim
from ckpt_service.storage.run.heads import Skip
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


class Departure(StrEnum):
    """Why a rank has left its job."""

    CLOSED = "closed its Checkpointer"
    FAILED = "failed"
    DIED = "died"


class Parent(NamedTuple):
    """What a run has started from, outside itself, and the checkpoints that a restart would need for that."""

    url: str
    needed: tuple[Location, ...] = ()


class LineageState(NamedTuple):
    """What the ranks remember for the coordinator, so that its replacement need not ask storage.

    The snapshots that descend from the run's head are `base`, and those of this epoch past the sequence `floor`.
    """

    claim: Claim
    sequence: int
    floor: int
    base: Position | None
    skip: Skip | None = None  # that goes with `base`
    parent: Parent | None = None

    @property
    def recency(self) -> tuple[int, int, int]:
        return self.claim.epoch, self.sequence, self.floor


class RankInfo(NamedTuple):
    """A rank as it enters a generation, or enters it again under a new coordinator."""

    node: str
    keeper: str | None
    lineage: LineageState | None
    command: Command | None  # the last that it heard
    known_claim: Claim | None = None  # from its driver, if it has no lineage
    block_bytes: int = BLOCK_BYTES  # the largest that suits its buffers
    host: str = ""  # its name, for people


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
    has_metric: bool = False  # it has been given that of the job's `Rollback`
    trouble: Trouble | None = None
    boundaries: int = 0  # its calls of `step` and `save`
    thread: int = 0  # that makes them, as `threading` knows it
