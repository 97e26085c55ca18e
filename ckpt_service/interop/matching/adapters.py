"""What PEFT calls an adapter's tensors in its files."""

import re
import warnings
from collections.abc import Collection

from ckpt_service.state.modules.tree import Tree
from ckpt_service.state.pretrained.adapters import file_tables
from ckpt_service.state.pretrained.skeleton import Skeleton, find_model, has_adapters, is_any_library_loaded

_LORA = re.compile(r"\.lora_A\.([^.]+)\.|\.lora_embedding_A\.([^.]+)")


def live_names(trees: list[Tree]) -> tuple[dict[str, str], dict[str, str]]:
    """Give a model's names by those in an adapter's file: those that the file must have, and all that it may have."""
    whole = None
    if len(trees) == 1 and not trees[0].is_renamed:
        whole = trees[0]
    found = None
    if whole and is_any_library_loaded():
        found = find_model(whole)
    if whole and found and has_adapters(found[1]):
        with warnings.catch_warnings(action="ignore"):
            if tables := file_tables(Skeleton(whole, found[0]), found[0]):
                return tables
    own = {short: name for name, short in file_names([name for tree in trees for name in tree.by_name]).items()}
    return own, own


def adapters_in(names: Collection[str]) -> list[str]:
    """Name the LoRA adapters among a model's tensors."""
    return sorted({match[1] or match[2] for name in names if (match := _LORA.search(name))})


def file_names(names: Collection[str]) -> dict[str, str]:
    """Pick the tensors of the first adapter, each with its name in a file, where PEFT cannot be asked."""
    own = re.compile(rf"(\.modules_to_save)?\.{re.escape(min(adapters_in(names), default='default'))}(?=\.|$)")
    found = {name: own.sub("", name) for name in names if own.search(name)}
    return {name: short.replace("magnitude_vector.weight", "magnitude_vector") for name, short in found.items()}
