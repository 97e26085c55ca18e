"""The members that an engine adds to a state. It stays under its own key, as the module."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_service.errors import CheckpointError
from ckpt_service.state.deepspeed import kinds
from ckpt_service.state.deepspeed.counters import Counters
from ckpt_service.state.deepspeed.optimizer import optimizer_of

COUNTERS = "deepspeed"


@dataclass(frozen=True)
class Bare:
    """Marks an engine that adds nothing to what the state lists."""

    engine: Any


def stands_for_engine(value: Any) -> bool:
    return kinds.is_engine(value) or isinstance(value, Bare)


def engine_members(listed: Mapping[str, Any]) -> dict[str, Any]:
    """Give what replaces some of the `listed` members, and what comes on top of them.

    An optimizer or a scheduler that is listed keeps its key. The others get those that they would usually have with no
    engine, so that a checkpoint moves between the two as it is.
    """
    found: dict[str, Any] = {}
    engines = {key: _engine(value) for key, value in listed.items() if stands_for_engine(value)}
    trained = [key for key, engine in engines.items() if kinds.stepper_of(engine) is not None]
    for key, engine in engines.items():
        kinds.require_supported(key, engine)
        found[key] = engine
        if key not in trained:
            continue
        optimizer = optimizer_of(key, engine)
        own_keys = _keys_of(kinds.stepper_of(engine), "optimizer", listed)
        found |= dict.fromkeys(own_keys, optimizer)
        if isinstance(listed[key], Bare):
            continue
        added: dict[str, Any] = {}
        if not own_keys:
            added["optimizer"] = optimizer
        if engine.lr_scheduler is not None and not _keys_of(engine.lr_scheduler, "scheduler", listed):
            added["scheduler"] = engine.lr_scheduler
        added[COUNTERS] = Counters(engine)
        for name, value in added.items():
            new = name
            if len(trained) > 1 or name in listed:
                new = f"{key}.{name}"
            if new in listed:
                raise CheckpointError(f"the state has two things that would be called {new}")
            found[new] = value
    return found


def _engine(value: Any) -> Any:
    if isinstance(value, Bare):
        return value.engine
    return value


def _keys_of(inner: Any, kind: str, listed: Mapping[str, Any]) -> list[str]:
    """Find where an optimizer or a scheduler is listed, in any wrappers. A scheduler is no wrapper of an optimizer."""
    candidates = {key: value for key, value in listed.items() if not stands_for_engine(value)}
    if kind == "optimizer":
        candidates = {key: value for key, value in candidates.items() if hasattr(type(value), "zero_grad")}
    return [key for key, value in candidates.items() if any(one is inner for one in kinds.layers_of(value, kind))]
