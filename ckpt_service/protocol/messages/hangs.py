"""What a keeper finds when it looks at a trainer that has reached no boundary for a long time."""

import signal
from enum import Enum, auto
from typing import NamedTuple

# A process ignores it by default, so it does no harm to one that has lost the handler, as by an exec.
DUMP_SIGNAL = signal.SIGURG


class Descriptor(NamedTuple):
    """A file that a trainer has open. The inode tells it from a later one with the same number."""

    number: int
    inode: int


class WitnessHandle(NamedTuple):
    """Where a keeper finds the thread that answers for its trainer."""

    questions: Descriptor  # a pipe, which takes one `Question` a line, as JSON
    answers: Descriptor
    thread_id: int  # the kernel's
    takes_signal: bool  # false if the program has its own use for `DUMP_SIGNAL`


class Question(NamedTuple):
    """Asks a witness to log a `warning`, or else to look.

    It answers a look with the stacks of all threads, a line that has the `token`, and a line that has the token and its
    `Collectives`, as JSON. It answers a warning with the token alone.
    """

    token: str
    warning: str = ""


class Condition(Enum):
    """How a rank's process stands."""

    ANSWERS = auto()
    HOLDS_GIL = auto()  # in one call, so that none of its other threads can run
    STOPPED = auto()  # by a signal
    UNSEEN = auto()  # it may be well, and we cannot look at it
    SILENT = auto()  # neither it nor its keeper answers


class Place(Enum):
    """Where a rank's training thread is."""

    PROGRAM = auto()
    COLLECTIVE = auto()
    CHECKPOINTER = auto()  # in a wait of ours, which has a deadline of its own
    DATASET = auto()  # waiting for the rows of a dataset shard, which other processes make
    COMPILER = auto()
    OUTSIDE = auto()  # in a debugger, at a prompt, or past the program's end


class Collectives(NamedTuple):
    """What the flight recorder has of one process group, on one rank."""

    group: str
    entered: int  # the number of the last collective
    serial: int  # which sends and receives raise too
    awaited: str = ""  # the name of the oldest operation that has not ended
    awaited_number: int = 0  # unless that is a send or a receive


class Usage(NamedTuple):
    """What a trainer has used so far, together with the processes that its program has started."""

    cpu_s: float = 0.0
    io_bytes: int = 0
    memory_bytes: int = 0


class Look(NamedTuple):
    """One rank at one moment. The `frames` are some of its training thread's, innermost first."""

    condition: Condition
    place: Place = Place.PROGRAM
    frames: tuple[str, ...] = ()
    own_frame: str = ""  # the innermost that is not a library's
    digest: int = 0  # of all frames
    collectives: tuple[Collectives, ...] = ()
    usage: Usage = Usage()
    is_in_kernel: bool = False  # a thread waits there and cannot be interrupted, as for a disk or a driver

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for other ranks. Under NCCL, or in a backward pass, only the flight recorder shows that."""
        return self.place is Place.COLLECTIVE or self.is_in_our_wait or any(one.awaited for one in self.collectives)

    @property
    def is_in_our_wait(self) -> bool:
        return self.place in (Place.CHECKPOINTER, Place.DATASET)
