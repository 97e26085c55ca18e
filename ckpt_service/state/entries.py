"""A whole state dict: what each key holds, and so how it is restored."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.format import Entry, Saved
from ckpt_service.format.envelope import pack
from ckpt_service.format.saved import is_under
from ckpt_service.state import data, gradients, per_rank, random_states
from ckpt_service.state.containers import Members, State as State, check_keys as check_keys
from ckpt_service.state.deepspeed import transient
from ckpt_service.state.deepspeed.counters import Counters
from ckpt_service.state.deepspeed.kinds import is_engine
from ckpt_service.state.modules import tensors as module
from ckpt_service.state.optimizers import restore as optimizer_restore
from ckpt_service.state.optimizers.hyperparameters import is_schedule
from ckpt_service.state.optimizers.owners import Owners
from ckpt_service.state.optimizers.views import inner_optimizers
from ckpt_service.state.parts import components_of, is_module, optimizers_of
from ckpt_service.state.per_rank import PerRank
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.state.sharding.dtensor import ShardedTensor
from ckpt_service.state.values.lifted import tensors_in

# A scheduler may read its optimizer's groups as it loads, and an optimizer nothing but its module.
_ORDER = [Entry.MODULE, Entry.OPTIMIZER, Entry.DATA, Entry.STATEFUL, Entry.PER_RANK]


def entry_of(value: Any) -> Entry:
    if isinstance(value, PerRank):
        return Entry.PER_RANK
    if is_module(value):
        return Entry.MODULE
    if optimizers_of(value):
        return Entry.OPTIMIZER
    if data.accessors(value):
        return Entry.STATEFUL
    return Entry.DATA


def plan_restore(
    plan: RestorePlan, state: State, only: Collection[str] | None
) -> tuple[Callable[[], None], Callable[[], None] | None]:
    """Fill in `plan`, or raise. Returns what to call before the first write, and what to call after the last."""
    members = Members(state)
    members.make_room(plan.saved)
    saved = plan.saved
    owners = Owners(members, plan.locator)
    keys = [key for key in members.listed(only) if not is_under(key, plan.skipped)]
    keys.sort(key=lambda key: _ORDER.index(entry_of(members[key])))
    plan.live_tensors = functools.cache(lambda: [member.owner for member in owners.members()])
    plan.module_storages = functools.cache(
        lambda: {member.shard.tensor.untyped_storage().data_ptr() for member in owners.members()}
    )
    for key in keys:
        if is_module(members[key]) and saved.entries.get(key) is Entry.MODULE:
            module.materialize(plan, key, components_of(members[key]))
    trees = []
    taken = {*members, *(key for key in saved.entries if is_under(key, plan.skipped))}
    schedules = set()
    if plan.hyperparameters == "live":
        schedules = _schedules(members, saved)
        taken |= schedules
    for key in keys:
        value = members[key]
        finishers_before = len(plan.finishers)
        entry = entry_of(value)
        stored = saved.entries.get(key)
        if entry is Entry.MODULE and stored is not entry:
            plan.weights_wanted += sum(1 for component in components_of(value) for _ in component.value.parameters())
        if (plan.hyperparameters == "live" or plan.resized) and _hides_an_optimizer(saved, key, entry):
            plan.mismatch("an optimizer inside another value, which can only be restored as it was saved", key)
        elif key in schedules:
            plan.note("not restored, so that the schedule is the one here", key)
        elif stored is None and isinstance(value, Counters):
            plan.note(
                "not in the checkpoint, so the engine counts on from its step, with the loss scale that it has", key
            )
            plan.finishers.append(functools.partial(value.start_at, saved.step))
        elif stored is None:
            plan.mismatch(f"missing from the checkpoint, which has {abbreviate(saved.offered)}", key)
        elif entry is Entry.OPTIMIZER and stored in (entry, Entry.STATEFUL):
            taken.update(_plan_optimizers(plan, key, optimizers_of(value), owners))
        elif stored is not entry and {stored, entry} != {Entry.DATA, Entry.STATEFUL}:
            plan.mismatch("of another kind", f"{key} (saved as {stored}, here {entry})")
        elif entry is Entry.MODULE:
            module.plan_restore(plan, owners.trees(key))
            trees += owners.trees(key)
            plan.module_reads = len(plan.reads)
        elif entry is Entry.PER_RANK:
            taken.update(per_rank.plan_restore(plan, key, value))
        elif access := data.accessors(value):
            data.plan_stateful(plan, key, value, access)
        else:
            data.plan_data(plan, key, value, members.assign)
        own = plan.finishers[finishers_before:]
        plan.finishers[finishers_before:] = [functools.partial(run_load_code, key, finish) for finish in own]
    _leave_keys(plan, members, [key for key in saved.entries if key not in taken], only)

    has_tensors = {name[0] for name in saved.tensors}
    plan.raise_problems(any(key in has_tensors or tensors_in(members[key]) for key in keys))

    engines = {key: value for key, value in members.items() if is_engine(value)}
    plan.finishers += [functools.partial(transient.relink, engine) for engine in engines.values()]

    def prepare() -> None:
        for key in keys:
            if key in engines:
                transient.release(engines[key])
        for tree in trees:
            tree.reshard()
        # Those of the abandoned steps would be added to the next.
        bare = [(tensor, "grad") for key in keys for tensor in tensors_in(members[key]).values() if _is_leaf(tensor)]
        gradients.clear([*bare, *(slot for tree in trees for slot in tree.gradient_slots())])

    if only is not None:
        return prepare, None
    return prepare, random_states.plan_restore(plan)


def run_load_code(label: str, function: Callable[[], Any]) -> None:
    """Call what may be the user's code, so that its error says what was being loaded."""
    try:
        function()
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{type(error).__name__}: {error} (raised while loading {label})") from error


def _schedules(members: Members, saved: Saved) -> set[str]:
    """Find the keys of the live schedulers, and the saved members of a list or a dict that holds nothing else."""
    found = set()
    for key, value in members.items():
        if isinstance(value, PerRank):
            value = value.value
        if is_schedule(value):
            found.add(key)
    lists = {key.partition("[")[0] for key in found} - {key.partition("[")[0] for key in members if key not in found}
    return found | {key for key in saved.entries if is_under(key, lists)}


def _hides_an_optimizer(saved: Saved, key: str, live: Entry) -> bool:
    """Whether a key was saved as one value that has an optimizer's state dict, whose parts are then out of reach."""
    stored = saved.entries.get(key)
    if stored in (None, Entry.MODULE, Entry.OPTIMIZER):
        return False
    return live is Entry.OPTIMIZER or pack("param_groups") in saved.value((key,))


def _plan_optimizers(plan: RestorePlan, key: str, optimizers: list[Optimizer], owners: Owners) -> list[str]:
    """Plan the optimizers under a key, and then those inside them that were saved apart. Returns the keys."""
    if plan.saved.entries[key] is Entry.OPTIMIZER:
        optimizer_restore.plan_restore(plan, key, optimizers, owners)
    elif len(optimizers) == 1 and (access := data.accessors(optimizers[0])):
        data.plan_stateful(plan, key, optimizers[0], access)
    else:
        plan.mismatch("saved as one state dict that does not name its parameters, and here in several parts", key)
    inner: dict[str, list[Optimizer]] = {}
    for optimizer in optimizers:
        for name, item in inner_optimizers(optimizer).items():
            inner.setdefault(f"{key}.{name}", []).append(item)
    found = [key]
    for name, items in inner.items():
        if plan.saved.entries.get(name) in (Entry.OPTIMIZER, Entry.STATEFUL):
            found += _plan_optimizers(plan, name, items, owners)
    return found


def _leave_keys(plan: RestorePlan, members: Members, left: list[str], only: Collection[str] | None) -> None:
    """A key that the state lacks is worth a note, but a container that has lost a live member is a mismatch."""
    what = "in the checkpoint, but not in the state"
    entries = plan.saved.entries
    left = [key for key in left if only is None or is_under(key, only)]
    lost = [key for key in left if members.is_in_container(key) and entries[key] is not Entry.DATA]
    plan.leave("", what, lost)
    plan.leave("", what, [key for key in left if key not in lost], is_mismatch=False)


def _is_leaf(tensor: Tensor) -> bool:
    return not isinstance(tensor, ShardedTensor) and tensor.is_leaf
