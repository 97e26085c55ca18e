"""What a rank tells the coordinator of its tensors' values: which are not finite, and which buffers vary."""

import numpy as np
from torch import Tensor

from ckpt_service.format import Name, Role
from ckpt_service.format.blocks import Hashes
from ckpt_service.protocol.messages.saving import Sightings
from ckpt_service.state.pieces import Description, Finite
from ckpt_service.transfer.save.boundary import Boundary, digests_of
from ckpt_service.transfer.save.geometry import Geometry


class ValueMonitor:
    """Serves one save at a time.

    A non-persistent buffer is constant for as long as each save finds it as it was at the job's start, but for a cast.
    """

    def __init__(self) -> None:
        self._at_start: dict[Name, Tensor] = {}
        self._varying: dict[Name, None] = {}
        # For the last boundary's geometry: the pieces to compare, and the digests that they should have.
        self._geometry: Geometry | None = None
        self._places: list[int] = []
        self._expected: Hashes = np.zeros(0, np.uint64)

    def on_start(self, description: Description) -> None:
        """Note the buffers' present values, unless the job has saved since it last did."""
        if self._geometry is None:
            pairs = zip(description.pieces, description.tensors, strict=True)
            self._at_start = {
                piece.name: tensor.detach().to("cpu", copy=True)
                for piece, tensor in pairs
                if piece.info.role is Role.TRANSIENT
            }

    def sightings(self, boundary: Boundary) -> Sightings:
        """It waits for the devices to reach the boundary."""
        pieces = boundary.description.pieces
        if boundary.geometry is not self._geometry:
            self._expect(boundary)
        for at in np.flatnonzero(boundary.digests[self._places] != self._expected).tolist():
            self._varying[pieces[self._places[at]].name] = None
        found = (pieces[at] for at in boundary.not_finite if pieces[at].finite is not Finite.NEVER)
        return Sightings([(piece.name, piece.finite is Finite.ALWAYS) for piece in found], list(self._varying))

    def _expect(self, boundary: Boundary) -> None:
        description = boundary.description
        expected = dict[int, Tensor]()
        for at, (piece, tensor) in enumerate(zip(description.pieces, description.tensors, strict=True)):
            if piece.name in self._at_start:
                expected[at] = self._at_start[piece.name].to(tensor.dtype)
            elif piece.info.role is Role.TRANSIENT:
                self._varying[piece.name] = None
        self._geometry = boundary.geometry
        self._places = list(expected)
        self._expected = digests_of(list(expected.values()), boundary.geometry.block_bytes)
