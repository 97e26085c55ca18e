"""Describing modules and optimizers again, in a few milliseconds.

Working out names and regions is slow, and leaves the collector thousands of objects. So a quick survey decides whether
the last answer still holds. What is remembered refers to tensors by their place in the survey, and holds no memory.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, methodcaller
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from ckpt_service.state.containers import Members
from ckpt_service.state.deepspeed import partitions
from ckpt_service.state.deepspeed.kinds import is_engine
from ckpt_service.state.modules.tree import module_fields
from ckpt_service.state.optimizers.views import View
from ckpt_service.state.parts import components_of, is_module
from ckpt_service.state.pieces import Description
from ckpt_service.state.sharding import fsdp1
from ckpt_service.state.sharding.dtensor import locals_and_layouts

Views = dict[str, list[View]]

_chain = itertools.chain.from_iterable
_REQUIRES_GRAD = attrgetter("requires_grad")
_KEYS = methodcaller("keys")
_VALUES = methodcaller("values")
_PLAIN = {Tensor, nn.Parameter}


class Survey:
    """Every tensor of the modules and optimizers, and `marks`: all else that their description depends on.

    The GPU may be idle meanwhile. So it goes over whole lists with `map`, which keeps out of the interpreter.
    """

    def __init__(self, members: Members, views: Views) -> None:
        self.tensors: list[Tensor] = []
        self.marks: list[Any] = []
        self._has_flat_parameters = False
        for key, value in members.items():
            if is_module(value):
                for component in components_of(value):
                    self.marks.append((key, component.renames))
                    self._module(component.value)
        weights = len(self.tensors)
        for key, found in views.items():
            for view in found:
                self.marks.append(key)
                self._optimizer(view)
        self.ids = list(map(id, self.tensors))
        self.locals = self.tensors
        if not _PLAIN.issuperset(map(type, self.tensors)):
            self.locals, layouts = locals_and_layouts(self.tensors)
            self.marks += layouts, list(map(_REQUIRES_GRAD, self.tensors[:weights]))
        if self._has_flat_parameters:
            self.locals = list(map(fsdp1.local_shard, self.locals))
            self.marks.append(list(map(_REQUIRES_GRAD, self.tensors)))

    @property
    def ties(self) -> list[int]:
        """A number for each tensor, which is the same where the tensor is."""
        return list(map(dict(zip(self.ids, itertools.count())).__getitem__, self.ids))

    @property
    def distinct(self) -> Iterable[Tensor]:
        """Each of the `locals` once. Torch's guards fail if they are given one twice."""
        return dict(zip(self.ids, self.locals, strict=True)).values()

    def _module(self, root: nn.Module) -> None:
        first = len(self.tensors)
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
        if is_engine(root):
            self.tensors += partitions.sources(root, self.tensors[first:])

    def _items(self, dicts: Sequence[Mapping[str, Any]]) -> list[Any]:
        filled = list(filter(None, dicts))
        items = list(_chain(map(_VALUES, filled)))
        self.marks += list(map(len, dicts)), list(_chain(map(_KEYS, filled))), list(map(id, items))
        return [item for item in items if item is not None]

    def _optimizer(self, view: View) -> None:
        optimizer = view.optimizer
        groups = [group["params"] for group in optimizer.param_groups]
        listed = list(map(id, _chain(groups)))
        # Looking a tensor up calls its __hash__, which is Python. The state is usually in the order of the groups.
        if list(map(id, view.state)) == listed:
            states = [state or {} for state in view.state.values()]
        else:
            states = [state or {} for state in map(view.state.get, _chain(groups))]
        items = list(_chain(map(_VALUES, states)))
        kinds = list(map(type, items))
        self.marks += type(optimizer), list(map(len, groups)), listed
        self.marks += list(map(len, states)), list(_chain(states)), kinds
        is_tensor = {kind: issubclass(kind, Tensor) for kind in set(kinds)}
        if all(is_tensor.values()):
            self.tensors += items
        else:
            self.tensors += itertools.compress(items, map(is_tensor.get, kinds))


class Recipe:
    """Gives the description that it was made of, for any survey that it fits."""

    def __init__(self, description: Description, survey: Survey, sources: list[int]) -> None:
        description.recipe = object()
        description.recalled = len(description.pieces)
        self._description = _copy(description, [])
        self._sources = sources
        self._marks = survey.marks
        self._ids = survey.ids
        self._ties = survey.ties
        # One pass in C++ over the class, dtype, device, shape, strides, requires_grad and lazy negation of each.
        self._guards = TensorGuards(*survey.distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._views: dict[int, tuple[torch.Size, tuple[int, ...], int]] = {}  # of pieces that are part of their source
        for at, view in enumerate(description.tensors):
            local = survey.locals[sources[at]]
            geometry = view.shape, view.stride(), int(view.storage_offset() - local.storage_offset())
            if geometry != (local.shape, local.stride(), 0):
                self._views[at] = geometry

    @classmethod
    def of(cls, description: Description, survey: Survey) -> Self | None:
        """Remember a description, unless it holds anything that has to be read afresh."""
        places = dict(zip(survey.ids, itertools.count()))
        if (
            description.bound
            or description.has_live_values
            or any(id(tensor) not in places for tensor in description.sources)
            or any(type(one) not in _PLAIN or one.layout is not torch.strided or one.is_nested for one in survey.locals)
        ):
            return None
        return cls(description, survey, [places[id(tensor)] for tensor in description.sources])

    def fits(self, survey: Survey) -> bool:
        is_alike = survey.marks == self._marks and (survey.ids == self._ids or survey.ties == self._ties)
        return is_alike and self._guards.check(*survey.distinct)

    def follow(self, survey: Survey) -> Description:
        tensors = list(map(survey.locals.__getitem__, self._sources))
        for at, (shape, strides, offset) in self._views.items():
            tensors[at] = tensors[at].detach().as_strided(shape, strides, tensors[at].storage_offset() + offset)
        return _copy(self._description, tensors)


def _copy(description: Description, tensors: list[Tensor]) -> Description:
    return replace(
        description,
        entries=dict(description.entries),
        values=dict(description.values),
        pieces=list(description.pieces),
        tensors=tensors,
        sources=[],
        devices=set(description.devices),
    )
