"""The index: the layout, and the checksum of each rank's part. The manifest holds its checksum."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ckpt_service.format.envelope import parsing, seal, unseal, version_of
from ckpt_service.format.layout import MAX_RANKS, Layout, Name, as_name
from ckpt_service.format.manifest import Attempt

INDEX = "index"
MAX_INDEX_BYTES = 256 << 20
# A job's checkpoints nearly always have the same one.
decode_layout = functools.lru_cache(1)(Layout.decode)


class Findings(NamedTuple):
    """What a save has learnt of its tensors' values. Each is None if it did not look."""

    not_finite: tuple[Name, ...] | None = None  # those that hold NaN or an infinity
    varying: tuple[Name, ...] | None = None  # the non-persistent buffers that have changed since their job began


def encode_index(
    layout: bytes,
    part_checksums: Sequence[int],
    unequal: Iterable[Name],
    base: Attempt | None = None,
    findings: Findings | None = None,
) -> bytes:
    """Seal an index. It takes the layout encoded, since that seldom changes between saves."""
    parts = np.array(part_checksums, "<u8").tobytes()
    body = {"layout": layout, "parts": parts, "unequal": list(unequal), "base": base}
    return seal(body | (findings or Findings())._asdict(), "the index", MAX_INDEX_BYTES)


def base_in_index(data: bytes, path: str) -> Attempt | None:
    """Find which base a save will name, while it has an index and no manifest yet."""
    body = unseal(data, path)
    with parsing(path):
        if not body.get("base"):
            return None
        return Attempt.decode(body["base"])


@dataclass(frozen=True)
class Index:
    layout: Layout
    part_checksums: list[int]
    unequal: frozenset[Name]  # what differed between ranks, so that each stored its own
    findings: Findings

    @classmethod
    def decode(cls, data: bytes, path: str, checksum: int) -> Self:
        body = unseal(data, path, checksum)
        with parsing(path):
            if len(body["parts"]) > 8 * MAX_RANKS:
                raise ValueError(f"it is past the limit of {MAX_RANKS} ranks")
            parts = np.frombuffer(body["parts"], "<u8").tolist()
            if version_of(data) > 2:
                unequal = body["unequal"]
            else:
                unequal = body["diverged"]
            findings = Findings(_names(body.get("not_finite")), _names(body.get("varying")))
            return cls(decode_layout(body["layout"]), parts, frozenset(map(as_name, unequal)), findings)


def _names(listed: Iterable[object] | None) -> tuple[Name, ...] | None:
    if listed is None:
        return None
    return tuple(map(as_name, listed))
