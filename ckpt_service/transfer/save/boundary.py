"""A rank's state at one step boundary: its values, and the checksums that the copies of its pieces must match."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Role
from ckpt_service.format.blocks import Hashes
from ckpt_service.format.envelope import pack
from ckpt_service.format.part import piece_key
from ckpt_service.state.pieces import Agreement, Changes, Description, bits_of
from ckpt_service.state.values.lifted import bound_shard
from ckpt_service.transfer.gpu.cuda import Queue
from ckpt_service.transfer.gpu.kernels import Placed, kernels_for
from ckpt_service.transfer.save.geometry import Clone, Geometry
from ckpt_service.transfer.save.hashing import Hashed, Hashing

_COMPARED = (Agreement.EXPECTED, Agreement.REQUIRED)
# A tensor whose storage was freed gives its offset for its address.
_MAX_OFFSET = 1 << 40


class Boundary:
    """Made on the training thread. A direct piece `i` lies at `addresses[i]`, and any other in `sources[i]`, from byte
    `starts[i]` on.

    That is the live memory, or a clone of several small pieces. It may be saved at any later time, and more than once:
    the save succeeds if the bytes are then what they were.
    """

    def __init__(self, description: Description, geometry: Geometry, check_finite: bool = False) -> None:
        self.description = description
        self.geometry = geometry
        tensors = description.tensors
        self.sources = {at: _resolved(tensors[at].detach()) for at in geometry.detached}
        self.starts = np.zeros(len(tensors), np.int64)
        self.addresses = np.zeros(len(tensors), np.int64)
        # These keep the memory, if the program gives a tensor other data. A detached tensor costs several times more.
        self._storages = []
        if geometry.is_direct.any():
            self._storages = list(map(Tensor.untyped_storage, tensors))
            self.addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
            self.addresses[~geometry.is_direct] = 0
            doubtful = np.flatnonzero((self.addresses < _MAX_OFFSET) & geometry.is_direct & (geometry.sizes > 0))
            if any(not self._storages[at].nbytes() for at in doubtful.tolist()):
                raise CheckpointError("the storage of a tensor has been freed")
        for clone in geometry.clones:
            self._clone(clone)
        self._addresses: list[int] = []
        self._hashing = Hashing(geometry, self.addresses, self.sources, self.starts, check_finite)
        devices = [device for device in geometry.devices if device.type == "cuda"]
        self.reached = {device: torch.cuda.current_stream(device).record_event() for device in devices}

    @functools.cached_property
    def _hashed(self) -> Hashed:
        return self._hashing.result()

    @property
    def checksums(self) -> Hashes:
        """Those of the blocks. It waits for the devices to reach the boundary."""
        return self._hashed.checksums

    @property
    def not_finite(self) -> list[int]:
        """The pieces that hold NaN or an infinity, if that was checked. It waits likewise."""
        return np.unique(self.geometry.blocks.pieces[self._hashed.is_not_finite]).tolist()

    @functools.cached_property
    def digests(self) -> Hashes:
        return self.geometry.blocks.digests(self.checksums)

    def freed(self, pieces: list[int]) -> list[int]:
        """Pick the direct pieces whose memory has been given up since. A kernel that read there could end the
        process's use of its GPU.
        """
        storages = list(map(self._storages.__getitem__, pieces))
        addresses = self._addresses or self.addresses.tolist()
        self._addresses = addresses
        spans = zip(pieces, map(UntypedStorage.data_ptr, storages), map(UntypedStorage.nbytes, storages), strict=True)
        return [at for at, start, nbytes in spans if not start <= addresses[at] < start + nbytes]

    def replica_digests(self) -> bytes:
        """List what other ranks, or other parts of this one, must hold too, for the coordinator to compare."""
        description = self.description
        rows = []
        if description.world_size > 1 or description.has_repeats:
            rows = [
                (piece.name, piece.region, digest, piece.agreement is Agreement.REQUIRED)
                for piece, digest in zip(description.pieces, self.digests.tolist(), strict=True)
                if piece.agreement in _COMPARED
            ]
        values = [
            (name, value.scope, value.digest, value.agreement is Agreement.REQUIRED)
            for name, value in description.values.items()
            if value.digest and value.agreement in _COMPARED
        ]
        return pack([*rows, *values])

    def rank_specific_digests(self) -> bytes:
        """List what may differ between ranks, so that the coordinator has each store its own if it does."""
        description = self.description
        rows = []
        if description.world_size > 1:
            rows = [
                (piece_key(piece.name), hash(piece.region) % 2**64, self.digests[at])
                for at, piece in enumerate(description.pieces)
                if piece.agreement is Agreement.FREE
            ]
        values = [
            (piece_key(name), value.scope, value.digest)
            for name, value in description.values.items()
            if value.digest and value.agreement is Agreement.FREE
        ]
        return np.array([*rows, *values], np.uint64).tobytes()

    def _clone(self, clone: Clone) -> None:
        """Clone some pieces with one kernel, and note where they now lie."""
        if clone.table is None:
            group = list(map(self.description.tensors.__getitem__, clone.pieces))
            with torch.no_grad():
                if group[0].dtype not in (torch.float32, torch.int64):
                    group = [bits_of(_resolved(tensor.detach())) for tensor in group]
                joined = _joined(group)
            self.sources |= dict.fromkeys(clone.pieces, joined)
            self.starts[clone.pieces] = clone.starts[:-1]
            return
        device = clone.table.rows.device
        if clone.starts[-1] and (kernels := kernels_for(device)):
            storage = torch.empty(int(clone.starts[-1]), dtype=torch.uint8, device=device).untyped_storage()
            with torch.cuda.device(device):
                live = Placed(clone.table.rows, self.addresses)
                self.addresses[clone.pieces] = storage.data_ptr() + clone.starts[:-1]
                target = Placed(clone.table.rows, self.addresses)
                unused = torch.empty(len(live.rows), dtype=torch.int64, device=device)
                kernels.gather(Queue(torch.cuda.current_stream()), live, target, unused, live.rows)
            for at in clone.pieces:
                self._storages[at] = storage


def digests_of(tensors: Sequence[Tensor], block_bytes: int) -> Hashes:
    """Hash any tensors where they are, as a save does."""
    if not tensors:
        return np.zeros(0, np.uint64)
    description = Description(1)
    for tensor in tensors:
        description.add(("",), Role.BOUND, bound_shard(tensor), Agreement.OWN, Changes.IN_STEP)
    return Boundary(description, Geometry(description, block_bytes)).digests


def _resolved(tensor: Tensor) -> Tensor:
    if tensor.is_conj() or tensor.is_neg():
        return tensor.resolve_conj().resolve_neg()
    return tensor


def _joined(tensors: list[Tensor]) -> Tensor:
    if not any(map(Tensor.dim, tensors)):
        return torch.stack(tensors)
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
