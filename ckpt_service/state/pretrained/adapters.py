"""Asking PEFT which of a model's tensors make up each of its adapters, and what its files call them."""

import copy
import os
import tempfile
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.state.pretrained.card import Adapter, Card, Library
from ckpt_service.state.pretrained.skeleton import Skeleton, is_of

ADAPTER_CONFIG = "adapter_config.json"
# A file has the names of a PeftModel, however the adapter was added.
PEFT_PREFIX = "base_model.model."


def adapters_card(skeleton: Skeleton, prefix: str, trained: Collection[str]) -> Card:
    """Describe a model's adapters. `trained` has the model's own names of the parameters that are being trained."""
    asker = _Asker(skeleton, prefix, trained)
    adapters = {}
    for name in asker.configs:
        try:
            adapters[name] = asker.adapter(name)
        except CheckpointError as error:
            adapters[name] = Adapter(problem=str(error))
        except Exception as error:  # whatever PEFT makes of a tensor with no values must not fail a save
            adapters[name] = Adapter(problem=f"PEFT could not list its tensors ({error!r:.200})")
    if lost := asker.trained_outside(adapters):
        problem = f"it would lack weights that are trained ({abbreviate(lost, 3)}). List them in modules_to_save"
        adapters = {name: replace(one, problem=one.problem or problem) for name, one in adapters.items()}
    if is_of("diffusers", asker.base):
        library = Library.DIFFUSERS
    else:
        library = Library.NONE
    if is_of("transformers", asker.base):
        library = Library.TRANSFORMERS
    return Card(library.value, prefix, adapters=adapters, main_adapter=asker.main_adapter())


def file_tables(skeleton: Skeleton, prefix: str) -> tuple[dict[str, str], dict[str, str]] | None:
    """Give the module's names by those in its main adapter's file: of a file with no embeddings, and of any file."""
    asker = _Asker(skeleton, prefix, ())
    name = asker.main_adapter() or next(iter(asker.configs))
    try:
        return asker.table(asker.ask(name, False)), asker.table(asker.ask(name, True))
    except Exception:  # its file has what PEFT computes, so it matches no tensors here
        return None


def active_adapters(model: nn.Module) -> list[str]:
    layers: Any = (module for module in model.modules() if is_of("tuned layer", module))
    return next((list(layer.active_adapters) for layer in layers), [])


class _Asker:
    """Asks about the adapters of one skeleton."""

    def __init__(self, skeleton: Skeleton, prefix: str, trained: Collection[str]) -> None:
        self._model = skeleton.model
        self._tensors = skeleton.state_dict
        self._prefix = prefix
        self._trained = {id(self._tensors[name]): name for name in trained}
        # PEFT is given an object for each name of a tied tensor, but may also take one from its module.
        self._given = {name: tensor.detach() for name, tensor in self._tensors.items()}
        self._names = {id(tensor): name for name, tensor in [*reversed(self._tensors.items()), *self._given.items()]}
        self.configs: dict[str, Any] = self._model.peft_config
        self.base = self._model
        self._file_prefix = PEFT_PREFIX
        if is_of("peft", self._model):
            self.base = self._model.get_base_model()
            self._file_prefix = ""
        elif is_of("tuner", self._model):
            self.base = self._model.model
            self._file_prefix = "base_model."

    def adapter(self, name: str) -> Adapter:
        config = self.configs[name]
        embeddings = self._embeddings()
        is_trained = any(id(tensor) in self._trained and tensor.ndim > 1 for tensor in embeddings)
        has_changed = is_trained or self._may_be_resized(config)
        chosen = self.ask(name, has_changed or "auto")
        taken = self._identities(self.table(chosen))
        if has_changed:  # PEFT leaves the head out if the adapter targets only the embedding, and the other way round
            chosen |= {self._names[id(tensor)]: tensor for tensor in embeddings if id(tensor) not in taken}
        if config.is_prompt_learning:
            encoder = self._model.prompt_encoder[name]
            if not taken.issuperset(map(id, encoder.parameters())):
                raise CheckpointError("it learns a prompt through a network, which only PEFT's save_pretrained can run")
        return Adapter(self._config_text(config), self.table(chosen))

    def table(self, chosen: dict[str, Tensor]) -> dict[str, str]:
        if computed := [key for key, tensor in chosen.items() if id(tensor) not in self._names]:
            raise CheckpointError(f"only PEFT's save_pretrained can compute {abbreviate(computed, 3)}")
        return {self._file_prefix + key: self._prefix + self._names[id(tensor)] for key, tensor in chosen.items()}

    def trained_outside(self, adapters: dict[str, Adapter]) -> list[str]:
        if any(adapter.problem for adapter in adapters.values()):
            return []  # its own tensors are not known
        covered = {tensor for adapter in adapters.values() for tensor in self._identities(adapter.names)}
        return [name for tensor, name in self._trained.items() if tensor not in covered]

    def main_adapter(self) -> str | None:
        if len(self.configs) == 1:
            return next(iter(self.configs))
        if is_of("transformers", self._model):
            active = active_adapters(self._model)
            if len(active) != 1:
                return None
            return active[0]
        if "default" in self.configs:
            return "default"
        return None

    def ask(self, name: str, with_embeddings: bool | Literal["auto"]) -> dict[str, Tensor]:
        configs = {title: copy.copy(config) for title, config in self.configs.items()}
        for config in configs.values():
            config.base_model_name_or_path = None  # with a name, PEFT asks the Hub about the vocabulary
            config.inference_mode = True  # so that it runs no prompt encoder
        self._model.peft_config = configs
        return import_module("peft").get_peft_model_state_dict(
            self._model,
            state_dict=dict(self._given),
            adapter_name=name,
            save_embedding_layers=with_embeddings,
        )

    def _identities(self, table: dict[str, str]) -> set[int]:
        return {id(self._tensors[name.removeprefix(self._prefix)]) for name in table.values()}

    def _embeddings(self) -> list[nn.Parameter]:
        """List the weights of the base model's embedding and head, unless an adapter has copies of its own."""
        if not is_of("transformers", self.base):
            return []
        try:
            layers = self.base.get_input_embeddings(), self.base.get_output_embeddings()
        except NotImplementedError:
            return []
        found: list[nn.Parameter] = []
        for layer in filter(None, layers):
            if is_of("tuned layer", layer):
                inner = layer.get_base_layer()
            else:
                inner = layer
            found += inner.parameters(recurse=False)
        return found

    def _may_be_resized(self, config: Any) -> bool:
        """Compare the vocabulary with the base model's on disk, or in the Hub's cache. It makes no request."""
        if not is_of("transformers", self.base):
            return False
        size = getattr(self.base.config.get_text_config(), "vocab_size", None)
        source = config.base_model_name_or_path or self.base.name_or_path
        if not (size and source):
            return False
        if not os.path.isdir(source):
            hub = import_module("huggingface_hub")
            try:
                cached = hub.try_to_load_from_cache(source, "config.json", revision=config.revision)
            except ValueError:
                return True
            if not isinstance(cached, str):
                return True
            source = os.path.dirname(cached)
        try:
            original = type(self.base.config).from_json_file(os.path.join(source, "config.json"))
        except (OSError, ValueError):
            return True
        return bool(original.get_text_config().vocab_size != size)

    def _config_text(self, config: Any) -> str:
        config = copy.copy(config)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or vars(self.base).get("name_or_path") or None
        classes = None
        if config.task_type is None:
            classes = {"base_model_class": type(self.base).__name__, "parent_library": type(self.base).__module__}
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder, auto_mapping_dict=classes)
            return Path(folder, ADAPTER_CONFIG).read_text(encoding="utf-8")
