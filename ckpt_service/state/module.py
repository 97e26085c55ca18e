"""Saving and restoring a module: parameters, buffers, and whatever else its state dict would hold."""

import functools
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ckpt_service.format.layout import Name, Role, spell
from ckpt_service.format.regions import Region
from ckpt_service.state.codec import add_value
from ckpt_service.state.pieces import Agreement, Description, Shard, bits_of
from ckpt_service.state.plan import Plan, Read
from ckpt_service.state.tree import Member, Tree

EXTRA_STATE = "_extra_state"
# Non-persistent buffers up to this size are stored, only so that a restore can tell if they are right.
MAX_TRANSIENT_BYTES = 64 << 10


def describe(description: Description, tree: Tree, trained: Container[int]) -> None:
    """`trained` holds the ids of the tensors that the listed optimizers step."""
    key = tree.key
    for member in tree.members:
        role, shard = member.role, member.shard
        if role is Role.TRANSIENT and not _is_small_and_whole(shard):
            continue
        unsynced = role is Role.PARAMETER and shard.replicas is None
        late = id(member.owner) in trained and member.owner.requires_grad and not member.changes_in_forward
        agreement = Agreement.EXPECTED if unsynced else Agreement.TRUSTED
        description.add((key, member.names[0]), role, shard, agreement, member.owner if late else None)
    # Each name of the state dict, in order, with the name that its tensor or value is stored under.
    names = {name: member.names[0] for name, member in tree.by_name.items() if member.role is not Role.TRANSIENT}
    extras = {prefix + EXTRA_STATE: module.get_extra_state() for prefix, module in _with_extra_state(tree)}
    for prefix, module in _with_own_state_dict(tree):
        extras.update(_additions(tree, prefix, module))
        description.has_live_values = True
    for name, value in extras.items():
        add_value(description, (key, name), value, (key, name), Agreement.TRUSTED)
        names[name] = name
        description.has_live_values = True
    add_value(description, (key,), {"names": names}, (key,), Agreement.REQUIRED)


def stored_names(plan: Plan, key: str) -> dict[str, str]:
    with plan.fields_of((key,), "names") as (names,):
        found = {str(name): str(stored) for name, stored in names.items()}
        if any(
            (key, name) not in plan.saved.tensors and (key, name) not in plan.saved.values for name in found.values()
        ):
            raise ValueError(f"{key} lists a name that is not stored")
    return found


def plan_restore(plan: Plan, tree: Tree) -> None:
    key = tree.key
    left = stored_names(plan, key)
    taken: set[str] = set()
    for member in tree.members:
        if member.role is Role.TRANSIENT:
            _compare_transient(plan, member)
            continue
        held = [name for name in member.names if (key, left.get(name)) in plan.saved.tensors]
        sources = list(dict.fromkeys(left.pop(name) for name in held))
        label = spell((key, member.names[0]))
        if not sources:
            plan.mismatch("missing from the checkpoint", label)
        elif plan.fill((key, sources[0]), member.shard):
            if len(sources) > 1:
                _compare_tied(plan, member, sources)
            if sources[0] in taken:
                plan.note("saved as a tied tensor, and restored as a separate copy", label)
            if len(held) < len(member.names):
                plan.note(
                    "not in the checkpoint, and restored through its tie",
                    spell((key, *set(member.names) - set(held))),
                )
            taken.add(sources[0])
    _plan_extras(plan, tree, left)
    for name in left:
        plan.mismatch("in the checkpoint, but not in the model", spell((key, name)))


def _plan_extras(plan: Plan, tree: Tree, left: dict[str, str]) -> None:
    """Plan what modules keep outside their tensors, and take those names out of `left`."""
    key = tree.key

    def take(name: str) -> Any:
        return plan.value((key, left.pop(name)))

    for prefix, module in _with_extra_state(tree):
        if (key, left.get(prefix + EXTRA_STATE)) in plan.saved.values:
            plan.finishers.append(functools.partial(module.set_extra_state, take(prefix + EXTRA_STATE)))
        else:
            plan.mismatch("missing from the checkpoint", spell((key, prefix + EXTRA_STATE)))
    for prefix, module in _with_own_state_dict(tree):
        names = [name for name in left if name.startswith(prefix) and (key, left[name]) in plan.saved.values]
        for name in _additions(tree, prefix, module).keys() - names:
            plan.mismatch("missing from the checkpoint", spell((key, name)))
        if names:
            added = {name.removeprefix(prefix): take(name) for name in names}
            plan.finishers.append(functools.partial(_load_additions, module, added))
    for prefix, module in tree.modules:
        if _has_own_state_dict(module) and _holds_fsdp1(tree, prefix):
            plan.note(
                "only parameters, buffers and extra state were restored, since its own state_dict would gather FSDP1",
                spell((key, prefix.rstrip("."))),
            )


def _load_additions(module: nn.Module, added: dict[str, Any]) -> None:
    module.load_state_dict({**module.state_dict(), **added})


def _compare_tied(plan: Plan, member: Member, sources: list[str]) -> None:
    """Some formats store a tied tensor under each of its names. The copies must be equal."""
    shard, label = member.shard, f"{member.key}.{' = '.join(sources)}"
    names = [(member.key, source) for source in sources]
    if len({plan.saved.tensors[name][:3] for name in names}) > 1:
        plan.refuse("tied here, but saved as different tensors", label)
        return
    copies = [torch.empty(shard.tensor.shape, dtype=plan.dtype(name), device="cpu") for name in names]
    plan.probes += [Read(name, shard._replace(tensor=copy)) for name, copy in zip(names, copies, strict=True)]

    def compare() -> None:
        if all(torch.equal(bits_of(copy), bits_of(copies[0])) for copy in copies[1:]):
            plan.note("tied here, and saved as equal copies", label)
        else:
            plan.refuse("tied here, but saved as different tensors", label)

    plan.checks.append(compare)


def _compare_transient(plan: Plan, member: Member) -> None:
    name: Name = (member.key, member.names[0])
    live, stored = member.shard, plan.saved.tensors.get(name)
    if stored is None or stored.shape != live.shape or not _is_small_and_whole(live):
        plan.note("non-persistent buffers left as they are, so initialise them after to_empty()", spell(name))
        return
    was = torch.empty(stored.shape, dtype=plan.dtype(name), device="cpu")
    plan.probes.append(Read(name, Shard(stored.shape, Region.whole(stored.shape), was)))

    def compare() -> None:
        # Mixed precision casts buffers at the first forward pass.
        if not torch.equal(bits_of(live.tensor.cpu().to(was.dtype)), bits_of(was)):
            plan.note(
                "non-persistent buffers left as they are, though they differ from those at the save; "
                "initialise them after to_empty()",
                spell(name),
            )

    plan.checks.append(compare)


def _is_small_and_whole(shard: Shard) -> bool:
    return shard.replicas is None and shard.tensor.nbytes <= MAX_TRANSIENT_BYTES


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
    entries = module.state_dict(keep_vars=True)
    known = {id(member.owner) for member in tree.members}
    return {
        prefix + name: value
        for name, value in entries.items()
        if prefix + name not in tree.by_name
        and not name.endswith(EXTRA_STATE)
        and not (isinstance(value, Tensor) and id(value) in known)
    }
