"""Which checkpoints an average takes in: the chosen one, and the good ones before it on its own lineage."""

from dataclasses import replace

from ckpt_service.errors import CheckpointError, DivergedError, abbreviate, divergence
from ckpt_service.storage.run.ancestry import Ancestry
from ckpt_service.storage.run.choice import Candidate
from ckpt_service.storage.run.run import Attempt, place_of
from ckpt_service.storage.run.standing import Standings


def with_earlier(candidate: Candidate, check_finite: bool = True) -> Candidate:
    """Add the other checkpoints, if its source asks for an average. Raises unless there are as many as that."""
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
    if len(found) < count:
        raise CheckpointError(
            f"an average of {count} needs as many good checkpoints that lead to step {last.step}, and "
            f"{run.folder.url} has {len(found)}: step {abbreviate(reversed(found), 20)}"
        )
    others = [location.beside(run.folder_of(item).url) for item in reversed(found.values()) if item != last]
    return replace(candidate, earlier=tuple(others))
