"""What a module's own code adds to saving and loading: extra state, its own state dict, and load hooks."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from ckpt_service.format import format_name
from ckpt_service.state.codec import add_value
from ckpt_service.state.modules.tree import Tree
from ckpt_service.state.pieces import Agreement, Description
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.state.sharding.dtensor import locals_and_layouts

EXTRA_STATE = "_extra_state"


def describe(description: Description, tree: Tree) -> list[str]:
    """Add the modules' extra state and their own entries as values, and return the names of those."""
    extras = {prefix + EXTRA_STATE: module.get_extra_state() for prefix, module in _with_extra_state(tree)}
    writers = list(_with_own_state_dict(tree))
    for prefix, module in writers:
        extras.update(_additions(tree, prefix, module))
    for name, value in extras.items():
        add_value(description, (tree.key, name), value, (tree.key, name), Agreement.TRUSTED)
    description.has_live_values |= bool(extras or writers)
    return list(extras)


def plan_restore(plan: RestorePlan, tree: Tree, left: dict[str, str]) -> None:
    """RestorePlan what modules keep outside their tensors, and take those names out of `left`."""
    key = tree.key

    def take(name: str) -> Any:
        return plan.value((key, left.pop(name)))

    for prefix, module in _with_extra_state(tree):
        if (key, left.get(prefix + EXTRA_STATE)) in plan.saved.values:
            plan.finishers.append(functools.partial(module.set_extra_state, take(prefix + EXTRA_STATE)))
        else:
            plan.mismatch("missing from the checkpoint", format_name((key, prefix + EXTRA_STATE)))
    loaded: list[str] = []  # the modules that get a call of their own load_state_dict
    for prefix, module in _with_own_state_dict(tree):
        names = [name for name in left if name.startswith(prefix) and (key, left[name]) in plan.saved.values]
        for name in _additions(tree, prefix, module).keys() - names:
            plan.mismatch("missing from the checkpoint", format_name((key, name)))
        if names:
            added = {name.removeprefix(prefix): take(name) for name in names}
            plan.finishers.append(functools.partial(_load_additions, module, added))
            loaded.append(prefix)
    for prefix, module in reversed(tree.modules):
        if not prefix.startswith(tuple(loaded)):
            _plan_load_hooks(plan, tree, prefix, module)
        if _has_own_state_dict(module) and _holds_fsdp1(tree, prefix):
            plan.note(
                "only parameters, buffers and extra state were restored, since its own state_dict would gather FSDP1",
                format_name((key, prefix.rstrip("."))),
            )


def _plan_load_hooks(plan: RestorePlan, tree: Tree, prefix: str, module: nn.Module) -> None:
    """Plan the hooks that follow a load. The others want a state dict, which a restore in place never has."""

    def is_users(function: Any) -> bool:
        return not (getattr(function, "__module__", None) or "").startswith("torch.")

    after = list(filter(is_users, module._load_state_dict_post_hooks.values()))
    others = [type(module)._load_from_state_dict, type(module).load_state_dict]
    others += [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    if _holds_fsdp1(tree, prefix):
        after, others = [], others + after
    plan.finishers += [functools.partial(hook, module, _IncompatibleKeys([], [])) for hook in after]
    if any(map(is_users, others)):
        plan.note(
            "restored in place, without running their own code for loading", format_name((tree.key, prefix.rstrip(".")))
        )


def _load_additions(module: nn.Module, added: dict[str, Any]) -> None:
    module.load_state_dict({**module.state_dict(), **added})


def _with_extra_state(tree: Tree) -> Iterator[tuple[str, nn.Module]]:
    return (item for item in tree.modules if type(item[1]).get_extra_state is not nn.Module.get_extra_state)


def _has_own_state_dict(module: nn.Module) -> bool:
    kind = type(module)
    return (
        kind.state_dict is not nn.Module.state_dict
        or kind._save_to_state_dict is not nn.Module._save_to_state_dict
        or bool(module._state_dict_hooks)
    )


def _holds_fsdp1(tree: Tree, prefix: str) -> bool:
    return any(unit.startswith(prefix) or prefix.startswith(unit) for unit in tree.fsdp1_prefixes)


def _with_own_state_dict(tree: Tree) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that write their own state dict, where calling it makes no collective."""
    outer = None
    for prefix, module in tree.modules:
        inside = outer is not None and prefix.startswith(outer)
        if not inside and _has_own_state_dict(module) and not _holds_fsdp1(tree, prefix):
            outer = prefix
            yield prefix, module


def _additions(tree: Tree, prefix: str, module: nn.Module) -> dict[str, Any]:
    """What the module's own state dict holds besides its tensors, whether or not it renames those."""
    known = {_address(member.shard.tensor) for member in tree.members}
    return {
        prefix + name: value
        for name, value in module.state_dict().items()
        if prefix + name not in tree.by_name
        and not name.endswith(EXTRA_STATE)
        and not (isinstance(value, Tensor) and not value.is_quantized and _address(value) in known)
    }


def _address(tensor: Tensor) -> tuple[int, int]:
    (local,), _ = locals_and_layouts([tensor])
    return local.data_ptr(), local.nbytes
