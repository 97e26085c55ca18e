"""Which checkpoints an average takes in: the chosen one, and the good ones before it on its own lineage."""

from dataclasses import replace
from typing import Any

from ckpt_service.errors import CheckpointError, DivergedError, RemovedError, abbreviate, divergence
from ckpt_service.source import Source
from ckpt_service.storage.run.ancestry import Ancestry
from ckpt_service.storage.run.choice import Candidate
from ckpt_service.storage.run.heads import RecordedAverage
from ckpt_service.storage.run.run import Attempt, Run, place_of
from ckpt_service.storage.run.standing import Standings


def with_earlier(candidate: Candidate, check_finite: bool = True) -> Candidate:
    """Add the other checkpoints, if its source asks for an average. Raises unless there are as many as that.

    The error is a RemovedError if a newer latest checkpoint would do.
    """
    count = candidate.source.average or 1
    if count == 1:
        return candidate
    location = candidate.location
    if (place := place_of(location.open(is_known=True))) is None:
        raise CheckpointError(
            f"an average needs the checkpoints of a run, and {location.url} is neither a run nor a checkpoint in one"
        )
    run, last = place
    standings = Standings(run, check_finite)
    if (info := standings.of(last)).diverged:
        raise DivergedError(f"an average takes only good checkpoints, and {divergence(info.step, info.diverged)}")
    parents = Ancestry(run, {*run.attempts(), last}).parents
    # A step that was saved twice counts once.
    found: dict[int, Attempt] = {last.step: last}
    attempt = parents[last]
    while attempt and len(found) < count:
        if (earlier := standings.find(attempt)) and earlier.is_good:
            found.setdefault(attempt.step, attempt)
        attempt = parents[attempt]
    steps = tuple(reversed(found))
    source = candidate.source
    if isinstance(source, RecordedAverage) and len(source.steps) == count and source.steps != steps:
        raise CheckpointError(
            f"the run went on from the average of steps {abbreviate(source.steps, 20)} of {run.folder.url}, which are "
            "no longer all there and good. Choose again where it goes on, with restore(Source(...))"
        )
    if len(found) < count:
        problem = (
            f"an average of {count} needs as many good checkpoints that lead to step {last.step}, and "
            f"{run.folder.url} has {len(found)}: step {abbreviate(steps, 20)}"
        )
        if not candidate.is_named and _has_newer(run, last, check_finite):
            raise RemovedError(problem)
        raise CheckpointError(problem)
    others = [location.sibling(item.name) for item in reversed(found.values()) if item != last]
    return replace(candidate, earlier=tuple(others))


def as_recorded(candidate: Candidate) -> Source:
    """Give the source by which a head names a candidate, so that a later job gets the very same state."""
    source = replace(candidate.source, path=candidate.location.url)
    if not candidate.earlier:
        return source
    attempts = (Attempt.parse(location.url.rpartition("/")[2]) for location in candidate.locations)
    fields: dict[str, Any] = {**vars(source), "steps": tuple(attempt.step for attempt in attempts if attempt)}
    return RecordedAverage(**fields)


def _has_newer(run: Run, attempt: Attempt, check_finite: bool) -> bool:
    """Whether a live job has saved since it was chosen, and so may have deleted older ones."""
    newest = next((item for item, info in Standings(run, check_finite).lineage() if info.is_good), attempt)
    return newest > attempt
