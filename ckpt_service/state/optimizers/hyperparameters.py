"""Telling what a program has chosen for its optimizer from what training has made of it, for a branch to keep."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from ckpt_service.state.deepspeed import kinds
from ckpt_service.state.optimizers.views import real_of
from ckpt_service.state.parts import components_of, is_module

# What schedulers add to a group, or go by.
_OF_SCHEDULERS = re.compile(r"initial_.*|.*_lr|lr_scale|(base|max)_momentum")


def progress_in(settings: dict[str, Any], optimizer: Optimizer, live: dict[str, Any]) -> dict[str, Any]:
    """Pick those of a saved group's `settings` that are state, such as the counters that some optimizers keep there.

    The rest are hyperparameters: the arguments of the optimizer, and what else the program has put in the `live` group.
    """
    optimizers = list(_with_inner(real_of(optimizer), ()))
    classes = [kind for one in optimizers for kind in type(one).__mro__]
    arguments = {name for kind in classes for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
    defaults = {name for one in optimizers for name in getattr(one, "defaults", ())}
    own = live.keys() - defaults - {"step"}

    def is_chosen(name: str) -> bool:
        is_argument = name in arguments or name.partition("_")[2] in arguments  # a wrapper may put its name in front
        return is_argument or name in own or bool(_OF_SCHEDULERS.fullmatch(name))

    return {name: item for name, item in settings.items() if not is_chosen(str(name))}


def rates_of(saved: dict[str, Any], live: dict[str, Any]) -> tuple[float, float] | None:
    """Give two groups' learning rates. Under a scheduler those are the rates that they were built with."""
    field = "lr"
    if "initial_lr" in saved and "initial_lr" in live:
        field = "initial_lr"
    pair = saved.get(field), live.get("initial_lr", live.get("lr"))
    if pair[0] is None or pair[1] is None:
        return None
    return float(pair[0]), float(pair[1])


def is_schedule(value: Any) -> bool:
    """Whether a value of the state sets an optimizer's hyperparameters. Many such classes have no base of torch's."""
    if is_module(value):  # as an engine is, which has an optimizer and a step too
        return False
    value = components_of(value)[0].value
    has_optimizer = any(hasattr(value, name) for name in ("optimizer", "optimizers", "schedulers"))
    is_stepped = callable(getattr(value, "step", None)) and not hasattr(value, "param_groups")
    return (has_optimizer and is_stepped and not hasattr(value, "model")) or kinds.is_scheduler(value)


def changed_arguments(scheduler: Any, saved: dict[str, Any], live: dict[str, Any]) -> list[str]:
    """List the plain arguments of a scheduler that its saved state would replace with others."""
    arguments = inspect.signature(type(scheduler).__init__).parameters.keys() - {"last_epoch", "last_batch_iteration"}
    names = sorted(arguments & saved.keys() & live.keys())
    plain = [name for name in names if isinstance(live[name], int | float | str)]
    return [f"{name}={saved[name]} in place of {live[name]}" for name in plain if saved[name] != live[name]]


def _with_inner(optimizer: Optimizer, outer: tuple[Optimizer, ...]) -> Iterator[Optimizer]:
    """Yield it and those among its attributes, even if they share its state."""
    yield optimizer
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner is not optimizer and inner not in outer:
            yield from _with_inner(inner, (*outer, optimizer))
