"""Recognising DeepSpeed's objects, and refusing those whose state would not be whole."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ckpt_service.errors import CheckpointError

# What an engine puts around the optimizer that it is given.
ZERO_1_AND_2 = "DeepSpeedZeroOptimizer"
ZERO_3 = "DeepSpeedZeroOptimizer_Stage3"
ZERO_1_BF16 = "BF16_Optimizer"
FUSED = "FP16_Optimizer"
UNFUSED = "FP16_UnfusedOptimizer"
_WRAPPERS = (ZERO_1_AND_2, ZERO_3, ZERO_1_BF16, FUSED, UNFUSED)
# What it sets on the parameters that it has partitioned: at ZeRO stage 3, and below.
_PARAMETER_FIELDS = "ds_id", "_hp_mapping"


def is_a(value: Any, name: str) -> bool:
    """Whether it is an instance of DeepSpeed's class of that name."""
    return name in _ancestors(value.__class__)


def is_engine(value: Any) -> bool:
    return is_a(value, "DeepSpeedEngine")


def is_partitioned(value: Any) -> bool:
    """Whether it is an engine whose ranks each have a part of the weights."""
    return is_engine(value) and bool(value.zero_optimization())


def is_wrapper(value: Any) -> bool:
    return is_a(value, "DeepSpeedOptimizer")


def is_scheduler(value: Any) -> bool:
    """DeepSpeed's have no base class."""
    return any(kind.__module__ == "deepspeed.runtime.lr_schedules" for kind in type(value).__mro__)


def wrapper_of(engine: Any) -> Any:
    """Give what holds the master weights, or None if the optimizer trains the module's own."""
    if is_wrapper(engine.optimizer):
        return engine.optimizer
    return None


def stepper_of(engine: Any) -> Any:
    """Give the optimizer that makes the updates, or None if the engine does not train."""
    optimizer = engine.optimizer
    if is_wrapper(optimizer):
        optimizer = optimizer.optimizer
    if is_a(optimizer, "DummyOptim") or is_a(optimizer, "DeepSpeedZeRoOffload"):
        return None
    return optimizer


def has_masters(engine: Any) -> bool:
    """Whether it trains weights of its own, and not the module's."""
    return wrapper_of(engine) is not None and stepper_of(engine) is not None


def layers_of(value: Any, attribute: str) -> Iterator[Any]:
    """Yield an optimizer or a scheduler, and all that it is wrapped around."""
    while value is not None:
        yield value
        fields = getattr(value, "__dict__", {})
        value = fields.get(attribute, fields.get(f"_{attribute}"))


def refuse_stray(key: str, value: Any) -> None:
    """Raise if `value`, which is somewhere under a state key, is an engine, its optimizer or one of its parameters."""
    is_parameter = isinstance(value, Tensor) and any(hasattr(value, name) for name in _PARAMETER_FIELDS)
    if is_parameter or is_engine(value) or is_wrapper(value) or _is_overwritten(value):
        raise CheckpointError(
            f"state[{key!r}] holds a DeepSpeed engine or a part of one, which cannot be restored like that: the engine "
            "would overwrite it at its next step. Give a Checkpointer the engine itself, as in {'model': engine}"
        )


def _is_overwritten(value: Any) -> bool:
    """Whether it is the module of an engine with masters. At stage 0 only the engine's hook on it shows that."""
    hooks = vars(value)["_forward_pre_hooks"].values() if isinstance(value, nn.Module) else ()
    for hook in hooks:
        if getattr(hook, "__module__", None) == "deepspeed.runtime.engine":
            engines = filter(is_engine, inspect.getclosurevars(hook).nonlocals.values())
            if any(map(has_masters, engines)):
                return True
    return False


def require_supported(key: str, engine: Any) -> None:
    if feature := next(_unsupported(engine), None):
        raise CheckpointError(
            f"state[{key!r}] is a DeepSpeed engine with {feature}, which is not supported. "
            "Use the engine's own save_checkpoint and load_checkpoint"
        )
    if getattr(wrapper_of(engine), "offloaded_states", None):
        raise CheckpointError(f"state[{key!r}] has given its memory up in offload_states(): call reload_states() first")


def _unsupported(engine: Any) -> Iterator[str]:
    if engine.pipeline_parallelism:
        yield "pipeline parallelism"
    if engine.has_moe_layers:
        yield "expert parallelism"
    if engine.mp_world_size > 1 or engine.autotp_size() > 1:
        yield "tensor parallelism"
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    if any(offload and offload.device == "nvme" for offload in offloads):
        yield "offload to NVMe"
    if engine.zero_quantized_nontrainable_weights():
        yield "zero_quantized_nontrainable_weights"
    if engine.random_ltd_enabled() or engine.curriculum_learning_enabled():
        yield "data_efficiency"
    if engine.zenflow:
        yield "ZenFlow"
    if engine.is_deepcompile_enabled():
        yield "DeepCompile"
    if is_a(stepper_of(engine), "MuonWithAuxAdam"):
        yield "Muon"
    wrapper = wrapper_of(engine)
    if wrapper is not None and type(wrapper).__name__ not in _WRAPPERS:
        yield f"a {type(wrapper).__name__}"
    if hasattr(wrapper, "backup_optimizer"):
        yield "an offload ratio below 1"


@functools.lru_cache(1024)
def _ancestors(kind: type) -> frozenset[str]:
    return frozenset(one.__name__ for one in kind.__mro__ if one.__module__.startswith("deepspeed."))
