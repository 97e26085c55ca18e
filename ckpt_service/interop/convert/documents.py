"""The files that go beside the weights of an export, apart from those in a model's card."""

import json
import re
from collections.abc import Collection
from typing import Any, TypeVar

import torch

from ckpt_service.errors import DamageError, abbreviate
from ckpt_service.format import Entry, Saved
from ckpt_service.format.envelope import parsing
from ckpt_service.state.pretrained.adapters import ADAPTER_CONFIG
from ckpt_service.state.pretrained.card import CONFIG, GENERATION_CONFIG
from ckpt_service.transfer.restore.whole import StateDictBuilder

T = TypeVar("T")

# The state key under which a plug-in keeps files: a dict of names and tensors of bytes.
PRETRAINED_FILES = "pretrained_files"
_CONFIGS = CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG
# The field by which plain data under "config" is known for one of those files.
_KINDS = {"model_type": CONFIG, "_class_name": CONFIG, "peft_type": ADAPTER_CONFIG}
_WRITABLE = re.compile(r"(\w[\w .-]*/){0,2}\w[\w .-]*")


def files_of(saved: Saved) -> dict[str, bytes]:
    """Give the files that the state holds. Plain data under "config" stands for the model's or the adapter's."""
    keys = [key for key in (PRETRAINED_FILES, "config") if saved.entries.get(key) in (Entry.DATA, Entry.STATEFUL)]
    if not keys:
        return {}
    loaded = StateDictBuilder(saved).load(keys)
    with parsing(saved.path):
        stored = loaded.get(PRETRAINED_FILES, {})
        files = {name: data.view(torch.uint8).numpy().tobytes() for name, data in stored.items()}
        require_writable(files, saved.path)
        config = loaded.get("config")
        for field, name in _KINDS.items():
            if isinstance(config, dict) and field in config:
                files[name] = as_json(config)
    return files


def without_configs(files: dict[str, T]) -> dict[str, T]:
    return {name: data for name, data in files.items() if name not in _CONFIGS}


def require_writable(names: Collection[str], path: str) -> None:
    """A name from a checkpoint must neither leave the destination nor pass for weights."""
    if odd := [name for name in names if not _WRITABLE.fullmatch(name) or ".safetensors" in name]:
        raise DamageError(f"{path} has files with names that cannot be written: {abbreviate(odd)}")


def as_json(document: Any) -> bytes:
    def plain(item: Any) -> Any:
        if isinstance(item, set):
            return sorted(item)
        return str(item)

    return json.dumps(document, indent=2, default=plain).encode()
