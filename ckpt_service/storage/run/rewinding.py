"""Rolling a run back while it has no job. It only writes a head, which the next job's `restore()` follows."""

from ckpt_service.errors import CheckpointError, abbreviate, divergence
from ckpt_service.format.saved import chosen_keys, refuse_trained
from ckpt_service.options import Step
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import choice, holds, skips
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.storage.run.heads import Skip
from ckpt_service.storage.run.marks import Purpose
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.run.standing import Standings, latest_and_diverged
from ckpt_service.storage.run.writer import Writer
from ckpt_service.storage.stores import Location


def rewind(location: Location, run: Run, step: Step, skip_data: tuple[str, ...]) -> tuple[CheckpointInfo, Skip | None]:
    """Have the next job go on from `step`. Returns that checkpoint, and where the keys of `skip_data` come from.

    This takes the run over, so a job that is still alive could save no more.
    """
    attempt, info = _target(location, run, step)
    skip = None
    if skip_data:
        skip = skips.furthest(run, skip_data)
        if isinstance(skip.place, Attempt):
            saved = Checkpoint(run.folder_of(skip.place))
            refuse_trained({key: saved.entries[key] for key in chosen_keys(saved, skip_data)})
    writer = Writer.take_over(run)
    hold = holds.Hold(writer.markers, Purpose.RESTORING, attempt)
    try:
        if holds.is_too_late(run.folder_of(attempt)):
            raise CheckpointError(f"{info.path} is being removed")
        head = skips.head_with(run, attempt.position, skip)
        writer.record_head(head._replace(is_chosen=step is not None), writer.next_position())
    finally:
        hold.release()
    return info, skip


def _target(location: Location, run: Run, step: Step) -> tuple[Attempt, CheckpointInfo]:
    """Find a checkpoint that the next job's `restore()` will not pass over."""
    standings = Standings(run)
    if step is None:
        info, _ = latest_and_diverged(standings.back_to_good())
    else:
        info = choice.at_step(location, run, step)[0].standing()
    attempt = info and run.attempt_at(info.path)
    if not (info and attempt):
        raise CheckpointError(f"{location.url} has no such checkpoint that is good")
    if info.is_good:
        return attempt, info
    problem = f"the checkpoint of step {info.step} is damaged"
    if info.diverged:
        problem = divergence(info.step, info.diverged)
    good = [other.step for other in standings.among(run.attempts()[::-1]).values() if other.is_good]
    raise CheckpointError(f"{problem}. The good ones are those of step {abbreviate(good) or 'none'}")
