"""Removing checkpoints and abandoned attempts from outside, while a job may be live. It claims no epoch."""

import uuid
from dataclasses import dataclass

from ckpt_service.format.index import INDEX
from ckpt_service.format.manifest import MANIFEST
from ckpt_service.options import Keep
from ckpt_service.storage import pointers
from ckpt_service.storage.marks import LAPSE_S, Mark, Marks, Purpose
from ckpt_service.storage.retention import Selection
from ckpt_service.storage.run import Attempt, Run
from ckpt_service.storage.store import in_parallel
from ckpt_service.storage.writer import epoch_name

# Twice as long as a save may take with the default timeout_s.
ABANDONED_S = 1200.0


@dataclass(frozen=True)
class Pruned:
    checkpoints: list[Attempt]
    abandoned: list[Attempt]
    unfinished: list[Attempt]  # left alone, since they may be in progress


def prune(run: Run, keep: Keep, abandoned_s: float = ABANDONED_S, dry_run: bool = False) -> Pruned:
    """An attempt is abandoned if its writer was replaced, or if it is older than `abandoned_s`.

    If its job was only slow, that save fails: it never commits without its data.
    """
    marks, selection = Marks(run, uuid.uuid4().hex), Selection(run, keep)
    surplus, epoch, withdrawn = selection.surplus(), run.newest_epoch(), marks.on(Purpose.DELETING)
    begun = [item for item in run.attempts() if item not in selection.manifests and not run.is_committed(item)]
    files = {item: found for item, found in zip(begun, in_parallel(run.files_of, begun), strict=True) if found}
    old = [
        item
        for item in files
        if item.position.epoch < epoch
        or item in withdrawn
        or (run.folder_of(item).age_s(files[item][0]) or 0) >= abandoned_s
    ]
    if not dry_run:
        marks.add(Purpose.DELETING, surplus)
        marks.add(Purpose.ABANDONING, old)
    # In this order: a restore records its head before it takes its mark away.
    in_use = {mark.attempt for mark in marks.all(Purpose.RESTORING) if not _is_over(mark, marks, run)}
    checkpoints = sorted(set(surplus).intersection(selection.surplus()) - in_use)
    abandoned = [
        item for item in old if (item in withdrawn or not _is_committing(run, item)) and not run.is_committed(item)
    ]
    if not dry_run:
        marks.remove(Purpose.DELETING, set(surplus) - set(checkpoints))
        marks.remove(Purpose.ABANDONING, set(old) - (set(abandoned) - withdrawn))
        for attempt in checkpoints:
            run.folder_of(attempt).delete([MANIFEST])
        for attempt in checkpoints + abandoned:
            pointers.remove(run, attempt)
            run.delete_files(attempt)
        marks.clear([mark for mark in marks.all() if _is_over(mark, marks, run)])
        run.heads.mend()
    return Pruned(checkpoints, abandoned, [item for item in files if item not in abandoned])


def _is_committing(run: Run, attempt: Attempt) -> bool:
    age_s = run.folder_of(attempt).age_s(INDEX)
    return age_s is not None and age_s < LAPSE_S


def _is_over(mark: Mark, marks: Marks, run: Run) -> bool:
    if mark.purpose is Purpose.ABANDONING:
        # A writer that holds the epoch must find the mark if it gets as far as the commit.
        return mark.attempt.position.epoch < run.newest_epoch()
    if mark.purpose is Purpose.RESTORING:
        # One that has just been replaced may yet record its head.
        return mark.owner != epoch_name(run.newest_epoch()) and marks.has_lapsed(mark)
    return marks.has_lapsed(mark) if run.is_committed(mark.attempt) else not run.files_of(mark.attempt)
