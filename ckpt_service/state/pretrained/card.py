"""What a checkpoint notes about a model of Hugging Face's libraries, so that an export needs none of them.

A card is taken from the live model and is never restored, so it cannot be stale.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Self

from ckpt_service.format import Name, Saved, Shape
from ckpt_service.format.envelope import parsing
from ckpt_service.state.values import codec

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"


class Library(StrEnum):
    TRANSFORMERS = "transformers"
    DIFFUSERS = "diffusers"
    NONE = "none"  # any other module, with an adapter of PEFT's


@dataclass(frozen=True)
class Adapter:
    config: str = ""  # the text of its adapter_config.json
    names: dict[str, str] = field(default_factory=dict)  # by each name in its file, that of the module's tensor
    problem: str | None = None  # why it cannot be exported


@dataclass(frozen=True)
class Card:
    """`shapes` and `ties` have the model's own names. The module's have `prefix` before those."""

    library: str
    prefix: str
    files: dict[str, bytes] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)  # of the tensors that its config calls for
    ties: dict[str, str] = field(default_factory=dict)  # names that its loader fills from others
    problem: str | None = None  # why the whole model cannot be exported
    trained: list[str] = field(default_factory=list)  # the module's trained parameters, if it has frozen ones too
    adapters: dict[str, Adapter] = field(default_factory=dict)
    main_adapter: str | None = None  # the one that `save_pretrained` puts at the top of its folder

    def as_value(self) -> dict[str, Any]:
        return vars(self) | {"adapters": {name: vars(adapter) for name, adapter in self.adapters.items()}}

    @classmethod
    def from_value(cls, value: Mapping[str, Any]) -> Self:
        known = _known(cls, value)
        known["adapters"] = {name: Adapter(**_known(Adapter, item)) for name, item in value["adapters"].items()}
        return cls(**known)


def card_name(key: str) -> Name:
    return key, "", "pretrained"


def stored_card(saved: Saved, key: str) -> Card | None:
    """Read a module's card. Where ranks held different parts of the model, their adapters are put together."""
    name = card_name(key)
    if name not in saved.values:
        return None
    if name in saved.writers:
        found = saved.rank_values(name, saved.writers[name])
    else:
        found = [saved.value(name)]
    with parsing(saved.path):
        first, *others = (Card.from_value(codec.decode(data, saved.path)) for data in found if data)
        for other in others:
            for title, part in other.adapters.items():
                known = first.adapters.get(title, part)
                first.adapters[title] = Adapter(known.config, known.names | part.names, known.problem or part.problem)
        return first


def _known(kind: Any, value: Mapping[str, Any]) -> dict[str, Any]:
    return {one.name: value[one.name] for one in fields(kind) if one.name in value}
