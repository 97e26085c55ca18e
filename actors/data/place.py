"""One rank's part of the place in a dataset, which is what a checkpoint holds of a shard."""

from collections.abc import Sequence
from typing import Any, TypedDict

from ckpt_service.actors.data.record import Record
from ckpt_service.errors import MismatchError


class PlaceState(TypedDict):
    id_column: str
    epoch: int
    merged: list[bytes]  # as in a Record
    recent: list[bytes]
    owed: list[int]  # the keys of the last epoch's rows that were too few for a batch on each rank


class Place:
    def __init__(self, id_column: str) -> None:
        self._id_column = id_column
        self.epoch = 0
        self.record = Record()
        self._owed: list[int] = []
        # It is replaced at each restore and each pass, which tells an earlier pass that it is out of date.
        self.turn = object()

    def end_epoch(self, owed: list[int]) -> None:
        self.epoch += 1
        self.record = Record()
        self._owed = owed

    def state_dict(self) -> PlaceState:
        merged, recent = self.record.pages()
        return PlaceState(
            id_column=self._id_column, epoch=self.epoch, merged=merged, recent=recent, owed=list(self._owed)
        )

    def load_state_dict(self, state: PlaceState) -> None:
        self.require_fit(state)
        self.epoch = state["epoch"]
        self.record = Record(state["merged"], state["recent"])
        self._owed = list(state["owed"])
        self.turn = object()

    def require_fit(self, state: Any) -> None:
        if not (isinstance(state, dict) and state.keys() == PlaceState.__required_keys__):
            raise MismatchError("it was not saved from a dataset shard")
        if state["id_column"] != self._id_column:
            raise MismatchError(f"it was saved with the id column {state['id_column']!r}, not {self._id_column!r}")


def joined(states: Sequence[PlaceState]) -> PlaceState:
    """Put several ranks' parts together."""
    first, *others = states
    if len(epochs := {state["epoch"] for state in states}) > 1:
        raise MismatchError(
            f"its ranks were in the epochs {min(epochs)} to {max(epochs)}, so they had not taken their batches in step"
        )
    whole = first.copy()
    whole["recent"] = first["recent"] + [page for state in others for page in state["merged"] + state["recent"]]
    whole["owed"] = [key for state in states for key in state["owed"]]
    return whole


def emptied(state: PlaceState) -> PlaceState:
    """Give the part of a rank that has joined in this epoch."""
    return PlaceState(id_column=state["id_column"], epoch=state["epoch"], merged=[], recent=[], owed=[])
