"""Which pieces are copied late, while training goes on. A wrong choice costs a save, and never spoils a checkpoint."""

from collections.abc import Iterable, Sequence

from ckpt_service.format import Name, Role
from ckpt_service.format.regions import Mask
from ckpt_service.protocol.messages.saving import SaveRequest
from ckpt_service.state.pieces import Changes, Piece
from ckpt_service.transfer.save.boundary import Boundary


class Overlap:
    """Learns from spoiled saves what this job writes to outside its optimizer's step."""

    def __init__(self) -> None:
        self._names: set[Name] = set()
        self._once: set[tuple[str, Role]] = set()
        self._twice: set[tuple[str, Role]] = set()

    def late(self, boundary: Boundary, request: SaveRequest) -> Mask:
        """Mark the late pieces. An explicit save cannot be made up, so it risks only what an optimizer trains."""
        changes = boundary.geometry.changes
        pieces = boundary.description.pieces
        is_late = changes[Changes.IN_STEP].copy()
        if not request.is_explicit:
            is_late |= changes[Changes.UNKNOWN]
        if self._names:
            is_late &= [piece.name not in self._names and _group(piece) not in self._twice for piece in pieces]
        return is_late

    def on_spoiled(self, names: Iterable[Name], pieces: Sequence[Piece]) -> None:
        """Only pieces that lost the race with the writer show. So a second loss counts for all of their kind."""
        new = set(names) - self._names
        groups = {_group(piece) for piece in pieces if piece.name in new}
        self._twice |= groups & self._once
        self._once |= groups
        self._names |= new


def _group(piece: Piece) -> tuple[str, Role]:
    return piece.name[0], piece.info.role
