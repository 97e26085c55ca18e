"""What has gone wrong in a run, and whose fault it was, from the records of its jobs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_service.storage.run.record import Culprit, Ending, IncidentKind, JobRecord

_FEWEST_FAILURES = 2
# The share of runs with equally sound hosts in which bad luck alone may have one of them pointed out.
_BY_CHANCE = 0.05


@dataclass(frozen=True)
class Event:
    at: float
    step: int
    cause: str


@dataclass(frozen=True)
class Failure(Event):
    """The other fields are None unless one rank is known to be the first cause."""

    fate: str | None = None
    rank: int | None = None
    host: str | None = None
    signal: str | None = None


@dataclass(frozen=True)
class SuspectHost:
    """A host that was the cause of so many `failures`, while the job had other hosts too."""

    host: str
    failures: int


def failures_of(jobs: Sequence[JobRecord]) -> list[Failure]:
    found = []
    for job in jobs:
        failed = [stretch for stretch in job.stretches if stretch.ending is Ending.FAILED]
        for one in failed:
            found.append(_failure(one.ended_at or job.seen_at, one.samples[-1].step, one.cause, one.culprit))
        if job.ending is Ending.FAILED and not (failed and failed[-1] is job.stretches[-1]):
            found.append(_failure(job.seen_at, job.step, job.cause, job.culprit))
    return found


def incidents_of(jobs: Sequence[JobRecord], kind: IncidentKind) -> list[Event]:
    return [Event(one.at, one.step, one.cause) for job in jobs for one in job.incidents if one.kind is kind]


def suspect_hosts(jobs: Sequence[JobRecord]) -> list[SuspectHost]:
    """Find those that have caused most of the failures, or more than chance explains. The worst comes first."""
    failures = Counter[str]()
    even_share = 0.0
    hosts = 0
    for stretch in (stretch for job in jobs for stretch in job.stretches):
        if stretch.culprit and stretch.culprit.host and stretch.hosts > 1:
            failures[stretch.culprit.host] += 1
            even_share += 1 / stretch.hosts
            hosts = max(hosts, stretch.hosts)
    return [
        SuspectHost(host, count)
        for host, count in failures.most_common()
        if count >= max(_FEWEST_FAILURES, round(2 * even_share, 6))
        and (2 * count > failures.total() or hosts * _chance_of(count, even_share) < _BY_CHANCE)
    ]


def _chance_of(count: int, mean: float) -> float:
    """Give Poisson's probability of at least `count` events."""
    return 1 - sum(math.exp(fewer * math.log(mean) - mean - math.lgamma(fewer + 1)) for fewer in range(count))


def _failure(at: float, step: int, cause: str, culprit: Culprit | None) -> Failure:
    if culprit is None:
        return Failure(at, step, cause)
    return Failure(at, step, cause, culprit.fate, culprit.rank, culprit.host or None, culprit.signal)
