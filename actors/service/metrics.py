"""A job's status as Prometheus metrics, through Ray's exporter, which puts `ray_` before each name."""

import string
import time
from collections.abc import Callable
from urllib.parse import quote

from ray.util.metrics import Gauge

from ckpt_service.results import RunStatus

PREFIX = "ckpt_service_"


def _latest_step(run: RunStatus, _: float) -> int | None:
    if run.latest is None:
        return None
    return run.latest.step


def _latest_age_s(run: RunStatus, began: float) -> float:
    if run.latest is None:
        return time.time() - began
    return time.time() - run.latest.created_at


def _hung_s(run: RunStatus, _: float) -> float:
    if run.hang is None:
        return 0.0
    return run.hang.seconds


# With the job's start, which the age counts from until there is a checkpoint. None leaves a gauge unset.
FIGURES: dict[str, tuple[str, Callable[[RunStatus, float], float | None]]] = {
    "step": ("The step that rank 0 has finished", lambda run, _: run.step),
    "workers": ("Ranks in the process group", lambda run, _: run.world_size),
    "latest_step": ("The step of the latest checkpoint", _latest_step),
    "latest_age_seconds": ("Since the latest checkpoint was committed, or else since the job began", _latest_age_s),
    "snapshot_step": ("The step of the newest snapshot in memory", lambda run, _: run.snapshot_step),
    "upload_done_bytes": ("Stored, of saves under way", lambda run, _: sum(u.done_bytes for u in run.uploads)),
    "upload_total_bytes": ("In saves under way", lambda run, _: sum(u.total_bytes for u in run.uploads)),
    "commits": ("Checkpoints committed", lambda run, _: run.commits),
    "failed_saves": ("Saves that failed", lambda run, _: run.failed_saves),
    "deferred_saves": ("Scheduled saves that waited for slow storage", lambda run, _: run.deferred_saves),
    "store_unreachable_seconds": ("For which the store has not answered", lambda run, _: run.store_unreachable_s),
    "lost_seconds": ("Spent by the training thread in saves", lambda run, _: run.lost_s),
    "hung_seconds": ("For which a job that hangs has ended no step", _hung_s),
    "recoveries": ("Failures that the group has got over", lambda run, _: len(run.recoveries)),
}


class Metrics:
    def __init__(self) -> None:
        self._began = time.time()
        self._gauges = {name: Gauge(PREFIX + name, text, ("run",)) for name, (text, _) in FIGURES.items()}

    def publish(self, status: RunStatus) -> None:
        run = quote(status.url, safe=string.punctuation + " ", errors="surrogatepass")  # Ray takes only printable ASCII
        for name, (_, figure) in FIGURES.items():
            if (value := figure(status, self._began)) is not None:
                self._gauges[name].set(float(value), {"run": run})
