"""Refusing what a DeepSpeed engine trains.

Its true weights are fp32 partitions inside its optimizer. The module's are overwritten from those at each step, so a
restore into them would last for one step.
"""

import functools
from typing import Any

from torch import Tensor

from ckpt_service.errors import CheckpointError

_OWNERS = {"DeepSpeedEngine", "DeepSpeedOptimizer"}
# What it sets on the parameters that it has partitioned: at ZeRO stage 3, and below.
_PARAMETER_FIELDS = "ds_id", "_hp_mapping"


def refuse_deepspeed(key: str, value: Any) -> None:
    """Raise if `value`, which is under a state key, is an engine, its optimizer or one of its parameters."""
    is_partitioned = isinstance(value, Tensor) and any(hasattr(value, name) for name in _PARAMETER_FIELDS)
    if is_partitioned or _is_owner(value.__class__):
        raise CheckpointError(
            f"state[{key!r}] belongs to a DeepSpeed engine, which is not supported: the engine would overwrite what "
            "is restored at its next step. Use the engine's own save_checkpoint and load_checkpoint"
        )


@functools.lru_cache(1024)
def _is_owner(kind: type) -> bool:
    return any(one.__name__ in _OWNERS and one.__module__.startswith("deepspeed") for one in kind.__mro__)
