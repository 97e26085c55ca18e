"""Asking Transformers or Diffusers what its `save_pretrained` would write, and what its loader would then expect."""

import copy
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ckpt_service.errors import abbreviate
from ckpt_service.format import Shape
from ckpt_service.state.pretrained.card import CONFIG, GENERATION_CONFIG, Card, Library
from ckpt_service.state.pretrained.skeleton import Skeleton


def transformers_card(skeleton: Skeleton, prefix: str) -> Card:
    model = skeleton.model
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    with tempfile.TemporaryDirectory() as folder:
        if model.is_remote_code():
            import_module("transformers.dynamic_module_utils").custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            # Its own save_pretrained refuses settings that contradict each other, though they load.
            text = model.generation_config.to_json_string(use_diff=True, keys_to_pop=["compile_config"])
            Path(folder, GENERATION_CONFIG).write_text(text, encoding="utf-8")
        files = files_in(folder)
        reread = type(config).from_json_file(Path(folder, CONFIG))
    reread._attn_implementation = "eager"  # another kind may fetch its kernels
    shapes = _shapes_for(skeleton, files, lambda: type(model)(reread))
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    problem = None
    if moved := _moved_by_loading(skeleton):
        problem = f"Transformers would load {abbreviate(moved, 3)} into other tensors"
    return Card(Library.TRANSFORMERS.value, prefix, files, shapes, ties, problem)


def diffusers_card(skeleton: Skeleton, prefix: str) -> Card:
    model = skeleton.model
    vars(model)["_internal_dict"] = copy.deepcopy(model.config)  # writing it adds fields to it
    files = {CONFIG: model.to_json_string().encode()}
    shapes = _shapes_for(skeleton, files, lambda: type(model).from_config(json.loads(files[CONFIG])))
    return Card(Library.DIFFUSERS.value, prefix, files, shapes)


def files_in(folder: str) -> dict[str, bytes]:
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def name_mappings(model: Any) -> tuple[list[Any], list[Any]]:
    """Give the renamings and the converters that Transformers applies to the files of a model."""
    loading = import_module("transformers.core_model_loading")
    transforms = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    return renamings, converters


def _shapes_for(skeleton: Skeleton, files: dict[str, bytes], build: Callable[[], Any]) -> dict[str, Shape]:
    """List the tensors of a model that `build` makes from the config, as a loader would.

    Only the library's own classes are built, since others may do anything. The config of those is trusted, and so is
    that of a quantized model, whose layers are swapped as it is loaded.
    """
    tensors = skeleton.state_dict
    is_librarys = type(skeleton.model).__module__.startswith(("transformers.", "diffusers."))
    if is_librarys and "quantization_config" not in json.loads(files[CONFIG]):
        with suppress(Exception), torch.device("meta"):
            tensors = build().state_dict()
    return {name: tuple(tensor.shape) for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}


def _moved_by_loading(skeleton: Skeleton) -> list[str]:
    """An export has the live names. List those that the loader would take for the old names of other tensors."""
    loading = import_module("transformers.core_model_loading")
    renamings, converters = name_mappings(skeleton.model)
    moved = []
    for name in sorted(skeleton.state_dict, key=loading.dot_natural_key):
        new, _ = loading.rename_source_key(name, renamings, converters)
        if skeleton.state_dict.get(new, skeleton.state_dict[name]) is not skeleton.state_dict[name]:
            moved.append(name)
    return moved
