"""Which checkpoint a source, a step or "the latest" means."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckpt_service.errors import CheckpointError, some
from ckpt_service.format.manifest import MANIFEST
from ckpt_service.options import Source
from ckpt_service.storage.location import Location
from ckpt_service.storage.run import Attempt, Run, read_manifest


@dataclass(frozen=True)
class Candidate:
    """One checkpoint to try, and the options to restore it with."""

    location: Location
    source: Source
    is_ours: bool = True  # False if only its content can tell


def latest(location: Location, run: Run) -> Iterator[Candidate]:
    """The run's latest checkpoint, then those to fall back to."""
    for item in run.lineage():
        if isinstance(item, Source):
            yield Candidate(location.beside(item.path), item, is_ours=False)
        elif run.is_committed(item):
            yield _candidate(location, run, item)


def at_step(location: Location, run: Run, step: int) -> Candidate:
    """The checkpoint of `step` in the run's lineage, or else the last one saved for it."""
    attempts = run.attempts()
    for item in (*run.lineage(), *reversed(attempts)):
        if isinstance(item, Attempt) and item.step == step and run.is_committed(item):
            return _candidate(location, run, item)
    steps = sorted({info.step for info in run.checkpoints()}, reverse=True)
    raise CheckpointError(f"{location.url} has no checkpoint of step {step}; it has {some(steps) or 'none'}")


def from_source(location: Location, source: Source, step: int | None) -> Iterator[Candidate]:
    """What `source`, which is at `location`, offers. Raises if that is nothing."""
    run = Run(location.open())
    names = run.folder.names()
    if MANIFEST in names:
        if step is not None and (found := read_manifest(run.folder).step) != step:
            raise CheckpointError(f"{location.url} is the checkpoint of step {found}, not of step {step}")
        yield Candidate(location, replace(source, path=location.url))
        return
    if any(name.startswith("rank-") and name.endswith((".part", ".data")) for name in names):
        raise CheckpointError(f"{location.url} has no manifest: its save never finished, or it was deleted")
    if "epochs" not in names and not run.attempts():
        if step is not None:
            raise CheckpointError(
                f"{location.url} is not a run, so it has no steps to choose from: give one checkpoint's path"
            )
        yield Candidate(location, replace(source, path=location.url), is_ours=False)
        return
    candidate = None
    for candidate in latest(location, run) if step is None else [at_step(location, run, step)]:
        yield replace(candidate, source=candidate.source.overridden_by(source))
    if candidate is None:
        raise CheckpointError(f"there is no checkpoint at {location.url}")


def _candidate(location: Location, run: Run, attempt: Attempt) -> Candidate:
    url = run.folder_of(attempt).url
    return Candidate(location.beside(url), Source(url))
