"""Saving and restoring a module's parameters and buffers."""

import functools
from collections import Counter
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ckpt_service.format import Name, Region, Role, Saved, format_name, values
from ckpt_service.format.envelope import parsing
from ckpt_service.format.values import refusal
from ckpt_service.state import resizing
from ckpt_service.state.modules import own_code, transient
from ckpt_service.state.modules.loading import NOT_IN_MODEL, Loading
from ckpt_service.state.modules.tree import ModuleTensor, Tree, without_wrappers
from ckpt_service.state.parts import Component
from ckpt_service.state.pieces import Agreement, Changes, Description, Finite, Shard, bits_of
from ckpt_service.state.restore_plan import Read, RestorePlan
from ckpt_service.state.sharding.dtensor import Locator, is_wrapper
from ckpt_service.state.union import headers, in_model_order, scope_of
from ckpt_service.state.values import codec
from ckpt_service.state.values.codec import add_value
from ckpt_service.state.values.lifted import UNFIT, add_lifted, plan_lifted


def describe(description: Description, trees: list[Tree], trained: Container[int], locator: Locator) -> None:
    """Add the tensors of a module's parts. `trained` holds the ids of those that the listed optimizers step."""
    key = trees[0].key
    names = dict[str, str]()
    sequences = []
    counts = Counter(member.names[0] for tree in trees for member in tree.members if member.role is not Role.TRANSIENT)
    compared: set[str] = set()
    for tree in trees:
        for member in tree.members:
            name = member.names[0]
            role = member.role
            shard = member.shard
            if role is Role.TRANSIENT:
                if name not in compared and name not in counts:
                    transient.describe(description, member)
                compared.add(name)
                continue
            if member.changes_in_forward:
                changes = Changes.IN_FORWARD
            elif id(member.owner) in trained and member.owner.requires_grad:
                changes = Changes.IN_STEP
            else:
                changes = Changes.UNKNOWN
            if counts[name] > 1:  # several parts have it, as when each stage has the same table
                agreement = Agreement.REQUIRED
                description.has_repeats = True
            elif role is Role.PARAMETER:
                agreement = shard.agreement
            else:
                agreement = Agreement.FREE
            if member.is_opaque:
                add_lifted(description, (key, name), member.owner, locator, role, agreement, changes)
                description.has_live_values = True
            else:
                description.add((key, name), role, shard, agreement, changes, _finite(member, trained))
        # Each name of the state dict, in order, with the name that its tensor or value is stored under.
        own = {name: member.names[0] for name, member in tree.by_name.items() if member.role is not Role.TRANSIENT}
        pieces_before = len(description.pieces)
        added = own_code.describe(description, tree, locator)
        if len(trees) > 1:
            for piece in description.pieces[pieces_before:]:
                if piece.name[1] in names:
                    raise refusal(piece.name, "several parts add it to their state dicts")
        own |= {name: name for name in added}
        names = own | names
        sequences.append(own)
    versions = {prefix: module._version for tree in trees if not tree.is_renamed for prefix, module in tree.modules}
    header = {"names": {name: names[name] for name in in_model_order(sequences)}, "versions": versions}
    add_value(description, (key,), header, (key,), Agreement.REQUIRED, scope=scope_of(header))


def _finite(member: ModuleTensor, trained: Container[int]) -> Finite:
    """With no optimizer in the state, each parameter that takes a gradient is taken to be trained."""
    if member.owner.requires_grad and (id(member.owner) in trained or not trained):
        return Finite.ALWAYS
    if member.is_observed:
        return Finite.NEVER
    return Finite.IF_IT_WAS


def stored_tensors(saved: Saved, key: str) -> dict[str, Name]:
    """Give, for each tensor in a module's state dict, the name that it is stored under."""
    return {name: (key, to) for name, to in stored_names(saved, key).items() if (key, to) in saved.tensors}


def stored_names(saved: Saved, key: str) -> dict[str, str]:
    """Give the names that any rank had under `key`, each with the one that it is stored under."""
    decoded = [codec.decode(data, saved.path) for data in headers(saved, key)]
    with parsing(saved.path):
        listed = [{str(name): str(stored) for name, stored in header["names"].items()} for header in decoded]
        found = {name: stored for names in reversed(listed) for name, stored in names.items()}
        if any((key, name) not in saved.tensors and (key, name) not in saved.values for name in found.values()):
            raise ValueError(f"{key} lists a name that is not stored")
        return {name: found[name] for name in in_model_order(listed)}


def materialize(plan: RestorePlan, key: str, components: list[Component]) -> None:
    """Give the tensors of lazy modules their saved shapes, so that they and their optimizer can be planned."""
    lazy: list[tuple[str, Any]] = [
        (component.global_name(without_wrappers(name)), tensor)
        for component in components
        for name, tensor in (*component.value.named_parameters(), *component.value.named_buffers())
        if is_lazy(tensor)
    ]
    if not lazy:
        return
    stored = stored_names(plan.saved, key)
    for name, tensor in lazy:
        if info := plan.saved.tensors.get((key, stored.get(name, ""))):
            plan.undo += [
                functools.partial(setattr, tensor, *old) for old in (("data", tensor.data), ("__class__", type(tensor)))
            ]
            tensor.materialize(info.shape)


def plan_restore(plan: RestorePlan, trees: list[Tree]) -> None:
    key = trees[0].key
    stored = stored_names(plan.saved, key)
    taken = set[str]()
    live = {name for tree in trees for name in tree.by_name}
    plan.aliases |= {(key, name): stored[name] for name in live & stored.keys() if stored[name] not in live}
    for tree, loading in [(tree, Loading(plan, tree, stored, taken, live)) for tree in trees]:
        used: set[str] = set()
        for member in tree.members:
            if member.role is Role.TRANSIENT:
                transient.plan_restore(plan, member)
            elif (key, member.names[0]) in plan.saved.excused:
                continue
            elif key not in plan.saved.adapters or any(name in stored for name in member.names):
                plan.weights_wanted += 1
                if _plan_member(plan, member, loading, stored, taken, used):
                    plan.weights_found += 1
        loading.finish()
    left = (format_name((key, name)) for name in stored if name not in taken)
    plan.leave(key, NOT_IN_MODEL, left)


def _plan_member(
    plan: RestorePlan, member: ModuleTensor, loading: Loading, stored: dict[str, str], taken: set[str], used: set[str]
) -> bool:
    """Plan one parameter or buffer. `taken` gets its names, and `used` the stored tensor that it is filled from."""
    key = member.key
    if member.is_opaque:
        kind = plan.saved.values
    else:
        kind = plan.saved.tensors
    held = [name for name in member.names if (key, stored.get(name)) in kind]
    sources = list(dict.fromkeys(stored[name] for name in held))
    label = format_name((key, member.names[0]))
    taken.update(held)
    if sources and member.is_opaque:
        return _plan_opaque(plan, member, (key, sources[0]))
    source = None
    shard = member.shard
    if sources:
        source = sources[0]
        shard = _shard_to_fill(plan, member, (key, source))
    if shard is member.shard and loading.defers(member, source):
        return True
    if not sources:
        plan.mismatch("missing from the checkpoint", label)
        return False
    if not plan.fill((key, sources[0]), shard):
        return False
    if member.working:
        plan.read((key, sources[0]), member.working)
    if len(sources) > 1:
        _compare_tied(plan, member, sources)
    if sources[0] in used:
        plan.note("saved as a tied tensor, and restored as a separate copy", label)
    for name in member.names:
        if name not in held:
            plan.note("not in the checkpoint, and restored through its tie", format_name((key, name)))
    used.add(sources[0])
    return True


def _plan_opaque(plan: RestorePlan, member: ModuleTensor, name: Name) -> bool:
    """Fill the inner tensors of a subclass in place. All else about it must be as it was."""

    def outline(tensor: Tensor) -> bytes:
        def extension(item: Any, path: values.Path) -> Any:
            is_inner = isinstance(item, Tensor) and not is_wrapper(item)
            if is_inner:
                return ["memory", item.data_ptr()]
            return codec.torch_object(item, path)

        return values.encode(tensor, name, extension)

    reads_before = len(plan.reads)
    built = plan_lifted(plan, name, lambda: member.owner, lambda _: True)
    if built is not UNFIT and outline(built) == outline(member.owner):
        return True
    del plan.reads[reads_before:]
    plan.mismatch(f"saved in another form than the {type(member.owner).__name__} here has", format_name(name))
    return False


def _shard_to_fill(plan: RestorePlan, member: ModuleTensor, name: Name) -> Shard:
    """Give the memory to read into. An empty buffer takes the saved shape, as a quantization observer's does."""
    shard = member.shard
    shape = plan.saved.tensors[name].shape
    if member.role is not Role.BUFFER or shard.replicas is not None or shard.tensor.numel() or shape == shard.shape:
        return shard
    grown = shard.tensor.new_empty(shape)
    plan.note("empty buffers that took the saved shape", format_name(name))
    plan.load_code.append((format_name(name), functools.partial(member.owner.set_, grown)))
    return Shard(shape, Region.whole(shape), grown)


def _compare_tied(plan: RestorePlan, member: ModuleTensor, sources: list[str]) -> None:
    """Check that the copies are equal, where a format has stored a tied tensor under each of its names."""
    shard = member.shard
    label = f"{member.key}.{' = '.join(sources)}"
    names = [(member.key, source) for source in sources]
    if len({plan.saved.tensors[name][:3] for name in names}) > 1:
        plan.refuse("tied here, but saved as different tensors", label)
        return
    copies = [torch.zeros(shard.tensor.shape, dtype=plan.dtype(name), device="cpu") for name in names]
    for name, copy in zip(names, copies, strict=True):
        parts = resizing.overlap(shard._replace(tensor=copy), plan.saved.tensors[name].shape)
        plan.probes += [Read(name, part) for part in parts]

    def compare() -> None:
        if all(torch.equal(bits_of(copy), bits_of(copies[0])) for copy in copies[1:]):
            plan.note("tied here, and saved as equal copies", label)
        else:
            plan.refuse("tied here, but saved as different tensors", label)

    plan.checks.append(compare)
