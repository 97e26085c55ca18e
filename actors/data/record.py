"""The keys that one rank has seen. They are kept compressed, so that a save only copies bytes.

A *page* holds sorted keys: the first as 8 bytes, the width of the gaps between them as 1 byte, and then a zlib stream
of those gaps, with the lowest byte of each first, then the next byte of each, and so on. All numbers are little-endian.
"""

import struct
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from zlib_ng import zlib_ng

from ckpt_service.actors.data.keys import Keys

_HEADER = struct.Struct("<QB")
_PAGE_KEYS = 1 << 16
_LOOSE_KEYS = 1 << 13  # so many are compressed in a step or a save, at most
# Keys that lie closer together compress better. A merge rewrites all pages, so it waits until it has enough to gain.
_MERGE_FROM_BYTES = 1 << 18
_MERGE_FROM_SHARE = 0.25
_MERGE_KEYS = 1 << 22


class Record:
    """Is used by the training thread. `merged` are pages in order that do not overlap, and `recent` are any others."""

    def __init__(self, merged: Sequence[bytes] = (), recent: Sequence[bytes] = ()) -> None:
        self._merged = list(merged)
        self._recent = list(recent)
        self._loose = np.empty(_LOOSE_KEYS, np.uint64)
        self._loose_count = 0
        self._merge: Future[tuple[list[bytes], int]] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self._merged or self._recent or self._loose_count)

    def add(self, keys: Keys) -> None:
        end = self._loose_count + len(keys)
        if end <= _LOOSE_KEYS:
            self._loose[self._loose_count : end] = keys
            self._loose_count = end
            return
        self._recent += _pages(np.sort(np.concatenate([self._loose[: self._loose_count], keys])))
        self._loose_count = 0
        self._adopt_merge()
        worthwhile_bytes = max(_MERGE_FROM_BYTES, _MERGE_FROM_SHARE * sum(map(len, self._merged)))
        if not self._merge and sum(map(len, self._recent)) > worthwhile_bytes:
            thread = ThreadPoolExecutor(1, "ckpt-record")
            self._merge = thread.submit(_merge, self._merged, list(self._recent))
            thread.shutdown(wait=False)

    def pages(self) -> tuple[list[bytes], list[bytes]]:
        """Give the merged pages and the recent ones."""
        self._adopt_merge()
        return list(self._merged), self._recent + _pages(np.sort(self._loose[: self._loose_count]))

    def _adopt_merge(self) -> None:
        if self._merge and self._merge.done():
            self._merged, taken = self._merge.result()
            del self._recent[:taken]
            self._merge = None


def keys_in(page: bytes) -> Keys:
    first, width = _HEADER.unpack_from(page)
    planes = np.frombuffer(zlib_ng.decompress(page[_HEADER.size :]), np.uint8).reshape(width, -1)
    gaps = np.zeros(planes.shape[1] + 1, np.uint64)
    gaps[0] = first
    for at, plane in enumerate(planes):
        gaps[1:] |= plane.astype(np.uint64) << np.uint64(8 * at)
    return gaps.cumsum()


def _pages(keys: Keys) -> list[bytes]:
    """Compress sorted keys."""
    if not len(keys):
        return []
    return [_page(part) for part in np.array_split(keys, -(-len(keys) // _PAGE_KEYS))]


def _page(keys: Keys) -> bytes:
    gaps = np.diff(keys)
    width = (int(gaps.max(initial=1)).bit_length() + 7) // 8
    stream = zlib_ng.compressobj(strategy=zlib_ng.Z_RLE)
    parts = [_HEADER.pack(int(keys[0]), width)]
    for at in range(width):
        plane = (gaps >> np.uint64(8 * at)).astype(np.uint8)
        parts += [stream.compress(plane.tobytes()), stream.flush(zlib_ng.Z_BLOCK)]  # each gets a code of its own
    return b"".join([*parts, stream.flush()])


def _merge(merged: list[bytes], recent: list[bytes]) -> tuple[list[bytes], int]:
    """Take the first of the recent pages into the merged ones. Returns those, and how many it has taken."""
    taken = []
    count = 0
    for page in recent:
        taken.append(keys_in(page))
        count += len(taken[-1])
        if count >= _MERGE_KEYS:
            break
    keys = np.sort(np.concatenate(taken))
    if not merged:
        return _pages(keys), len(taken)
    firsts = np.array([_HEADER.unpack_from(page)[0] for page in merged[1:]], np.uint64)
    pages = []
    for page, more in zip(merged, np.split(keys, np.searchsorted(keys, firsts)), strict=True):
        if len(more):
            pages += _pages(np.sort(np.concatenate([keys_in(page), more]), kind="stable"))
        else:
            pages.append(page)
    return pages, len(taken)
