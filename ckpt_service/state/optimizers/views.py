"""What an optimizer holds, by its own account: through its own `state_dict` and hooks, and in optimizers inside it."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from xxhash import xxh3_64_intdigest

from ckpt_service.format.values import refusal
from ckpt_service.state.pieces import bits_of, bytes_of
from ckpt_service.state.values.lifted import tensors_in

_SAVE_HOOKS = ("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
_LOAD_HOOKS = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")


class View(NamedTuple):
    """An optimizer's state dict, by parameter."""

    optimizer: Optimizer
    settings: list[dict[str, Any]]  # of each group
    state: Mapping[Any, Any]  # by parameter, and under other keys what belongs to none
    extras: dict[Any, Any]  # what it has besides "state" and "param_groups"
    is_raw: bool = True  # its tensors are the very ones that the optimizer trains with


class StandIn(Optimizer):
    """The present groups and state of an optimizer that keeps them in a form of its own. It is never stepped."""

    kind: type  # the class whose form they have

    def real(self) -> Optimizer:
        raise NotImplementedError

    def lacks(self, settings: dict[str, Any]) -> list[str]:
        """List those of a saved group's settings that the real optimizer would not heed."""
        return []

    def write_back(self) -> None:
        """Give the real optimizer what a restore has put here."""
        raise NotImplementedError


def kind_of(optimizer: Optimizer) -> type:
    if isinstance(optimizer, StandIn):
        return optimizer.kind
    return type(optimizer)


def real_of(optimizer: Optimizer) -> Optimizer:
    if isinstance(optimizer, StandIn):
        return optimizer.real()
    return optimizer


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Find the real optimizer inside a wrapper of Accelerate's or Lightning's, or a ZeroRedundancyOptimizer."""
    fields = vars(optimizer)
    if is_partitioned(optimizer):
        inner = fields.get("optim")
    else:
        inner = fields.get("optimizer", fields.get("_optimizer"))
    if not isinstance(inner, Optimizer):
        return optimizer
    return unwrapped(inner)


def is_partitioned(optimizer: Optimizer) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, whose inner optimizer has the state of this rank's parameters."""
    return hasattr(type(optimizer), "consolidate_state_dict")


def holder_of(optimizer: Optimizer) -> Optimizer:
    """Find the optimizer whose `state` has this rank's tensors: itself, unless it is partitioned."""
    if not is_partitioned(optimizer):
        return optimizer
    return unwrapped(optimizer)


def has_own_code(optimizer: Optimizer) -> bool:
    """Whether its state is more than what torch's own `load_state_dict` would put in place."""
    kind = type(optimizer)
    has_setter = not kind.__setstate__.__module__.startswith("torch.")
    return not is_partitioned(optimizer) and (
        has_setter or saves_itself(optimizer) or _overrides(optimizer, "load_state_dict", _LOAD_HOOKS)
    )


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Find the optimizers among its attributes, or in lists and dicts there, that have a state of their own."""
    found: dict[str, Any] = {}
    for name, value in vars(optimizer).items():
        found[name] = value
        if name not in ("state", "param_groups") and isinstance(value, list | tuple | dict):
            items: Iterable[Any] = value
            if isinstance(value, dict):
                items = value.values()
            found |= {f"{name}[{at}]": item for at, item in enumerate(items) if isinstance(item, Optimizer)}
    own = getattr(optimizer, "state", None)
    return {name: item for name, item in found.items() if isinstance(item, Optimizer) and item.state is not own}


def family(optimizer: Optimizer, outer: tuple[Optimizer, ...] = ()) -> Iterator[Optimizer]:
    """Yield it and all the optimizers inside it."""
    yield optimizer
    for inner in inner_optimizers(optimizer).values():
        if inner not in outer:
            yield from family(inner, (*outer, optimizer))


def raw_view(key: str, optimizer: Optimizer) -> View:
    """Read its attributes, and run none of its code."""
    holder = holder_of(optimizer)
    if is_partitioned(optimizer) and (holder is optimizer or saves_itself(holder)):
        if holder is optimizer:
            reason = "overlaps with DDP"
        else:
            reason = "wraps an optimizer with a state_dict of its own"
        raise refusal((key,), f"the state of a ZeroRedundancyOptimizer that {reason} is out of reach")
    return View(optimizer, settings_of(optimizer.param_groups), getattr(holder, "state", {}), {})


def view_of(key: str, optimizer: Optimizer) -> tuple[View | None, Any]:
    """Give its view, or None if its state dict has another form than torch's. Also gives all that either holds."""
    if is_partitioned(optimizer) or not saves_itself(optimizer):
        view = raw_view(key, optimizer)
        if not _has_named_fields(view.state):
            return None, view.state
        return view, view.state
    saved: Any = optimizer.state_dict()
    numbers = numbers_of(optimizer)
    parameters = [item for group in optimizer.param_groups for item in group["params"]]
    if not isinstance(saved, dict):
        return None, saved
    groups = saved.get("param_groups")
    state = saved.get("state")
    if not (isinstance(groups, list) and isinstance(state, dict)) or any(isinstance(at, Tensor) for at in state):
        return None, saved
    if not all(isinstance(group, dict) for group in groups) or [group.get("params") for group in groups] != numbers:
        return None, saved
    numbered = state
    state = {}
    for at, item in numbered.items():
        if type(at) is int and 0 <= at < len(parameters):
            state[parameters[at]] = item
        else:
            state[at] = item
    extras = {name: item for name, item in saved.items() if name not in ("state", "param_groups")}
    if not _has_named_fields(state):
        return None, saved
    own = {id(item) for one in family(optimizer) for item in _top_level(getattr(one, "state", {}))}
    return View(optimizer, settings_of(groups), state, extras, own.issuperset(map(id, _top_level(state)))), saved


def left_out(optimizer: Optimizer, held: Any) -> dict[str, Optimizer]:
    """Find the inner optimizers that are not in `held`, which is what `view_of` gave."""
    inner = {}
    if not is_partitioned(optimizer):
        inner = inner_optimizers(optimizer)
    if not (inner and saves_itself(optimizer)):
        return inner
    known = set(map(id, tensors_in(held).values()))

    def is_left_out(item: Optimizer) -> bool:
        tensors = _state_tensors(item)
        if tensors:
            return not known.issuperset(map(id, tensors))
        return item.param_groups is not optimizer.param_groups

    return {name: item for name, item in inner.items() if is_left_out(item)}


def has_copies_of(inner: Optimizer, held: Any) -> bool:
    """Whether `held` has each tensor of an inner optimizer's state, or one with the same bytes."""

    def digest(tensor: Any) -> int:
        if isinstance(tensor, DTensor):
            local = tensor.to_local()
        else:
            local = tensor
        return xxh3_64_intdigest(bytes_of(bits_of(local.detach()).cpu().contiguous()).numpy().data)

    present = {id(tensor): tensor for tensor in tensors_in(held).values()}
    lacking = [tensor for tensor in _state_tensors(inner) if id(tensor) not in present]
    return not lacking or set(map(digest, lacking)) <= set(map(digest, present.values()))


def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
    """Loading makes a new `state` and `param_groups`. A wrapper and the optimizers inside it go on sharing them."""
    inside = [item for item in vars(optimizer).values() if isinstance(item, Optimizer)]
    before = {field: getattr(optimizer, field, None) for field in ("state", "param_groups")}
    sharing = {
        field: [vars(one) for one in (optimizer, *inside) if old is not None and vars(one).get(field) is old]
        for field, old in before.items()
    }
    optimizer.load_state_dict(state_dict)
    for field, holders in sharing.items():
        new = [holder[field] for holder in holders if holder[field] is not before[field]]
        for holder in holders:
            if new and holder[field] is before[field]:
                holder[field] = new[0]


def unowned(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Pick the state that belongs to no parameter. There is seldom any, which the types of the keys show quickly."""
    if all(issubclass(kind, Tensor) for kind in set(map(type, state))):
        return {}
    return {field: item for field, item in state.items() if not isinstance(field, Tensor)}


def numbers_of(optimizer: Optimizer) -> list[list[int]]:
    """Number each group's parameters as a state dict does."""
    count = itertools.count()
    return [[next(count) for _ in group["params"]] for group in optimizer.param_groups]


def settings_of(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {field: item for field, item in group.items() if field not in ("params", "param_names")} for group in groups
    ]


def _state_tensors(optimizer: Optimizer) -> list[Tensor]:
    return list(tensors_in([list(getattr(one, "state", {}).values()) for one in family(optimizer)]).values())


def _top_level(state: Mapping[Any, Any]) -> Iterator[Tensor]:
    states = (fields for fields in state.values() if isinstance(fields, dict))
    return (item for fields in states for item in fields.values() if isinstance(item, Tensor))


def saves_itself(optimizer: Optimizer) -> bool:
    return _overrides(optimizer, "state_dict", _SAVE_HOOKS)


def _overrides(optimizer: Optimizer, method: str, hooks: tuple[str, ...]) -> bool:
    is_other = getattr(type(optimizer), method) is not getattr(Optimizer, method) or method in vars(optimizer)
    return is_other or any(getattr(optimizer, name, None) for name in hooks)


def _has_named_fields(state: Mapping[Any, Any]) -> bool:
    states: Collection[Any] = state.values()
    if unowned(state):
        states = [item for owner, item in state.items() if isinstance(owner, Tensor)]
    are_dicts = all(issubclass(kind, dict) for kind in set(map(type, states)))
    return are_dicts and {str} >= set(map(type, itertools.chain.from_iterable(states)))
