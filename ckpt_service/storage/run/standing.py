"""Which checkpoints are good: committed, and not known to have diverged or to be damaged.

Divergence is in the manifest. Damage is found later, by whoever reads, who leaves a mark for all others to see.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ckpt_service.errors import DamageError, MissingError, StorageError
from ckpt_service.format import Manifest
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run.marks import IntentMarkers, Purpose
from ckpt_service.storage.run.run import Attempt, Run, place_of, read_manifest
from ckpt_service.storage.stores import Folder, in_parallel

log = logging.getLogger("ckpt_service")


class Standings:
    """One look at a run. Retention, restores, readers and listings all ask it whether a checkpoint is good.

    Without `check_finite`, none has diverged. `manifests` has those that an earlier look has read, and gets the rest.
    """

    def __init__(self, run: Run, check_finite: bool = True, manifests: dict[Attempt, Manifest] | None = None) -> None:
        self._run = run
        self._check_finite = check_finite
        self.manifests = {} if manifests is None else manifests
        self._damaged: set[Attempt] | None = None

    @property
    def damaged(self) -> set[Attempt]:
        """Those that are marked as damaged."""
        if self._damaged is None:
            self._damaged = IntentMarkers(self._run).on(Purpose.DAMAGED)
        return self._damaged

    def of(self, attempt: Attempt) -> CheckpointInfo:
        """Describe a checkpoint. Raises DamageError if its manifest is not sound, and MissingError if it has none."""
        manifest = self._manifest(attempt)
        info = manifest.info(self._run.folder_of(attempt).url)
        is_damaged = attempt in self.damaged or bool(manifest.base and not self._is_sound(manifest.base.attempt))
        if not self._check_finite:
            return replace(info, damaged=is_damaged, diverged=[])
        return replace(info, damaged=is_damaged)

    def find(self, attempt: Attempt) -> CheckpointInfo | None:
        """Describe a checkpoint, if it has a sound manifest."""
        with suppress(DamageError):
            return self.of(attempt)
        return None

    def among(self, attempts: Sequence[Attempt], warns: bool = False) -> dict[Attempt, CheckpointInfo]:
        """Describe those of `attempts` that have a sound manifest."""

        def read(attempt: Attempt) -> None:
            try:
                self._manifest(attempt)
            except DamageError as error:
                if warns and not isinstance(error, MissingError):
                    log.warning("left out of the list: %s", error)

        in_parallel(read, [attempt for attempt in attempts if attempt not in self.manifests])
        return {attempt: self.of(attempt) for attempt in attempts if attempt in self.manifests}

    def lineage(self) -> Iterator[tuple[Attempt, CheckpointInfo]]:
        """Describe the checkpoints that lead to the run's present state, newest first."""
        for item in self._run.committed():
            if isinstance(item, Attempt) and (info := self.find(item)):
                yield item, info

    def back_to_good(self) -> list[CheckpointInfo]:
        """Describe the latest checkpoint, and those before it as far as the first that is good."""
        found = []
        for _, info in self.lineage():
            found.append(info)
            if info.is_good:
                break
        return found

    def _manifest(self, attempt: Attempt) -> Manifest:
        if attempt not in self.manifests:
            self.manifests[attempt] = read_manifest(self._run.folder_of(attempt))
        return self.manifests[attempt]

    def _is_sound(self, base: Attempt) -> bool:
        with suppress(DamageError):
            return self._manifest(base) is not None and base not in self.damaged
        return False


def latest_and_diverged(newest_first: Sequence[CheckpointInfo]) -> tuple[CheckpointInfo | None, CheckpointInfo | None]:
    """Pick the latest good checkpoint, and the latest one if that has diverged."""
    good = next((info for info in newest_first if info.is_good), None)
    return good, next((info for info in newest_first[:1] if info.diverged), None)


def standing_of(folder: Folder, check_finite: bool = True) -> CheckpointInfo | None:
    """Describe the checkpoint in any folder, if it has a sound manifest."""
    if place := place_of(folder):
        return Standings(place[0], check_finite).find(place[1])
    with suppress(DamageError):
        info = read_manifest(folder).info(folder.url)
        if check_finite:
            return info
        return replace(info, diverged=[])
    return None


def mark_damage(folder: Folder, error: DamageError) -> bool:
    """Note that a read of a checkpoint has failed, if `error` names it or its base. Returns whether it does."""
    suspects = [folder]
    with suppress(DamageError, StorageError):
        if base := read_manifest(folder).base:
            suspects.append(folder.parent / base.attempt.name)
    named = [suspect for suspect in suspects if suspect.url in str(error)]
    for suspect in named:
        set_damaged(suspect, True)
    return bool(named)


def set_damaged(folder: Folder, is_damaged: bool) -> None:
    """Add or remove a checkpoint's mark. Only one in a run has any, and only a reader that may write can change it."""
    if (place := place_of(folder)) is None:
        return
    run, attempt = place
    markers = IntentMarkers(run)
    if is_damaged:
        change = markers.add
        state = "damaged"
    else:
        change = markers.remove
        state = "sound"
    try:
        if (attempt in markers.on(Purpose.DAMAGED)) != is_damaged and run.is_committed(attempt):
            change(Purpose.DAMAGED, [attempt])
    except StorageError as error:
        log.warning("the run could not note that %s is %s: %s", folder.url, state, error)
