"""A path that our replacement for DCP's functions saves to. It is a run, and DCP's own files may lie beside that.

Those files are not ours to delete. A checkpoint names those that it has replaced, so readers know which is newer.
"""

import time
from contextlib import suppress

from xxhash import xxh3_64_intdigest

from ckpt_service.errors import CheckpointError, DamageError, MissingError
from ckpt_service.format import Attempt, Manifest, Origin
from ckpt_service.storage.run.run import Run, read_manifest

STOCK_METADATA = ".metadata"
_MAX_METADATA_BYTES = 1 << 30
# Another process's save that has written no file for this long is taken to have failed.
QUIET_S = 10.0
_POLL_S = 0.1


def stock_checksum(run: Run) -> int | None:
    """Give a number that stands for the checkpoint which DCP itself has left in the folder, if it has."""
    with suppress(MissingError):
        return xxh3_64_intdigest(run.folder.get(STOCK_METADATA, _MAX_METADATA_BYTES))
    return None


def has_newer_stock(run: Run) -> bool:
    """Whether DCP's checkpoint in the folder is the one that was saved there last."""
    try:
        manifest = _latest(run)
    except DamageError:
        return False  # reading ours will say what is wrong with it
    return manifest is None or (_is_drop_in(run, manifest) and manifest.replaces != stock_checksum(run))


def require_no_other_run(run: Run) -> None:
    """Refuse a Checkpointer's run, whose job a save would replace and whose checkpoints it would delete."""
    manifest = None
    with suppress(DamageError):
        manifest = _latest(run)
    if (run.folder / "records").names() or (manifest and not _is_drop_in(run, manifest)):
        raise CheckpointError(f"{run.folder.url} is the run of a Checkpointer. Save to a path of its own")


def require_no_checkpoint(run: Run) -> None:
    if STOCK_METADATA in run.folder.names() or any(map(run.is_committed, run.attempts())):
        raise CheckpointError(f"Checkpoint already exists at {run.folder.url}, and overwrite is False")


def await_other_saves(run: Run, timeout_s: float) -> None:
    """Wait while another process is writing a save to the path."""
    deadline = time.monotonic() + timeout_s
    while any(_is_under_way(run, attempt) for attempt in run.attempts()):
        if time.monotonic() > deadline:
            raise CheckpointError(f"another process is saving to {run.folder.url}, and overwrite is False")
        time.sleep(_POLL_S)


def _is_under_way(run: Run, attempt: Attempt) -> bool:
    if run.is_committed(attempt):
        return False
    ages_s = map(run.folder_of(attempt).age_s, reversed(run.files_of(attempt)))
    return any(age_s is None or age_s < QUIET_S for age_s in ages_s)  # a temporary file may have got its name


def _latest(run: Run) -> Manifest | None:
    attempt = next((item for item in run.committed() if isinstance(item, Attempt)), None)
    if attempt is None:
        return None
    return read_manifest(run.folder_of(attempt))


def _is_drop_in(run: Run, manifest: Manifest) -> bool:
    if manifest.origin is None:  # in format 2, only these functions left no record of their job
        return manifest.step == 0 and not (run.folder / "records").names()
    return manifest.origin is Origin.DROP_IN
