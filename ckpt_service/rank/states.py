"""The states of a rank, which say what its loop may call."""

from enum import Enum, auto


class RankState(Enum):
    MUST_RESTORE = auto()  # the run has checkpoints, so a save is refused until it has restored
    TRAINING = auto()  # it may step, save and restore
    OVERWRITING = auto()  # a restore is writing to the state, or has failed since it began to. Only another can follow.
    CLOSED = auto()


TRANSITIONS = {
    RankState.MUST_RESTORE: {RankState.OVERWRITING, RankState.TRAINING, RankState.CLOSED},
    RankState.TRAINING: {RankState.OVERWRITING, RankState.CLOSED},
    RankState.OVERWRITING: {RankState.OVERWRITING, RankState.TRAINING, RankState.CLOSED},
}
