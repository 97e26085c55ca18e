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
from ckpt_service.state import data, per_rank, random_states
from ckpt_service.state.entries import check_keys, entry_of
from ckpt_service.state.modules import tensors as module
from ckpt_service.state.modules.tree import module_fields
from ckpt_service.state.optimizers import describe as optimizer_save
from ckpt_service.state.optimizers.owners import Owners
from ckpt_service.state.per_rank import PerRank
from ckpt_service.state.pieces import Description
from ckpt_service.state.sharding import fsdp1
from ckpt_service.state.sharding.dtensor import Locator, locals_and_layouts

_chain = itertools.chain.from_iterable
_REQUIRES_GRAD, _KEYS, _VALUES = attrgetter("requires_grad"), methodcaller("keys"), methodcaller("values")
_GEOMETRY: tuple[Callable[[Tensor], Any], ...] = (
    type,
    *map(attrgetter, ("dtype", "device", "shape")),
    Tensor.stride,
    Tensor.storage_offset,
)


class Describer:
    def __init__(self, state: Mapping[str, Any], world_size: int) -> None:
        self._state, self._world_size = state, world_size
        self._recipe: _Recipe | None = None

    def describe(self) -> Description:
        """List this rank's pieces and capture its values. Makes no collective and changes nothing."""
        state, locator = self._state, Locator()
        description = self._modules_and_optimizers()
        others = [key for key in state if key not in description.entries]
        # A state_dict method may draw: a StatefulDataLoader starts its iterator there.
        with random_states.preserved() if others else nullcontext():
            for key in others:
                value = state[key]
                description.entries[key] = entry_of(value)
                if isinstance(value, PerRank):
                    per_rank.describe(description, key, value)
                else:
                    access = data.accessors(value)
                    data.describe(description, key, access.get() if access else value, locator)
        random_states.describe(description)
        return description

    def estimate(self, share_replicas: bool) -> tuple[int, torch.device | None]:
        """Roughly how many bytes this rank will write, and the GPU that they will come from."""
        description, nbytes = self._modules_and_optimizers(), 0
        for piece, tensor in zip(description.pieces, description.tensors, strict=True):
            nbytes += tensor.nbytes // ((piece.replicas or self._world_size) if share_replicas else 1)
        return nbytes, next((tensor.device for tensor in description.tensors if tensor.is_cuda), None)

    def _modules_and_optimizers(self) -> Description:
        state = self._state
        check_keys(state)
        survey = _Survey(state)
        if self._recipe and self._recipe.marks == survey.marks:
            description = self._recipe.follow(survey)
        else:
            description = self._work_out()
            self._recipe = _Recipe.of(description, survey) or self._recipe
        for key, names in description.optimizers.items():
            optimizer_save.describe_settings(description, key, state[key], names)
        return description

    def _work_out(self) -> Description:
        state, description, locator = self._state, Description(self._world_size), Locator()
        owners = Owners(state, locator)
        groups = [group for value in state.values() if isinstance(value, Optimizer) for group in value.param_groups]
        trained = {id(tensor) for group in groups for tensor in group["params"]}
        for key, value in state.items():
            if isinstance(value, nn.Module):
                description.entries[key] = Entry.MODULE
                module.describe(description, owners.tree(key), trained)
            elif isinstance(value, Optimizer):
                description.entries[key] = Entry.OPTIMIZER
                optimizer_save.describe(description, key, value, owners, locator)
        return description


class _Survey:
    """Every tensor of the modules and optimizers, and `marks`: all that their description depends on.

    The GPU may be idle meanwhile. So it goes over whole lists with `map`, which keeps out of the interpreter.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.locals: list[Tensor] = []
        self.marks: list[Any] = []
        self._has_flat_parameters = False
        for key, value in state.items():
            if isinstance(value, nn.Module):
                self.marks.append(key)
                self._module(value)
            elif isinstance(value, Optimizer):
                self.marks.append(key)
                self._optimizer(value)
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

    def _optimizer(self, optimizer: Optimizer) -> None:
        groups = [group["params"] for group in optimizer.param_groups]
        states = [state or {} for state in map(optimizer.state.get, _chain(groups))]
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
