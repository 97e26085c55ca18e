"""A rank's recent saves: how many may be under way, and when their failures are raised.

A save that has diverged is committed, and counts as a failure all the same, unless the job rolls back.
"""

from contextlib import suppress

from ckpt_service.errors import CheckpointError, DivergedError, ServiceError, SupersededError
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.control.boundaries import Boundaries
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.rank.saving.states import Notice

MAX_UNSETTLED = 4


class RecentSaves:
    """Holds the newest durable saves, and the failures that still matter."""

    def __init__(self, session: Session, boundaries: Boundaries) -> None:
        self._session = session
        self._settings = session.settings
        self._boundaries = boundaries
        self.jobs: list[SaveJob] = []

    @property
    def diverged(self) -> list[SaveJob]:
        """Those that have diverged since the last good commit."""
        return [job for job in _still_failed(self.jobs) if job.divergence]

    def add(self, job: SaveJob) -> None:
        self.jobs = [*self.jobs, job]  # the saves' threads may be reading the list

    def forget(self) -> None:
        """Start counting again, since the failures so far are being raised."""
        self.jobs = []

    def forget_divergence(self) -> None:
        self.jobs = [job for job in self.jobs if not job.divergence]

    def make_room(self) -> None:
        """Wait until fewer than MAX_UNSETTLED saves can be under way."""
        jobs = [job for job in self.jobs if not job.skips_storage]
        older = jobs[: 1 - MAX_UNSETTLED]
        newest = jobs[1 - MAX_UNSETTLED :]
        stall_s = self._session.patience.stall_s()
        if not all(job.wait(stall_s) for job in older):
            raise CheckpointError(
                f"{MAX_UNSETTLED} saves are still uploading after {stall_s:g} s: "
                "storage is too slow for this rate of saves"
            )
        kept = {
            *_still_failed(older)[-16 - self._settings.schedule.max_failures :],
            *[job for job in older if job.is_good][-1:],
        }
        self.jobs = [job for job in older if job in kept] + newest

    def seem_doomed(self) -> bool:
        """Whether there may be too many failures, by what all ranks know alike once each of the saves has joined."""
        older = self.jobs[: 1 - MAX_UNSETTLED]
        if self._streak(older) and older[-1].notice is Notice.OWED:
            return True
        begun = [job for job in self.jobs if job.ticket and job.ticket.durable]
        newest = begun[-self._settings.schedule.max_failures :]
        return sum(job.divergence is not None for job in newest) == self._settings.schedule.max_failures

    def too_many_failures(self) -> CheckpointError | None:
        """Count the failures since the last good commit. Returns the error to raise, if it is time to."""
        errors = self._streak(self.jobs)
        if not errors:
            return None
        text = str(errors[-1])
        if len(errors) > 1:
            text = f"{len(errors)} saves in a row have failed. The last: {text}"
        if any(isinstance(error, DivergedError) for error in errors):
            text += _remedy(self._last_good_step())
        return type(errors[-1])(text)

    def on_failure(self, job: SaveJob) -> None:
        """Have the ranks raise if a scheduled or diverged save is one failure too many. Runs on the save's thread."""
        session = self._session
        is_ours_to_raise = (job.request.scheduled or job.divergence) and (session.rank == 0 or session.outage)
        if is_ours_to_raise and (error := self.too_many_failures()):
            try:
                session.await_service()
                session.coordinator.call(Coordinator.raise_on_all_ranks, error)
            except ServiceError:
                self._boundaries.interrupt(error)  # since the ranks can agree on no boundary

    def unheard_failure(self) -> CheckpointError | None:
        """Once all have settled, give the first failure that nobody has heard of and no later save has made up for.

        Waiting for a save that has diverged is hearing of it, unless it is one too many or the run has no good one.
        """
        for job in _still_failed(self.jobs):
            if job.error and job.notice is Notice.OWED:
                return job.error
        diverged = self.diverged
        if not diverged:
            return None
        is_unheard = any(job.notice is Notice.OWED for job in diverged)
        if is_unheard or len(diverged) >= self._settings.schedule.max_failures:
            return self.divergence()
        if self._settings.is_drop_in or self._last_good_step() is not None:
            return None
        return self.divergence()

    def divergence(self) -> DivergedError | None:
        """Give the error of a job whose newest save has diverged."""
        if diverged := self.diverged:
            return DivergedError(f"{diverged[-1].divergence}{_remedy(self._last_good_step())}")
        return None

    def _streak(self, jobs: list[SaveJob]) -> list[CheckpointError]:
        """List the failures since the last good commit among `jobs`, if they are too many."""
        errors: list[CheckpointError] = []
        rolls_back = self._settings.rollback and self._boundaries.count  # which only `step` does
        for job in jobs:
            failure = job.error
            if not (failure or rolls_back):
                failure = job.divergence
            # A death is no sign that the next save will fail too, and a driver counts deaths itself.
            if failure and not (self._settings.is_supervised and isinstance(failure, ServiceError)):
                errors.append(failure)
            if job.is_good:
                errors = []
        is_hopeless = bool(errors) and isinstance(errors[-1], SupersededError)
        if is_hopeless or len(errors) >= self._settings.schedule.max_failures:
            return errors
        return []

    def _last_good_step(self) -> int | None:
        with suppress(CheckpointError):
            if latest := self._session.coordinator.call(Coordinator.status).latest:
                return latest.step
        return next((job.request.step for job in reversed(self.jobs) if job.is_good), None)


def _remedy(good_step: int | None) -> str:
    if good_step is None:
        return ". The run has no good checkpoint. If those values are meant, pass check_finite=False"
    return f". The last good checkpoint is that of step {good_step}"


def _still_failed(jobs: list[SaveJob]) -> list[SaveJob]:
    """Pick the failures, but for the recurring and the diverged saves that a later good commit has made up for."""
    last_good = max((at for at, job in enumerate(jobs) if job.is_good), default=-1)
    since = [job for job in jobs[last_good + 1 :] if job.error or job.divergence]
    return [job for job in jobs[: last_good + 1] if job.error and not job.request.recurs] + since
