"""Handing a live optimizer the state that was read for it: in place, or through its own `load_state_dict`."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckpt_service.state.optimizers.views import (
    StandIn,
    family,
    holder_of,
    load_state_dict,
    numbers_of,
    settings_of,
)
from ckpt_service.state.pieces import is_like


class Restored(NamedTuple):
    states: dict[Tensor, dict[str, Any]]  # of the parameters that are restored
    settings: list[dict[str, Any]]
    other: dict[Any, Any]
    extras: dict[Any, Any]


def put_in_place(optimizer: Optimizer, restored: Restored) -> None:
    holder = holder_of(optimizer)
    present = getattr(holder, "state", {})  # one that only holds others may have none
    for owner, state in restored.states.items():
        present.pop(owner, None)
        if state:
            present[owner] = state
    present.update(restored.other)
    _set_settings(optimizer.param_groups, restored.settings)
    if holder is not optimizer:
        _set_settings(holder.param_groups, settings_of(optimizer.param_groups))
    if isinstance(optimizer, StandIn):
        optimizer.write_back()


def load(optimizer: Optimizer, restored: Restored, is_raw: bool) -> None:
    """Call its own code. If `is_raw`, the saved tensors were the very ones that it trained with."""
    parameters = [item for group in optimizer.param_groups for item in group["params"]]
    present = getattr(optimizer, "state", {})
    states = {at: restored.states.get(item, present.get(item)) for at, item in enumerate(parameters)}
    before = settings_of(optimizer.param_groups)
    groups = [
        live | settings | {"params": numbers}
        for live, settings, numbers in zip(before, restored.settings, numbers_of(optimizer), strict=True)
    ]
    state = {at: dict(fields) for at, fields in states.items() if fields} | restored.other
    load_state_dict(optimizer, {"state": state, "param_groups": groups} | restored.extras)

    after = settings_of(optimizer.param_groups)
    for group, old, new in zip(optimizer.param_groups, before, after, strict=False):
        group.update({field: item for field, item in old.items() if is_like(item, new.get(field))})
    _set_settings(optimizer.param_groups, after)
    if not is_raw:
        return
    for holder in family(optimizer):
        for owner, saved in restored.states.items():
            _uncast(getattr(holder, "state", {}).get(owner, {}), saved, owner)


def _uncast(now: Any, was: Any, owner: Tensor) -> Any:
    """Undo what torch's `load_state_dict` does to all state.

    It gives tensors their parameter's dtype, garbles strings, and drops the limit of a deque.
    """
    if isinstance(now, Tensor) and isinstance(was, Tensor):
        if now.shape == was.shape and now.dtype == owner.dtype != was.dtype:
            return was
        return now
    if isinstance(now, dict) and isinstance(was, dict):
        now.update({field: _uncast(now[field], was[field], owner) for field in now.keys() & was.keys()})
    elif type(now) is type(was) and type(now) in (list, tuple, deque) and len(now) == len(was):
        items = [_uncast(*pair, owner) for pair in zip(now, was, strict=True)]
        if type(now) is list:
            now[:] = items
        else:
            if type(now) is deque:
                return deque(items, was.maxlen)
            return tuple(items)
    if isinstance(was, str) and isinstance(now, str) and now.startswith("<generator"):
        return was
    return now


def _set_settings(groups: list[dict[str, Any]], settings: list[dict[str, Any]]) -> None:
    written: set[int] = set()
    for group, fields in zip(groups, settings, strict=True):
        for field, value in fields.items():
            live: Any = group.get(field)
            # A captured CUDA graph keeps reading the tensor that holds the learning rate. Groups may share it.
            if is_like(live, value) and (id(live) not in written or torch.equal(live.cpu(), value.cpu())):
                live.copy_(value)
                written.add(id(live))
            else:
                group[field] = value
