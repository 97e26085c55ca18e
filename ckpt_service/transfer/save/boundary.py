"""A rank's state at one step boundary: its values, and the checksums that the copies of its pieces must match."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from ckpt_service.format.blocks import Blocks, Hashes, edges_of
from ckpt_service.format.envelope import pack
from ckpt_service.format.part import piece_key
from ckpt_service.state.pieces import Agreement, Changes, Description, bits_of
from ckpt_service.transfer.save.hashing import Hashing

# Up to this much is cloned where it is, so that `save` need not wait for it to be copied.
CLONE_BYTES = 8 << 20
_DEVICE, _NBYTES, _KIND = attrgetter("device"), attrgetter("nbytes"), attrgetter("device", "dtype")
_COMPARED = (Agreement.EXPECTED, Agreement.REQUIRED)


class Boundary:
    """Made on the training thread. Piece `i` is `sizes[i]` bytes of `sources[i]`, from byte `starts[i]` on.

    The source is the live tensor, or a clone of several small ones. It may be saved at any later time, and more than
    once: the save succeeds if the bytes are then what they were.
    """

    def __init__(self, description: Description, block_bytes: int) -> None:
        self.description, self.block_bytes = description, block_bytes
        self.sources = sources = list(description.tensors)
        if any(map(Tensor.is_conj, sources)) or any(map(Tensor.is_neg, sources)):
            sources[:] = [tensor.resolve_conj().resolve_neg() for tensor in sources]
        self.sizes = np.array(list(map(_NBYTES, sources)), np.int64)
        self.starts = np.zeros(len(sources), np.int64)
        self.cloned = self._clone_smallest()
        self.blocks = Blocks.of(self.sizes, block_bytes)
        self._hashing = Hashing(sources, self.starts, self.blocks, block_bytes)
        devices = [device for device in set(map(_DEVICE, sources)) if device.type == "cuda"]
        self.reached = {device: torch.cuda.current_stream(device).record_event() for device in devices}

    @functools.cached_property
    def checksums(self) -> Hashes:
        """Those of the blocks. It waits for the devices to reach the boundary."""
        return self._hashing.result()

    @functools.cached_property
    def digests(self) -> Hashes:
        return self.blocks.digests(self.checksums)

    def replica_digests(self) -> bytes:
        """List what other ranks, or other parts of this one, must hold too, for the coordinator to compare."""
        description = self.description
        has_replicas = description.world_size > 1 or description.has_repeats
        rows = [
            (piece.name, piece.region, digest, piece.agreement is Agreement.REQUIRED)
            for piece, digest in (zip(description.pieces, self.digests.tolist(), strict=True) if has_replicas else ())
            if piece.agreement in _COMPARED
        ]
        values = [
            (name, value.scope, value.digest, value.agreement is Agreement.REQUIRED)
            for name, value in description.values.items()
            if value.digest and value.agreement in _COMPARED
        ]
        return pack([*rows, *values])

    def free_digests(self) -> bytes:
        """List what may differ between ranks, so that the coordinator has each store its own if it does."""
        description = self.description
        pieces = enumerate(description.pieces) if description.world_size > 1 else ()
        rows = [
            (piece_key(piece.name), hash(piece.region) % 2**64, self.digests[at])
            for at, piece in pieces
            if piece.agreement is Agreement.FREE
        ]
        values = [
            (piece_key(name), 0, value.digest)
            for name, value in description.values.items()
            if value.digest and value.agreement is Agreement.FREE
        ]
        return np.array([*rows, *values], np.uint64).tobytes()

    def _clone_smallest(self) -> list[int]:
        """Clone pieces that may change at any time, with one kernel for each dtype. Returns them as they now lie."""
        pieces, sources = self.description.pieces, self.sources
        loose = np.array([at for at, piece in enumerate(pieces) if piece.changes is not Changes.IN_STEP], np.int64)
        loose = loose[self.sizes[loose].argsort(kind="stable")]
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
        for at in loose[self.sizes[loose].cumsum() <= CLONE_BYTES].tolist():
            groups[_KIND(sources[at])].append(at)
        for (_, dtype), members in groups.items():
            group: Iterable[Tensor] = map(sources.__getitem__, members)
            clone = _joined(list(group if dtype in (torch.float32, torch.int64) else map(bits_of, group)))
            self.starts[members] = edges_of(self.sizes[members])[:-1]
            for at in members:
                sources[at] = clone
        return [at for members in groups.values() for at in members]


def _joined(tensors: list[Tensor]) -> Tensor:
    if not any(map(Tensor.dim, tensors)):
        return torch.stack(tensors)
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
