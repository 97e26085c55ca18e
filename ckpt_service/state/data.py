"""Tensors, plain data, and objects with a state dict. Their tensors are lifted out as pieces."""

import functools
import random
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler

from ckpt_service.errors import abbreviate
from ckpt_service.format import Role, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.values import MAX_DEPTH, Path
from ckpt_service.state import loaders
from ckpt_service.state.codec import add_value, form_of, in_form
from ckpt_service.state.pieces import Agreement, Description, device_of_type
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.state.sharding.dtensor import Locator


class Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    caveat: str | None = None  # why setting it cannot be exact


def accessors(value: Any) -> Accessors | None:
    """How to take and give back the state of an object that is restored in place."""
    if loaders.is_stateful_loader(value):
        get, put = (functools.partial(function, value) for function in (loaders.get_state, loaders.set_state))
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


def tensors_in(value: Any, path: Path = (), found: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """The tensors in nested lists and dicts, under the names that their pieces have."""
    found = {} if found is None else found
    if isinstance(value, Tensor):
        found[piece_name(path)] = value
    elif isinstance(value, dict | list | tuple | deque) and len(path) < MAX_DEPTH:
        for at, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Tensor | dict | list | tuple | deque) and item is not value:
                tensors_in(item, (*path, at), found)
    return found


def piece_name(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def describe(description: Description, key: str, value: Any, locator: Locator) -> None:
    lifted: dict[Any, list[Any]] = {}
    names: set[str] = set()

    def lift(tensor: Tensor, path: Path) -> list[Any]:
        name = piece_name(path[1:])
        shard = locator.shard(tensor, (key, name))
        local = shard.tensor
        # One tensor in two places, as in the state dict of a tied model, stays one tensor.
        sharded = isinstance(tensor, DTensor)
        same = (
            name
            if sharded or not local.numel()
            else (local.data_ptr(), local.dtype, local.shape, local.stride(), local.is_conj())
        )
        if same not in lifted:
            while name in names:
                name += "'"
            names.add(name)
            agreement = shard.agreement if sharded else Agreement.REQUIRED
            description.add((key, name), Role.DATA, shard, agreement)
            lifted[same] = [name, form_of(tensor), sharded]
        return lifted[same]

    add_value(description, (key,), value, (key,), Agreement.REQUIRED, lift)


def plan_stateful(plan: RestorePlan, key: str, live: Any, access: Accessors) -> None:
    """Plan to give an object its state, in tensors of their own that are laid out like its present ones."""
    if isinstance(live, LRScheduler | torch.amp.GradScaler):
        saved = plan.value((key,), lambda *_: torch.empty(0))
        if problem := _of_another_kind(saved, access.get()):
            plan.mismatch("the state of another kind of object", f"{key} ({problem})")
            return
    if access.caveat:
        plan.note(access.caveat, key)
    templates = functools.cache(lambda: tensors_in(access.get()))
    _plan_value(plan, key, lambda name: templates().get(name), lambda _: False, access.set)


def _of_another_kind(saved: Any, live: dict[str, Any]) -> str | None:
    """Say how a saved dict differs, since a scheduler takes any. Releases add fields, so both must have extras."""
    if not isinstance(saved, dict) or (live and not saved):
        return f"saved as {saved!r:.40}"
    was, now = (
        {name for name in fields if not str(name).startswith("_") or name == "_schedulers"} for fields in (saved, live)
    )
    extra, lacking = was - now - {"verbose"}, now - was
    return (
        f"saved with {abbreviate(sorted(extra))}, but here with {abbreviate(sorted(lacking))}"
        if extra and lacking
        else None
    )


def plan_data(plan: RestorePlan, key: str, state: MutableMapping[str, Any]) -> None:
    """Tensors that still fit are filled in place. So is a parameter that a module has too."""

    def in_place(tensor: Tensor) -> bool:
        return plan.claim(tensor) or isinstance(tensor, torch.nn.Parameter)

    _plan_value(plan, key, tensors_in(state[key]).get, in_place, functools.partial(state.__setitem__, key))


def _plan_value(
    plan: RestorePlan,
    key: str,
    template_for: Callable[[str], Tensor | None],
    in_place: Callable[[Tensor], bool],
    deliver: Callable[[Any], Any],
) -> None:
    targets: dict[str, Tensor] = {}
    fits = []

    def piece(name: str, form: str, was_sharded: bool) -> Tensor:
        if name not in targets:
            targets[name] = target = _target(plan, key, name, form, was_sharded, template_for(name), in_place)
            fits.append(plan.fill((key, name), plan.locator.shard(target, (key, name))))
        return targets[name]

    reads_before = len(plan.reads)
    value = plan.value((key,), piece)
    if all(fits):
        plan.finishers.append(functools.partial(deliver, value))
    else:
        del plan.reads[reads_before:]


def _target(
    plan: RestorePlan,
    key: str,
    name: str,
    form: str,
    was_sharded: bool,
    live: Tensor | None,
    in_place: Callable[[Tensor], bool],
) -> Tensor:
    with parsing(plan.saved.path):
        stored = plan.saved.tensors[key, name]
    dtype, label = plan.dtype((key, name)), format_name((key, name))
    if live is not None and not live.is_meta:
        # An optimizer or a mesh depends on these, so they cannot be swapped for what was saved.
        fixed = (live.requires_grad and live.is_leaf) or isinstance(live, DTensor)
        if (fixed or (live.shape == stored.shape and live.dtype == dtype)) and in_place(live):
            return live
        if isinstance(live, DTensor):
            return in_form(torch.empty_like(live, dtype=dtype).detach(), form)
        if not name:
            plan.note("replaced in the state, since it had another shape or dtype, or shared its memory", label)
    elif was_sharded:
        plan.note("saved as a DTensor, and restored whole since there is none here to take its layout from", label)
    device = device_of_type(stored.device) if live is None or live.is_meta else live.device
    return in_form(torch.empty(stored.shape, dtype=dtype, device=device), form)
