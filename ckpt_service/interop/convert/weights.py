"""Choosing the model to export: a module of the state, or a moving average of one's parameters."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Entry, Name, Role, Saved, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.saved import chosen_keys
from ckpt_service.interop.convert.streaming import Wanted
from ckpt_service.interop.matching.foreign import Foreign
from ckpt_service.interop.matching.state_dicts import DICTS, with_models
from ckpt_service.state.modules.tensors import stored_names
from ckpt_service.state.pieces import dtype_named
from ckpt_service.state.pretrained.card import Card, stored_card
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Verbatim
from ckpt_service.transfer.restore.whole import warn_of_lowest

log = logging.getLogger("ckpt_service")

# A pattern for the usual names of the modules that have a row for each token.
EMBEDDING_MODULES = "embed_tokens|word_embeddings|wte|shared|embed_in|embed_out|lm_head"
# Where Diffusers' EMAModel and torch_ema keep their list of tensors.
_SHADOWS = "shadow_params"


@dataclass(frozen=True)
class Weights:
    saved: Saved
    names: dict[str, Name]  # each name of the model's state dict, and what is stored for it
    card: Card | None
    dtype: torch.dtype | None  # to cast to
    averaging: dict[str, Any] = field(default_factory=dict)  # the settings of a moving average

    def tensors(self, names: dict[str, str]) -> dict[str, Wanted]:
        """List the tensors to write. `names` has each one's name in the state dict, by its name in the file."""
        stored = {title: self.names[name] for title, name in names.items()}
        if differing := [format_name(name) for name in stored.values() if name in self.saved.unequal]:
            raise MismatchError(
                f"different on each rank that saved them, so with no whole value: {abbreviate(differing)}"
            )
        if extra := [format_name(name) for name in stored.values() if name not in self.saved.tensors]:
            log.warning("left out, since safetensors holds only tensors: %s", abbreviate(extra))
        return {title: self._wanted(name) for title, name in stored.items() if name in self.saved.tensors}

    def _wanted(self, name: Name) -> Wanted:
        info = self.saved.tensors[name]
        dtype = dtype_named(info.dtype)
        if self.dtype and dtype.is_floating_point:
            dtype = self.dtype
        return Wanted(name, dtype, info.shape)


class _Average(NamedTuple):
    key: str
    shadows: list[Name]
    settings: dict[str, Any]


def choose(saved: Saved, only: Collection[str] | None, dtype: torch.dtype | None) -> Weights:
    keys = chosen_keys(saved, only)
    if len(keys) == 1 and (average := _average_at(saved, keys[0])):
        return _averaged(saved, average, dtype)
    saved = with_models(saved, only)
    if saved.has_state_dicts and not isinstance(saved, Foreign):
        keys = list(saved.entries)
    models = [key for key in keys if saved.entries[key] is Entry.MODULE]
    if len(models) != 1 and "model" not in models:
        raise MismatchError(
            f"safetensors holds one model, and {saved.path} has {abbreviate(models) or 'none'}: choose with --only"
        )
    key = "model"
    if "model" not in models:
        key = models[0]
    warn_of_lowest(saved, [key])
    return _of_module(saved, key, dtype)


def _of_module(saved: Saved, key: str, dtype: torch.dtype | None) -> Weights:
    names: dict[str, Name] = {name: (key, stored) for name, stored in stored_names(saved, key).items()}
    return Weights(saved, names, stored_card(saved, key), dtype)


def _average_at(saved: Saved, key: str) -> _Average | None:
    if saved.entries[key] not in DICTS:
        return None
    lifted = {"piece": lambda label, *_: (key, label)}
    state = codec.decode(saved.value((key,)), saved.path, lifted, cpu=True, objects=saved.objects, classes=Verbatim())
    if not (isinstance(state, dict) and isinstance(state.get(_SHADOWS), list)):
        return None
    with parsing(saved.path):
        if not all(name in saved.tensors for name in state[_SHADOWS]):
            return None
    settings = {name: item for name, item in state.items() if isinstance(item, int | float)}
    return _Average(key, state[_SHADOWS], settings)


def _averaged(saved: Saved, average: _Average, dtype: torch.dtype | None) -> Weights:
    """An average has no names. It follows the order of its model's parameters: all of them, or the trained ones."""
    shapes = [saved.tensors[name].shape for name in average.shadows]
    fitting: dict[str, Weights] = {}
    for key in [key for key, entry in saved.entries.items() if entry is Entry.MODULE]:
        model = _of_module(saved, key, dtype)
        stored = [name for name in dict.fromkeys(model.names.values()) if name in saved.tensors]
        parameters = [name for name in stored if saved.tensors[name].role is Role.PARAMETER]
        trained = set[str]()
        if model.card:
            trained.update(model.card.trained)
        for listed in (parameters, [name for name in parameters if name[1] in trained]):
            if listed and [saved.tensors[name].shape for name in listed] == shapes:
                shadows = dict(zip(listed, average.shadows, strict=True))
                names = {name: shadows.get(own, own) for name, own in model.names.items()}
                fitting[key] = replace(model, names=names, averaging=average.settings)
    if not fitting:
        raise MismatchError(
            f"the averages in {average.key!r} have the shapes of no model's parameters in {saved.path}, so their names "
            "are not known. List their model in the state, or export them with --format torch"
        )
    if len(fitting) > 1 and "model" not in fitting:
        raise MismatchError(
            f"the averages in {average.key!r} fit several models ({abbreviate(fitting)}): choose with --key model=KEY"
        )
    return fitting.get("model") or next(iter(fitting.values()))
