"""A run's checkpoints as people are shown them: with their pins, and with what rollbacks have left behind."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckpt_service.errors import DamageError
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import pins
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.run.standing import Standings
from ckpt_service.storage.stores import Location


def list_checkpoints(
    url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> list[CheckpointInfo]:
    """List the committed checkpoints of the run at `url`, in the order saved. `storage_options` are for fsspec."""
    return list(listed(Run(Location.of(url, storage_options).open())).values())


def listed(run: Run, attempts: list[Attempt] | None = None) -> dict[Attempt, CheckpointInfo]:
    """Describe those of `attempts` that are checkpoints, or else all."""
    infos = Standings(run).among(attempts or run.attempts(), warns=True)
    if not infos:
        return {}
    reasons = pins.reasons(run)
    left = _left_behind(run, infos)
    return {item: replace(info, pin=reasons.get(item), left_behind=item in left) for item, info in infos.items()}


def _left_behind(run: Run, attempts: Collection[Attempt]) -> set[Attempt]:
    """One that has been deleted since it was listed keeps its place. A head that is damaged is for `verify` to name."""
    with suppress(DamageError):
        return set(attempts).difference(item for item in run.lineage(attempts) if isinstance(item, Attempt))
    return set()
