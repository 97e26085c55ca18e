"""Blocks: the spans of a piece that have a checksum each.

They are counted from the start of the piece, so the checksums depend on its bytes alone and not on where it is stored.
That lets a rank work them out on its device, before it knows whether it will write the piece at all.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64_intdigest

from ckpt_service.format.regions import Ints

Hashes = NDArray[np.uint64]

# Small blocks waste less of a read, and keep a GPU busier. Large ones take fewer calls to check on the host.
BLOCK_BYTES = 256 << 10
# A block is hashed as if zeros filled it up to a multiple of this, which is all that a GPU kernel must know of XXH3.
GRAIN_BYTES = 1024
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Blocks(NamedTuple):
    """The blocks of several pieces, in order."""

    pieces: Ints  # the number of each block's piece
    starts: Ints  # within that piece
    sizes: Ints
    firsts: Ints  # each piece's first block, and then the number of blocks

    @classmethod
    def of(cls, piece_sizes: Ints, block_bytes: int) -> "Blocks":
        counts = -(-piece_sizes // block_bytes)
        firsts = edges_of(counts)
        pieces = np.repeat(np.arange(len(counts)), counts)
        starts = (np.arange(len(pieces)) - firsts[pieces]) * block_bytes
        return cls(pieces, starts, np.minimum(piece_sizes[pieces] - starts, block_bytes), firsts)

    def within(self, pieces: Ints) -> Ints:
        """Number the blocks of some of the pieces, in the order given."""
        counts = self.firsts[pieces + 1] - self.firsts[pieces]
        return np.repeat(self.firsts[pieces] - edges_of(counts)[:-1], counts) + np.arange(counts.sum())

    def digests(self, checksums: Hashes) -> Hashes:
        """Reduce each piece's checksums to one number, by which equal pieces are known. It is never stored."""
        places = (self.starts + self.sizes).astype(np.uint64)
        sums = np.cumsum(mixed(checksums, places), dtype=np.uint64)
        return np.diff(np.concatenate([np.zeros(1, np.uint64), sums])[self.firsts])


def mixed(hashes: Hashes, keys: Hashes) -> Hashes:
    """Make each hash depend on a key as well."""
    product = (hashes ^ keys) * _ODD
    return (product ^ product >> np.uint64(32)) * _ODD


def block_bytes_for(object_bytes: int) -> int:
    """An object holds whole blocks, so they must be small beside it, or much of it would stay empty."""
    return min(BLOCK_BYTES, object_bytes // 16)


def edges_of(sizes: ArrayLike) -> Ints:
    """Where spans of these sizes start when they lie end to end, and then where the last one ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes, dtype=np.int64)])


def coarser(edges: Sequence[int], limit: int, start: int, end: int) -> list[int]:
    """Pick as few edges as can be from `start` to `end`, which are edges too, that lie at most `limit` apart."""
    picked = [start]
    while picked[-1] < end:
        next_one = bisect.bisect_right(edges, picked[-1])
        picked.append(min(end, edges[max(next_one, bisect.bisect_right(edges, picked[-1] + limit) - 1)]))
    return picked


def checksums_of(data: memoryview, edges: Sequence[int], grain_bytes: int = GRAIN_BYTES) -> list[int]:
    """Hash the blocks between `edges`. `data` starts at the first of them."""
    found = []
    for start, end in itertools.pairwise(edges):
        block = data[start - edges[0] : end - edges[0]]
        lacking = (start - end) % grain_bytes
        if lacking:
            found.append(xxh3_64_intdigest(b"".join((block, bytes(lacking)))))
        else:
            found.append(xxh3_64_intdigest(block))
    return found
