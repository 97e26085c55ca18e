"""Where a job stands, as `ckpt-service status` tells it."""

from enum import StrEnum

from ckpt_service.protocol import Settings
from ckpt_service.protocol.coordinator.control.commands import Commands
from ckpt_service.protocol.coordinator.control.silences import Silences
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.hangs.watch import HangWatch
from ckpt_service.protocol.coordinator.reporting.store_watch import StoreWatch
from ckpt_service.protocol.coordinator.saving.saves import Saves
from ckpt_service.protocol.messages.job import RankProgress
from ckpt_service.results import CheckpointInfo, Recovery, RunStatus


class JobState(StrEnum):
    """What `RunStatus.state` says. It is worked out from the generation, each time."""

    STARTING = "starting"
    RUNNING = "running"
    HUNG = "hung"  # which is only told: to the coordinator such a job is running
    RECOVERING = "recovering"  # its ranks are entering again, or its driver is forming a new group
    STOPPING = "stopping"
    ENDED = "ended"


class Status:
    """Keeps what outlasts a generation. The coordinator passes the present one, and its saves once the run is open."""

    def __init__(
        self, settings: Settings, commands: Commands, silences: Silences, store_watch: StoreWatch, hangs: HangWatch
    ) -> None:
        self._hangs = hangs
        self._settings = settings
        self._commands = commands
        self._silences = silences
        self._store_watch = store_watch
        self._recoveries: list[Recovery] = []
        self._earlier = RankProgress(0, 0, 0.0)  # where the generations before ended
        self.is_over = False

    def on_recoveries(self, recoveries: list[Recovery]) -> None:
        self._recoveries = max(recoveries, self._recoveries, key=len)

    def on_replaced(self, generation: Generation) -> None:
        self._earlier = self._progress(generation)

    def state(self, generation: Generation, saves: Saves | None) -> JobState:
        if self.is_over:
            return JobState.ENDED
        is_broken = generation.ended or generation.barriers.gone
        if generation.joined and not is_broken:
            if self._commands.is_stopped:
                return JobState.STOPPING
            return JobState.RUNNING
        if not (is_broken or saves):
            return JobState.STARTING
        # Only a driver can mend a group, but ranks can find a new coordinator by themselves.
        if self._settings.is_supervised:
            can_recover = not self._silences.is_driver_lost
        else:
            can_recover = not is_broken
        if can_recover:
            return JobState.RECOVERING
        return JobState.ENDED

    def tell(
        self,
        generation: Generation,
        saves: Saves | None,
        latest: CheckpointInfo | None,
        diverged: CheckpointInfo | None,
    ) -> RunStatus:
        commands = self._commands
        progress = self._progress(generation)
        epoch = 0
        snapshot_step = None
        uploads = []
        if saves:
            epoch = saves.writer.claim.epoch
            uploads = saves.commits.uploads
            if saves.snapshots.newest:
                snapshot_step = saves.snapshots.newest.step
        state = self.state(generation, saves)
        hang = self._hangs.hang
        if hang and state is JobState.RUNNING:
            state = JobState.HUNG
        return RunStatus(
            url=self._settings.location.url,
            state=state.value,
            epoch=epoch,
            step=progress.step,
            world_size=generation.world_size,
            latest=latest,
            snapshot_step=snapshot_step,
            uploads=uploads,
            commits=commands.commits,
            failed_saves=commands.failed_saves,
            last_error=commands.last_error,
            lost_s=progress.lost_s,
            recoveries=self._recoveries,
            deferred_saves=commands.deferred_saves,
            store_unreachable_s=self._store_watch.unreachable_s,
            diverged=diverged,
            lagging=self._hangs.lags,
            hang=hang,
        )

    def _progress(self, generation: Generation) -> RankProgress:
        by_rank = generation.progress
        lost_s = self._earlier.lost_s + max((progress.lost_s for progress in by_rank.values()), default=0.0)
        return by_rank.get(0, self._earlier)._replace(lost_s=lost_s)
