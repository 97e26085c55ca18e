"""State that differs from rank to rank."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from ckpt_service.errors import CheckpointError, DamageError, MismatchError
from ckpt_service.format import Entry
from ckpt_service.state.data import accessors
from ckpt_service.state.optimizers.views import inner_optimizers, left_out
from ckpt_service.state.pieces import Agreement, Description, is_like
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Classes, require_registered


@dataclass
class PerRank:
    """Marks a value that each rank saves and restores for itself. It is at `.value`.

    After a change of world size, `on_resize(old_values, rank, world_size)` gives this rank's value from
    those of all the saving ranks. For an object with a state dict, it takes and gives state dicts.
    """

    value: Any
    on_resize: Callable[[list[Any], int, int], Any] | None = None

    def __post_init__(self) -> None:
        if self.on_resize is not None and not callable(self.on_resize):
            raise CheckpointError(f"on_resize must be a function, not {self.on_resize!r}")


class Share(PerRank):
    """One rank's share of something that all hold together. Any number of ranks can take the shares over exactly.

    Its value has a state dict. Each saved share goes to one rank.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @abstractmethod
    def inherit(self, states: list[Any], is_new: bool) -> Any:
        """Make one state of those that go to this rank, or raise a MismatchError. It must change nothing.

        None goes to a rank that `is_new`, which is only shown rank 0's.
        """


def describe(description: Description, key: str, marked: PerRank, outer: tuple[Any, ...] = ()) -> None:
    """An optimizer inside a marked one gets a key of its own, if the state dict of that one leaves it out."""
    value = marked.value
    if access := accessors(value):
        value = access.get()
    description.entries[key] = Entry.PER_RANK
    codec.add_value(description, (key,), value, (key,), Agreement.OWN)
    if isinstance(marked.value, Optimizer):
        state = value.get("state") if isinstance(value, dict) else None
        require_registered(state, (key, "state"))
        for name, inner in left_out(marked.value, value).items():
            if inner not in outer:
                describe(description, f"{key}.{name}", PerRank(inner), (*outer, marked.value))


def plan_restore(plan: RestorePlan, key: str, marked: PerRank) -> list[str]:
    """Returns the keys that it has taken."""
    _plan_value(plan, key, marked)
    taken = [key]
    if not isinstance(marked.value, Optimizer):
        return taken
    for name, inner in inner_optimizers(marked.value).items():
        if plan.saved.entries.get(f"{key}.{name}") is Entry.PER_RANK:
            taken += plan_restore(plan, f"{key}.{name}", PerRank(inner, marked.on_resize))
    return taken


def _plan_value(plan: RestorePlan, key: str, marked: PerRank) -> None:
    saved = plan.saved
    live = marked.value
    access = accessors(live)
    if access:
        classes = Classes(access.get)
    else:
        classes = Classes(lambda: live)

    def values_of(ranks: range) -> list[Any]:
        stored = saved.rank_values((key,), ranks)
        return [codec.decode(data, saved.path, classes=classes) for data in stored if data is not None]

    if isinstance(marked, Share):
        inherited = range(plan.rank, saved.world_size, plan.world_size)
        shown = inherited or range(1)
        states = values_of(shown)
        if len(states) < len(shown):
            plan.mismatch("missing from the checkpoint on some ranks", key)
            return
        try:
            value = marked.inherit(states, is_new=not inherited)
        except MismatchError as error:
            plan.mismatch(str(error), key)
            return
    elif saved.world_size == plan.world_size:
        own = values_of(range(plan.rank, plan.rank + 1))
        if not own:
            plan.mismatch("missing from the checkpoint", f"{key} of rank {plan.rank}")
            return
        value = own[0]
    elif marked.on_resize is None:
        plan.mismatch(
            f"saved for each of {saved.world_size} ranks, with no on_resize to say what {plan.world_size} get", key
        )
        return
    else:
        old = values_of(range(saved.world_size))
        if not old:
            raise DamageError(f"{saved.path} is malformed: no rank has a value for {key}")
        try:
            value = marked.on_resize(old, plan.rank, plan.world_size)
        except Exception as error:
            raise CheckpointError(f"on_resize of state[{key!r}] raised {type(error).__name__}: {error}") from error
        plan.note(f"given by on_resize for {plan.world_size} ranks in place of {saved.world_size}", key)
    if not plan.knows(classes, key):
        return
    if access:
        deliver = access.set
        if access.caveat:
            plan.note(access.caveat, key)
    elif is_like(live, value) and plan.claim(live):
        deliver = live.copy_
    else:
        deliver = functools.partial(setattr, marked, "value")
    plan.finishers.append(functools.partial(deliver, value))
