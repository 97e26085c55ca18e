"""Saving and restoring a module's parameters and buffers."""

import functools
from collections.abc import Container

import torch

from ckpt_service.format import Name, Region, Role, format_name
from ckpt_service.state.codec import add_value
from ckpt_service.state.modules import hooks as module_hooks
from ckpt_service.state.modules.tree import ModuleTensor, Tree
from ckpt_service.state.pieces import Agreement, Changes, Description, Shard, bits_of
from ckpt_service.state.restore_plan import Read, RestorePlan

# Non-persistent buffers up to this size are stored, only so that a restore can tell if they are right.
MAX_TRANSIENT_BYTES = 64 << 10


def describe(description: Description, tree: Tree, trained: Container[int]) -> None:
    """Add a module's tensors. `trained` holds the ids of those that the listed optimizers step."""
    key = tree.key
    for member in tree.members:
        role, shard = member.role, member.shard
        if role is Role.TRANSIENT and not _is_small_and_whole(shard):
            continue
        changes = Changes.IN_STEP if id(member.owner) in trained and member.owner.requires_grad else Changes.UNKNOWN
        agreement = shard.agreement if role is Role.PARAMETER else Agreement.TRUSTED
        description.add(
            (key, member.names[0]), role, shard, agreement, Changes.IN_FORWARD if member.changes_in_forward else changes
        )
    # Each name of the state dict, in order, with the name that its tensor or value is stored under.
    names = {name: member.names[0] for name, member in tree.by_name.items() if member.role is not Role.TRANSIENT}
    names |= {name: name for name in module_hooks.describe(description, tree)}
    add_value(description, (key,), {"names": names}, (key,), Agreement.REQUIRED)


def stored_names(plan: RestorePlan, key: str) -> dict[str, str]:
    with plan.fields_of((key,), "names") as (names,):
        found = {str(name): str(stored) for name, stored in names.items()}
        if any(
            (key, name) not in plan.saved.tensors and (key, name) not in plan.saved.values for name in found.values()
        ):
            raise ValueError(f"{key} lists a name that is not stored")
    return found


def plan_restore(plan: RestorePlan, tree: Tree) -> None:
    key = tree.key
    left = stored_names(plan, key)
    taken: set[str] = set()
    for member in tree.members:
        if member.role is Role.TRANSIENT:
            _compare_transient(plan, member)
            continue
        held = [name for name in member.names if (key, left.get(name)) in plan.saved.tensors]
        sources = list(dict.fromkeys(left.pop(name) for name in held))
        label = format_name((key, member.names[0]))
        plan.weights_wanted += 1
        if not sources:
            plan.mismatch("missing from the checkpoint", label)
        elif plan.fill((key, sources[0]), _shard_to_fill(plan, member, (key, sources[0]))):
            plan.weights_found += 1
            if len(sources) > 1:
                _compare_tied(plan, member, sources)
            if sources[0] in taken:
                plan.note("saved as a tied tensor, and restored as a separate copy", label)
            for name in member.names:
                if name not in held:
                    plan.note("not in the checkpoint, and restored through its tie", format_name((key, name)))
            taken.add(sources[0])
    module_hooks.plan_restore(plan, tree, left)
    for name in left:
        plan.mismatch("in the checkpoint, but not in the model", format_name((key, name)))


def _shard_to_fill(plan: RestorePlan, member: ModuleTensor, name: Name) -> Shard:
    """Give the memory to read into. An empty buffer takes the saved shape, as a quantization observer's does."""
    shard, shape = member.shard, plan.saved.tensors[name].shape
    if member.role is not Role.BUFFER or shard.replicas is not None or shard.tensor.numel() or shape == shard.shape:
        return shard
    grown = shard.tensor.new_empty(shape)
    plan.note("empty buffers that took the saved shape", format_name(name))
    plan.finishers.append(functools.partial(member.owner.set_, grown))
    return Shard(shape, Region.whole(shape), grown)


def _compare_tied(plan: RestorePlan, member: ModuleTensor, sources: list[str]) -> None:
    """Check that the copies are equal, where a format has stored a tied tensor under each of its names."""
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


def _compare_transient(plan: RestorePlan, member: ModuleTensor) -> None:
    name: Name = (member.key, member.names[0])
    live, stored = member.shard, plan.saved.tensors.get(name)
    if stored is None or stored.shape != live.shape or not _is_small_and_whole(live):
        plan.note("non-persistent buffers left as they are, so initialise them after to_empty()", format_name(name))
        return
    was = torch.empty(stored.shape, dtype=plan.dtype(name), device="cpu")
    plan.probes.append(Read(name, Shard(stored.shape, Region.whole(stored.shape), was)))

    def compare() -> None:
        # Mixed precision casts buffers at the first forward pass.
        if not torch.equal(bits_of(live.tensor.cpu().to(was.dtype)), bits_of(was)):
            plan.note(
                "non-persistent buffers left as they are, though they differ from those at the save; "
                "initialise them after to_empty()",
                format_name(name),
            )

    plan.checks.append(compare)


def _is_small_and_whole(shard: Shard) -> bool:
    return shard.replicas is None and shard.tensor.nbytes <= MAX_TRANSIENT_BYTES
