"""What each job of a run has done, and when: `RUN/records/EPOCH`. No restore depends on it.

A job's coordinator writes its record again and again. Times are Unix times.
"""

import logging
import math
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

from ckpt_service.errors import DamageError, MissingError
from ckpt_service.format.envelope import natural, parsing, seal, seconds, unseal
from ckpt_service.results import Hang, Stack
from ckpt_service.storage.run.run import Run
from ckpt_service.storage.run.writer import epoch_name
from ckpt_service.storage.stores import Folder, in_parallel

log = logging.getLogger("ckpt_service")

MAX_JOBS = 500
_NEWEST_TRIED = 3


class Ending(StrEnum):
    """How a job has ended, or a stretch of its training."""

    FINISHED = "finished"
    STOPPED = "stopped"  # on request
    PREEMPTED = "preempted"  # by a signal, or because a node was drained
    FAILED = "failed"
    RESIZED = "resized"
    RESTORED = "restored"


class Sample(NamedTuple):
    """A step boundary. `held_s` is how long saves had held training up, since its stretch began."""

    at: float
    step: int
    held_s: float


class SaveEvent(NamedTuple):
    """A save that has ended. It has taken `seconds` from its boundary, and held training up for `cost_s`."""

    at: float
    step: int
    seconds: float
    nbytes: int
    cost_s: float = 0.0
    error: str = ""
    diverged: tuple[str, ...] = ()  # as in its manifest


class IncidentKind(StrEnum):
    ROLLBACK = "rollback"
    DAMAGE = "damage"  # that a restore has fallen back past


class Incident(NamedTuple):
    """Trouble that a job has met at `step`, and that is no failure of the job."""

    at: float
    step: int
    kind: IncidentKind
    cause: str


class Fate(StrEnum):
    """What has happened to the rank that caused a failure."""

    DIED = "died"
    RAISED = "raised"
    HUNG = "hung"
    LOST = "lost"  # together with its keeper, so that nobody has seen how


class Culprit(NamedTuple):
    """The rank that was the first cause of a failure. `signal` is the name of the one that killed it, if known."""

    fate: Fate
    rank: int
    host: str = ""
    signal: str | None = None


@dataclass
class Stretch:
    """Training with no restore in it. The first sample is its start, after a restore from `tier` if there was one."""

    world_size: int
    samples: list[Sample]
    tier: str | None = None
    restore_s: float = 0.0
    held_s: float = 0.0
    ended_at: float | None = None
    ending: Ending | None = None
    cause: str = ""
    culprit: Culprit | None = None
    hosts: int = 0  # 0 if it is not known
    hung_at: float | None = None  # from when it stood still, and never went on


@dataclass
class JobRecord:
    """`seen_at` is when it was last written. A job with no `ending` is running, or was lost with its coordinator."""

    epoch: int
    began_at: float
    seen_at: float
    ending: Ending | None = None
    cause: str = ""
    commits: int = 0
    snapshots: int = 0
    failed_saves: int = 0
    stretches: list[Stretch] = field(default_factory=list)
    saves: list[SaveEvent] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    culprit: Culprit | None = None
    hangs: list[Hang] = field(default_factory=list)
    usual_step_s: float = 0.0  # between two boundaries, as this job and those before it have shown
    longest_step_s: float = 0.0
    parent: str = ""  # as in the manifests of its checkpoints

    @property
    def step(self) -> int:
        if not self.stretches:
            return 0
        return self.stretches[-1].samples[-1].step

    def encode(self) -> bytes:
        return seal(asdict(self), "a job's record")

    @classmethod
    def decode(cls, data: bytes, path: str) -> Self:
        body = unseal(data, path)
        with parsing(path):
            counts = (natural(body[name]) for name in ("commits", "snapshots", "failed_saves"))
            times = seconds(body["began_at"]), seconds(body["seen_at"])
            job = cls(natural(body["epoch"]), *times, _ending(body["ending"]), str(body["cause"]), *counts)  # type: ignore[arg-type]
            job.stretches = list(map(_stretch, body["stretches"]))
            job.saves = [_save(*fields) for fields in body["saves"]]
            job.incidents = [_incident(*fields) for fields in body.get("incidents", ())]
            job.culprit = _culprit(body.get("culprit"))
            job.hangs = list(map(_hang, body.get("hangs", ())))
            job.usual_step_s = seconds(body.get("usual_step_s", 0))
            job.longest_step_s = seconds(body.get("longest_step_s", 0))
            job.parent = str(body.get("parent", ""))
            return job


def write_record(run: Run, epoch: int, data: bytes) -> None:
    """Store a job's encoded record, unless its run has been deleted."""
    if run.newest_epoch() >= epoch:
        _folder(run).put(epoch_name(epoch), data)


def drop_old_records(run: Run) -> None:
    _folder(run).delete(map(epoch_name, _epochs(run)[:-MAX_JOBS]))


def read_record(run: Run, epoch: int) -> JobRecord | None:
    """Read one job's record. One that is damaged is warned of, and counts as missing."""
    try:
        return _folder(run).read(epoch_name(epoch), JobRecord.decode)
    except DamageError as error:
        if not isinstance(error, MissingError):
            log.warning("a job's record is left out: %s", error)
        return None


def newest_record(run: Run, before: float = math.inf) -> JobRecord | None:
    """Read that of the last job, or of the last `before` an epoch. A command's epoch has no record."""
    epochs = [epoch for epoch in _epochs(run) if epoch < before]
    for epoch in reversed(epochs[-_NEWEST_TRIED:]):
        if job := read_record(run, epoch):
            return job
    return None


def read_records(run: Run) -> list[JobRecord]:
    """Read those of all jobs, oldest first."""
    return list(filter(None, in_parallel(lambda epoch: read_record(run, epoch), _epochs(run)[-MAX_JOBS:])))


def _folder(run: Run) -> Folder:
    return run.folder / "records"


def _epochs(run: Run) -> list[int]:
    return sorted(int(name) for name in _folder(run).names() if name.isascii() and name.isdecimal() and len(name) < 19)


def _save(at: Any, step: Any, took: Any, nbytes: Any, cost: Any, error: Any, diverged: Any = ()) -> SaveEvent:
    figures = seconds(at), natural(step), seconds(took), natural(nbytes), seconds(cost)
    return SaveEvent(*figures, str(error), tuple(map(str, diverged)))


def _incident(at: Any, step: Any, kind: Any, cause: Any) -> Incident:
    return Incident(seconds(at), natural(step), IncidentKind(kind), str(cause))


def _stretch(body: Any) -> Stretch:
    samples = [Sample(seconds(at), natural(step), seconds(held_s)) for at, step, held_s in body["samples"]]
    if not samples:
        raise ValueError("a stretch has no start")
    tier = body["tier"] and str(body["tier"])
    ended_at = body["ended_at"] and seconds(body["ended_at"])
    times = seconds(body["restore_s"]), seconds(body["held_s"])
    stretch = Stretch(
        natural(body["world_size"]), samples, tier, *times, ended_at, _ending(body["ending"]), str(body["cause"])
    )
    stretch.culprit = _culprit(body.get("culprit"))
    stretch.hosts = natural(body.get("hosts", 0))
    if body.get("hung_at") is not None:
        stretch.hung_at = seconds(body["hung_at"])
    return stretch


def _culprit(fields: Any) -> Culprit | None:
    if fields is None:
        return None
    fate, rank, host, signal = fields
    return Culprit(Fate(fate), natural(rank), str(host), signal and str(signal))


def _hang(body: Any) -> Hang:
    return Hang(
        at=seconds(body["at"]),
        step=natural(body["step"]),
        seconds=seconds(body["seconds"]),
        cause=str(body["cause"]),
        ranks=list(map(natural, body["ranks"])),
        hosts=list(map(str, body["hosts"])),
        collective=str(body["collective"]),
        stacks=list(map(_stack, body["stacks"])),
        has_passed=bool(body["has_passed"]),
    )


def _stack(body: Any) -> Stack:
    return Stack(
        count=natural(body["count"]),
        ranks=list(map(natural, body["ranks"])),
        hosts=list(map(str, body["hosts"])),
        doing=str(body["doing"]),
        frames=list(map(str, body["frames"])),
    )


def _ending(value: Any) -> Ending | None:
    if value is None:
        return None
    return Ending(value)
