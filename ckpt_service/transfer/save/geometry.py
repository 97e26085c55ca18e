"""The sizes, devices and blocks of a rank's pieces: all that stays the same from one save to the next.

A save costs training what Python does for each piece, so this is worked out once, and kept for as long as it fits.
"""

from collections import defaultdict
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckpt_service.format.blocks import Blocks, edges_of
from ckpt_service.format.regions import Ints, Mask
from ckpt_service.state.pieces import Changes, Description
from ckpt_service.transfer.gpu import finite
from ckpt_service.transfer.gpu.kernels import kernels_for, upload

# Up to this much is cloned where it is, so that `save` need not wait for it to be copied.
CLONE_BYTES = 8 << 20
_FORM = attrgetter("device", "dtype", "nbytes"), Tensor.is_contiguous, Tensor.is_conj, Tensor.is_neg


class Table(NamedTuple):
    """Some blocks of one GPU, as its kernels take them. A block's origin is the address of its piece."""

    numbers: Ints
    rows: Tensor
    kinds: Tensor  # see `finite.KINDS`


class Clone(NamedTuple):
    """Small pieces that may change at any time, and are cloned into one tensor."""

    pieces: list[int]
    starts: Ints  # of each in the clone, and then its end
    table: Table | None  # or else torch joins them, and they have one dtype


class Geometry:
    """A *direct* piece is plain bytes on a GPU, which kernels read by address. Torch reads the others."""

    def __init__(self, description: Description, block_bytes: int) -> None:
        self._key = _key_of(description)
        self.block_bytes = block_bytes
        tensors = description.tensors
        self.sizes = np.array([tensor.nbytes for tensor in tensors], np.int64)
        self.kinds = np.array([finite.kind_of(tensor.dtype) for tensor in tensors], np.int64)
        self.blocks = Blocks.of(self.sizes, block_bytes)
        numbers: dict[torch.device, int] = {}
        self.places = np.array([numbers.setdefault(tensor.device, len(numbers)) for tensor in tensors], np.int64)
        self.devices = list(numbers)
        has_kernels = np.array([kernels_for(device) is not None for device in self.devices], np.bool_)[self.places]
        is_dense = [tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) for tensor in tensors]
        self.is_direct = has_kernels & np.array(is_dense, np.bool_)
        self.changes = {
            kind: np.array([piece.changes is kind for piece in description.pieces], np.bool_) for kind in Changes
        }
        self.clones = self._smallest(~self.changes[Changes.IN_STEP] & (self.is_direct | ~has_kernels), tensors)
        self.cloned = np.array([at for clone in self.clones for at in clone.pieces], np.int64)
        self.detached: list[int] = np.setdiff1d(np.flatnonzero(~self.is_direct), self.cloned).tolist()
        self.tables: dict[torch.device, Table] = {}
        for device in self.devices:
            direct = np.flatnonzero(self.is_direct & self.lies_on(device))
            if len(direct):
                self.tables[device] = self._table(device, direct)

    def fits(self, description: Description, block_bytes: int) -> bool:
        return block_bytes == self.block_bytes and _key_of(description) == self._key

    def lies_on(self, device: torch.device) -> Mask:
        """Mark the pieces that have any bytes on a device."""
        return (self.places == self.devices.index(device)) & (self.sizes > 0)

    def _table(self, device: torch.device, pieces: Ints) -> Table:
        blocks = self.blocks
        numbers = self.blocks.within(pieces)
        rows = upload(device, blocks.pieces[numbers], blocks.starts[numbers], blocks.sizes[numbers])
        return Table(numbers, rows, upload(device, self.kinds[blocks.pieces[numbers]]))

    def _smallest(self, may_be_cloned: Mask, tensors: list[Tensor]) -> list[Clone]:
        loose = np.flatnonzero(may_be_cloned)
        loose = loose[self.sizes[loose].argsort(kind="stable")]
        groups: dict[tuple[torch.device, torch.dtype | None], list[int]] = defaultdict(list)
        for at in loose[self.sizes[loose].cumsum() <= CLONE_BYTES].tolist():
            dtype = None if self.is_direct[at] else tensors[at].dtype
            groups[tensors[at].device, dtype].append(at)
        clones = []
        for (device, dtype), pieces in groups.items():
            table = None
            if dtype is None:
                table = self._table(device, np.array(pieces))
            clones.append(Clone(pieces, edges_of(self.sizes[pieces]), table))
        return clones


def _key_of(description: Description) -> list[Any]:
    others = description.tensors[description.recalled :]
    return [description.recipe, description.pieces, *(list(map(read, others)) for read in _FORM)]
