"""Planning the folder of a whole model: its weights as its library's loader wants them, and a config that fits."""

import json
import logging
import re
from typing import Any

from ckpt_service.errors import CheckpointError, MismatchError, abbreviate
from ckpt_service.format import Role
from ckpt_service.format.envelope import parsing
from ckpt_service.interop.convert.documents import as_json, files_of, require_writable, without_configs
from ckpt_service.interop.convert.folders import Planned, TensorFile
from ckpt_service.interop.convert.streaming import Wanted
from ckpt_service.interop.convert.weights import EMBEDDING_MODULES, Weights
from ckpt_service.state.pieces import dtype_name
from ckpt_service.state.pretrained.adapters import ADAPTER_CONFIG
from ckpt_service.state.pretrained.card import CONFIG, Card
from ckpt_service.storage.stores import Folder

log = logging.getLogger("ckpt_service")

_STEM = "model"
_DIFFUSERS_STEM = "diffusion_pytorch_model"
_VOCABULARY = re.compile(rf"(^|\.)({EMBEDDING_MODULES})\.weight$")
# A config that is in the destination already may differ in these.
_INCIDENTAL = re.compile(r"_(?!class_name).*|transformers_version|use_cache")


def plan_model(weights: Weights, folder: Folder, shard_bytes: int, is_renamed: bool) -> Planned:
    present = folder.names()
    if clashes := [name for name in present if name.startswith((_STEM, _DIFFUSERS_STEM)) and ".safetensors" in name]:
        raise CheckpointError(
            f"{folder.url} already has a model ({abbreviate(clashes, 3)}): export into another folder"
        )
    files = files_of(weights.saved)
    with parsing(weights.saved.path):
        if weights.card:
            names, files = _by_card(weights, weights.card, files, is_renamed, CONFIG in present)
        else:
            names, files = _by_state(weights, files)
        tensors = weights.tensors(names)
        config = {}
        if CONFIG in files:
            config = _config_for(weights, tensors, files[CONFIG])
    if config:
        files[CONFIG] = as_json(config)
    if CONFIG in present:
        _require_agreement(config, folder)
    elif not config:
        log.warning("the export has no config.json, so from_pretrained cannot open it. %s", _advice(weights))
    is_diffusers = "_class_name" in config
    stem = _DIFFUSERS_STEM if is_diffusers else _STEM
    planned = _in_shards(tensors, stem, shard_bytes)
    planned.documents |= files
    return planned


def _by_card(
    weights: Weights, card: Card, files: dict[str, bytes], is_renamed: bool, has_own_config: bool
) -> tuple[dict[str, str], dict[str, bytes]]:
    """Give the names to write, by those that they have in the file, and the documents."""
    path = weights.saved.path
    names = {name: name for name in weights.names}
    if card.adapters:
        return _each_once(weights), without_configs(files)
    if card.prefix and not is_renamed:
        # A module around the model keeps its names, unless it adds no weights and is meant to be seen through.
        outside = {name for name in names if not name.startswith(card.prefix)}
        if not (outside == {"n_averaged"} or (not outside and CONFIG in files)):
            return _by_state(weights, files)
        names = {name.removeprefix(card.prefix): name for name in names if name not in outside}
    problem = card.problem or _misfit(weights, card, names)
    if problem and is_renamed:
        return _by_state(weights, files)
    if problem and has_own_config:
        return names, without_configs(files)
    if problem:
        raise MismatchError(
            f"from_pretrained could not open the model in {path}: {problem}. Correct the live model's config, or put "
            "a config.json that fits into the destination first, or use --format torch"
        )
    require_writable(card.files, path)
    for name, source in card.ties.items():
        if name in names and source in names and weights.names[names[name]] == weights.names[names[source]]:
            del names[name]
    return names, without_configs(files) | card.files


def _misfit(weights: Weights, card: Card, names: dict[str, str]) -> str | None:
    found = []
    for title, shape in card.shapes.items():
        source = names.get(title) or names.get(card.ties.get(title, ""))
        info = None
        if source:
            info = weights.saved.tensors.get(weights.names[source])
        if info is None:
            found.append(f"{title} (missing, or no plain tensor)")
        elif info.shape != tuple(shape):
            found.append(f"{title} (saved {info.shape}, by the config {tuple(shape)})")
    if not found:
        return None
    return f"its config does not fit its tensors: {abbreviate(found, 3)}"


def _by_state(weights: Weights, files: dict[str, bytes]) -> tuple[dict[str, str], dict[str, bytes]]:
    """Go by the config that the state holds, which may be older than the weights."""
    if ADAPTER_CONFIG in files:
        return _each_once(weights), without_configs(files)
    if CONFIG not in files:
        return _each_once(weights), files
    config = json.loads(files[CONFIG])
    _correct_vocabulary(weights, config)
    files = files | {CONFIG: as_json(config)}
    if config.get("tie_word_embeddings"):
        return _each_once(weights), files
    return {name: name for name in weights.names}, files


def _each_once(weights: Weights) -> dict[str, str]:
    """Name a tied tensor only by the first of its names."""
    first = {stored: name for name, stored in reversed(weights.names.items())}
    return {name: name for name, stored in weights.names.items() if first[stored] == name}


def _correct_vocabulary(weights: Weights, config: dict[str, Any]) -> None:
    infos = [weights.saved.tensors.get(stored) for name, stored in weights.names.items() if _VOCABULARY.search(name)]
    sizes = {info.shape[0] for info in infos if info and len(info.shape) == 2}
    if "vocab_size" in config:
        holder = config
    else:
        holder = config.get("text_config") or {}
    if not sizes or "vocab_size" not in holder or holder["vocab_size"] in sizes:
        return
    if len(sizes) > 1:
        raise MismatchError(
            f"the config in {weights.saved.path} has a vocabulary of {holder['vocab_size']}, and its embeddings have "
            f"{abbreviate(sorted(sizes))} rows. Correct the state's config, or use --format torch"
        )
    (holder["vocab_size"],) = sizes


def _config_for(weights: Weights, tensors: dict[str, Wanted], text: bytes) -> dict[str, Any]:
    config = dict(json.loads(text))
    if weights.dtype and config.get("quantization_config"):
        raise MismatchError(f"the model in {weights.saved.path} is quantized, and cannot be cast: leave out --dtype")
    if "_class_name" in config:
        return config | weights.averaging  # Diffusers' EMAModel reads its settings from there
    floating = [tensor for tensor in tensors.values() if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1]
    trainable = [tensor for tensor in floating if weights.saved.tensors[tensor.name].role is not Role.BUFFER]
    # Another tool's file is in no order that tells which tensor is the model's first.
    is_mixed = weights.saved.has_state_dicts and len({tensor.dtype for tensor in trainable}) > 1
    if trainable and not is_mixed:
        config["dtype"] = dtype_name(trainable[0].dtype)
        _set_dtypes(config, config["dtype"])
    return config


def _set_dtypes(config: dict[str, Any], dtype: str) -> None:
    for name, item in config.items():
        if name in ("dtype", "torch_dtype") and item:
            config[name] = dtype
        elif isinstance(item, dict) and "model_type" in item:
            _set_dtypes(item, dtype)


def _require_agreement(config: dict[str, Any], folder: Folder) -> None:
    url = folder.url_of(CONFIG)
    with parsing(url):
        there = dict(json.loads(folder.get(CONFIG)))
    shared = [name for name in config if name in there and not _INCIDENTAL.fullmatch(name)]
    if differing := [name for name in shared if there[name] != config[name] and not isinstance(there[name], dict)]:
        raise CheckpointError(
            f"{url} is not the config of this model ({abbreviate(differing)}): delete it, or export into another folder"
        )


def _advice(weights: Weights) -> str:
    if weights.card and weights.card.adapters:
        return "The model has an adapter, and its tensors have PEFT's names. For the adapter alone, use --format peft"
    if weights.card and weights.card.prefix:
        return f"For the model inside this module, use --rename {weights.card.prefix.removesuffix('.')}="
    return "If it is a model of Transformers, put its config.json beside the weights"


def _in_shards(tensors: dict[str, Wanted], stem: str, shard_bytes: int) -> Planned:
    shards = [TensorFile({})]
    filled = 0
    for name, tensor in tensors.items():
        if shards[-1].tensors and filled + tensor.nbytes > shard_bytes:
            shards.append(TensorFile({}))
            filled = 0
        shards[-1].tensors[name] = tensor
        filled += tensor.nbytes
    if len(shards) == 1:
        return Planned({f"{stem}.safetensors": shards[0]})
    files = {f"{stem}-{at:05d}-of-{len(shards):05d}.safetensors": shard for at, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in files.items() for name in shard.tensors},
    }
    return Planned(files, {f"{stem}.safetensors.index.json": as_json(index)})
