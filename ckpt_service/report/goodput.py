"""Dividing a run's wall time into training that was kept and the rest, and advising an interval from that."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ckpt_service.errors import CheckpointError, divergence
from ckpt_service.report.causes import Event, Failure, SuspectHost, failures_of, incidents_of, suspect_hosts
from ckpt_service.results import CheckpointInfo, Hang
from ckpt_service.storage.run import Run, Standings
from ckpt_service.storage.run.listing import listed
from ckpt_service.storage.run.record import Ending, IncidentKind, JobRecord, Stretch, read_records
from ckpt_service.storage.run.standing import latest_and_diverged

# What each part of the wall time is, in the order shown.
PARTS = {
    "training": "steps that were kept",
    "saving": "training held up by saves, and the wait for the last one",
    "repeated": "steps that a failure or a rollback has undone",
    "hung": "standing still, in a step that has not ended",
    "restoring": "reading checkpoints",
    "recovering": "from a failure until the job restores, or ends",
    "resizing": "changing the number of workers",
    "starting": "from a job's start until it trains",
    "down": "between jobs",
}
# A job whose record has no ending, and has not been written for this long, is gone.
_LOST_AFTER_S = 60.0


@dataclass(frozen=True)
class Advice:
    """The interval that loses least, by Young's formula, for a save's cost and the mean time between failures."""

    interval_s: float
    interval_steps: int | None
    save_cost_s: float
    between_failures_s: float
    reason: str


@dataclass(frozen=True)
class Report:
    url: str
    goodput: float
    wall_s: float
    parts: dict[str, float]
    repeated_steps: int
    failures: list[Failure]
    suspect_hosts: list[SuspectHost]
    hangs: list[Hang]  # with the false alarms
    rollbacks: list[Event]
    damaged: list[Event]  # the checkpoints that a restore has fallen back past
    divergences: list[Event]  # the saves that have diverged
    advice: Advice | None
    jobs: list[JobRecord]
    checkpoints: list[CheckpointInfo]
    parent: str | None  # what the run has started from, outside itself


def report_on(run: Run, now: float) -> Report:
    if not (jobs := read_records(run)):
        raise CheckpointError(
            f"{run.folder.url} has no record of a job. Check the URL. Release 0.1 kept no such records"
        )
    for job, following in itertools.zip_longest(jobs, jobs[1:]):
        next_began_at = following.began_at if following else None
        settle(job, next_began_at, now)
    parts = dict.fromkeys(PARTS, 0.0)
    checkpoints = list(listed(run).values())
    stretches = [stretch for job in jobs for stretch in job.stretches]
    good, diverged = latest_and_diverged(Standings(run).back_to_good())
    if jobs[-1].ending is not Ending.FAILED and diverged is None:
        kept = _kept_steps(stretches, math.inf)
    elif good:
        kept = _kept_steps(stretches, good.step)
    else:
        kept = _kept_steps(stretches, 0)
    limits = iter(kept)
    clock = jobs[0].began_at

    def spend(part: str, until: float) -> None:
        """Each second is counted once, even if clocks differ or jobs overlap."""
        nonlocal clock
        parts[part] += max(0.0, until - clock)
        clock = max(clock, until)

    for job in jobs:
        spend("down", job.began_at)
        gap = "starting"
        for stretch, limit in zip(job.stretches, limits, strict=False):
            start = stretch.samples[0].at
            end = min(stretch.ended_at or job.seen_at, job.seen_at)
            spend(gap, min(start - stretch.restore_s, end))
            spend("restoring", min(start, end))
            if len(stretch.samples) > 1 or stretch.ending is Ending.FAILED or stretch.hung_at:
                moving, moved_until = _until_it_hung(stretch, end)
                useful_s = _useful_s(moving, limit, moved_until)
                spend("training", min(start + useful_s, moved_until))
                spend("saving", min(start + useful_s + moving.held_s, moved_until))
                spend("repeated", moved_until)
                spend("hung", end)
                gap = "saving"
            gap = {Ending.FAILED: "recovering", Ending.RESIZED: "resizing"}.get(stretch.ending or Ending.FINISHED, gap)
        spend(gap, job.seen_at)
    wall_s = clock - jobs[0].began_at
    failures = failures_of(jobs)
    repeated = sum(
        max(0, one.samples[-1].step - max(limit, one.samples[0].step))
        for one, limit in zip(stretches, kept, strict=True)
    )
    advice = _advice(jobs, parts, len(failures))
    goodput = 0.0
    if wall_s:
        goodput = parts["training"] / wall_s
    saves = (save for job in jobs for save in job.saves if save.diverged)
    divergences = [Event(save.at, save.step, divergence(save.step, save.diverged)) for save in saves]
    return Report(
        url=run.folder.url,
        goodput=goodput,
        wall_s=wall_s,
        parts=parts,
        repeated_steps=int(repeated),
        failures=failures,
        suspect_hosts=suspect_hosts(jobs),
        hangs=[hang for job in jobs for hang in job.hangs],
        rollbacks=incidents_of(jobs, IncidentKind.ROLLBACK),
        damaged=incidents_of(jobs, IncidentKind.DAMAGE),
        divergences=divergences,
        advice=advice,
        jobs=jobs,
        checkpoints=checkpoints,
        parent=next((job.parent for job in reversed(jobs) if job.parent), None),
    )


def settle(job: JobRecord, next_began_at: float | None, now: float) -> None:
    """Give an ending to a job that could write none, and end one where its successor has taken the run over."""
    if job.ending is None and (next_began_at is not None or now > job.seen_at + _LOST_AFTER_S):
        failed = [stretch for stretch in job.stretches[-1:] if stretch.ending is Ending.FAILED]
        job.ending = Ending.FAILED
        if failed:
            job.cause = failed[0].cause
            job.culprit = failed[0].culprit
        else:
            job.cause = "it was lost together with its coordinator, or was replaced"
    if job.ending and job.stretches and job.stretches[-1].ending is None:
        last = job.stretches[-1]
        last.ending = job.ending
        last.cause = job.cause
        last.culprit = job.culprit
    if next_began_at is not None:
        job.seen_at = max(job.began_at, min(job.seen_at, next_began_at))


def _kept_steps(stretches: Sequence[Stretch], limit: float) -> list[float]:
    """Give for each stretch the step up to which its work was kept: the lowest from which a later one has started."""
    limits = []
    for stretch in reversed(stretches):
        limits.append(limit)
        if stretch.tier or len(stretch.samples) > 1:
            limit = min(limit, stretch.samples[0].step)
    return limits[::-1]


def _until_it_hung(stretch: Stretch, end: float) -> tuple[Stretch, float]:
    """Give the part before a hang, and its end. A wait in a save for the rank that hangs is no cost of saving."""
    if stretch.hung_at is None:
        return stretch, end
    last = stretch.samples[-1]
    return replace(stretch, held_s=last.held_s), min(last.at, end)


def _useful_s(stretch: Stretch, limit: float, end: float) -> float:
    times, steps, held = np.array(stretch.samples, float).T
    whole_s = max(0.0, end - times[0] - stretch.held_s)
    if limit >= steps[-1] and stretch.ending is not Ending.FAILED:
        return whole_s
    return float(np.clip(np.interp(limit, steps, times - times[0] - held), 0, whole_s))


def _advice(jobs: Sequence[JobRecord], parts: dict[str, float], failures: int) -> Advice | None:
    stretches = [one for job in jobs for one in job.stretches]
    took = [one.seconds for job in jobs for one in job.saves]
    saves = sum(job.commits + job.snapshots for job in jobs)
    running_s = parts["training"] + parts["repeated"]
    if not (saves and running_s and took):
        return None
    cost_s = sum(stretch.held_s for stretch in stretches) / saves
    between_s = running_s / max(failures, 1)
    steps = sum(stretch.samples[-1].step - stretch.samples[0].step for stretch in stretches)
    step_s = running_s / steps if steps else 0.0
    if failures:
        rate = "at this rate of failures"
    else:
        rate = "if the run fails now. It has not failed yet, so longer may do"
    choices = [
        (math.sqrt(2 * cost_s * between_s), f"that loses the least time {rate}"),
        (statistics.median(took), "storage takes that long for one save"),
        (step_s, "a step takes that long"),
    ]
    interval_s, reason = max(choices)
    interval_steps = None
    if step_s:
        interval_steps = math.ceil(round(interval_s / step_s, 3))
    return Advice(interval_s, interval_steps, cost_s, between_s, reason)
