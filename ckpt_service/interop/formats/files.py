"""A file on any store, or a range of one, read in parts."""

import io
import json
from dataclasses import dataclass, replace
from typing import Any, Self

from ckpt_service.errors import DamageError, MissingError
from ckpt_service.storage.stores import Folder
from ckpt_service.storage.stores.store import SeekableReader

MAX_METADATA_BYTES = 1 << 30
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class File:
    """Implements `Stream`. Other formats have no checksums that a ranged read could be checked against."""

    place: Folder
    size: int
    start: int = 0
    block_bytes = 16 << 10

    @classmethod
    def at(cls, place: Folder) -> Self:
        """Open the file at a place. Raises MissingError if there is none."""
        return cls(place, place.store.size(place.path))

    def shard(self, name: str) -> "File":
        """Open a file that this one lists, and that lies beside it."""
        if name.startswith("/") or ".." in name.split("/") or "\0" in name:
            raise DamageError(f"{self.url} names a shard outside its folder: {name!r:.200}")
        try:
            return File.at(self.place.parent / name)
        except MissingError:
            raise DamageError(f"the shard {name}, which {self.url} lists, is missing") from None

    @property
    def url(self) -> str:
        return self.place.url

    @property
    def identity(self) -> str:
        return f"{self.url} {self.start} {self.size}"

    def part(self, offset: int, size: int) -> Self:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DamageError(
                f"{self.url} is truncated or damaged: it has {self.start + self.size} bytes, and should have data up "
                f"to byte {self.start + offset + size}"
            )
        return replace(self, size=size, start=self.start + offset)

    def read_into(self, offset: int, into: memoryview) -> None:
        start = self.part(offset, len(into)).start
        if len(into) and self.place.store.read_into(self.place.path, start, into) != len(into):
            raise DamageError(f"{self.url} has become shorter while it was being read")

    def read(self, offset: int, size: int) -> bytes:
        if size > MAX_METADATA_BYTES:
            raise DamageError(f"{self.url} is damaged, or its metadata is past the limit of 1 GiB")
        data = bytearray(self.part(offset, size).size)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def head(self) -> bytes:
        """Read its first bytes. Raises if it only stands in for a file."""
        head = self.read(0, min(self.size, 64))
        if not head:
            raise DamageError(f"{self.url} is empty")
        if head.startswith(_LFS_POINTER):
            raise DamageError(f"{self.url} is a Git LFS pointer, not the file itself: run `git lfs pull`")
        return head

    def json(self) -> Any:
        self.head()
        try:
            return json.loads(self.read(0, self.size))  # which detects a BOM, and UTF-16
        except (ValueError, RecursionError) as error:
            raise DamageError(f"{self.url} is not valid JSON: {error}") from None

    def open(self, buffer_bytes: int = 64 << 10) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self), buffer_bytes)


class _Reader(SeekableReader):
    def __init__(self, file: File) -> None:
        super().__init__(file.size)
        self._file = file

    def readinto(self, into: Any) -> int:
        count = max(0, min(len(into), self._file.size - self.at))
        if count:
            self._file.read_into(self.at, memoryview(into)[:count])
        self.at += count
        return count
