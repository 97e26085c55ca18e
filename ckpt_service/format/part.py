"""A part: what one rank stored.

The rank's pieces lie end to end in one stream of bytes. Each piece is cut into blocks, which have a checksum each, and
runs of whole blocks make the data objects. The part says where all these lie, and holds the rank's values.
"""

import bisect
import functools
import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from ckpt_service.format.blocks import GRAIN_BYTES, Blocks, Hashes, checksums_of, coarser, edges_of
from ckpt_service.format.envelope import natural, pack, parsing, seal, unseal, version_of
from ckpt_service.format.layout import Name
from ckpt_service.format.regions import Ints

MAX_BLOCK_BYTES = 4 << 20
MAX_VALUE_BYTES = 1 << 30
MAX_PART_BYTES = 2 << 30
MAX_OBJECT_BYTES = 64 << 20


def part_name(rank: int) -> str:
    return f"rank-{rank:05d}.part"


def data_name(rank: int, number: int) -> str:
    return f"rank-{rank:05d}-{number:05d}.data"


@functools.lru_cache(1 << 16)
def piece_key(name: Name, ordinal: int = 0) -> int:
    """What a part calls a piece. `ordinal` counts the pieces of that tensor which the rank has before it."""
    return xxh3_64_intdigest(pack(name), ordinal)


@dataclass(frozen=True, eq=False)
class RankPart:
    """`blocks` and `objects` are edges: where each starts in the stream, and then where the stream ends."""

    keys: Hashes  # of the pieces in the stream
    offsets: Ints
    block_bytes: int
    blocks: Ints
    objects: Ints
    checksums: Hashes
    inherited: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))  # keys of pieces that the base has
    values: dict[Name, bytes] = field(default_factory=dict)
    version: int = 2

    @classmethod
    def plan(cls, keys: Hashes, sizes: Ints, block_bytes: int, object_bytes: int, split: int = 0) -> Self:
        """Lay out a stream whose checksums are yet to come. The piece numbered `split` starts an object."""
        offsets = edges_of(sizes)
        blocks = edges_of(Blocks.of(sizes, block_bytes).sizes)
        objects = [0]
        edges = blocks.tolist()
        for end in offsets[[split, -1]].tolist():
            objects += coarser(edges, object_bytes, objects[-1], end)[1:]
        return cls(keys, offsets[:-1], block_bytes, blocks, np.array(objects), np.zeros(len(blocks) - 1, np.uint64))

    def inheriting(self, split: int) -> Self:
        """Leave the pieces from `split` on to the base. It must be where `plan` has started an object."""
        if split < len(self.offsets):
            end = self.offsets[split]
        else:
            end = self.stream_bytes
        blocks = self.blocks[self.blocks <= end]
        return replace(
            self,
            keys=self.keys[:split],
            offsets=self.offsets[:split],
            blocks=blocks,
            objects=self.objects[self.objects <= end],
            checksums=self.checksums[: len(blocks) - 1],
            inherited=self.keys[split:],
        )

    @property
    def stream_bytes(self) -> int:
        return int(self.objects[-1])

    @property
    def sizes(self) -> Ints:
        """The bytes of each piece. A part of format 1 does not say."""
        return np.diff(self.offsets, append=self.stream_bytes)

    @property
    def object_count(self) -> int:
        return len(self.objects) - 1

    def span_of(self, number: int) -> tuple[int, int]:
        """Where a data object starts and ends in the stream."""
        return int(self.objects[number]), int(self.objects[number + 1])

    def size_of(self, number: int) -> int:
        return int(self.objects[number + 1] - self.objects[number])

    def object_at(self, offset: int) -> int:
        return int(self.objects.searchsorted(offset, "right")) - 1

    def blocks_in(self, start: int, end: int) -> slice:
        """Number the blocks that hold a range of the stream."""
        return slice(int(self.blocks.searchsorted(start, "right")) - 1, int(self.blocks.searchsorted(end)))

    def windows(self, limit: int) -> list[int]:
        """Cut the stream into runs of whole blocks, each within one object and of at most `limit` bytes."""
        spans = itertools.pairwise(self.objects.tolist())
        return [0, *(edge for span in spans for edge in coarser(self.blocks.data, limit, *span)[1:])]

    def hash(self, offset: int, data: memoryview) -> list[int]:
        """Work out the checksums of the whole blocks that `data` holds, from `offset` of the stream."""
        held = self.blocks_in(offset, offset + len(data))
        edges = self.blocks[held.start : held.stop + 1].tolist()
        if self.version > 1:
            return checksums_of(data, edges, GRAIN_BYTES)
        return checksums_of(data, edges, grain_bytes=1)

    def matches(self, offset: int, data: memoryview) -> bool:
        return self.hash(offset, data) == self.checksums[self.blocks_in(offset, offset + len(data))].tolist()

    def content_of(self, number: int) -> int:
        """A number that two data objects share only if they hold the same bytes."""
        held = self.blocks_in(*self.span_of(number))
        sizes = np.diff(self.blocks[held.start : held.stop + 1])
        return xxh3_64_intdigest(sizes.tobytes() + self.checksums[held].tobytes())

    def offset_of(self, key: int) -> int | None:
        keys, offsets = self._by_key
        at = bisect.bisect_left(keys, key)
        if at < len(keys) and keys[at] == key:
            return offsets[at]
        return None

    def inherits(self, key: int) -> bool:
        return key in self._inherited

    def encode(self) -> bytes:
        body = {
            "keys": self.keys.astype("<u8").tobytes(),
            "sizes": self.sizes.astype("<u8").tobytes(),
            "block_bytes": self.block_bytes,
            "objects": np.diff(self.objects).astype("<u8").tobytes(),
            "checksums": self.checksums.astype("<u8").tobytes(),
            "inherited": self.inherited.astype("<u8").tobytes(),
            "values": list(self.values.items()),
        }
        return seal(body, "a rank's plain data", MAX_PART_BYTES)

    @classmethod
    def decode(cls, data: bytes, path: str, checksum: int | None = None) -> Self:
        body = unseal(data, path, checksum)
        with parsing(path):
            values = dict(body["values"])
            block_bytes = natural(body["block_bytes"])
            _require(0 < block_bytes <= MAX_BLOCK_BYTES and {bytes}.issuperset(map(type, values.values())))
            if version_of(data) > 1:
                decode = cls._decode
            else:
                decode = cls._decode_format_1
            return replace(decode(body, block_bytes), values=values)

    @classmethod
    def _decode(cls, body: dict[str, Any], block_bytes: int) -> Self:
        keys, checksums, inherited = (np.frombuffer(body[name], "<u8") for name in ("keys", "checksums", "inherited"))
        sizes = np.frombuffer(body["sizes"], "<i8")
        object_sizes = np.frombuffer(body["objects"], "<i8")
        _require(len(keys) == len(sizes) and ((sizes >= 0) & (sizes <= len(checksums) * block_bytes)).all())
        _require((-(-sizes // block_bytes)).sum() == len(checksums))
        _require(((object_sizes > 0) & (object_sizes <= MAX_OBJECT_BYTES)).all())
        blocks = edges_of(Blocks.of(sizes, block_bytes).sizes)
        objects = edges_of(object_sizes)
        _require(objects[-1] == blocks[-1] and (blocks[blocks.searchsorted(objects)] == objects).all())
        return cls(keys, edges_of(sizes)[:-1], block_bytes, blocks, objects, checksums, inherited)

    @classmethod
    def _decode_format_1(cls, body: dict[str, Any], block_bytes: int) -> Self:
        """Its blocks and objects are of even size, and take no notice of where a piece starts."""
        end = natural(body["stream_bytes"])
        object_bytes = natural(body["object_bytes"])
        checksums = np.frombuffer(body["checksums"], ">u8")
        rows = np.frombuffer(body["offsets"], "<u8").reshape(-1, 2)
        _require(0 < object_bytes <= MAX_OBJECT_BYTES and object_bytes % block_bytes == 0)
        _require(len(checksums) == -(-end // block_bytes) and (rows[:, 1] <= end).all())
        blocks = np.append(np.arange(0, end, block_bytes), end)
        objects = np.append(np.arange(0, end, object_bytes), end)
        return cls(rows[:, 0], rows[:, 1].astype(np.int64), block_bytes, blocks, objects, checksums, version=1)

    @functools.cached_property
    def _by_key(self) -> tuple[memoryview, memoryview]:
        order = self.keys.argsort()
        return self.keys[order].astype(np.uint64).data, self.offsets[order].data

    @functools.cached_property
    def _inherited(self) -> frozenset[int]:
        return frozenset(self.inherited.tolist())


def _require(is_sound: object) -> None:
    if not is_sound:
        raise ValueError("its sizes do not agree")
