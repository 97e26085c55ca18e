"""Opening whatever a source names, in our format or another, as a `Saved`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ckpt_service.format import MANIFEST, Saved
from ckpt_service.format.envelope import parsing
from ckpt_service.interop.averaging.averaged import Averaged
from ckpt_service.interop.formats.detect import read_foreign
from ckpt_service.interop.matching.binding import bind
from ckpt_service.interop.matching.renamed import as_asked
from ckpt_service.interop.matching.state_dicts import for_state
from ckpt_service.options import Step
from ckpt_service.source import Source
from ckpt_service.state.containers import Members, State
from ckpt_service.storage.run import Candidate
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.storage.run.reading import read_checkpoint
from ckpt_service.storage.stores import Folder

log = logging.getLogger("ckpt_service")

T = TypeVar("T")


def open_saved(
    candidate: Candidate,
    state: State | None = None,
    rank: int = 0,
    world_size: int = 0,
    *,
    optimizers: bool = True,
    folder: Folder | None = None,
) -> Saved:
    """Open a candidate, for `rank` of `world_size` to restore into `state`. `folder` replaces storage."""
    folder = folder or candidate.location.open(is_known=True)
    source = candidate.source
    members = None
    if state is not None:
        members = Members(state)
    if candidate.is_ours or MANIFEST in folder.names():
        saved = open_ours(candidate, folder, rank, world_size, members)
        if members is None:
            return saved
        return for_state(saved, source, members)
    contents = read_foreign(folder, source.trust_pickle)
    with parsing(folder.url):
        return bind(contents, folder.url, source, members, optimizers)


def open_ours(
    candidate: Candidate, folder: Folder, rank: int, world_size: int, members: Members | None = None
) -> Saved:
    """Open the checkpoint in `folder` under the names that its source asks for, or the average that ends with it."""
    source = candidate.source
    folders = [*(location.open(is_known=True) for location in candidate.earlier), folder]
    *earlier, newest = (as_asked(Checkpoint(one, rank, world_size), source, members) for one in folders)
    if not earlier:
        return newest
    return Averaged([*earlier, newest], source.only)


def with_saved(source: Source, step: Step, use: Callable[[Saved, Source], T], *, optimizers: bool = True) -> T:
    """Call `use` on the checkpoint that `source` names, which is held meanwhile."""

    def read(candidate: Candidate) -> T:
        saved = open_saved(candidate, optimizers=optimizers)
        for note in saved.notes:
            log.warning("%s", note)
        return use(saved, replace(candidate.source, path=saved.path))

    return read_checkpoint(source, step, read)
