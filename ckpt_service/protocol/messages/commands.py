"""What the coordinator has all ranks do at one boundary."""

import uuid
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Kind
from ckpt_service.options import Step
from ckpt_service.results import CheckpointInfo
from ckpt_service.source import Source


class Action(Enum):
    SAVE = "save"
    STOP = "stop"  # save, and once that is committed, stop
    RESTORE = "restore"  # for an operator, or to get away from trouble
    TIMED = "timed"  # every_s has passed, or the run needs a checkpoint now
    CATCH_UP = "catch up"  # storage is free for a save that was deferred
    RAISE = "raise"
    ANNOUNCE = "announce"  # hear of a commit
    PAUSE = "pause"  # the group is about to change


class Trouble(NamedTuple):
    """Why a job should go back, as a rank has found at `step`."""

    stretch: tuple[int, int]  # the generation, and how many restores it had made by then
    step: int
    last_step: int | None  # the last whose state will do. None if any good one will.
    cause: str


@dataclass(frozen=True)
class Command:
    """What all ranks do at one boundary, which is counted in calls to `step`."""

    action: Action
    kind: Kind | None = None
    source: Source | None = None
    step: Step = None
    skip_data: tuple[str, ...] = ()
    trouble: Trouble | None = None
    error: CheckpointError | None = None
    checkpoint: CheckpointInfo | None = None
    overlap: bool = True  # as in a SaveRequest
    is_final: bool = False  # a stop that holds even if its save fails
    signal: int | None = None  # that a rank has received, if that is why it stops
    is_revocable: bool = False  # the ranks confirm it before they act, since its caller may have given up
    boundary: int = 0
    ballot: str = field(default_factory=lambda: uuid.uuid4().hex)
