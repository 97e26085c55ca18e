"""A copy of a model with no wrappers, hooks or memory, about which its library can be asked anything.

Asking about the live model could gather its shards, run its hooks or change its config.
"""

import sys
from collections import OrderedDict
from typing import Any, cast

import torch
from torch import Tensor, nn

from ckpt_service.format import Role
from ckpt_service.state.modules.tree import ModuleTensor, Tree
from ckpt_service.state.sharding import fsdp2

_CLASSES = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
    "peft": ("peft.peft_model", "PeftModel"),
    "tuner": ("peft.tuners.tuners_utils", "BaseTuner"),
    "tuned layer": ("peft.tuners.tuners_utils", "BaseTunerLayer"),
}


def is_any_library_loaded() -> bool:
    return any(module in sys.modules for module, _ in _CLASSES.values())


def is_of(kind: str, module: nn.Module) -> bool:
    """Test for one of the libraries' classes, and import nothing."""
    home, name = _CLASSES[kind]
    return isinstance(module, getattr(sys.modules.get(home), name, ()))


def adapter_configs(module: nn.Module) -> dict[str, Any]:
    """Give the configs of a module's adapters. A module of the user's may have anything under that attribute."""
    found: Any
    if is_of("peft", module):
        found = module.peft_config
    else:
        found = vars(module).get("peft_config")
    is_pefts = isinstance(found, dict) and all(hasattr(config, "peft_type") for config in found.values())
    if not is_pefts:
        return {}
    return cast(dict[str, Any], found)


def has_adapters(module: nn.Module) -> bool:
    if not adapter_configs(module):
        return False
    return is_of("peft", module) or any(is_of("tuned layer", inner) for inner in module.modules())


def find_model(tree: Tree) -> tuple[str, nn.Module] | None:
    """Find the one model that a module is or holds, with the prefix of its names. One with adapters goes first."""
    for is_wanted in (has_adapters, _is_librarys):
        found: list[tuple[str, nn.Module]] = []
        for prefix, module in tree.modules:
            is_inner = bool(found) and prefix.startswith(found[-1][0])
            if not is_inner and is_wanted(module):
                found.append((prefix, module))
        if found:
            if len(found) > 1:
                return None
            return found[0]
    return None


def _is_librarys(module: nn.Module) -> bool:
    return is_of("transformers", module) or is_of("diffusers", module)


class Skeleton:
    """The module at `prefix` in a tree. Its tensors are on the meta device, with their whole shapes and their ties."""

    def __init__(self, tree: Tree, prefix: str) -> None:
        self.state_dict: dict[str, Tensor] = {}
        by_identity: dict[int, nn.Module] = {}
        copies: dict[str, nn.Module] = {}
        for path, module in tree.modules:
            if not path.startswith(prefix):
                continue
            name = path.removeprefix(prefix).removesuffix(".")
            if id(module) not in by_identity:
                by_identity[id(module)] = _emptied(module)
            copies[name] = by_identity[id(module)]
            if name:
                parent, _, attribute = name.rpartition(".")
                copies[parent]._modules[attribute] = copies[name]
        self.model: Any = copies[""]

        stand_ins: dict[ModuleTensor, Any] = {}
        for local, member in tree.by_local_name.items():
            if not local.startswith(prefix):
                continue
            if member not in stand_ins:
                stand_ins[member] = _stand_in(member)
            name = local.removeprefix(prefix)
            parent, _, attribute = name.rpartition(".")
            owner = copies[parent]
            vars(owner).pop(attribute, None)  # FSDP1 leaves a view of its flat parameter there
            slots: Any = owner._parameters if member.role is Role.PARAMETER else owner._buffers
            slots[attribute] = stand_ins[member]
            if member.role is not Role.TRANSIENT:
                self.state_dict[name] = stand_ins[member]


def _emptied(module: nn.Module) -> nn.Module:
    kind = next(one for one in type(module).__mro__ if not issubclass(one, fsdp2.Unit))
    copy: Any = object.__new__(kind)
    fields = vars(copy)
    for name, item in vars(module).items():
        if name.endswith("_hooks") and isinstance(item, dict):
            fields[name] = OrderedDict()
        else:
            fields[name] = item
    for name in ("_parameters", "_buffers", "_modules"):
        fields[name] = dict.fromkeys(fields[name])
    return copy


def _stand_in(member: ModuleTensor) -> Tensor:
    tensor = torch.empty(member.shard.shape, dtype=member.shard.tensor.dtype, device="meta")
    if member.role is Role.PARAMETER:
        return nn.Parameter(tensor, requires_grad=False)
    return tensor
