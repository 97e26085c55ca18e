"""Where a trial starts: from its own latest, or from the checkpoint that Tune gives it.

Tune gives a trial the last checkpoint that it has heard of. Population-based training puts another trial's in its
place, and Tune then gives that at each start until the clone reports one of its own. Nothing else tells a new cloning
from a restart, so the run's history does.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray.tune

from ckpt_service.actors.ray_train import hyperparameters
from ckpt_service.actors.ray_train.hyperparameters import Hyperparameters
from ckpt_service.arrow_paths import as_url
from ckpt_service.errors import CheckpointError, DamageError, MissingError
from ckpt_service.format import Position
from ckpt_service.format.envelope import parsing, unseal
from ckpt_service.protocol import Settings
from ckpt_service.source import Source
from ckpt_service.storage.run import Attempt, Run, holds, pointers
from ckpt_service.storage.stores import Folder


@dataclass
class Given:
    """The checkpoint that Tune gives, and what its pointer says of the trial that has reported it."""

    url: str
    hyperparameters: Hyperparameters
    loop_metrics: dict[str, Any] | None
    hold: holds.Hold | None = None

    def release(self) -> None:
        if self.hold:
            self.hold.release()
            self.hold = None


def given_checkpoint(settings: Settings) -> Given | None:
    """Find it and hold it, since its trial may be running, and deleting old checkpoints."""
    checkpoint = ray.tune.get_checkpoint()
    if checkpoint is None:
        return None
    location = settings.location
    copy = location.beside(as_url(checkpoint.filesystem, checkpoint.path)[0]).open(settings.timeout_s)
    names = copy.names()
    if names and pointers.POINTER not in names:
        return Given(copy.url, {}, None)  # of any format, from before the trial had a Checkpointer
    try:
        body = copy.read(pointers.POINTER, unseal)
        url = pointers.follow(copy)
    except MissingError:
        raise _too_late(copy) from None
    with parsing(copy.url_of(pointers.POINTER)):
        given = Given(url, dict(body.get("hyperparameters", {})), body.get("loop_metrics"))
    folder = location.beside(url).open(settings.timeout_s)
    given.hold = holds.hold_for_reading(folder)
    is_own = url.startswith(f"{location.url}/")
    if not is_own and holds.is_too_late(folder):
        given.release()
        raise _too_late(copy)
    return given


def must_take(given: Given, run: Run, own: Hyperparameters) -> bool:
    """Whether the trial is to go on from `given`, and not from its run's latest."""
    if attempt := run.attempt_at(given.url):
        # A restored experiment may know nothing of the last cloning, and then has the config from before it.
        is_undone = _last_cloning(run) > attempt.position
        return is_undone or bool(hyperparameters.differing(own, given.hyperparameters))
    lineage = list(run.committed())
    root = next(reversed(lineage), None)
    if not (isinstance(root, Source) and root.path == given.url):
        return True
    # It has been taken. If the trial has reported since, Tune has cloned it from the same checkpoint again.
    since = {item for item in lineage if isinstance(item, Attempt)}
    return not since.intersection(pointers.attempts(run)) or bool(since & pointers.copied(run))


def last_known(given: Given | None, run: Run) -> Position:
    """Find the place in the run's history up to which Tune needs no report."""
    known = _last_cloning(run)
    if given and (attempt := run.attempt_at(given.url)):
        return max(known, attempt.position)
    return known


def _last_cloning(run: Run) -> Position:
    experiment = run.folder.parent.parent.url
    for position in reversed(run.heads.positions()):
        with suppress(DamageError):  # the job may just have deleted it as spent
            target = run.heads.read(position).target
            if isinstance(target, Source) and str(target.path).startswith(f"{experiment}/"):
                return position
    return Position(0, 0)


def _too_late(copy: Folder) -> CheckpointError:
    return CheckpointError(
        f"Tune has deleted {copy.url}, from which this trial was to start. Raise CheckpointConfig(num_to_keep=...), "
        "so that a checkpoint lasts until its clones have started"
    )
