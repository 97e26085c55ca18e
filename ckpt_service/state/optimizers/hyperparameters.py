"""Telling what a program has chosen for its optimizer from what training has made of it, for a branch to keep."""

import inspect
from typing import Any

from torch.optim import Optimizer

from ckpt_service.state.deepspeed import kinds
from ckpt_service.state.optimizers.views import family, real_of
from ckpt_service.state.parts import components_of

# What torch's schedulers add to a group.
_OF_SCHEDULERS = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"})


def progress_in(settings: dict[str, Any], optimizer: Optimizer, live: dict[str, Any]) -> dict[str, Any]:
    """Pick those of a saved group's `settings` that are state, such as the counters that some optimizers keep there.

    The rest are hyperparameters: the arguments of the optimizer, and what else the program has put in the `live` group.
    """
    optimizers = list(family(real_of(optimizer)))
    classes = [kind for one in optimizers for kind in type(one).__mro__]
    arguments = {name for kind in classes for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
    defaults = {name for one in optimizers for name in getattr(one, "defaults", ())}
    chosen = _OF_SCHEDULERS | arguments | (live.keys() - defaults - {"step"})
    return {name: item for name, item in settings.items() if name not in chosen}


def first_rate(group: dict[str, Any]) -> float | None:
    """Give the learning rate that a group was built with, which a scheduler leaves as it is."""
    rate = group.get("initial_lr", group.get("lr"))
    if rate is None:
        return None
    return float(rate)


def is_schedule(value: Any) -> bool:
    """Whether a value of the state sets an optimizer's hyperparameters. Many such classes have no base of torch's."""
    value = components_of(value)[0].value
    is_called_so = any("Scheduler" in kind.__name__ for kind in type(value).__mro__)
    has_optimizer = any(hasattr(value, name) for name in ("optimizer", "optimizers", "schedulers"))
    return (is_called_so and has_optimizer) or kinds.is_scheduler(value)
