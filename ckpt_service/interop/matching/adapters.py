"""What PEFT calls an adapter's tensors in its files."""

import re
from collections.abc import Collection

_LORA = re.compile(r"\.lora_A\.([^.]+)\.|\.lora_embedding_A\.([^.]+)")


def adapters_in(names: Collection[str]) -> list[str]:
    """Name the LoRA adapters among a model's tensors."""
    return sorted({match[1] or match[2] for name in names if (match := _LORA.search(name))})


def file_names(names: Collection[str]) -> dict[str, str]:
    """Pick the tensors of a PeftModel's first adapter, each with its name in an adapter's file."""
    own = re.compile(rf"(\.modules_to_save)?\.{re.escape(min(adapters_in(names), default='default'))}(?=\.|$)")
    found = {name: own.sub("", name) for name in names if own.search(name)}
    return {name: short.replace("magnitude_vector.weight", "magnitude_vector") for name, short in found.items()}
