"""The states of a save in one tier, at the coordinator."""

from enum import Enum, auto


class TierState(Enum):
    COLLECTING = auto()  # the keepers' receipts
    DECIDING = auto()  # all are in, and the manifest is being written; or one rank has failed, and the save will
    SETTLED = auto()  # it has a result, which the ranks may hear: it is committed, or has failed
    CLEARED = auto()  # in storage, what it replaced has been deleted, or what is left of it


TRANSITIONS = {
    # It skips a state if it times out, or if its data comes from a snapshot and not from the ranks.
    TierState.COLLECTING: {TierState.DECIDING, TierState.SETTLED},
    TierState.DECIDING: {TierState.SETTLED},
    TierState.SETTLED: {TierState.CLEARED},
}
