"""What follows from a rank's list of pieces alone. It is worked out again only when that list changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ckpt_service.format.part import encode_offsets
from ckpt_service.protocol.messages import RankInventory
from ckpt_service.state.pieces import Agreement, Description
from ckpt_service.transfer.save.packing import lay_out


class StreamLayout(NamedTuple):
    offsets: dict[int, int]  # by the number of the piece
    nbytes: int
    table: bytes


class Catalog:
    """Remembers the inventory and the layout of the stream, for one save at a time."""

    def __init__(self) -> None:
        self._listed: Any = None
        self._written: list[int] | None = None

    def inventory(self, description: Description) -> RankInventory:
        values = [(name, value.agreement is Agreement.OWN) for name, value in description.values.items()]
        listed = description.pieces, list(description.entries.items()), values
        if listed != self._listed:
            self._inventory = RankInventory.of(description.entries, [piece[:3] for piece in description.pieces], values)
            self._written = None
        self._listed = listed
        return self._inventory

    def layout(self, written: list[int], tensors: Sequence[Tensor]) -> StreamLayout:
        """Lay out the pieces last given to `inventory`, in the order `written`."""
        if written != self._written:
            offsets, nbytes = lay_out([tensors[at] for at in written])
            table = encode_offsets(
                {self._listed[0][at].name: start for at, start in zip(written, offsets, strict=True)}
            )
            self._written, self._layout = written, StreamLayout(dict(zip(written, offsets, strict=True)), nbytes, table)
        return self._layout
