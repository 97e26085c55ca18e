"""What follows from a rank's list of pieces alone. It is worked out again only when that list changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ckpt_service.format.envelope import pack
from ckpt_service.format.part import encode_offsets
from ckpt_service.protocol.messages import Holdings
from ckpt_service.state.pieces import Agreement, Description
from ckpt_service.transfer.packing import lay_out


class StreamLayout(NamedTuple):
    offsets: dict[int, int]  # by the number of the piece
    nbytes: int
    table: bytes


class Catalog:
    """For one save at a time."""

    def __init__(self) -> None:
        self._listed: Any = None
        self._written: list[int] | None = None

    def holdings(self, description: Description) -> Holdings:
        values = [(name, value.agreement is Agreement.OWN) for name, value in description.values.items()]
        listed = description.pieces, list(description.entries.items()), values
        if listed != self._listed:
            pieces = [(p.name, p.info, p.region.flat, p.region.order, len(p.region.sizes)) for p in description.pieces]
            regions = [number for piece in description.pieces for number in piece.region.starts + piece.region.sizes]
            self._holdings = Holdings(
                pack((description.entries, pieces, values)), np.array(regions, np.int64).tobytes()
            )
            self._written = None
        self._listed = listed
        return self._holdings

    def layout(self, written: list[int], tensors: Sequence[Tensor]) -> StreamLayout:
        """Of the pieces last given to `holdings`, in the order `written`."""
        if written != self._written:
            offsets, nbytes = lay_out([tensors[at] for at in written])
            table = encode_offsets(
                {self._listed[0][at].name: start for at, start in zip(written, offsets, strict=True)}
            )
            self._written, self._layout = written, StreamLayout(dict(zip(written, offsets, strict=True)), nbytes, table)
        return self._layout
