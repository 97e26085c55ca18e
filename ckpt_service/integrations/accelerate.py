"""A Checkpointer for all that an `Accelerator` holds."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import accelerate

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.integrations.plugin import loop_state, open_rank, require
from ckpt_service.rank.checkpointer import Checkpointer, as_checkpointer
from ckpt_service.state.entries import State
from ckpt_service.state.per_rank import PerRank

__all__ = ["checkpointer"]

log = logging.getLogger("ckpt_service")

_LISTS = {"model": "_models", "optimizer": "_optimizers", "scheduler": "_schedulers", "registered": "_custom_objects"}


def checkpointer(
    accelerator: Any, url: str | os.PathLike[str], state: State | None = None, **options: Any
) -> Checkpointer:
    """Build a Checkpointer on every process, after `prepare` and `register_for_checkpointing`.

    Args:
        accelerator: Its objects are listed as "model", "optimizer", "scheduler", "loader", "registered" and "scaler".
            The second of a kind is "model_1", and so on.
        url: The run: a path or an fsspec URL that every process reaches.
        state: More to save. Those keys are added to this very dict, so plain data is read from it after a restore.
        options: Those of `Checkpointer`.
    """
    require(accelerator, f"accelerate {accelerate.__version__}", *_LISTS.values(), "_dataloaders", "step")
    if accelerator.distributed_type.value in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise CheckpointError(f"{accelerator.distributed_type.value} cannot be checkpointed. Use DDP or FSDP instead")
    kinds = {kind: getattr(accelerator, field) for kind, field in _LISTS.items()}
    kinds["loader"] = [PerRank(one, _on_other_ranks) for one in accelerator._dataloaders if one.use_stateful_dataloader]
    if accelerator._dataloaders and not kinds["loader"] and accelerator.is_main_process:
        log.warning(
            "the loaders' places in their data are not saved. For that, give the Accelerator "
            "DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)"
        )
    found = {f"{kind}_{at}" if at else kind: one for kind, items in kinds.items() for at, one in enumerate(items)}
    found |= {"scaler": accelerator.scaler} if accelerator.scaler is not None else {}
    found["accelerator"] = loop_state(lambda: accelerator.step, lambda step: setattr(accelerator, "step", step))
    state = {} if state is None else state
    if taken := [key for key in found if key in state and state[key] is not found[key]]:
        raise CheckpointError(f"the state has {abbreviate(taken)}, under which the accelerator's own objects are saved")
    state.update(found)
    return as_checkpointer(open_rank(url, state, options))


def _on_other_ranks(saved: list[Any], _rank: int, world_size: int) -> Any:
    """Accelerate deals one sequence of batches to the ranks in turn. Go on from the last whole round of it."""

    def rescaled(state: Any) -> Any:
        if not isinstance(state, Mapping):
            return state
        if state.get("dataset_state") or state.get("fetcher_state"):
            raise CheckpointError("a dataset with a state of its own cannot be dealt to another number of ranks")
        counts = ("_num_yielded", "_sampler_iter_yielded", "_snapshot_step", "_steps_since_snapshot")
        return {
            name: item * len(saved) // world_size if name in counts else rescaled(item) for name, item in state.items()
        }

    return rescaled(saved[0])
