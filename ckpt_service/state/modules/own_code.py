"""What a module's own code adds to saving: extra state, and other entries of its state dict."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ckpt_service.format import Role, Saved
from ckpt_service.format.envelope import parsing
from ckpt_service.state.modules.tree import Tree, without_wrappers
from ckpt_service.state.pieces import Agreement, Changes, Description
from ckpt_service.state.sharding.dtensor import Locator, ShardedTensor, is_wrapper, locals_and_layouts
from ckpt_service.state.union import headers
from ckpt_service.state.values.codec import add_value, decode

EXTRA_STATE = "_extra_state"


def describe(description: Description, tree: Tree, locator: Locator) -> list[str]:
    """Add the modules' extra state and their own entries, and return the names of those."""
    found = {prefix + EXTRA_STATE: module.get_extra_state() for prefix, module in tree.modules if has_extra(module)}
    writers = list(outermost(tree, [prefix for prefix, module in tree.modules if saves_itself(module)]))
    for prefix, module in writers:
        found |= additions(tree, prefix, module.state_dict())
    for local, value in found.items():
        name = tree.key, tree.global_name(local)
        if isinstance(value, Tensor) and not local.endswith(EXTRA_STATE) and not is_wrapper(value):
            for number, shard in enumerate(locator.shards(value, name)):
                description.add(name, Role.BUFFER, shard, Agreement.FREE, Changes.IN_FORWARD)
                description.has_repeats |= number > 0
        else:
            add_value(description, name, value, name, Agreement.FREE)
    description.has_live_values |= bool(found or writers)
    return list(map(tree.global_name, found))


def stored_versions(saved: Saved, key: str) -> dict[str, int]:
    """Give the `_version` that each module had, by the prefix of its names, where the checkpoint says."""
    decoded = [decode(data, saved.path) for data in headers(saved, key)]
    with parsing(saved.path):
        return {prefix: version for header in decoded for prefix, version in header.get("versions", {}).items()}


def has_extra(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def saves_itself(module: nn.Module) -> bool:
    kind = type(module)
    return (
        kind.state_dict is not nn.Module.state_dict
        or kind._save_to_state_dict is not nn.Module._save_to_state_dict
        or bool(module._state_dict_hooks)
    )


def holds_fsdp1(tree: Tree, prefix: str) -> bool:
    return any(unit.startswith(prefix) or prefix.startswith(unit) for unit in tree.fsdp1_prefixes)


def outermost(tree: Tree, prefixes: list[str]) -> Iterator[tuple[str, nn.Module]]:
    """Pick the outermost of some modules, among those whose state dict takes no collective."""
    if not prefixes:
        return
    outer = None
    wanted = set(prefixes)
    for prefix, module in tree.modules:
        if prefix in wanted and not (outer is not None and prefix.startswith(outer)) and not holds_fsdp1(tree, prefix):
            outer = prefix
            yield prefix, module


def additions(tree: Tree, prefix: str, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Pick what a module's state dict holds besides its tensors, whether or not it renames those."""
    named = ((prefix + without_wrappers(name), value) for name, value in state_dict.items())
    return {
        name: value
        for name, value in named
        if name not in tree.by_local_name and not name.endswith(EXTRA_STATE) and address(value) not in tree.addresses
    }


def address(value: Any) -> tuple[int, int] | None:
    """Give where a tensor's bytes are on this rank, if it has plain ones."""
    if not isinstance(value, Tensor) or isinstance(value, ShardedTensor):
        return None
    (local,), _ = locals_and_layouts([value])
    if local.is_quantized or is_wrapper(local):
        return None
    return (local.data_ptr(), local.nbytes)
