"""A part: what one rank stored.

The rank's pieces lie end to end in one stream of bytes, which is cut into data objects of equal size
and checksummed in blocks. The part holds the pieces' offsets, the checksums and the rank's values.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from ckpt_service.format.envelope import natural, pack, parsing, seal, unseal
from ckpt_service.format.layout import Name

CHECKSUM_BYTES = 8
MIN_BLOCK_BYTES = 64 << 10
MAX_BLOCK_BYTES = 4 << 20
MAX_VALUE_BYTES = 1 << 30
MAX_PART_BYTES = 2 << 30
MAX_OBJECT_BYTES = 64 << 20

_OFFSET = np.dtype([("name", "<u8"), ("offset", "<u8")])


def part_name(rank: int) -> str:
    return f"rank-{rank:05d}.part"


def data_name(rank: int, number: int) -> str:
    return f"rank-{rank:05d}-{number:05d}.data"


@functools.lru_cache(1 << 16)
def name_hash(name: Name) -> int:
    return xxh3_64_intdigest(pack(name))


def block_checksums(data: memoryview, block_bytes: int) -> bytes:
    return b"".join(xxh3_64_digest(data[at : at + block_bytes]) for at in range(0, len(data), block_bytes))


def encode_offsets(offsets: Mapping[Name, int]) -> bytes:
    """Sort by the hash of the name, so that a reader finds a piece without parsing the rest."""
    return np.array(sorted((name_hash(name), at) for name, at in offsets.items()), _OFFSET).tobytes()


@dataclass(frozen=True)
class Part:
    stream_bytes: int
    object_bytes: int
    block_bytes: int
    offsets: bytes
    values: dict[Name, bytes]
    checksums: bytes = b""

    @classmethod
    def plan(cls, stream_bytes: int, object_bytes: int, offsets: bytes) -> Self:
        """Describe a stream that is yet to be written. Small blocks waste less of a read; large ones hash faster."""
        wanted = max(1 << (stream_bytes >> 12).bit_length(), MIN_BLOCK_BYTES)
        return cls(stream_bytes, object_bytes, min(wanted, MAX_BLOCK_BYTES, object_bytes), offsets, {})

    @property
    def objects(self) -> int:
        return -(-self.stream_bytes // self.object_bytes)

    def size_of(self, number: int) -> int:
        """The bytes in one data object."""
        return min(self.object_bytes, self.stream_bytes - number * self.object_bytes)

    def matches(self, offset: int, data: memoryview) -> bool:
        """Whether whole blocks from `offset` of the stream have their checksums."""
        first = offset // self.block_bytes * CHECKSUM_BYTES
        return self.checksums.startswith(block_checksums(data, self.block_bytes), first)

    def offset_of(self, hashed_name: int) -> int | None:
        rows = np.frombuffer(self.offsets, "<u8")
        at = 2 * int(rows[::2].searchsorted(np.uint64(hashed_name)))
        return int(rows[at + 1]) if at < len(rows) and int(rows[at]) == hashed_name else None

    def encode(self) -> bytes:
        return seal({**vars(self), "values": list(self.values.items())}, "a rank's plain data", MAX_PART_BYTES)

    @classmethod
    def decode(cls, data: bytes, path: str, checksum: int) -> Self:
        body = unseal(data, path, checksum)
        with parsing(path):
            part = cls(
                stream_bytes=natural(body["stream_bytes"]),
                object_bytes=natural(body["object_bytes"]),
                block_bytes=natural(body["block_bytes"]),
                offsets=memoryview(body["offsets"]).tobytes(),
                values=dict(body["values"]),
                checksums=memoryview(body["checksums"]).tobytes(),
            )
            blocks = -(-part.stream_bytes // part.block_bytes)
            if (
                not part.block_bytes <= min(part.object_bytes, MAX_BLOCK_BYTES)
                or part.object_bytes % part.block_bytes
                or part.object_bytes > MAX_OBJECT_BYTES
                or not {bytes}.issuperset(map(type, part.values.values()))
                or len(part.checksums) != blocks * CHECKSUM_BYTES
                or len(part.offsets) % _OFFSET.itemsize
            ):
                raise ValueError("its sizes do not agree")
            return part
