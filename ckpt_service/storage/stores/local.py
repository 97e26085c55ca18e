"""A store on a local or network file system. fsspec's own never syncs, and its create is not atomic."""

import errno
import fcntl
import io
import mmap
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ckpt_service.errors import DamageError, MissingError, StorageError, VanishedError, explain
from ckpt_service.storage.stores.store import Bytes, Store, too_large

# An object has such a name until it is whole.
STAGED_NAME = re.compile(r"\..+\.[0-9a-f]{32}\.tmp")

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
# By default, NFS remembers for up to a minute that a name was not there.
_CACHED_MISS_S = 65
_DIRECT_BYTES = 4 << 20
_OWN_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "rootfs", "overlay"}


class LocalStore(Store):
    is_local = True

    def put(self, path: str, data: Bytes) -> None:
        with _reporting("write", path):
            if len(data) or not _create_empty(path):
                with _staged(path, data) as staged:
                    os.replace(staged, path)

    def create(self, path: str, data: bytes) -> bool:
        with _reporting("write", path), _staged(path, data) as staged:
            try:
                os.link(staged, path)
            except FileExistsError:
                # NFS reports a link that it made and whose reply it lost as a conflict.
                return os.path.samefile(staged, path)
            except OSError as error:
                if error.errno in _NO_HARD_LINKS:
                    raise StorageError(
                        f"cannot create {path} atomically: its file system has no hard links. "
                        "If it is a mounted bucket, give the bucket's URL instead"
                    ) from error
                raise
            # A writer that crashed may have made these folders, and never synced their names.
            with suppress(PermissionError):
                parent = os.path.dirname(os.path.dirname(path))
                _sync_folder(parent)
                _sync_folder(os.path.dirname(parent))
        return True

    def get(self, path: str, max_bytes: int) -> bytes:
        with _reading(path) as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise too_large(path, max_bytes)
            return file.read()

    def put_file(self, path: str, file: str) -> None:
        with _reporting("write", path):
            _make_folder(os.path.dirname(path))
            shutil.move(file, path)
            _sync_folder(os.path.dirname(path))

    def size(self, path: str) -> int:
        with _reading(path) as file:
            return os.fstat(file.fileno()).st_size

    def modified_at(self, path: str) -> float:
        with _reporting("read", path):
            return os.stat(path).st_mtime

    def read_into(self, path: str, offset: int, into: memoryview) -> int:
        with _reading(path) as file:
            file.seek(offset)
            return file.readinto(into)

    def names(self, path: str) -> list[str]:
        with _reporting("list", path):
            try:
                return os.listdir(path)
            except (FileNotFoundError, NotADirectoryError):
                return []

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with _reporting("delete", path), suppress(FileNotFoundError):
                os.unlink(path)
        for folder in {os.path.dirname(path) for path in paths}:
            with _reporting("delete in", folder), suppress(FileNotFoundError):
                _sync_folder(folder)

    def is_remote(self, path: str) -> bool:
        place = Path(path).resolve()
        return not _is_on_own_disk([place, *place.parents])

    def wait_for(self, path: str) -> None:
        folders = Path(path).parents
        deadline = time.monotonic() + _CACHED_MISS_S
        while not os.path.exists(path) and time.monotonic() < deadline and not _is_on_own_disk(folders):
            for folder in reversed(folders):
                with suppress(OSError):
                    os.scandir(folder).close()  # opening a folder makes NFS ask whether it has changed
            time.sleep(0.2)

    def make_folder(self, path: str) -> None:
        with _reporting("write", path):
            _make_folder(path)

    def remove_empty(self, path: str) -> None:
        with suppress(OSError):
            os.rmdir(path)


def _is_on_own_disk(folders: Sequence[Path]) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[folder] for folder in folders if folder in kinds), "overlay") in _OWN_DISKS


@contextmanager
def _reporting(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if action == "read" and isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
            raise MissingError(f"{path} is missing") from error
        failure = f"cannot {action} {path}: {explain(error)}"
        if action == "write" and isinstance(error, FileNotFoundError):
            raise VanishedError(failure) from error
        raise StorageError(failure) from error


@contextmanager
def _reading(path: str) -> Iterator[io.BufferedReader]:
    # Opening a named pipe would wait for a writer, and a device may have no end.
    with (
        _reporting("read", path),
        open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file,
    ):
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise DamageError(f"{path} is not a regular file")
        yield file


def _create_empty(path: str) -> bool:
    """An empty file is whole from the start, so it needs no staged one that a kill would leave. False if it exists."""
    folder = os.path.dirname(path)
    _make_folder(folder)
    try:
        with open(path, "xb") as file:
            os.fsync(file.fileno())
    except FileExistsError:
        return False
    _sync_folder(folder)
    return True


@contextmanager
def _staged(path: str, data: Bytes) -> Iterator[str]:
    """Give a synced temporary file beside `path`, and sync the folder once it has its name."""
    folder, name = os.path.split(path)
    _make_folder(folder)
    staged = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.tmp")
    try:
        with open(staged, "xb") as file:
            done = _write_direct(file.fileno(), memoryview(data))
            file.seek(done)
            file.write(memoryview(data)[done:])
            file.flush()
            os.fsync(file.fileno())
        yield staged
    finally:
        with suppress(FileNotFoundError):
            os.unlink(staged)
    _sync_folder(folder)


def _write_direct(descriptor: int, data: memoryview) -> int:
    """Write whole pages past the page cache, whose copy training would pay for. Returns how many bytes that took.

    Memory that is not aligned, and some file systems, are refused. A real fault will show in the ordinary write too.
    """
    if len(data) < _DIRECT_BYTES:
        return 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return os.write(descriptor, data[: len(data) - len(data) % mmap.PAGESIZE])
    except OSError:
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        _make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have nothing to sync
            raise
    finally:
        os.close(descriptor)
