"""Keeping a clone's own hyperparameters, when a restore has brought back those of its donor.

The settings of an optimizer or a scheduler mix what the config says with what training has made of it. Two trials run
one function, so what differs between the objects as each has built them is what their configs have changed.
"""

from collections.abc import Iterator
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ckpt_service.state.containers import Members, State
from ckpt_service.state.optimizers.views import family, real_of
from ckpt_service.state.parts import components_of, optimizers_of
from ckpt_service.state.per_rank import PerRank

# Numbers, strings, None, and tuples of those, by names such as "optimizer.0.lr".
Hyperparameters = dict[str, Any]

_NOT_PLAIN = object()


def read(state: State) -> Hyperparameters:
    found = {f"{owner}.{field}": _plain(value) for owner, fields in _owners(state) for field, value in fields.items()}
    return {name: value for name, value in found.items() if value is not _NOT_PLAIN}


def differing(own: Hyperparameters, donors: Hyperparameters) -> list[str]:
    return [name for name in own if name in donors and own[name] != donors[name]]


def reapply(state: State, own: Hyperparameters, donors: Hyperparameters) -> None:
    """Change a state that was restored from the donor. `own` and `donors` were each read before any restore."""
    changed = set(differing(own, donors))
    for owner, fields in _owners(state):
        for field in fields:
            name = f"{owner}.{field}"
            # A schedule derives the one from the other, and may begin at zero.
            if field == "lr" and f"{owner}.initial_lr" in own:
                name = f"{owner}.initial_lr"
            if name in changed:
                fields[field] = _adjusted(fields[field], own[name], donors[name])
    for _, scheduler in _schedulers(state):
        if changed and hasattr(scheduler, "_last_lr"):
            scheduler._last_lr = [_plain(group["lr"]) for group in scheduler.optimizer.param_groups]


def _adjusted(restored: Any, own: Any, donors: Any) -> Any:
    """Give `own`, times the factor by which training has changed the donor's."""
    if isinstance(restored, Tensor):
        return restored.fill_(_adjusted(restored.item(), own, donors))
    are_sequences = all(isinstance(one, list | tuple) for one in (restored, own, donors))
    if are_sequences and len(restored) == len(own) == len(donors):
        return type(restored)(map(_adjusted, restored, own, donors))
    are_numbers = all(isinstance(one, int | float) for one in (restored, own, donors))
    if not (are_numbers and donors) or restored == donors:
        return own
    scaled = restored * own / donors
    if isinstance(restored, int) and isinstance(own, int):
        return round(scaled)
    return scaled


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        return value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Real):  # a search may give one of NumPy's
        if hasattr(value, "__index__"):
            return value.__index__()
        return float(value)
    if isinstance(value, list | tuple):
        items = tuple(map(_plain, value))
        if not any(item is _NOT_PLAIN for item in items):
            return items
    return _NOT_PLAIN


def _owners(state: State) -> Iterator[tuple[str, dict[str, Any]]]:
    """Give each parameter group and each scheduler's attributes once, though a wrapper may share them."""
    seen = set()
    for key, value in _values(state):
        optimizers = map(real_of, optimizers_of(value))
        groups = [group for outer in optimizers for one in family(outer) for group in one.param_groups]
        for number, group in enumerate(groups):
            if id(group) not in seen:
                seen.add(id(group))
                yield f"{key}.{number}", group
    for name, scheduler in _schedulers(state):
        if id(scheduler) not in seen:
            seen.add(id(scheduler))
            yield name, vars(scheduler)


def _schedulers(state: State) -> Iterator[tuple[str, LRScheduler]]:
    for key, value in _values(state):
        found = [part.value for part in components_of(value) if isinstance(part.value, LRScheduler)]
        for number, scheduler in enumerate(inner for outer in found for inner in _with_inner(outer)):
            yield f"{key}.{number}", scheduler


def _with_inner(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _with_inner(inner)


def _values(state: State) -> Iterator[tuple[str, Any]]:
    for key, value in Members(state).items():
        if isinstance(value, PerRank):
            value = value.value
        yield key, value
