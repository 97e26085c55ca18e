"""Describing a state at every save."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from ckpt_service.format import Entry
from ckpt_service.format.values import refusal
from ckpt_service.state import data, per_rank, random_states
from ckpt_service.state.containers import Members, State
from ckpt_service.state.modules import tensors as module
from ckpt_service.state.optimizers import describe as optimizer_save
from ckpt_service.state.optimizers.owners import Owners
from ckpt_service.state.optimizers.views import View, has_copies_of, has_own_code, left_out, raw_view, view_of
from ckpt_service.state.parts import is_module, optimizers_of
from ckpt_service.state.per_rank import PerRank
from ckpt_service.state.pieces import Description
from ckpt_service.state.pretrained.cards import Cards
from ckpt_service.state.recipe import Recipe, Survey, Views
from ckpt_service.state.sharding.dtensor import Locator


class Describer:
    def __init__(self, state: State, world_size: int) -> None:
        self._state = state
        self._world_size = world_size
        self._recipe: Recipe | None = None
        self._cards = Cards()

    def describe(self) -> Description:
        """List this rank's pieces and capture its values. Makes no collective and changes nothing."""
        members = Members(self._state)
        locator = Locator()
        guard: AbstractContextManager[None] = nullcontext()
        if not all(map(_is_plain, members.values())):
            # A state_dict method may draw: a StatefulDataLoader starts its iterator there.
            guard = random_states.preserved()
        with guard:
            views = dict[str, list[View]]()
            others = dict(members)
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
            unmarked = value.value if isinstance(value, PerRank) else value
            if not data.accessors(unmarked):
                _describe_other(Description(1), key, value, Locator())

    def outline(self) -> Description:
        """Describe only the tensors of the modules and optimizers. It runs no optimizer's `state_dict`."""
        members = Members(self._state)
        views = {key: [raw_view(key, one) for one in optimizers_of(value)] for key, value in members.items()}
        return self._modules_and_optimizers(members, {key: found for key, found in views.items() if found})

    def estimate(self, share_replicas: bool) -> tuple[int, torch.device | None]:
        """Roughly how many bytes this rank will write, and the GPU that they will come from."""
        description = self.outline()
        nbytes = 0
        for piece, tensor in zip(description.pieces, description.tensors, strict=True):
            if share_replicas:
                nbytes += tensor.nbytes // (piece.replicas or self._world_size)
            else:
                nbytes += tensor.nbytes
        return nbytes, next((tensor.device for tensor in description.tensors if tensor.is_cuda), None)

    def _modules_and_optimizers(self, members: Members, views: Views) -> Description:
        description = self._tensors(members, views)
        self._cards.describe(description, members)
        return description

    def _tensors(self, members: Members, views: Views) -> Description:
        survey = Survey(members, views)
        if self._recipe and self._recipe.fits(survey):
            return self._recipe.follow(survey)
        description = Description(self._world_size)
        locator = Locator()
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
        self._recipe = Recipe.of(description, survey) or self._recipe
        return description


def describe_data(state: State, keys: Iterable[str], world_size: int) -> Description:
    """Describe only some members of a state, of which none is a module or an optimizer."""
    members = Members(state)
    description = Description(world_size)
    with random_states.preserved():
        for key in keys:
            _describe_other(description, key, members[key], Locator())
    members.describe_places(description)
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
    elif access := data.accessors(value):
        description.entries[key] = Entry.STATEFUL
        data.describe(description, key, access.get(), locator)
    else:
        description.entries[key] = Entry.DATA
        data.describe(description, key, value, locator)
