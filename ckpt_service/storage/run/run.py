"""A run as readers see it: its checkpoints, and the lineage that says which is the latest.

    RUN/epochs/EPOCH                            a writer's claim
    RUN/checkpoints/EPOCH-SEQUENCE-step-STEP/   a checkpoint, if it has a manifest
    RUN/heads/EPOCH-SEQUENCE                    "from here the run goes on from X"
    RUN/pointers/, RUN/marks/, RUN/pins/        see the modules of those names

Checkpoints and heads form one history, ordered by position. The lineage is read backwards from its
end: a checkpoint belongs to it, and a head skips back to the place that it names.
"""

import functools
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from ckpt_service.errors import CheckpointError, DamageError, MissingError
from ckpt_service.format import MANIFEST, Attempt, Manifest, Position
from ckpt_service.format.index import INDEX
from ckpt_service.format.manifest import Base
from ckpt_service.source import Source
from ckpt_service.storage.run.heads import Heads, Target
from ckpt_service.storage.stores import Folder

_EPOCH = re.compile(r"[0-9]{6,18}")
# With the temporary names that a local store gives them at first.
_NAMES = rf"({INDEX}|rank-\d+\.part|rank-\d+-\d+\.data)"
_OUR_FILE = re.compile(rf"{_NAMES}|\.({MANIFEST}|{_NAMES})\.[0-9a-f]{{32}}\.tmp")

_LOOKS = 100

# Where a plug-in puts the run, in its framework's own folder.
RUN_FOLDER = "ckpt-service"


def position_of(path: str) -> Position:
    """The place in its run of the checkpoint or pointer at `path`."""
    attempt = Attempt.parse(path.rstrip("/").rpartition("/")[2])
    if attempt:
        return attempt.position
    return Position(0, 0)


def place_of(folder: Folder) -> "tuple[Run, Attempt] | None":
    """Find the run that a checkpoint's folder lies in, if it lies in one."""
    attempt = Attempt.parse(folder.name)
    if attempt and folder.parent.name == "checkpoints":
        return (Run(folder.parent.parent), attempt)
    return None


def our_files(folder: Folder) -> list[str]:
    """List the files of ours in a checkpoint's folder, apart from the manifest."""
    return list(filter(_OUR_FILE.fullmatch, folder.names()))


def read_manifest(folder: Folder) -> Manifest:
    """Read and check a manifest. Raises MissingError if `folder` is no checkpoint."""
    manifest = folder.read(MANIFEST, Manifest.decode)
    place = place_of(folder)
    # Elsewhere a name means nothing. In a run it decides which checkpoint is the latest.
    if place and place[1] != manifest.attempt:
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
        advice = ""
        if isinstance(error, MissingError):
            advice = ". To take an incremental checkpoint elsewhere, use `ckpt-service copy`"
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
        if parent != self.folder.url_of("checkpoints"):
            return None
        return Attempt.parse(name)

    def position_of(self, target: Target) -> Position | None:
        """Find where in this run a head leads. Other options than a new step or new names leave the lineage whole."""
        if isinstance(target, Position):
            return target
        attempt = self.attempt_at(os.fspath(target.path))
        if attempt is None or target.start_step is not None or target.keys or target.rename:
            return None
        return attempt.position

    def claimed_epochs(self) -> list[int]:
        return sorted(map(int, filter(_EPOCH.fullmatch, self.epochs.names())))

    def newest_epoch(self) -> int:
        return max(self.claimed_epochs(), default=0)

    def files_of(self, attempt: Attempt) -> list[str]:
        return our_files(self.folder_of(attempt))

    def delete_files(self, attempt: Attempt) -> None:
        """Delete our files from an attempt that has no manifest."""
        folder = self.folder_of(attempt)
        folder.delete(self.files_of(attempt))  # the index comes first, by which a late commit knows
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

        If the run went on from somewhere outside it, that source comes last. One that gives options to a checkpoint
        of this run comes before that. `snapshots` take their places in the history as if they had folders.
        """
        given: set[Attempt] = set()
        while True:
            heads = None
            try:
                history: dict[Position, Attempt | None] = {
                    item.position: item for item in (*snapshots, *self.attempts())
                }
                heads = self.heads.positions()
                history.update(dict.fromkeys(heads))
                for item in self._follow(history):
                    if isinstance(item, Source) or item not in given:
                        yield item
                    if isinstance(item, Attempt):
                        given.add(item)
                return
            except DamageError:
                # The writer may have deleted a head that a newer event has made needless.
                if heads is None or set(heads) <= set(self.heads.positions()):
                    raise

    def committed(self, snapshots: Collection[Attempt] = ()) -> Iterator[Attempt | Source]:
        """The lineage without the saves that have no manifest, even while a job commits and deletes.

        A checkpoint that is gone may have made way for one that was unfinished, or not begun, when it was looked for.
        So before this goes past anything it looks again, and gives such a newer checkpoint first.
        """
        given: set[Attempt] = set()
        for _ in range(_LOOKS):
            passed: list[Attempt] = []
            unfinished: list[Attempt] = []
            for item in itertools.chain(self.lineage(snapshots), [None]):
                if isinstance(item, Attempt) and item in given:
                    passed.append(item)
                elif isinstance(item, Attempt) and item not in snapshots and not self.is_committed(item):
                    passed.append(item)
                    unfinished.append(item)
                elif passed and self._has_moved_on(passed[0], unfinished, snapshots):
                    break
                elif isinstance(item, Attempt):
                    yield item
                    given.add(item)
                    passed.append(item)
                elif item:
                    yield item
                    return
            else:
                return
        raise CheckpointError(f"the job on {self.folder.url} replaces its checkpoints faster than they can be found")

    def _has_moved_on(self, newest: Attempt, unfinished: list[Attempt], snapshots: Collection[Attempt]) -> bool:
        # Oldest first, and the listing last: that is the order in which one checkpoint makes way for the next.
        return any(map(self.is_committed, reversed(unfinished))) or next(self.lineage(snapshots), None) != newest

    def _follow(self, history: dict[Position, Attempt | None]) -> Iterator[Attempt | Source]:
        limit = None
        for position in sorted(history, reverse=True):
            if limit is not None and position > limit:
                continue
            event = history[position] or self.heads.read(position).target
            if isinstance(event, Position):
                limit = event
                continue
            yield event
            if isinstance(event, Source) and (limit := self.position_of(event)) is None:
                return
