"""A whole state dict: what each key holds, and so how it is restored."""

import functools
from collections.abc import Callable, Collection, MutableMapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.format import Entry
from ckpt_service.state import data, gradients, per_rank, random_states
from ckpt_service.state.modules import tensors as module
from ckpt_service.state.optimizers import restore as optimizer_restore
from ckpt_service.state.optimizers.owners import Owners
from ckpt_service.state.per_rank import PerRank
from ckpt_service.state.restore_plan import RestorePlan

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


def plan_restore(
    plan: RestorePlan, state: State, only: Collection[str] | None
) -> tuple[Callable[[], None], Callable[[], None] | None]:
    """Fill in `plan`, or raise. Returns what to call before the first write, and what to call after the last."""
    check_keys(state)
    saved, owners = plan.saved, Owners(state, plan.locator)
    if unknown := [key for key in only or () if key not in state]:
        raise CheckpointError(f"only lists {abbreviate(unknown)}, but the state has {abbreviate(state)}")
    keys = sorted(state if only is None else only, key=lambda key: _ORDER.index(entry_of(state[key])))
    for key in saved.entries:
        if key not in state and only is None:
            plan.note("in the checkpoint, but not in the state", key)
    plan.module_storages = functools.cache(owners.module_storages)
    restored_modules = []
    for key in keys:
        value = state[key]
        entry, stored = entry_of(value), saved.entries.get(key)
        if entry is Entry.MODULE and stored is not entry:
            plan.weights_wanted += sum(1 for _ in value.parameters())
        if stored is None:
            plan.mismatch(f"missing from the checkpoint, which has {abbreviate(saved.offered)}", key)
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
            data.plan_stateful(plan, key, value, access)
        else:
            data.plan_data(plan, key, state)

    has_tensors = {name[0] for name in saved.tensors}
    plan.raise_problems(any(key in has_tensors or data.tensors_in(state[key]) for key in keys))

    def prepare() -> None:
        for tree in restored_modules:
            tree.reshard()
        # Those of the abandoned steps would be added to the next.
        bare = [(tensor, "grad") for key in keys for tensor in data.tensors_in(state[key]).values() if tensor.is_leaf]
        gradients.clear([*bare, *(slot for tree in restored_modules for slot in tree.gradient_slots())])

    return prepare, random_states.plan_restore(plan) if only is None else None
