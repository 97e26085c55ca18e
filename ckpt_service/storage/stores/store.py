"""The few operations that we need from storage, and a folder within a store."""

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from ckpt_service.errors import DamageError, MissingError, StorageError
from ckpt_service.format.envelope import MAX_RECORD_BYTES

Bytes = bytes | memoryview
THREADS = 16
_READ_TRIES = 4

T = TypeVar("T")
R = TypeVar("R")


class Store(ABC):
    """Whole, immutable objects under literal paths. Safe to call from many threads.

    An object that is not there raises MissingError. Every other failure raises StorageError, so an
    outage is never taken for absence.
    """

    is_local = False  # so a request costs next to nothing
    has_atomic_create = True  # or else two that create an object at the same moment may both be told that they did

    @abstractmethod
    def put(self, path: str, data: Bytes) -> None:
        """Store an object durably."""

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Store an object durably if there is none. Return False if another is there."""

    @abstractmethod
    def get(self, path: str, max_bytes: int) -> bytes:
        """Read a whole object. Raises `too_large` before it has read more than `max_bytes`."""

    @abstractmethod
    def put_file(self, path: str, file: str) -> None:
        """Store a local file of any size, which may be moved away."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def read_into(self, path: str, offset: int, into: memoryview) -> int:
        """Read a non-empty range, and return its length, which is short only if the object is."""

    @abstractmethod
    def names(self, path: str) -> list[str]:
        """The names of the objects and folders directly in `path`; none if it does not exist."""

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Remove objects durably. It is no error if one is not there."""

    @abstractmethod
    def modified_at(self, path: str) -> float:
        """Give when an object was written, in Unix time by the store's clock."""

    def read_through(self, path: str, span: range, buffer: memoryview, take: Callable[[int, int], None]) -> bool:
        """Read a range through a small buffer, and return False if the object is too short.

        `take` is told the offset and the length of each part while the buffer has it, and perhaps more than once.
        """
        for start in span[:: len(buffer)]:
            count = min(len(buffer), span.stop - start)
            if self.read_into(path, start, buffer[:count]) != count:
                return False
            take(start, count)
        return True

    def is_remote(self, path: str) -> bool:
        """Whether reads there cross a network. The ranks of a host share its own disks through the page cache."""
        return True

    def view(self, path: str, offset: int, count: int) -> memoryview | None:
        """Give a range with no copy, if this process has it in memory that a GPU can read quickly."""
        return None

    def wait_for(self, path: str) -> None:  # noqa: B027
        """Wait, for a bounded time, for an object that another host has written and that a cache may be hiding."""

    def reread(self, read: Callable[[], T]) -> T:
        """Bytes can be damaged on the way with no error. Only what fails every time is damaged at rest."""
        for _ in range(_READ_TRIES - 1):
            try:
                return read()
            except MissingError:
                raise
            except DamageError:
                self.distrust_last_read()
        return read()

    def holds(self, path: str, data: bytes) -> bool:
        """Whether an object that is there is the one that we wrote."""

        def compare() -> None:
            if self.get(path, len(data)) != data:
                raise DamageError("it is another")

        with suppress(DamageError):
            self.reread(compare)
            return True
        return False

    def distrust_last_read(self) -> None:  # noqa: B027
        """What this thread has just read was damaged. A store with several copies turns to another."""

    def make_folder(self, path: str) -> None:  # noqa: B027
        """Make an empty folder, on a store whose folders have owners."""

    def remove_empty(self, path: str) -> None:  # noqa: B027
        """Remove a folder if it is empty, on stores that have folders."""


@dataclass(frozen=True)
class Folder:
    """A path in a store, with the URL that people know it by."""

    store: Store
    path: str
    url: str

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.store, self._path_of(name), self.url_of(name))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        return Folder(self.store, self.path.rpartition("/")[0] or "/", self.url.rpartition("/")[0] or "/")

    def url_of(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}"

    def _path_of(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"

    def put(self, name: str, data: Bytes) -> None:
        self.store.put(self._path_of(name), data)

    def create(self, name: str, data: bytes) -> bool:
        return self.store.create(self._path_of(name), data)

    def get(self, name: str, max_bytes: int = MAX_RECORD_BYTES) -> bytes:
        return self.store.get(self._path_of(name), max_bytes)

    def read(self, name: str, decode: Callable[[bytes, str], T], max_bytes: int = MAX_RECORD_BYTES) -> T:
        """Read an object through `decode`, which is given its bytes and its URL, and checks it."""
        return self.store.reread(lambda: decode(self.get(name, max_bytes), self.url_of(name)))

    def age_s(self, name: str) -> float | None:
        """Give an object's age, or None if it is not there."""
        with suppress(MissingError):
            return max(0.0, time.time() - self.store.modified_at(self._path_of(name)))
        return None

    def read_into(self, name: str, offset: int, into: memoryview) -> None:
        if len(into) and self.store.read_into(self._path_of(name), offset, into) != len(into):
            raise DamageError(f"{self.url_of(name)} is damaged: it ends before byte {offset + len(into)}")

    def names(self) -> list[str]:
        return sorted(self.store.names(self.path))

    def delete(self, names: Iterable[str]) -> None:
        self.store.delete([self._path_of(name) for name in names])


class SeekableReader(io.RawIOBase):
    """The bookkeeping of a read-only file of `size` bytes. A subclass reads from `at`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.at = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.at, io.SEEK_END: self.size}
        at = origins[whence] + offset
        if at < 0:
            raise OSError("cannot seek to before the start")
        self.at = at
        return at


def no_conditional_write(url: str) -> StorageError:
    return StorageError(
        f"cannot create {url} only if it is absent: this storage has no conditional write, which keeps two jobs apart. "
        "On S3, if the server's listings show each write at once, pass storage_options={'conditional_put': False}"
    )


def too_large(path: str, max_bytes: int) -> DamageError:
    return DamageError(f"{path} is damaged, or past the limit of {max_bytes >> 20} MiB for such an object")


def in_parallel(request: Callable[[T], R], items: Iterable[T], threads: int = THREADS) -> list[R]:
    """Make a request for each item, as it comes. After a failure, those not yet begun are dropped."""
    if isinstance(items, Sequence) and len(items) <= 1:
        return [request(item) for item in items]
    pool = ThreadPoolExecutor(threads, thread_name_prefix="ckpt-io")
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)
