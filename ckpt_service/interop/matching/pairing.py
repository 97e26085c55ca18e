"""Naming the parameters of an optimizer that was saved with numbers for them.

The evidence, in order: the user's list; names in the checkpoint; the order of the unwrapped model's
parameters. Shapes must agree whichever it is. The order in which FSDP lists parameters is never used.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Shape
from ckpt_service.interop.formats.lazy import LazyTensor
from ckpt_service.state.optimizers.describe import SCALAR_KEYS
from ckpt_service.state.optimizers.owners import Parameter

Groups = list[list[Parameter]]


@dataclass(frozen=True)
class Evidence:
    """What is known about the parameters that the optimizer may have trained."""

    shapes: Mapping[Parameter, Shape]  # in the order of the unwrapped models, a tied one once
    order_source: str | None  # whose order that is; None if it is not known
    named: Callable[[Sequence[str], bool], list[Parameter]]  # for names from the user (True) or the checkpoint
    groups: Groups | None = None  # of the optimizer being restored
    settings: Sequence[Mapping[str, Any]] = ()  # of its groups
    frozen: frozenset[Parameter] = frozenset()
    is_reordered: bool = False  # that optimizer lists its parameters in an order of its own


def pair(key: str, saved: Mapping[str, Any], given: Sequence[str] | None, evidence: Evidence) -> tuple[Groups, str]:
    """Name the parameters of a saved optimizer. Returns the names in each group, and the evidence for them."""
    ids = [list(group["params"]) for group in saved["param_groups"]]
    states = [[state_of(saved, number) for number in group] for group in ids]
    flat = [number for group in ids for number in group]
    stored = [name for group in saved["param_groups"] for name in group.get("param_names", ())]
    if not stored and all(isinstance(number, str) for number in flat):
        stored = flat
    if given is None and not stored:
        if _are_swapped(saved["param_groups"], evidence.settings):
            raise _refusal(key, "it has no names, and its groups have the settings of those here in another order")
        return _by_order(key, states, evidence)
    names: Sequence[str]
    if given is None:
        names = stored
        source = "the names in the checkpoint"
    else:
        names = given
        source = "Source(param_names=...)"
    if len(names) != len(flat):
        raise _refusal(key, f"{source} has {len(names)} names for {len(flat)} parameters")
    parameters = iter(evidence.named(names, given is not None))
    groups = [[next(parameters) for _ in group] for group in ids]
    if len({name for group in groups for name in group}) < len(flat):
        raise _refusal(key, f"{source} has a parameter twice")
    if misfits := list(_misfits(groups, states, evidence.shapes)):
        raise _refusal(key, f"by {source}, state of another shape would go to {abbreviate(misfits)}")
    return groups, source


def state_of(saved: Mapping[str, Any], number: Any) -> dict[str, Any]:
    states = saved.get("state", {})
    # DCP turns numbers into strings. Old optimizers keep None for state that they have not made yet.
    state = states.get(number, states.get(str(number), {}))
    return {field: item for field, item in state.items() if item is not None}


def _are_swapped(saved: Sequence[Mapping[str, Any]], live: Sequence[Mapping[str, Any]]) -> bool:
    """Whether two groups of one size have each other's settings, which shapes alone might not show."""

    def number(item: Any) -> float | None:
        if isinstance(item, int | float):
            return item
        return None

    def numbers(group: Mapping[str, Any]) -> list[float | None]:
        return [number(group.get("weight_decay")), number(group.get("initial_lr", group.get("lr")))]

    for a, b in itertools.combinations(range(min(len(saved), len(live))), 2):
        columns = zip(*map(numbers, (saved[a], saved[b], live[a], live[b])), strict=True)
        is_crossed = any(was_a != was_b and (was_a, was_b) == (now_b, now_a) for was_a, was_b, now_a, now_b in columns)
        if is_crossed and len(saved[a]["params"]) == len(saved[b]["params"]):
            return True
    return False


def _by_order(key: str, states: list[list[dict[str, Any]]], evidence: Evidence) -> tuple[Groups, str]:
    if evidence.order_source is None:
        raise _refusal(key, "it has no names, and neither its format nor a model to restore into gives their order")
    if evidence.is_reordered:
        raise _refusal(key, "it has no names, and the optimizer here does not list its parameters in the model's order")
    order = list(evidence.shapes)
    source = f"the order of parameters in {evidence.order_source}"
    trainable = [name for name in order if name not in evidence.frozen]
    counts = [len(group) for group in states]
    if evidence.groups is not None:
        wanted = [set(group) for group in evidence.groups]
        # Either optimizer may or may not have been given the frozen parameters.
        splits = [[[name for name in pool if name in group] for group in wanted] for pool in (order, trainable)]
        for groups in splits:
            if [len(group) for group in groups] == counts:
                if misfits := list(_misfits(groups, states, evidence.shapes)):
                    raise _refusal(key, f"by {source}, state of another shape would go to {abbreviate(misfits)}")
                is_settled = sum(counts) >= len(trainable) or all(
                    _only_placement(group, trainable, evidence.shapes) for group in states
                )
                doubt = ", which must train the same ones: other parameters have such shapes too"
                if is_settled:
                    doubt = ""
                return groups, f"{source}, split by the groups of the optimizer here{doubt}"
    for pool in (order, trainable):
        placed = [_only_placement(group, pool, evidence.shapes) for group in states]
        groups = [group for group in placed if group is not None]
        if len(groups) == len(states) and len({name for group in groups for name in group}) == sum(counts):
            return groups, f"{source}, split in the only way that fits the shapes"
    raise _refusal(key, f"its groups have {counts} parameters, which {source} does not split into in just one way")


def _only_placement(
    states: list[dict[str, Any]], pool: list[Parameter], shapes: Mapping[Parameter, Shape]
) -> list[Parameter] | None:
    """The parameters of `pool`, in its order, that fit `states`, if no other choice does."""

    def earliest(ordered_states: Sequence[dict[str, Any]], names: Iterator[Parameter]) -> list[Parameter | None]:
        return [next((name for name in names if _fits(state, shapes[name])), None) for state in ordered_states]

    first = earliest(states, iter(pool))
    last = earliest(states[::-1], reversed(pool))[::-1]
    found = [name for name in first if name is not None]
    if first == last and len(found) == len(states):
        return found
    return None


def _fits(state: dict[str, Any], shape: Shape) -> bool:
    tensors = {
        field: item.shape for field, item in state.items() if isinstance(item, LazyTensor) and field not in SCALAR_KEYS
    }
    if "row_var" in tensors and "col_var" in tensors:
        return (*tensors["row_var"][:-1], tensors["col_var"][-1]) == shape
    return shape in tensors.values() or not any(tensors.values())


def _misfits(groups: Groups, states: list[list[dict[str, Any]]], shapes: Mapping[Parameter, Shape]) -> Iterator[str]:
    for names, group in zip(groups, states, strict=True):
        for name, state in zip(names, group, strict=True):
            if name in shapes and not _fits(state, shapes[name]):
                yield f"{name[1]} {shapes[name]}"


def _refusal(key: str, reason: str) -> MismatchError:
    return MismatchError(
        f"cannot tell which parameter each state of {key!r} belongs to: {reason}. List their names in the order in "
        "which the saving optimizer was given them, group after group, as Source(path, param_names=[...]) or "
        f"--param-names FILE. Or leave {key!r} out with only=[...]"
    )
