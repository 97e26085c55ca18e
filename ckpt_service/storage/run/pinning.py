"""Pinning and unpinning, beside a live job or with none. Neither takes the run over.

A pin is written before it looks for a `deleting` mark, and whoever deletes looks for pins after marking.
"""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_service.errors import CheckpointError, RemovedError, abbreviate
from ckpt_service.options import Step, chosen_step
from ckpt_service.results import CheckpointInfo
from ckpt_service.source import Source
from ckpt_service.storage.run import holds, pins
from ckpt_service.storage.run.choice import from_source
from ckpt_service.storage.run.marks import LAPSE_S
from ckpt_service.storage.run.run import Attempt, Run, place_of
from ckpt_service.storage.run.standing import Standings
from ckpt_service.storage.stores import Location

log = logging.getLogger("ckpt_service")

MAX_REASON_CHARS = 1000
# Whoever has marked a checkpoint soon deletes it, or sees the pin and takes the mark away.
_DECISION_S = 10.0
_POLL_S = 0.05


def pin(
    url: str | os.PathLike[str],
    *,
    step: int | str | None = None,
    reason: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    metric: str | None = None,
    mode: str | None = None,
) -> CheckpointInfo:
    """Keep a checkpoint and its base, whatever `Keep` or `prune` says, until it is unpinned.

    Any process may call it, also beside a live job. If it returns, the checkpoint is safe.

    Args:
        url: A run, or one of its checkpoints.
        step: Pin the run's checkpoint of this step instead of the latest, or with "best" its best one.
        reason: Why it is kept, in up to 1,000 characters. By default a checkpoint that is pinned keeps its reason.
        storage_options: Options for fsspec, such as an endpoint and credentials.
        metric: The metric for `step="best"`, as for `load`.
        mode: "min" or "max", likewise.
    """
    if reason is not None and not (isinstance(reason, str) and len(reason) <= MAX_REASON_CHARS):
        raise CheckpointError(f"reason must be text of up to {MAX_REASON_CHARS:,} characters, not {reason!r:.60}")
    run, attempt = _find(Location.of(url, storage_options), chosen_step(step, metric, mode))
    if reason is None:
        reason = pins.reason_of(run, attempt) or ""
    pins.write(run, attempt, reason)
    _require_spared(run, attempt)
    info = Standings(run).of(attempt)
    if not info.is_good:
        log.warning("step %s is pinned, but it has diverged or is damaged", info.step)
    return replace(info, pin=reason)


def unpin(
    url: str | os.PathLike[str], *, step: int | str | None = None, storage_options: Mapping[str, Any] | None = None
) -> list[str]:
    """Leave a pinned checkpoint to the rules again, which may delete it after the next save.

    It returns the paths that it has unpinned. There are none if another call has come first, and several if a step was
    saved and pinned more than once.

    Args:
        url: A run, or one of its checkpoints.
        step: Unpin the run's checkpoint of this step instead of the latest, or with "best" its best one.
        storage_options: Options for fsspec, such as an endpoint and credentials.
    """
    location = Location.of(url, storage_options)
    chosen = chosen_step(step)
    run = Run(location.open())
    # By the pins' own names, since a rollback may have left their checkpoints behind, or a person deleted them.
    going = sorted(attempt for attempt in pins.attempts(run) if attempt.step == chosen)
    if not going:
        run, attempt = _find(location, chosen)
        going = sorted(pins.attempts(run) & {attempt})
    pins.remove(run, going)
    return [run.folder_of(attempt).url for attempt in going]


def pinned_steps(url: str) -> str:
    """Say which steps of a run have pins."""
    folder = Location.of(url).open()
    run = Run(folder)
    if place := place_of(folder):
        run = place[0]
    return abbreviate(sorted({attempt.step for attempt in pins.attempts(run)}), 20) or "none"


def _find(location: Location, step: Step) -> tuple[Run, Attempt]:
    candidate = next(from_source(location, Source(location.target_url), step))
    if not candidate.is_ours and not candidate.is_named:
        raise CheckpointError(
            f"{location.url} has saved nothing since it went on from {candidate.location.url}: give a step"
        )
    if (place := place_of(candidate.location.open())) is None:
        raise CheckpointError(f"{candidate.location.url} is neither a run nor a checkpoint in one, so it has no pins")
    if not place[0].is_committed(place[1]):
        raise CheckpointError(f"there is no checkpoint at {candidate.location.url}")
    return place


def _require_spared(run: Run, attempt: Attempt) -> None:
    """Wait for whoever had marked it before the pin was there. A mark goes only after the manifest does."""
    url = run.folder_of(attempt).url
    deadline = time.monotonic() + _DECISION_S
    while holds.is_being_deleted(run, attempt) and run.is_committed(attempt):
        if time.monotonic() > deadline:  # the pin stays, since another caller may rely on it
            raise CheckpointError(
                f"a deletion of {url} had begun and has stalled, so its pin may have come too late. Pin it again "
                f"in {LAPSE_S / 60:.0f} minutes to be sure"
            )
        time.sleep(_POLL_S)
    if not run.is_committed(attempt):
        pins.remove(run, [attempt])
        raise RemovedError(f"{url} was being removed before it could be pinned")
