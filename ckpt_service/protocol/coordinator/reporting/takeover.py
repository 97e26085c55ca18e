"""Whether a new job has taken its run from one that is alive, as far as that one's record tells."""

import time

from ckpt_service.errors import CheckpointError
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.reporting.recorder import WRITE_EVERY_S
from ckpt_service.storage.run import Run
from ckpt_service.storage.run.record import Ending, JobRecord, read_record

# It allows for slow storage, and for the two hosts' clocks to differ somewhat.
_RECENT_S = 6 * WRITE_EVERY_S
# How the last stretch of a job stands if more training is to come.
_GOING_ON = (None, Ending.RESTORED, Ending.RESIZED)


def warn_if_live(run: Run, epoch: int, journal: Journal) -> None:
    """Look at the job before `epoch`, which blocks on storage. One that was killed just now looks like a live one."""
    try:
        job = None
        if epoch > 1:
            job = read_record(run, epoch - 1)
    except CheckpointError as error:
        journal.info(f"the record of the job before this one was not read: {error}")
        return
    if job is None or _has_ended(job):
        return
    age_s = time.time() - job.seen_at
    if age_s > _RECENT_S:
        return
    journal.warn(
        f"this job has taken {run.folder.url} from job {job.epoch}, which was running {max(age_s, 0):.0f} s ago, "
        f"at step {job.step}, and has recorded no end. Unless that job has been killed, it is still running and can no "
        "longer save. To leave a live job alone, give the new one its own URL, or read_only=True"
    )


def _has_ended(job: JobRecord) -> bool:
    """Tell by its last stretch too, since a job's own ending is written only after its last commit."""
    return job.ending is not None or any(stretch.ending not in _GOING_ON for stretch in job.stretches[-1:])
