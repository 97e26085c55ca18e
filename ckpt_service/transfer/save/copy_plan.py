"""The copy plan: which blocks of which pieces make each object of a rank's stream. It is kept from save to save."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckpt_service.format.blocks import Hashes, edges_of
from ckpt_service.format.part import RankPart
from ckpt_service.format.regions import Ints, Mask
from ckpt_service.transfer.gpu.kernels import upload
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.geometry import Geometry


class Segment(NamedTuple):
    """Neighbouring blocks of one object that lie on one device."""

    device: torch.device
    blocks: range  # of the stream
    low: int  # its first byte in the object
    high: int
    pieces: range  # of the stream
    direct: list[int]  # those of them that are direct, by their numbers in the description


class Run(NamedTuple):
    """Neighbouring bytes of one source in one object."""

    source: Tensor | int  # or the address of a direct piece
    start: int  # in the source
    offset: int  # in the object
    nbytes: int


class CopyPlan:
    """The stream has `pieces`, in that order, and the one at `split` starts an object."""

    def __init__(self, geometry: Geometry, pieces: Ints, keys: Hashes, split: int, object_bytes: int) -> None:
        self.geometry = geometry
        self.pieces = pieces
        self._keys = keys
        self._cuts = (split, object_bytes)
        self.part = RankPart.plan(keys, geometry.sizes[pieces], geometry.block_bytes, object_bytes, split)
        self.blocks = geometry.blocks.within(pieces)  # the boundary's number for each block of the stream
        self._objects = self.part.objects.searchsorted(self.part.blocks[:-1], "right") - 1  # of each block

    def fits(self, geometry: Geometry, pieces: Ints, keys: Hashes, split: int, object_bytes: int) -> bool:
        is_alike = geometry is self.geometry and (split, object_bytes) == self._cuts
        return is_alike and np.array_equal(pieces, self.pieces) and np.array_equal(keys, self._keys)

    @functools.cached_property
    def edges(self) -> list[int]:
        """Where each piece starts in the stream, and then where the last one ends."""
        return edges_of(self.geometry.sizes[self.pieces]).tolist()

    @functools.cached_property
    def segments(self) -> list[list[Segment]]:
        """Those of each object."""
        geometry = self.geometry
        part = self.part
        places = geometry.places[geometry.blocks.pieces[self.blocks]]
        firsts = np.flatnonzero(np.diff(places, prepend=-1) | np.diff(self._objects, prepend=-1)).tolist()
        found: list[list[Segment]] = [[] for _ in range(part.object_count)]
        for first, end in zip(firsts, [*firsts[1:], len(places)], strict=False):
            number = self._objects[first]
            low, high = part.blocks[[first, end]].tolist()
            span = range(int(part.offsets.searchsorted(low, "right")) - 1, int(part.offsets.searchsorted(high)))
            held = self.pieces[span.start : span.stop]
            origin = int(part.objects[number])
            direct = held[geometry.is_direct[held] & (geometry.sizes[held] > 0)].tolist()
            device = geometry.devices[places[first]]
            found[number].append(Segment(device, range(first, end), low - origin, high - origin, span, direct))
        return found

    def objects_with(self, mask: Mask) -> set[int]:
        """Number the objects that hold any bytes of the marked pieces of the description."""
        counts = edges_of((mask & (self.geometry.sizes > 0))[self.pieces])
        firsts = self.part.offsets.searchsorted(self.part.objects[:-1], "right") - 1
        ends = self.part.offsets.searchsorted(self.part.objects[1:])
        return set(np.flatnonzero(counts[ends] > counts[firsts]).tolist())

    def runs(self, boundary: Boundary, number: int, segment: Segment) -> list[Run]:
        """Cut a segment of an object into runs. Neighbours in one clone make one run."""
        edges = self.edges
        origin = self.part.span_of(number)[0]
        pieces = self.pieces[segment.pieces.start : segment.pieces.stop]
        columns = pieces.tolist(), boundary.addresses[pieces].tolist(), boundary.starts[pieces].tolist()
        runs: list[Run] = []
        for at, piece, address, first in zip(segment.pieces, *columns, strict=True):
            source = boundary.sources.get(piece, address)
            offset = max(origin + segment.low, edges[at])
            start = first + offset - edges[at]
            count = min(origin + segment.high, edges[at + 1]) - offset
            if runs and runs[-1].source is source and runs[-1].start + runs[-1].nbytes == start:
                runs[-1] = runs[-1]._replace(nbytes=runs[-1].nbytes + count)
            elif count:
                runs.append(Run(source, start, offset - origin, count))
        return runs

    def tables_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Make the tables of the blocks for a GPU's kernels: as parts of pieces, and as parts of objects."""
        blocks = self.geometry.blocks
        part = self.part
        sizes = blocks.sizes[self.blocks]
        in_pieces = upload(device, blocks.pieces[self.blocks], blocks.starts[self.blocks], sizes)
        in_objects = upload(device, self._objects, part.blocks[:-1] - part.objects[self._objects], sizes)
        return in_pieces, in_objects
