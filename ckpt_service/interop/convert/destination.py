"""Files too large to hold in memory, written to any store so that a failure leaves none of them."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

from ckpt_service.errors import CheckpointError, StorageError, explain
from ckpt_service.storage.stores import Folder
from ckpt_service.storage.stores.local import LocalStore


class Destination:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._written: list[str] = []
        self._made: list[Path] = []  # the local folders that were not there

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            with suppress(CheckpointError):
                self._folder.delete(self._written)
            for made in sorted(self._made, reverse=True):
                with suppress(OSError):
                    made.rmdir()

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """The file gets its name once it is whole. On a remote store it passes through the temporary folder."""
        place = self._folder / name
        is_local = isinstance(self._folder.store, LocalStore)
        if is_local:
            staging = self._folder.path
        else:
            staging = tempfile.gettempdir()
        staged = os.path.join(staging, f".{uuid.uuid4().hex}.tmp")
        try:
            if is_local:
                self._made += [parent for parent in Path(place.path).parents if not parent.exists()]
            os.makedirs(staging, exist_ok=True)
            with open(staged, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            place.store.put_file(place.path, staged)
            self._written.append(name)
        except OSError as error:
            raise StorageError(f"cannot write {place.url}: {explain(error)}") from error
        finally:
            with suppress(OSError):
                os.unlink(staged)
