"""Removing checkpoints and abandoned attempts from outside, while a job may be live. It claims no epoch."""

import time
from contextlib import suppress
from dataclasses import dataclass

from ckpt_service.errors import MissingError
from ckpt_service.format.manifest import MANIFEST
from ckpt_service.options import Keep
from ckpt_service.storage.marks import Mark, Marks
from ckpt_service.storage.retention import Selection
from ckpt_service.storage.run import Attempt, Run
from ckpt_service.storage.store import in_parallel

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
    marks, selection = Marks(run), Selection(run, keep)
    surplus, epoch = selection.surplus(), run.newest_epoch()
    begun = [item for item in run.attempts() if item not in selection.manifests and not run.is_committed(item)]
    files = dict(zip(begun, in_parallel(run.files_of, begun), strict=True))
    interrupted = marks.with_mark(Mark.PRUNING)
    begun = [item for item in begun if files[item]]
    abandoned = [
        item
        for item in begun
        if item.position.epoch < epoch or item in interrupted or _age_s(run, item, files[item][0]) >= abandoned_s
    ]
    unfinished = [item for item in begun if item not in abandoned]
    if not dry_run:
        marks.add(Mark.PRUNING, surplus + abandoned)
    # In this order: a restore records its head before it takes its mark away.
    in_use = marks.with_mark(Mark.restoring(run.newest_epoch()))
    surplus = sorted(set(surplus).intersection(selection.surplus()) - in_use)
    abandoned = [item for item in abandoned if not run.is_committed(item)]
    if not dry_run:
        for attempt in surplus:
            run.folder_of(attempt).delete([MANIFEST])
        for attempt in surplus + abandoned:
            run.delete_files(attempt)
        _clear_marks(marks, epoch, set(surplus))
    return Pruned(surplus, abandoned, unfinished)


def _age_s(run: Run, attempt: Attempt, name: str) -> float:
    file = run.folder_of(attempt) / name
    with suppress(MissingError):
        return max(0.0, time.time() - file.store.modified_at(file.path))
    return 0.0


def _clear_marks(marks: Marks, epoch: int, removed: set[Attempt]) -> None:
    for attempt, mark in marks.all():
        if mark == Mark.PRUNING:
            # A writer that is still live must find the mark if it gets as far as the commit.
            is_over = attempt.position.epoch < epoch or attempt in removed or marks.run.is_committed(attempt)
        else:
            is_over = mark < Mark.restoring(epoch)
        if is_over:
            marks.remove(mark, [attempt])
