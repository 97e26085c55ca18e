"""What a plug-in may ask of a rank. With `Hooks`, this is all that it knows of one."""

from collections.abc import Iterable
from typing import Any, Self

from ckpt_service.format import Origin
from ckpt_service.protocol import Settings, Transport
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.rank.checkpointer import Checkpointer, JoinedCheckpointer
from ckpt_service.rank.connections.mailbox import Group
from ckpt_service.rank.control import signals
from ckpt_service.rank.hooks import Hooks
from ckpt_service.rank.rank import Metrics, Rank
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.source import SourceLike
from ckpt_service.state.entries import State
from ckpt_service.storage.stores import Location


class RankHandle:
    """Is used on the training thread. What has a name of `Checkpointer`'s does the same as there."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.settings = rank.session.settings
        self.is_first = rank.session.rank == 0

    @classmethod
    def join(
        cls,
        transport: Transport,
        settings: Settings,
        state: State,
        init_from: SourceLike | None,
        group: Group = None,
        hooks: Hooks | None = None,
    ) -> Self:
        """Start a job together with the other ranks of a process group."""
        return cls(Rank.join(transport, settings, state, init_from, group, hooks))

    def checkpointer(self) -> Checkpointer:
        """Give the rank to a loop of the user's."""
        return JoinedCheckpointer(self._rank)

    # Training

    @property
    def should_stop(self) -> bool:
        return self._rank.should_stop

    @property
    def signal(self) -> int | None:
        """The signal that will take its effect at the close, if one has come."""
        return signals.received(self._rank)

    @property
    def optimizer_steps(self) -> int:
        """How many the process has begun since it joined."""
        return self._rank.saver.updates

    def step(self, step: int, metrics: Metrics = None) -> int:
        return self._rank.step(step, metrics)

    @property
    def watched_metric(self) -> str:
        """The name of the `metric` of the job's `Rollback`, or an empty string."""
        return self._rank.watch.metric

    def judge(self, step: int, reading: Any) -> None:
        """Give the value of the `watched_metric`, if there is one, just before `step`. It waits for no GPU.

        Unlike a metric that is passed to `step`, it goes into no checkpoint, and is no score for `Keep`.
        """
        watch = self._rank.watch
        if reading is not None and watch.read(step, {watch.metric: reading}) and watch.has_news(step):
            self._rank.commands.ask_for_rollback()

    def before_optimizer_step(self) -> None:
        """Make the step that is about to begin wait until the tensors are copied."""
        self._rank.saver.before_optimizer_step()

    def close(self, failing: bool = False) -> None:
        """A job that is `failing` makes no more saves, and raises no failure of one."""
        self._rank.close(failing)

    # Saving

    def save(self, step: int, metrics: Metrics = None, *, is_periodic: bool = False) -> None:
        """Start a sharded save. If the framework's schedule `is_periodic`, a later one makes up for its failure."""
        self._rank.save(step, "sharded", metrics, is_periodic=is_periodic)

    def save_to(self, location: Location, overwrite: bool) -> SaveJob:
        """Start a save that takes over another run, in place of this job's own."""
        return self._rank.save_to(location, overwrite)

    def fence(self) -> None:
        self._rank.saver.fence()

    def settle(self) -> None:
        """Wait until each save has ended."""
        self._rank.saver.settle()

    # Restoring

    def restore(
        self, source: SourceLike | None = None, *, step: int | None = None, only: Iterable[str] | None = None
    ) -> Restored:
        return self._rank.restore(source, step, only, strict=True)

    def roll_back_if_diverged(self) -> bool:
        """On all ranks, go back if the last save has diverged and no `step` will follow. Returns whether it has."""
        rank = self._rank
        if not self.settings.rollback or rank.should_stop:
            return False
        rank.saver.settle()
        diverged = rank.saver.recent.diverged  # which all ranks know alike, as they do not a spike
        if not diverged:
            return False
        trouble = rank.watch.at_last_step(diverged[-1])
        assert trouble
        rank.rewinds.roll_back(trouble)
        return True

    def digests(self) -> bytes:
        """Hash the tensors of the modules and the optimizers, to tell whether any has changed since an earlier call."""
        return self._rank.saver.digests()

    # For a job with `Settings.writes_pointers`

    def announce_commits(self) -> None:
        """On all ranks, give `Hooks.on_commit` each good checkpoint that has a pointer, in the order saved."""
        session = self._rank.session
        checkpoints: list[CheckpointInfo] = session.coordinator.call(Coordinator.pointed, session.caller)
        for checkpoint in checkpoints:
            self._rank.commands.announce(checkpoint)

    def announce_recent(self) -> None:
        """Wait for the saves under way, and give `Hooks.on_commit` the last few that have pointers, unless they failed.

        It asks nobody, so it is for a job of one rank.
        """
        saver = self._rank.saver
        with saver.blocked_time.running():
            for job in saver.recent.jobs:
                job.wait()
                if job.info and job.is_good and job.request.origin is not Origin.SAFETY:
                    self._rank.commands.announce(job.info)

    def retain(self) -> None:
        """Delete now what neither a pointer nor `Keep` holds."""
        self._rank.session.coordinator.call(Coordinator.retain)
