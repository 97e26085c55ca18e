"""Clearing the small files that killed processes leave in a run: staged files on a disk, and bids elsewhere.

The files of a save that never finished are a pruning's to delete.
"""

from collections.abc import Iterable
from contextlib import suppress

from ckpt_service.errors import StorageError
from ckpt_service.storage.run import bids, pointers
from ckpt_service.storage.run.marks import LAPSE_S
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.stores import Folder
from ckpt_service.storage.stores.local import STAGED_NAME

_FOLDERS = ("epochs", "heads", "marks", "pins", "records")


def clear(run: Run, checkpoints: Iterable[Attempt] = ()) -> None:
    """Clear the run's own folders, and those of `checkpoints`. What cannot be deleted stays, and is no error."""
    with suppress(StorageError):
        if not run.folder.store.has_atomic_create:
            _clear_bids(run)
        if run.folder.store.is_local:
            for name in _FOLDERS:
                _clear_staged(run.folder / name)
            for attempt in checkpoints:
                _clear_staged(run.folder_of(attempt))
            for attempt in pointers.attempts(run):
                folder = run.folder / pointers.POINTERS / attempt.name
                if _clear_staged(folder):
                    folder.store.remove_empty(folder.path)


def _clear_bids(run: Run) -> None:
    """Whoever gets an epoch below the newest finds that out before writing anything else."""
    if found := bids.listed(run.epochs):
        newest = run.newest_epoch()
        run.epochs.delete(name for name, epoch in found.items() if epoch < newest)


def _clear_staged(folder: Folder) -> bool:
    """Delete the staged files that are too old to be a live process's, and say whether there were any."""
    staged = filter(STAGED_NAME.fullmatch, folder.names())
    old = [name for name in staged if (folder.age_s(name) or 0) >= LAPSE_S]
    for name in old:
        with suppress(StorageError):  # it may be another user's
            folder.delete([name])
    return bool(old)
