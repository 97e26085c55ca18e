"""A store on any other fsspec back end. Its writes are as atomic as the back end makes them."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from fsspec import AbstractFileSystem
from fsspec.dircache import DirCache

from ckpt_service.errors import MissingError, StorageError, VanishedError
from ckpt_service.storage.stores.store import Bytes, Store, too_large


class GenericStore(Store):
    has_atomic_create = False  # fsspec does not say which back ends have one

    def __init__(self, fs: AbstractFileSystem, redact: Callable[[str], str]) -> None:
        """Take `fs` over, and turn its cache off: a cached listing would hide what other processes write."""
        self._fs = fs
        self._redact = redact
        fs.dircache = DirCache(use_listings_cache=False)

    def put(self, path: str, data: Bytes) -> None:
        with self._reporting("write", path):
            self._write(path, lambda: self._fs.pipe_file(path, bytes(data)))

    def create(self, path: str, data: bytes) -> bool:
        with self._reporting("write", path), suppress(FileExistsError):
            self._write(path, lambda: self._fs.pipe_file(path, data, mode="create"))
        # Most back ends look and then write, so two writers can both get this far.
        return self.holds(path, data)

    def get(self, path: str, max_bytes: int) -> bytes:
        if self.size(path) > max_bytes:
            raise too_large(self._redact(self._fs.unstrip_protocol(path)), max_bytes)
        with self._reporting("read", path):
            return self._fs.cat_file(path)

    def put_file(self, path: str, file: str) -> None:
        with self._reporting("write", path):
            self._write(path, lambda: self._fs.put_file(file, path))

    def size(self, path: str) -> int:
        with self._reporting("read", path):
            info = self._fs.info(path)
            if info["type"] == "directory":
                raise FileNotFoundError(path)
            return int(info["size"])

    def modified_at(self, path: str) -> float:
        self.size(path)  # Arrow gives a missing object the time None
        with self._reporting("read", path):
            return self._fs.modified(path).timestamp()

    def read_into(self, path: str, offset: int, into: memoryview) -> int:
        try:
            with self._reporting("read", path):
                data = self._fs.cat_file(path, start=offset, end=offset + len(into))
                into[: len(data)] = data
        except StorageError:
            if self.size(path) > offset:
                raise
            return 0  # Azure refuses a range that starts past the end
        return len(data)

    def names(self, path: str) -> list[str]:
        with self._reporting("list", path):
            try:
                found = [entry.strip("/") for entry in self._fs.ls(path, detail=False)]
            except (FileNotFoundError, NotADirectoryError):
                return []
        return [posixpath.basename(entry) for entry in found if entry != path.strip("/")]

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            # rm_file, unlike rm, takes brackets and stars literally.
            with self._reporting("delete", path), suppress(FileNotFoundError):
                self._fs.rm_file(path)

    def remove_empty(self, path: str) -> None:
        if "/" not in path.rstrip("/"):
            return  # it is a bucket
        # Arrow's rmdir takes the contents too.
        with suppress(StorageError), self._reporting("delete", path):
            if not self.names(path) and self._fs.isdir(path):
                self._fs.rmdir(path)
                # That of adlfs is only for containers. In a hierarchical namespace an empty folder goes as a blob does.
                if self._fs.isdir(path):
                    self._fs.rm_file(path)

    def _write(self, path: str, write: Callable[[], object]) -> None:
        """Make the folder only if the write fails. An object store needs none, and asks for rights on the bucket."""
        try:
            write()
        except FileExistsError:
            raise
        except Exception as error:  # back ends have no common error for a missing folder
            try:
                self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
            except Exception:
                if isinstance(error, FileNotFoundError):
                    raise
                raise error from None
            write()

    @contextmanager
    def _reporting(self, action: str, path: str) -> Iterator[None]:
        try:
            self._fs.invalidate_cache()  # for a file system inside this one, or with a cache of its own making
            yield
        except Exception as error:  # back ends raise their client library's errors
            url = self._fs.unstrip_protocol(path)
            if action == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise MissingError(self._redact(f"{url} is missing")) from None
            failure = self._redact(f"cannot {action} {url}: {type(error).__name__}: {error}")
            if action == "write" and isinstance(error, FileNotFoundError):
                raise VanishedError(failure) from None
            raise StorageError(failure) from None
