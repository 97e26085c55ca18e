"""What Ray is given in place of a checkpoint: a folder with one small file that names it.

Ray Train holds the pointer that is in the run. Tune holds a copy beside the run, in the trial's folder. Either may
delete its own whenever it likes. We delete no checkpoint that Ray holds, or that it has yet to be told of.
"""

import re
from contextlib import suppress
from typing import Any

from ckpt_service.errors import DamageError
from ckpt_service.format.envelope import parsing, seal, unseal
from ckpt_service.storage.run.run import RUN_FOLDER, Attempt, Run
from ckpt_service.storage.stores import Folder, in_parallel

POINTER = "ckpt-service-pointer"
POINTERS = "pointers"

_COPY = re.compile(r"checkpoint_[0-9]+")


def encode(url: str, **more: Any) -> bytes:
    return seal({"checkpoint": url, **more}, "a pointer")


def write(run: Run, attempt: Attempt) -> None:
    (run.folder / POINTERS / attempt.name).put(POINTER, encode(run.folder_of(attempt).url))


def remove(run: Run, attempt: Attempt) -> None:
    folder = run.folder / POINTERS / attempt.name
    folder.delete([POINTER])
    folder.store.remove_empty(folder.path)


def attempts(run: Run) -> list[Attempt]:
    """List those that have a pointer in the run."""
    return sorted(filter(None, map(Attempt.parse, (run.folder / POINTERS).names())))


def copied(run: Run) -> set[Attempt]:
    """Find those that have a pointer in the folder of the run's trial, if it has a trial."""
    if run.folder.name != RUN_FOLDER:
        return set()

    def read(name: str) -> Attempt | None:
        folder = trial / name
        with suppress(DamageError):  # Tune is writing or deleting it
            return _in_own_trial(folder, _url_in(folder))
        return None

    trial = run.folder.parent
    return set(filter(None, in_parallel(read, list(filter(_COPY.fullmatch, trial.names())))))


def held(run: Run) -> set[Attempt]:
    """Find those that must stay. Tune is told of them in order, and keeps the last, so it is done with earlier ones."""
    inside = attempts(run)
    if not inside:
        return set()
    copies = copied(run)
    newest = max(copies, default=None)
    return copies | {attempt for attempt in inside if newest is None or attempt > newest}


def follow(folder: Folder) -> str:
    """The URL of the checkpoint. A pointer that is still in its run or its trial goes with it, wherever that is now."""
    if folder.parent.name == POINTERS and (attempt := Attempt.parse(folder.name)):
        return Run(folder.parent.parent).folder_of(attempt).url
    url = _url_in(folder)
    if attempt := _in_own_trial(folder, url):
        return Run(folder.parent / RUN_FOLDER).folder_of(attempt).url
    return url


def _url_in(folder: Folder) -> str:
    body = folder.read(POINTER, unseal)
    with parsing(folder.url_of(POINTER)):
        return str(body["checkpoint"])


def _in_own_trial(folder: Folder, url: str) -> Attempt | None:
    """Give the checkpoint at `url`, if `folder` is a copy of Tune's in the trial that has saved it."""
    parent, _, name = url.rpartition("/")
    if _COPY.fullmatch(folder.name) and parent.endswith(f"/{folder.parent.name}/{RUN_FOLDER}/checkpoints"):
        return Attempt.parse(name)
    return None
