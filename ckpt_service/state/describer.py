"""Describing a state at every save, in a few milliseconds.

Working out names and regions is slow, and leaves the collector thousands of objects. So a quick survey
decides whether the last answer for the modules and optimizers still holds. What is remembered refers
to tensors by their place in the survey, and keeps no memory alive.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter, methodcaller
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ckpt_service.format import Entry
from ckpt_service.format.values import refusal
from ckpt_service.state import data, per_rank, random_states
from ckpt_service.state.containers import Members, State
from ckpt_service.state.modules import tensors as module
from ckpt_service.state.modules.tree import module_fields
from ckpt_service.state.optimizers import describe as optimizer_save
from ckpt_service.state.optimizers.owners import Owners
from ckpt_service.state.optimizers.views import View, has_copies_of, has_own_code, left_out, raw_view, view_of
from ckpt_service.state.parts import is_module, optimizers_of, parts_of
from ckpt_service.state.per_rank import PerRank
from ckpt_service.state.pieces import Description
from ckpt_service.state.sharding import fsdp1
from ckpt_service.state.sharding.dtensor import Locator, locals_and_layouts

Views = dict[str, list[View]]

_chain = itertools.chain.from_iterable
_REQUIRES_GRAD, _KEYS, _VALUES = attrgetter("requires_grad"), methodcaller("keys"), methodcaller("values")
_GEOMETRY: tuple[Callable[[Tensor], Any], ...] = (
    type,
    *map(attrgetter, ("dtype", "device", "shape")),
    Tensor.stride,
    Tensor.storage_offset,
)


class Describer:
    def __init__(self, state: State, world_size: int) -> None:
        self._state, self._world_size = state, world_size
        self._recipe: _Recipe | None = None

    def describe(self) -> Description:
        """List this rank's pieces and capture its values. Makes no collective and changes nothing."""
        members, locator = Members(self._state), Locator()
        # A state_dict method may draw: a StatefulDataLoader starts its iterator there.
        with nullcontext() if all(map(_is_plain, members.values())) else random_states.preserved():
            views, others = dict[str, list[View]](), dict(members)
            for key, value in members.items():
                if optimizers := optimizers_of(value):
                    _look_into(key, optimizers, members, views, others)
            description = self._modules_and_optimizers(members, views)
            for key, found in views.items():
                optimizer_save.describe_settings(description, key, found, locator)
            for key, value in others.items():
                if key not in description.entries:
                    _describe_other(description, key, value, locator)
        members.describe_places(description)
        random_states.describe(description)
        return description

    def check_data(self) -> None:
        """Raise if the state has plain data that cannot be saved. It runs no code of the user's."""
        for key, value in Members(self._state).items():
            if not data.accessors(value.value if isinstance(value, PerRank) else value):
                _describe_other(Description(1), key, value, Locator())

    def estimate(self, share_replicas: bool) -> tuple[int, torch.device | None]:
        """Roughly how many bytes this rank will write, and the GPU that they will come from."""
        members = Members(self._state)
        views = {key: [raw_view(key, one) for one in optimizers_of(value)] for key, value in members.items()}
        description, nbytes = self._modules_and_optimizers(members, {k: v for k, v in views.items() if v}), 0
        for piece, tensor in zip(description.pieces, description.tensors, strict=True):
            nbytes += tensor.nbytes // ((piece.replicas or self._world_size) if share_replicas else 1)
        return nbytes, next((tensor.device for tensor in description.tensors if tensor.is_cuda), None)

    def _modules_and_optimizers(self, members: Members, views: Views) -> Description:
        survey = _Survey(members, views)
        if self._recipe and self._recipe.marks == survey.marks:
            return self._recipe.follow(survey)
        description, locator = Description(self._world_size), Locator()
        owners = Owners(members, locator)
        optimizers = [optimizer for value in members.values() for optimizer in optimizers_of(value)]
        trained = {id(item) for one in optimizers for group in one.param_groups for item in group["params"]}
        for key in dict.fromkeys([*members, *views]):
            if key in views:
                description.entries[key] = Entry.OPTIMIZER
                optimizer_save.describe(description, key, views[key], owners, locator)
            elif is_module(members[key]):
                description.entries[key] = Entry.MODULE
                module.describe(description, owners.trees(key), trained, locator)
        self._recipe = _Recipe.of(description, survey) or self._recipe
        return description


def _is_plain(value: Any) -> bool:
    """Whether it is a module or one of torch's optimizers, whose descriptions draw nothing."""
    return is_module(value) or (isinstance(value, Optimizer) and not has_own_code(value))


def _look_into(key: str, optimizers: list[Optimizer], members: Members, views: Views, others: dict[str, Any]) -> None:
    """Add the views of the optimizers under a key, and of those inside them that their state dicts leave out.

    One whose state dict has a form of its own goes to `others`, as any object with a state dict does.
    """
    found = [view_of(key, optimizer) for optimizer in optimizers]
    if all(view for view, _ in found):
        views[key] = [view for view, _ in found if view]
    elif len(optimizers) == 1:
        others[key] = optimizers[0]
    else:
        raise refusal((key,), "the state dict of one of its parts does not name its parameters. Put them in a list")
    inner: dict[str, list[Optimizer]] = {}
    for optimizer, (_, held) in zip(optimizers, found, strict=True):
        for name, item in left_out(optimizer, held).items():
            if any(item is view.optimizer for listed in views.values() for view in listed) or item is others.get(key):
                continue  # it is listed itself, or is the one around this
            if Owners(members, Locator()).knows(item):
                inner.setdefault(f"{key}.{name}", []).append(item)
            elif not has_copies_of(item, held):
                raise refusal(
                    (key,),
                    f"the state of the optimizer in its attribute {name!r} is out of reach: its state dict leaves that "
                    "out, and that optimizer's parameters belong to nothing in the state. List them there",
                )
    for name, items in inner.items():
        if name in members:
            raise refusal((name,), f"that is also the name of an optimizer inside state[{key!r}]")
        _look_into(name, items, members, views, others)


def _describe_other(description: Description, key: str, value: Any, locator: Locator) -> None:
    if isinstance(value, PerRank):
        per_rank.describe(description, key, value)
    else:
        access = data.accessors(value)
        description.entries[key] = Entry.STATEFUL if access else Entry.DATA
        data.describe(description, key, access.get() if access else value, locator)


class _Survey:
    """Every tensor of the modules and optimizers, and `marks`: all that their description depends on.

    The GPU may be idle meanwhile. So it goes over whole lists with `map`, which keeps out of the interpreter.
    """

    def __init__(self, members: Members, views: Views) -> None:
        self.tensors: list[Tensor] = []
        self.locals: list[Tensor] = []
        self.marks: list[Any] = []
        self._has_flat_parameters = False
        for key, value in members.items():
            for part in parts_of(value) if is_module(value) else ():
                self.marks.append((key, part.renames))
                self._module(part.value)
        for key, found in views.items():
            for view in found:
                self.marks.append(key)
                self._optimizer(view)
        places = dict(zip(map(id, self.tensors), itertools.count()))
        self.marks.append(list(map(places.__getitem__, map(id, self.tensors))))  # which are one
        try:
            held, layouts = locals_and_layouts(self.tensors)
            held = list(map(fsdp1.local_shard, held)) if self._has_flat_parameters else held
            self.marks += layouts, list(map(_REQUIRES_GRAD, self.tensors))
            self.marks += [list(map(read, held)) for read in _GEOMETRY]
            self.locals = held
        except (RuntimeError, ValueError):
            # Sparse and lazy tensors have no strides. The full description says so in its own words.
            self.marks.append(object())

    def _module(self, root: nn.Module) -> None:
        level = [root]
        while level:
            fields = list(map(vars, level))
            hooks, transient, parameters, buffers, children = zip(*map(module_fields, fields), strict=True)
            self.marks += list(map(id, level)), list(map(type, level)), list(map(len, hooks)), list(_chain(transient))
            self.marks.append(list(map(methodcaller("get", "max_norm"), fields)))
            self.tensors += self._items((*parameters, *buffers))
            if flat := fsdp1.flat_parameters(level):
                self.tensors += flat
                self._has_flat_parameters = True
            level = self._items(children)

    def _items(self, dicts: Sequence[Mapping[str, Any]]) -> list[Any]:
        items = list(_chain(map(_VALUES, dicts)))
        self.marks += list(map(len, dicts)), list(_chain(map(_KEYS, dicts))), list(map(id, items))
        return [item for item in items if item is not None]

    def _optimizer(self, view: View) -> None:
        optimizer = view.optimizer
        groups = [group["params"] for group in optimizer.param_groups]
        states = [state or {} for state in map(view.state.get, _chain(groups))]
        items = list(_chain(map(_VALUES, states)))
        kinds = list(map(type, items))
        self.marks += type(optimizer), list(map(len, groups)), list(map(id, _chain(groups)))
        self.marks += list(map(len, states)), list(_chain(states)), kinds
        is_tensor = {kind: issubclass(kind, Tensor) for kind in set(kinds)}
        self.tensors += itertools.compress(items, map(is_tensor.__getitem__, kinds))


@dataclass(frozen=True)
class _Recipe:
    marks: list[Any]
    description: Description  # without its tensors
    sources: list[int]
    views: dict[int, tuple[Any, ...]]  # arguments of as_strided, for pieces that are only part of their source

    @classmethod
    def of(cls, description: Description, survey: _Survey) -> Self | None:
        """Remember a description, unless it holds anything that has to be read afresh."""
        places = {id(tensor): at for at, tensor in enumerate(survey.tensors)}
        if (
            description.bound
            or description.has_live_values
            or len(survey.locals) < len(survey.tensors)
            or any(id(tensor) not in places for tensor in description.sources)
            or any(local.__class__ not in (Tensor, nn.Parameter) for local in survey.locals)
        ):
            return None
        sources, views = [places[id(tensor)] for tensor in description.sources], {}
        for at, view in enumerate(description.tensors):
            local = survey.locals[sources[at]]
            geometry = (view.shape, view.stride(), view.storage_offset())
            if geometry != (local.shape, local.stride(), local.storage_offset()):
                views[at] = geometry
        return cls(survey.marks, _copy(description, []), sources, views)

    def follow(self, survey: _Survey) -> Description:
        tensors = list(map(Tensor.detach, map(survey.locals.__getitem__, self.sources)))
        for at, geometry in self.views.items():
            tensors[at] = tensors[at].as_strided(*geometry)
        return _copy(self.description, tensors)


def _copy(description: Description, tensors: list[Tensor]) -> Description:
    lists = {"pieces": list(description.pieces), "tensors": tensors, "sources": []}
    return replace(description, entries=dict(description.entries), values=dict(description.values), **lists)  # type: ignore[arg-type]
