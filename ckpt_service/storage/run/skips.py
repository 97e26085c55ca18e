"""The state keys that a rollback has left where they were, so that its batches are not seen again after a crash.

The head of the rollback says so. Whoever then resumes from a checkpoint before that head takes those keys from the
place that it names. A checkpoint after it has them as they should be.
"""

from ckpt_service.errors import CheckpointError, DamageError, abbreviate
from ckpt_service.format import Attempt, Position
from ckpt_service.storage.run.heads import Head, Skip, Target
from ckpt_service.storage.run.run import Run
from ckpt_service.storage.run.standing import Standings


def since(run: Run, attempt: Attempt | None) -> Skip | None:
    """Find the last on the lineage between `attempt` and the present. None stands for where the lineage begins."""
    while True:
        positions = run.heads.positions()
        try:
            return _since(run, attempt, positions)
        except DamageError:
            # The writer may have deleted a head that a newer event has made needless.
            if set(positions) <= set(run.heads.positions()):
                raise


def _since(run: Run, attempt: Attempt | None, positions: list[Position]) -> Skip | None:
    limit = None
    for position in reversed(positions):
        if attempt and position < attempt.position:
            break
        if limit is not None and position > limit:
            continue
        head = run.heads.read(position)
        if head.skip or not isinstance(head.target, Position):
            return head.skip
        limit = head.target
    return None


def furthest(run: Run, keys: tuple[str, ...]) -> Skip:
    """Say where the run last had these keys, for whoever has no live ones. One that has diverged will do for that."""
    standings = Standings(run)
    readable = (item for item in reversed(run.attempts()) if (info := standings.find(item)) and not info.damaged)
    newest = next(readable, None)
    earlier = since(run, newest)
    if earlier and isinstance(earlier.place, Position) and set(keys) <= set(earlier.keys):
        return earlier._replace(keys=keys)
    if newest is None:
        raise CheckpointError(f"{run.folder.url} has no sound checkpoint to take {abbreviate(keys)} from")
    return Skip(keys, newest)


def head_with(run: Run, target: Target, skip: Skip | None, live_values: tuple[bytes, ...] = ()) -> Head:
    """Make a head. It gets its own copy of the values, since the head that it replaces may be deleted."""
    if skip is None or isinstance(skip.place, Attempt):
        return Head(target, skip)
    if skip.place is None:
        return Head(target, skip, live_values)
    return Head(target, skip, run.heads.read(skip.place).values)
