"""What a rank tells the plug-in or the launcher that has opened it."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

from ckpt_service.format import Saved
from ckpt_service.format.manifest import Baseline
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.source import Source
from ckpt_service.storage.run import Candidate


class OwnSave(NamedTuple):
    """A save of this very run, which has been restored as it was saved, but for any `skip_data`."""

    metrics: dict[str, float]
    checkpoint: CheckpointInfo | None  # None for a snapshot, and if some keys were not taken back
    baseline: Baseline | None = None


class Hooks:
    """Each is called on the training thread of every rank, at the same point of the loop."""

    # Whether the plug-in calls `before_optimizer_step` for its framework, so that no step can go unseen.
    announces_optimizer_steps = False
    # Whether the framework is ending a job that is well, so that no snapshot need stay for a next one.
    is_dismissed = False

    def on_commit(self, checkpoint: CheckpointInfo) -> None:
        """Act on a commit, in the order saved. It needs `Settings.announces_commits`."""

    def check_state(self) -> None:
        """Raise if the state lacks something that a resume needs. It is called at the first steps, and at each save."""

    def before_save(self) -> None:
        """Act before a save to storage begins."""

    def source(self) -> Source | None:
        """Name what a `restore` with no source and no step takes, in place of the run's latest."""
        return None

    def planning(self, saved: Saved, rank: int, undo: ExitStack, candidate: Candidate) -> AbstractContextManager[None]:
        """Fit the state to a checkpoint while all of it is planned for. `undo` runs unless that one is then written.

        The `candidate` has the options of its source, and the keys that will not come from it.
        """
        return nullcontext()

    def on_restore(self, restored: Restored, own: OwnSave | None) -> None:
        """Act on a restore, whether it was the loop's, an operator's or a rollback."""

    def on_pause(self) -> None:
        """Leave the loop, since the job's driver is about to change the group."""

    def before_close(self) -> None:
        """Do what is left while the services still run. A job that is failing skips this."""

    def after_close(self) -> None:
        """Undo what the plug-in has changed in its framework, however the job has ended."""
