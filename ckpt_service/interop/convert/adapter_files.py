"""Planning the folder of a model's adapters, as PEFT's `save_pretrained` lays it out."""

import json
import re

from ckpt_service.errors import CheckpointError, MismatchError, abbreviate
from ckpt_service.format.envelope import parsing
from ckpt_service.interop.convert.documents import files_of, require_writable, without_configs
from ckpt_service.interop.convert.folders import Planned, TensorFile, has_file
from ckpt_service.interop.convert.weights import EMBEDDING_MODULES, Weights
from ckpt_service.interop.matching.adapters import adapters_in, file_names
from ckpt_service.interop.matching.foreign import Foreign
from ckpt_service.source import Rename
from ckpt_service.state.parts import renamed
from ckpt_service.state.pretrained.adapters import ADAPTER_CONFIG, PEFT_PREFIX
from ckpt_service.state.pretrained.card import Adapter, Library
from ckpt_service.storage.stores import Folder

_WEIGHTS = "adapter_model.safetensors"
_DIFFUSERS_WEIGHTS = "pytorch_lora_weights.safetensors"
_EMBEDDING = re.compile(rf"\.({EMBEDDING_MODULES})\.")


def has_adapter(weights: Weights) -> bool:
    """Whether the model has adapters, and a module around it trains nothing else."""
    if card := weights.card:
        return bool(card.adapters) and all(name.startswith(card.prefix) for name in card.trained)
    return ADAPTER_CONFIG in files_of(weights.saved)


def plan_adapters(weights: Weights, folder: Folder, wanted: str | None, rename: Rename | None) -> Planned:
    """Plan the `wanted` adapter, or else all: the main one at the top, and each other one in a folder of its name."""
    path = weights.saved.path
    files = files_of(weights.saved)
    others = without_configs(files)
    with parsing(path):
        adapters, main = _adapters_of(weights, files, rename)
        if wanted is not None:
            if wanted not in adapters:
                raise MismatchError(f"{path} has no adapter {wanted!r}; it has {abbreviate(adapters)}")
            adapters = {wanted: adapters[wanted]}
            main = wanted
        planned = Planned(documents=dict(others))
        for name, adapter in adapters.items():
            if adapter.problem:
                advice = ""
                if len(adapters) > 1:
                    advice = ". Choose another with --adapter"
                raise MismatchError(f"the adapter {name!r} in {path} cannot be exported: {adapter.problem}{advice}")
            prefix = "" if name == main else f"{name}/"
            _add(planned, weights, adapter, prefix)
    require_writable(planned.documents, path)
    own = [name for name in [*planned.weights, *planned.documents] if name not in others]
    if clashes := [name for name in own if has_file(folder, name)]:
        raise CheckpointError(
            f"{folder.url} already has an adapter ({abbreviate(clashes, 3)}): export into another folder"
        )
    return planned


def _add(planned: Planned, weights: Weights, adapter: Adapter, place: str) -> None:
    tensors = weights.tensors(adapter.names)
    if lacking := [name for name in adapter.names if name not in tensors]:
        raise MismatchError(f"safetensors cannot hold an adapter that has {abbreviate(lacking, 3)}")
    planned.weights[place + _WEIGHTS] = TensorFile(tensors)
    planned.documents[place + ADAPTER_CONFIG] = adapter.config.encode()
    config = json.loads(adapter.config)
    if weights.card and weights.card.library == Library.DIFFUSERS and config["peft_type"] == "LORA":
        # Diffusers' own loader reads a file of another form.
        bare = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in tensors.items()}
        metadata = {"lora_adapter_metadata": json.dumps(config | {"inference_mode": False, "auto_mapping": None})}
        planned.weights[place + _DIFFUSERS_WEIGHTS] = TensorFile(bare, metadata)


def _adapters_of(
    weights: Weights, files: dict[str, bytes], rename: Rename | None
) -> tuple[dict[str, Adapter], str | None]:
    card = weights.card
    path = weights.saved.path
    if card and card.adapters:
        found = {}
        for title, adapter in card.adapters.items():
            names = {own: renamed(name, rename) for own, name in adapter.names.items()}
            found[title] = Adapter(adapter.config, names, adapter.problem)
        return found, card.main_adapter
    if card and card.problem:
        raise MismatchError(f"the model in {path} cannot be exported: {card.problem}")
    if card or ADAPTER_CONFIG not in files:
        raise MismatchError(f"{path} has no config of an adapter. List the model that has the adapter in the state")
    titles = adapters_in(weights.names) or ["default"]
    if len(titles) > 1:
        raise MismatchError(
            f"{path} has several adapters ({abbreviate(titles)}), and the config of only one. Restore it into the "
            "model and save it again"
        )
    return {titles[0]: _by_names(weights, files[ADAPTER_CONFIG].decode())}, titles[0]


def _by_names(weights: Weights, text: str) -> Adapter:
    """Pick an adapter from a checkpoint with no card, which has only its config."""
    config = json.loads(text)
    names = file_names(weights.names)
    if not names and isinstance(weights.saved, Foreign):
        return Adapter(text, {name: name for name in weights.names})  # it is PEFT's own file
    is_pruned = "init_r" in config and config.get("rank_pattern")  # by AdaLoRA
    if not names or is_pruned or "num_virtual_tokens" in config or config.get("save_only_topk_weights"):
        return Adapter(problem="the checkpoint does not say which its tensors are. Restore it, and save it again")
    ending = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(config.get("bias", ""))
    for name in weights.names:
        is_bias = ending is not None and name.endswith(ending) and ".original_module." not in name
        # Nothing says whether the embeddings were resized or trained, so they go along.
        if is_bias or _EMBEDDING.search(f".{name}"):
            names.setdefault(name, name)
    prefix = ""
    if not all(name.startswith("base_model.") for name in names):
        prefix = PEFT_PREFIX
    return Adapter(text, {prefix + short: name for name, short in names.items()})
