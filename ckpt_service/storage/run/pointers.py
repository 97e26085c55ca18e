"""What Ray Train is given in place of a checkpoint: a folder with one small file that names it.

Ray Train may delete a pointer whenever it likes. We delete no checkpoint that has one.
"""

from ckpt_service.format.envelope import parsing, seal, unseal
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.stores import Folder

POINTER = "ckpt-service-pointer"
POINTERS = "pointers"


def write(run: Run, attempt: Attempt) -> None:
    (run.folder / POINTERS / attempt.name).put(POINTER, seal({"checkpoint": run.folder_of(attempt).url}, "a pointer"))


def remove(run: Run, attempt: Attempt) -> None:
    folder = run.folder / POINTERS / attempt.name
    folder.delete([POINTER])
    folder.store.remove_empty(folder.path)


def attempts(run: Run) -> list[Attempt]:
    return sorted(filter(None, map(Attempt.parse, (run.folder / POINTERS).names())))


def follow(folder: Folder) -> str:
    """The URL of the checkpoint. A pointer that is still in its run goes with it, wherever that was moved."""
    if folder.parent.name == POINTERS and (attempt := Attempt.parse(folder.name)):
        return Run(folder.parent.parent).folder_of(attempt).url
    body = folder.read(POINTER, unseal)
    with parsing(folder.url_of(POINTER)):
        return str(body["checkpoint"])
