"""Whole CPU state dicts from a checkpoint, with no Ray and no process group."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ckpt_service.interop.opening import with_saved
from ckpt_service.options import SourceLike, as_source, chosen_step, state_keys
from ckpt_service.transfer.restore.whole import Loader


def load(
    source: SourceLike,
    *,
    step: int | str | None = None,
    only: Iterable[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    metric: str | None = None,
    mode: str | None = None,
) -> dict[str, Any]:
    """Read `source` into CPU memory: a checkpoint of any format, or a run's latest or that of `step`.

    `only` lists the keys to read, and `storage_options` are for fsspec.
    Under each saved key is what the unwrapped model, a plain optimizer or the object accepts in
    `load_state_dict`, or the plain data itself. A `PerRank` key has a list of the ranks' values.
    """
    source = as_source(source)
    source = replace(
        source, only=state_keys(only) or source.only, storage_options=source.storage_options or storage_options
    )
    return with_saved(source, chosen_step(step, metric, mode), lambda saved, found: Loader(saved).load(found.only))
