"""The states of a save on one rank. Only the save's own thread changes `SaveState`."""

from enum import Enum, auto


class SaveState(Enum):
    JOINING = auto()  # it waits for the other ranks, and for its ticket
    COPYING = auto()  # from the live tensors to the keeper's buffers
    UPLOADING = auto()  # the keeper has the copy, or has been told why not. This process is no longer needed.

    COMMITTED = auto()  # its manifest is written. It may have diverged.
    FAILED = auto()
    SPOILED = auto()  # a tensor changed before it was copied, so the ranks save again at the next boundary
    LEFT_TO_KEEPER = auto()  # it is only a scheduled snapshot, whose outcome no rank waits for
    DEFERRED = auto()  # the save before is still under way, so the ranks save once that has ended
    POSTPONED = auto()  # a rank is accumulating gradients, so the ranks try again at the next boundary


TRANSITIONS = {
    SaveState.JOINING: {SaveState.COPYING, SaveState.DEFERRED, SaveState.POSTPONED, SaveState.FAILED},
    SaveState.COPYING: {SaveState.UPLOADING, SaveState.FAILED},
    SaveState.UPLOADING: {SaveState.COMMITTED, SaveState.SPOILED, SaveState.LEFT_TO_KEEPER, SaveState.FAILED},
}


class Notice(Enum):
    """How the program learns that a save has failed or diverged."""

    OWED = auto()  # a later save raises it, or the close does
    DELEGATED = auto()  # whoever started the save sees to that, or the operator who asked for it is told
    GIVEN = auto()  # the program has waited for the outcome


class UploadPace(Enum):
    """How fast the keeper uploads a save."""

    FULL_SPEED = auto()
    SPREAD = auto()  # over some seconds, which costs training less
    HURRIED = auto()  # it was spread until somebody began to wait for it
