"""What the coordinator hears of why a job, or a generation of it, has failed."""

import signal
from enum import Enum, auto
from typing import NamedTuple

from ckpt_service.storage.run.record import Culprit

# What a program exits with if it handles SIGTERM itself.
TERMINATED_STATUS = 128 + signal.SIGTERM


class FaultKind(Enum):
    OWN = auto()  # the program has raised it on this rank
    SHARED = auto()  # we have raised it, as a rule on all ranks alike
    EFFECT = auto()  # the rank has lost a peer or a service, or was interrupted


class Fault(NamedTuple):
    """The error with which a rank leaves its job."""

    kind: FaultKind
    text: str


class Cause(NamedTuple):
    """Why a job or a generation has failed. It has no `culprit` if no one rank is known to be at fault."""

    text: str
    culprit: Culprit | None = None
