"""Giving each save the cards of its modules. Making one is slow, so it is kept while the model stays as it is."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ckpt_service.format import Entry, Role
from ckpt_service.state import random_states
from ckpt_service.state.modules.tree import Tree, unwrapped_at
from ckpt_service.state.parts import Component, components_of
from ckpt_service.state.pieces import Agreement, Description, Finite, Piece, Value
from ckpt_service.state.pretrained.adapters import active_adapters, adapters_card
from ckpt_service.state.pretrained.card import Card, Library, card_name
from ckpt_service.state.pretrained.models import diffusers_card, transformers_card
from ckpt_service.state.pretrained.skeleton import (
    Skeleton,
    adapter_configs,
    find_model,
    has_adapters,
    is_any_library_loaded,
    is_of,
)
from ckpt_service.state.sharding.dtensor import Locator
from ckpt_service.state.values import codec


@dataclass
class _Kept:
    recipe: object  # of the last description that it was found to fit
    outline: Any  # the module's names, ties and shapes, and which of its tensors are trained
    prefix: str | None  # of the library's model, if there is one
    settings: Any = None
    data: bytes = b""


class Cards:
    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}

    def describe(self, description: Description, members: Mapping[str, Any]) -> None:
        """Add the cards to a description that has the modules. Makes no collective and changes nothing."""
        if not is_any_library_loaded():
            return
        for key, entry in description.entries.items():
            if entry is not Entry.MODULE:
                continue
            component, *others = components_of(members[key])
            if others or component.renames:
                continue  # its names are not those of any one model
            if data := self._card_of(description, key, component):
                scope = description.values[(key,)].scope
                description.values[card_name(key)] = Value(data, Agreement.TRUSTED, scope=scope)

    def _card_of(self, description: Description, key: str, component: Component) -> bytes:
        kept = self._kept.get(key)
        if kept is None or description.recipe is None or kept.recipe is not description.recipe:
            tensors = [(piece.name, piece.info.shape, piece.finite) for piece in _weights(description, key)]
            outline = description.values[(key,)].data, tensors
            if kept is None or kept.outline != outline:
                found = find_model(Tree(key, component, Locator()))
                prefix = found[0] if found else None
                kept = _Kept(None, outline, prefix)
                self._kept[key] = kept
            kept.recipe = description.recipe
        if kept.prefix is None:
            return b""
        settings = _settings(unwrapped_at(component.value, kept.prefix))
        if settings != kept.settings:
            card = _make(Tree(key, component, Locator()), kept.prefix, _weights(description, key))
            kept.data = codec.encode(card.as_value(), card_name(key))
            kept.settings = settings
        return kept.data


def _weights(description: Description, key: str) -> list[Piece]:
    return [piece for piece in description.pieces if piece.name[0] == key and piece.info.role is not Role.TRANSIENT]


def _make(tree: Tree, prefix: str, weights: list[Piece]) -> Card:
    parameters = [piece for piece in weights if piece.info.role is Role.PARAMETER]
    trained = [piece.name[1] for piece in parameters if piece.finite is Finite.ALWAYS]
    try:
        with random_states.preserved(), warnings.catch_warnings(action="ignore"):
            skeleton = Skeleton(tree, prefix)
            if has_adapters(skeleton.model):
                own = [name.removeprefix(prefix) for name in trained if name.startswith(prefix)]
                card = adapters_card(skeleton, prefix, own)
            elif is_of("transformers", skeleton.model):
                card = transformers_card(skeleton, prefix)
            else:
                card = diffusers_card(skeleton, prefix)
    except Exception as error:  # what cannot be exported must still be saved
        return Card(Library.NONE.value, prefix, problem=f"its library could not describe it ({error!r:.200})")
    if len(trained) < len(parameters):
        return replace(card, trained=trained)
    return card


def _settings(model: nn.Module) -> list[Any]:
    """Take all besides its tensors that a model's card depends on, in a form that is quick to make and to compare."""
    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    adapters = adapter_configs(model)
    found = [type(model), list(adapters), *map(_spelled, [*configs, *adapters.values()])]
    if len(adapters) > 1:
        found.append(active_adapters(model))
    return found


def _spelled(config: Any) -> str:
    """Spell a config's fields. Its own `repr` is far slower."""
    if isinstance(config, dict):
        fields = config
    else:
        fields = getattr(config, "__dict__", {})
    spelled = []
    for name, item in fields.items():
        if hasattr(item, "to_json_string"):
            spelled.append((name, _spelled(item)))
        else:
            spelled.append((name, item))
    return repr(spelled)
