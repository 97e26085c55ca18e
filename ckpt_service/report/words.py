"""How a report and a status word sizes, times and endings."""

import time

from ckpt_service.report.causes import SuspectHost
from ckpt_service.report.goodput import Advice
from ckpt_service.results import CheckpointInfo, Hang
from ckpt_service.storage.run.record import Ending, JobRecord

_ENDINGS = {
    None: "is running",
    Ending.FINISHED: "finished",
    Ending.STOPPED: "was stopped on request",
    Ending.PREEMPTED: "was stopped by a signal or a preemption",
    Ending.FAILED: "failed",
}


def printable(text: object) -> str:
    """Escape what a terminal would act on, or a reader could not see."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.95 or unit == "TB":
            break
        nbytes /= 1000
    if unit == "B":
        return f"{nbytes:.0f} B"
    return f"{nbytes:.1f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        if seconds >= 0.01 or not seconds:
            return f"{seconds * 1000:.0f} ms"
        return f"{seconds * 1000:.1f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def standing(info: CheckpointInfo) -> str:
    """Say why a checkpoint is not good, or nothing if it is."""
    found = []
    if info.damaged:
        found.append("damaged")
    if info.diverged:
        found.append(f"diverged in {', '.join(info.diverged)}")
    return "; ".join(found)


def pinned(info: CheckpointInfo) -> str:
    """Say that a checkpoint is pinned and why, or nothing if it is not."""
    if info.pin is None:
        return ""
    return f"pinned: {info.pin}".removesuffix(": ")


def outcome(job: JobRecord) -> str:
    is_hung = any(stretch.hung_at and not stretch.ending for stretch in job.stretches[-1:])
    if is_hung and job.hangs:
        return f"is hung at step {job.step}: {job.hangs[-1].cause}"
    text = f"{_ENDINGS.get(job.ending, job.ending)} at step {job.step}"
    if job.cause:
        text += f": {job.cause}"
    return text


def hang_summary(hang: Hang) -> str:
    if hang.has_passed:
        return f"a false alarm, since the job went on after {duration(hang.seconds)}: {hang.cause}"
    return f"for {duration(hang.seconds)}: {hang.cause}"


def accused(suspect: SuspectHost) -> str:
    return f"The host {suspect.host} was the cause of {suspect.failures} failures. Check it, or leave it out."


def advised(advice: Advice) -> str:
    steps = ""
    if advice.interval_steps:
        steps = f" ({counted(advice.interval_steps, 'step')})"
    return (
        f"Save about every {duration(advice.interval_s)}{steps}: {advice.reason}. A save has cost "
        f"{duration(advice.save_cost_s)}, and training has run for {duration(advice.between_failures_s)} at a time."
    )
