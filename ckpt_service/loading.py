"""Whole CPU state dicts from a checkpoint, with no Ray and no process group."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ckpt_service.interop.opening import with_saved
from ckpt_service.options import chosen_step, state_keys
from ckpt_service.source import SourceLike, as_source
from ckpt_service.transfer.restore.whole import StateDictBuilder


def load(
    source: SourceLike,
    *,
    step: int | str | None = None,
    only: Iterable[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    metric: str | None = None,
    mode: str | None = None,
    average: int | None = None,
) -> dict[str, Any]:
    """Read a checkpoint whole into CPU memory. This needs no process group and no Ray.

    It returns a dict by state key. Each value is what the unwrapped model, a plain optimizer or the saved object
    accepts in `load_state_dict`, or else the plain data itself. A `PerRank` key has a list of the ranks' values.

    Args:
        source: A run, or a checkpoint of any format.
        step: Take the run's checkpoint of this step instead of the latest, or with "best" its best one.
        only: The state keys to read. By default all are read.
        storage_options: Options for fsspec, such as an endpoint and credentials.
        metric: The metric for `step="best"`. By default it is the one in the saving job's `Keep`.
        mode: "min" if the lowest value of that metric is best, or "max" if the highest is.
        average: Give the mean of the floating weights in this many good checkpoints, which lead to the chosen one.
    """
    source = as_source(source)
    source = replace(
        source, only=state_keys(only) or source.only, storage_options=source.storage_options or storage_options
    )
    if step is None:
        step = source.step
    if average is not None:
        source = replace(source, average=average)
    return with_saved(
        source, chosen_step(step, metric, mode), lambda saved, found: StateDictBuilder(saved).load(found.only)
    )
