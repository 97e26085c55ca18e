"""A run as readers see it: its checkpoints, and the lineage that says which is the latest.

    RUN/epochs/EPOCH                            a writer's claim
    RUN/checkpoints/EPOCH-SEQUENCE-step-STEP/   a checkpoint, if it has a manifest
    RUN/heads/EPOCH-SEQUENCE                    "from here the run goes on from X"
    RUN/pointers/, RUN/marks/                   see the modules of those names

Checkpoints and heads form one history, ordered by position. The lineage is read backwards from its
end: a checkpoint belongs to it, and a head skips back to the place that it names.
"""

import functools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_service.errors import DamageError, MissingError
from ckpt_service.format import MANIFEST, Attempt, Manifest, Position
from ckpt_service.format.index import INDEX
from ckpt_service.format.manifest import Base
from ckpt_service.options import Source
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run.heads import Heads
from ckpt_service.storage.stores import Folder, Location, in_parallel

log = logging.getLogger("ckpt_service")

_EPOCH = re.compile(r"[0-9]{6,18}")
# With the temporary names that a local store gives them at first.
_NAMES = rf"({INDEX}|rank-\d+\.part|rank-\d+-\d+\.data)"
_OUR_FILE = re.compile(rf"{_NAMES}|\.({MANIFEST}|{_NAMES})\.[0-9a-f]{{32}}\.tmp")

# Where a plug-in puts the run, in its framework's own folder.
RUN_FOLDER = "ckpt-service"


def position_of(path: str) -> Position:
    """The place in its run of the checkpoint or pointer at `path`."""
    attempt = Attempt.parse(path.rstrip("/").rpartition("/")[2])
    return attempt.position if attempt else Position(0, 0)


def our_files(folder: Folder) -> list[str]:
    """List the files of ours in a checkpoint's folder, apart from the manifest."""
    return list(filter(_OUR_FILE.fullmatch, folder.names()))


def read_manifest(folder: Folder) -> Manifest:
    """Read and check a manifest. Raises MissingError if `folder` is no checkpoint."""
    manifest, named = folder.read(MANIFEST, Manifest.decode), Attempt.parse(folder.name)
    # Elsewhere a name means nothing. In a run it decides which checkpoint is the latest.
    if named and named != manifest.attempt and folder.parent.name == "checkpoints":
        raise DamageError(f"{folder.url_of(MANIFEST)} is in the wrong folder: it belongs to {manifest.attempt.name}")
    return manifest


def read_base(folder: Folder, base: Base) -> Manifest:
    """Read the manifest of the base that the checkpoint in `folder` names, and check that it is that very one."""
    place = folder.parent / base.attempt.name
    try:
        manifest = read_manifest(place)
        if manifest.index_checksum != base.index_checksum or manifest.base:
            raise DamageError("another checkpoint has its name")
    except DamageError as error:
        advice = ". To take an incremental checkpoint elsewhere, use `ckpt-service copy`" * isinstance(
            error, MissingError
        )
        raise DamageError(f"{folder.url} needs its base {place.url}, but {error}{advice}") from None
    return manifest


@dataclass(frozen=True)
class Run:
    folder: Folder

    @property
    def epochs(self) -> Folder:
        return self.folder / "epochs"

    @functools.cached_property
    def heads(self) -> Heads:
        return Heads(self.folder / "heads")

    def folder_of(self, attempt: Attempt) -> Folder:
        return self.folder / "checkpoints" / attempt.name

    def attempt_at(self, url: str) -> Attempt | None:
        """The attempt of this run whose folder `url` is."""
        parent, _, name = url.rpartition("/")
        return Attempt.parse(name) if parent == self.folder.url_of("checkpoints") else None

    def claimed_epochs(self) -> list[int]:
        return sorted(map(int, filter(_EPOCH.fullmatch, self.epochs.names())))

    def newest_epoch(self) -> int:
        return max(self.claimed_epochs(), default=0)

    def files_of(self, attempt: Attempt) -> list[str]:
        return our_files(self.folder_of(attempt))

    def delete_files(self, attempt: Attempt) -> None:
        """Delete our files from an attempt that has no manifest."""
        folder = self.folder_of(attempt)
        folder.delete(self.files_of(attempt))
        folder.store.remove_empty(folder.path)

    def attempts(self) -> list[Attempt]:
        """List the folders of saves, in the order saved."""
        return sorted(filter(None, map(Attempt.parse, (self.folder / "checkpoints").names())))

    def is_committed(self, attempt: Attempt) -> bool:
        """Whether it has a manifest, sound or not."""
        try:
            self.folder_of(attempt).get(MANIFEST)
        except DamageError as error:
            return not isinstance(error, MissingError)
        return True

    def lineage(self, snapshots: Iterable[Attempt] = ()) -> Iterator[Attempt | Source]:
        """The attempts that lead to the run's present state, newest first, committed or not.

        If the run went on from somewhere outside it, that source comes last. `snapshots` take their places
        in the history as if they had folders.
        """
        given: set[Attempt] = set()
        while True:
            heads = None
            try:
                history: dict[Position, Attempt | None] = {
                    item.position: item for item in (*snapshots, *self.attempts())
                }
                history.update(dict.fromkeys(heads := self.heads.positions()))
                for item in self._follow(history):
                    if isinstance(item, Source) or item not in given:
                        yield item
                    given.update([item] if isinstance(item, Attempt) else ())
                return
            except DamageError:
                # The writer may have deleted a head that a newer event has made needless.
                if heads is None or set(heads) <= set(self.heads.positions()):
                    raise

    def _follow(self, history: dict[Position, Attempt | None]) -> Iterator[Attempt | Source]:
        limit = None
        for position in sorted(history, reverse=True):
            if limit is not None and position > limit:
                continue
            event = history[position] or self.heads.read(position)
            if isinstance(event, Position):
                limit = event
                continue
            yield event
            if isinstance(event, Source):
                return

    def info(self, attempt: Attempt) -> CheckpointInfo:
        """Describe a checkpoint. Raises MissingError if the attempt is none."""
        return read_manifest(folder := self.folder_of(attempt)).info(folder.url)

    def checkpoints(self, attempts: Sequence[Attempt] | None = None) -> list[CheckpointInfo]:
        """Describe those of `attempts` that have a sound manifest; by default, of all in the order saved."""

        def info(attempt: Attempt) -> CheckpointInfo | None:
            try:
                return self.info(attempt)
            except DamageError as error:
                if not isinstance(error, MissingError):
                    log.warning("left out of the list: %s", error)
                return None

        return list(filter(None, in_parallel(info, self.attempts() if attempts is None else attempts)))


def list_checkpoints(
    url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> list[CheckpointInfo]:
    """List the committed checkpoints of the run at `url`, in the order saved. `storage_options` are for fsspec."""
    return Run(Location.of(url, storage_options).open()).checkpoints()
