"""What a rank remembers from one save to the next: its list of pieces, and what they held."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckpt_service.format import Name, Position
from ckpt_service.format.blocks import Blocks, Hashes, mixed
from ckpt_service.format.part import RankPart, piece_key
from ckpt_service.format.regions import Mask
from ckpt_service.protocol.messages.saving import RankInventory, Ticket, Tier, ValueListing
from ckpt_service.state.pieces import Agreement, Changes, Description
from ckpt_service.transfer.gpu.kernels import ALIGNED_BYTES
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.copy_plan import CopyPlan
from ckpt_service.transfer.save.value_monitor import ValueMonitor

_NOTHING = np.zeros(0, np.uint64)


class Arrangement(NamedTuple):
    """What a rank copies for one save. What storage gets is all of it, or its start."""

    plan: CopyPlan
    part: RankPart
    parts: dict[Tier, RankPart]
    base_bytes: int
    unchanged_bytes: int  # since the save before, if that was of another step


class Catalog:
    """Serves one save at a time. A piece's *content* is a number that stands for its name and its bytes."""

    def __init__(self) -> None:
        self.value_monitor = ValueMonitor()
        self._listed: Any = None
        self._plan: CopyPlan | None = None
        self._bases: dict[Position, Hashes] = {}  # the contents of its streams that are a base, or may become one
        self._whole = _NOTHING  # the contents of all its pieces at the last whole checkpoint, whoever wrote them
        self._last: tuple[int, Hashes] | None = None  # the step and the contents of the last save
        self._settled = _NOTHING  # those of them that were the same in the save before

    def inventory(self, description: Description) -> RankInventory:
        values = [
            ValueListing(name, value.agreement is Agreement.OWN, value.scope)
            for name, value in description.values.items()
        ]
        listed = description.pieces, list(description.entries.items()), values
        if listed != self._listed:
            self._inventory = RankInventory.of(description.entries, [piece[:3] for piece in description.pieces], values)
            self._keys = np.array([piece_key(piece.name) for piece in description.pieces], np.uint64)
        self._listed = listed
        return self._inventory

    def adopt_base(self, position: Position, part: RankPart) -> None:
        """Remember this rank's part of a checkpoint that it has read in full."""
        self._whole = mixed(Blocks.of(part.sizes, part.block_bytes).digests(part.checksums), part.keys)
        self._bases = {position: self._whole}

    def unchanged(self, boundary: Boundary) -> Mask:
        """Mark the pieces that are as in the last whole checkpoint. It waits for the devices to reach the boundary."""
        self.inventory(boundary.description)
        return np.isin(mixed(boundary.digests, self._keys), self._whole)

    def arrange(self, boundary: Boundary, ticket: Ticket, is_early: Mask, object_bytes: int) -> Arrangement:
        """Lay out the pieces last given to `inventory`.

        Those that have not changed go last, in objects of their own. Storage can then do without those objects if the
        base has the pieces, and a keeper finds the very same objects in its last snapshot.
        """
        geometry = boundary.geometry
        sizes = boundary.geometry.sizes
        is_written = np.frombuffer(ticket.writes, np.bool_, len(sizes))
        if boundary.description.has_repeats:
            keys = _numbered_keys(boundary.description, is_written)
        else:
            keys = self._keys
        contents = mixed(boundary.digests, keys)
        is_settled, unchanged_bytes = self._compare_with_last(boundary, ticket.attempt.step, contents, is_written)
        base_contents = _NOTHING
        if ticket.base:
            base_contents = self._bases.get(ticket.base, _NOTHING)
        in_base = np.isin(contents, base_contents)
        in_base &= is_written & (sizes > 0)
        # A rank that would store more than it inherits stores all. If all ranks do, the checkpoint is a new base.
        inherits = bool(in_base.any() and 2 * sizes[in_base].sum() >= sizes[is_written].sum())
        base_bytes = 0
        if inherits:
            base_bytes = int(sizes[in_base].sum())
            is_last = in_base
        else:
            is_last = is_settled & (ticket.replicas is not None)

        # A GPU gathers aligned pieces faster, so those of odd sizes, such as step counters, follow the others.
        places = np.arange(len(sizes))
        places[sizes % ALIGNED_BYTES != 0] += len(sizes)
        places[geometry.cloned] = 2 * len(sizes) + np.arange(len(geometry.cloned))
        pieces = np.lexsort((places, ~is_early | is_last, is_last))
        pieces = pieces[is_written[pieces]]
        split = int(np.count_nonzero(~is_last[pieces]))
        wanted = geometry, pieces, keys[pieces], split, object_bytes
        if not (self._plan and self._plan.fits(*wanted)):
            self._plan = CopyPlan(*wanted)
        plan = self._plan
        part = replace(plan.part, checksums=boundary.checksums[plan.blocks])

        parts = {}
        if ticket.durable:
            self._bases = {position: held for position, held in self._bases.items() if position == ticket.base}
            if inherits:
                parts[Tier.STORAGE] = part.inheriting(split)
            else:
                parts[Tier.STORAGE] = part
                self._bases[ticket.attempt.position] = contents[pieces]
                self._whole = contents
        if ticket.replicas:
            parts[Tier.MEMORY] = part
        part = parts.get(Tier.MEMORY) or parts[Tier.STORAGE]
        return Arrangement(plan, part, parts, base_bytes, unchanged_bytes)

    def _compare_with_last(self, boundary: Boundary, step: int, contents: Hashes, is_written: Mask) -> tuple[Mask, int]:
        """Mark the pieces that seem not to change, and count the bytes of those to write that are known not to."""
        last = self._last
        self._last = (step, contents)
        unchanged_bytes = 0
        if last is None:  # a guess, which decides only where they lie
            is_settled = ~boundary.geometry.changes[Changes.IN_STEP]
        elif last[0] == step:
            is_settled = np.isin(contents, self._settled)
        else:
            is_settled = np.isin(contents, last[1])
            unchanged_bytes = int(boundary.geometry.sizes[is_settled & is_written].sum())
        self._settled = contents[is_settled]
        return is_settled, unchanged_bytes


def _numbered_keys(description: Description, is_written: Mask) -> Hashes:
    """Give the keys of a rank that has several pieces of one tensor. Only those that it writes are counted."""
    counts = Counter[Name]()
    keys = []
    for piece, is_counted in zip(description.pieces, is_written.tolist(), strict=True):
        keys.append(piece_key(piece.name, counts[piece.name]))
        if is_counted:
            counts[piece.name] += 1
    return np.array(keys, np.uint64)
