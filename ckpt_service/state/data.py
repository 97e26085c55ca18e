"""Tensors, plain data, and objects with a state dict. Their tensors are lifted out as pieces."""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.format import Role
from ckpt_service.state import configs, loaders
from ckpt_service.state.deepspeed.kinds import is_scheduler
from ckpt_service.state.merged import Merged, places
from ckpt_service.state.optimizers.hyperparameters import changed_arguments, is_schedule
from ckpt_service.state.optimizers.views import load_state_dict
from ckpt_service.state.parts import Parts, components_of
from ckpt_service.state.pieces import Agreement, Changes, Description
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.state.sharding.dtensor import Locator
from ckpt_service.state.union import scope_of
from ckpt_service.state.values import codec
from ckpt_service.state.values.lifted import UNFIT, add_lifted, plan_lifted


class Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    caveat: str | None = None  # why setting it cannot be exact


def accessors(value: Any) -> Accessors | None:
    """How to take and give back the state of an object that is restored in place."""
    if isinstance(value, Parts):
        return _of_parts(value)
    if isinstance(value, Optimizer):
        return Accessors(value.state_dict, functools.partial(load_state_dict, value))
    if loaders.is_stateful_loader(value):
        get = functools.partial(loaders.get_state, value)
        put = functools.partial(loaders.set_state, value)
        return Accessors(get, put, loaders.caveat(value))
    if callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None)):
        return Accessors(value.state_dict, value.load_state_dict)
    if isinstance(value, torch.Generator):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, np.random.RandomState):
        return Accessors(functools.partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, functools.partial(setattr, bits, "state"))
    if type(value) is random.Random:
        return Accessors(value.getstate, value.setstate)
    return None


def _of_parts(parts: Parts) -> Accessors:
    found = [access for component in components_of(parts) if (access := accessors(component.value))]

    def get() -> Any:
        states = [access.get() for access in found]
        if len({codec.encode(state, ("Parts",)) for state in states}) > 1:
            raise CheckpointError("the objects of a Parts have different states: put them in a list instead")
        return states[0]

    return Accessors(get, lambda state: [access.set(copy.deepcopy(state)) for access in found])


def describe(description: Description, key: str, value: Any, locator: Locator) -> None:
    if isinstance(value, Merged):
        scope = scope_of([name for name, _ in places({key: value.value})])
        if value.is_late:
            changes = Changes.IN_STEP
        else:
            changes = Changes.UNKNOWN
        add_lifted(description, (key,), value.value, locator, Role.DATA, Agreement.FREE, changes, scope)
    else:
        add_lifted(description, (key,), value, locator, Role.DATA, Agreement.REQUIRED)


def plan_stateful(plan: RestorePlan, key: str, live: Any, access: Accessors) -> None:
    """Plan to give an object its state, in tensors of their own that are laid out like its present ones."""
    if _is_scheduler_or_scaler(components_of(live)[0].value):
        saved = codec.decode(
            plan.saved.value((key,)), plan.saved.path, {"piece": lambda *_: None}, objects=plan.saved.objects
        )
        if problem := _of_another_kind(saved, access.get()):
            if is_schedule(live):
                problem += "; to keep this one, give Source(path, hyperparameters='live')"
            plan.mismatch("the state of another kind of object", f"{key} ({problem})")
            return
        counts = [len(fields.get("base_lrs") or ()) for fields in (saved, access.get())]
        if all(counts) and counts[0] != counts[1]:
            what = "a scheduler for another number of parameter groups; give the optimizer the groups that it had"
            plan.mismatch(what, f"{key} (saved with {counts[0]}, here {counts[1]})")
            return
        if plan.hyperparameters is None and is_schedule(live):
            for change in changed_arguments(_unwrapped(components_of(live)[0].value), saved, access.get()):
                plan.note(
                    f"{key} took the saved schedule; to keep its own, give Source(hyperparameters='live')", change
                )
    if access.caveat:
        plan.note(access.caveat, key)
    if (value := plan_lifted(plan, (key,), access.get)) is not UNFIT:
        plan.finishers.append(functools.partial(access.set, value))


def _unwrapped(value: Any) -> Any:
    if type(value).__module__.startswith("accelerate."):
        return getattr(value, "scheduler", value)
    return value


def _is_scheduler_or_scaler(value: Any) -> bool:
    value = _unwrapped(value)
    return isinstance(value, LRScheduler | torch.amp.GradScaler) or is_scheduler(value)


def _of_another_kind(saved: Any, live: dict[str, Any]) -> str | None:
    """Say how a saved dict differs, since a scheduler takes any. Releases add fields, so both must have extras."""
    if not isinstance(saved, dict) or (live and not saved):
        return f"saved as {saved!r:.40}"
    was, now = (
        {name for name in fields if not str(name).startswith("_") or name == "_schedulers"} for fields in (saved, live)
    )
    extra = was - now - {"verbose"}
    lacking = now - was
    if extra and lacking:
        return f"saved with {abbreviate(sorted(extra))}, but here with {abbreviate(sorted(lacking))}"
    return None


def plan_data(plan: RestorePlan, key: str, live: Any, assign: Callable[[str, Any], None]) -> None:
    """Tensors that still fit are filled in place. So is a parameter that a module has too."""

    def in_place(tensor: Tensor) -> bool:
        return plan.claim(tensor) or isinstance(tensor, torch.nn.Parameter)

    if (value := plan_lifted(plan, (key,), lambda: live, in_place, is_plain_data=True)) is UNFIT:
        return
    if plan.resize:  # even if nothing here has changed, since another stage's weights may have
        what = "not restored, since the saved sizes would not fit the resized model"
        value = configs.with_live_sizes(value, live, plan.resized, lambda path: plan.note(what, key + path))
    plan.finishers.append(functools.partial(assign, key, value))
