"""What Hugging Face's `from_pretrained` wants beside the weights, and which tensors make up an adapter."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ckpt_service.errors import DamageError, MismatchError, abbreviate
from ckpt_service.format import Entry, Saved
from ckpt_service.format.envelope import parsing
from ckpt_service.interop.matching.adapters import adapters_in, file_names
from ckpt_service.transfer.restore.whole import Loader

# The state key under which a plug-in keeps those files: a dict of names and tensors of bytes.
PRETRAINED_FILES = "pretrained_files"
CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"


def files_of(saved: Saved) -> dict[str, bytes]:
    """Give the files that a checkpoint has. Plain data under "config" stands for the model's or the adapter's."""
    keys = [key for key in (PRETRAINED_FILES, "config") if saved.entries.get(key) is Entry.DATA]
    loaded = Loader(saved).load(keys) if keys else {}
    with parsing(saved.path):
        files = {
            name: data.view(torch.uint8).numpy().tobytes() for name, data in loaded.get(PRETRAINED_FILES, {}).items()
        }
        if odd := [name for name in files if not re.fullmatch(r"\w[\w .-]*", name) or ".safetensors" in name]:
            raise DamageError(f"{saved.path} has files with names that cannot be written: {abbreviate(odd)}")
    config = loaded.get("config")
    for field, name in (("model_type", CONFIG), ("peft_type", ADAPTER_CONFIG)):
        if isinstance(config, dict) and field in config:
            files[name] = as_json(config)
    return files


def as_json(document: Any) -> bytes:
    def plain(item: Any) -> Any:
        return sorted(item) if isinstance(item, set) else str(item)

    return json.dumps(document, indent=2, default=plain).encode()


def adapter_names(names: Collection[str], config: Mapping[str, Any], path: str) -> dict[str, str]:
    """Pick the tensors of a PeftModel that make up its adapter, each with its name in an adapter's file."""
    if "num_virtual_tokens" in config:
        raise MismatchError(f"the adapter in {path} learns a prompt, which only PEFT's save_pretrained can compute")
    if len(adapters := adapters_in(names)) > 1:
        raise MismatchError(f"{path} has several adapters ({abbreviate(adapters)}): use PEFT's save_pretrained")
    found = file_names(names)
    if not found:
        raise MismatchError(f"{path} has no tensor of an adapter. List the PeftModel in the state")
    ending = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(config.get("bias", ""))
    biases = [name for name in names if ending and name.endswith(ending) and ".original_module." not in name]
    return {name: name for name in biases} | found
