"""A whole state dict: what each key holds, and so how it is described and restored."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckpt_service.errors import CheckpointError, some
from ckpt_service.format.layout import Entry
from ckpt_service.state import data, module, optimizer_restore, optimizer_save, per_rank, random_states
from ckpt_service.state.dtensor import Locator
from ckpt_service.state.owners import Owners
from ckpt_service.state.per_rank import PerRank
from ckpt_service.state.pieces import Description
from ckpt_service.state.plan import Plan

State = MutableMapping[str, Any]

# A scheduler may read its optimizer's groups as it loads, and an optimizer nothing but its module.
_ORDER = [Entry.MODULE, Entry.OPTIMIZER, Entry.DATA, Entry.STATEFUL, Entry.PER_RANK]


def check_keys(state: object) -> None:
    if not isinstance(state, MutableMapping):
        raise CheckpointError(f"the state must be a dict such as {{'model': model}}, not a {type(state).__name__}")
    if not state:
        raise CheckpointError("the state is empty: list at least a model, as in {'model': model}")
    for key in state:
        if not isinstance(key, str) or not key:
            raise CheckpointError(f"state keys must be strings that are not empty, and {key!r} is not")


def entry_of(value: Any) -> Entry:
    if isinstance(value, PerRank):
        return Entry.PER_RANK
    if isinstance(value, nn.Module):
        return Entry.MODULE
    if isinstance(value, Optimizer):
        return Entry.OPTIMIZER
    return Entry.STATEFUL if data.accessors(value) else Entry.DATA


def describe(state: Mapping[str, Any], world_size: int) -> Description:
    """List this rank's pieces and capture its values. Makes no collective and changes nothing."""
    check_keys(state)
    description, locator = Description(world_size), Locator()
    owners = Owners(state, locator)
    optimizers = [value for value in state.values() if isinstance(value, Optimizer)]
    trained = {id(tensor) for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]}
    random_states.describe(description)
    for key, value in state.items():
        entry = description.entries[key] = entry_of(value)
        if entry is Entry.MODULE:
            module.describe(description, owners.tree(key), trained)
        elif entry is Entry.OPTIMIZER:
            optimizer_save.describe(description, key, value, owners, locator)
    # A state_dict method may draw: a StatefulDataLoader starts its iterator there.
    others = [key for key, entry in description.entries.items() if entry not in (Entry.MODULE, Entry.OPTIMIZER)]
    with random_states.preserved() if others else nullcontext():
        for key in others:
            value = state[key]
            if isinstance(value, PerRank):
                per_rank.describe(description, key, value)
            else:
                access = data.accessors(value)
                data.describe(description, key, access.get() if access else value, locator)
    return description


def estimate(state: Mapping[str, Any], world_size: int, share_replicas: bool) -> tuple[int, torch.device | None]:
    """Roughly how many bytes this rank will write, and the GPU that they will come from."""
    heavy = {key: value for key, value in state.items() if isinstance(value, nn.Module | Optimizer | torch.Tensor)}
    shards = [piece.shard for piece in describe(heavy, 1).pieces] if heavy else []
    nbytes = sum(shard.tensor.nbytes // ((shard.replicas or world_size) if share_replicas else 1) for shard in shards)
    return nbytes, next((shard.tensor.device for shard in shards if shard.tensor.is_cuda), None)


def write_marks(state: Mapping[str, Any]) -> list[int]:
    """Numbers that change when a module of the state is replaced, or written to other than through `.data`."""
    marks: list[int] = []
    modules = [value for value in state.values() if isinstance(value, nn.Module)]
    while modules:
        owner = modules.pop()
        modules += [child for child in owner._modules.values() if child is not None]
        for tensor in (*owner._parameters.values(), *owner._buffers.values()):
            if tensor is not None and not tensor.is_inference():
                marks += id(tensor), tensor._version
    return marks


def plan_restore(
    plan: Plan, state: State, only: Collection[str] | None
) -> tuple[Callable[[], None], Callable[[], None] | None]:
    """Fill in `plan`. Returns what to call before the first write, and what to call after the last."""
    check_keys(state)
    saved, owners = plan.saved, Owners(state, plan.locator)
    if unknown := [key for key in only or () if key not in state]:
        raise CheckpointError(f"only lists {some(unknown)}, but the state has {some(state)}")
    keys = sorted(state if only is None else only, key=lambda key: _ORDER.index(entry_of(state[key])))
    for key in saved.entries:
        if key not in state and only is None:
            plan.note("in the checkpoint, but not in the state", key)
    modules = [key for key, value in state.items() if isinstance(value, nn.Module)]
    restored_modules = []
    for key in keys:
        value = state[key]
        entry, stored = entry_of(value), saved.entries.get(key)
        if stored is None:
            plan.mismatch(f"missing from the checkpoint, which has {some(saved.entries)}", key)
        elif stored is not entry and {stored, entry} != {Entry.DATA, Entry.STATEFUL}:
            plan.mismatch("of another kind", f"{key} (saved as {stored}, here {entry})")
        elif entry is Entry.MODULE:
            module.plan_restore(plan, owners.tree(key))
            restored_modules.append(owners.tree(key))
        elif entry is Entry.OPTIMIZER:
            optimizer_restore.plan_restore(plan, key, value, owners)
        elif entry is Entry.PER_RANK:
            per_rank.plan_restore(plan, key, value)
        elif access := data.accessors(value):
            data.plan_stateful(plan, key, access)
        else:
            members = (
                [member for name in modules for member in owners.tree(name).members] if data.tensors_in(value) else []
            )
            data.plan_data(plan, key, state, {member.shard.tensor.untyped_storage().data_ptr() for member in members})

    def reshard() -> None:
        for tree in restored_modules:
            tree.reshard()

    return reshard, random_states.plan_restore(plan) if only is None else None
