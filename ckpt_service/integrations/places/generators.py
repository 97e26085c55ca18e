"""What a loader's batches depend on besides its data: the global random generators, its own, and its counters."""

import os
import pickle
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ckpt_service.state import random_states
from ckpt_service.state.data import accessors

States = dict[str, Any]

_GENERATORS = {torch.Generator, np.random.Generator, np.random.RandomState, random.Random}
_PARTS = ("batch_sampler", "sampler", "_sampler", "dataset", "collate_fn", "data_collator")
# These fix an order, and may differ in a new process although they never change in one.
_SEEDS = ("seed", "initial_seed", "epoch")


def parts_of(*owners: Any) -> list[Any]:
    """List a loader, its samplers, its dataset and its collator, with those that they wrap."""
    found = [owner for owner in owners if hasattr(owner, "__dict__")]
    for owner in found:
        members = vars(owner).get("datasets")  # of a concatenation, which may have thousands
        parts = [vars(owner).get(name) for name in _PARTS]
        if isinstance(members, list):
            parts += filter(_has_generator, members)
        for part in parts:
            if hasattr(part, "__dict__") and not any(part is other for other in found):
                found.append(part)
    return found


def batch_size_of(loader: Any) -> int:
    """Find how many samples a loader puts in a batch. It is 1 if that cannot be told."""
    sizes = (vars(part).get("batch_size") for part in parts_of(loader))
    return next((size for size in sizes if type(size) is int), 1)


def _has_generator(dataset: Any) -> bool:
    return any(type(value) in _GENERATORS for part in parts_of(dataset) for value in vars(part).values())


class Generators:
    """Takes and gives back the states of those of `parts`, by names such as "RandomSampler.generator".

    A counter is a whole number among their attributes that has changed. The others are settings, which a later job
    may choose anew.
    """

    def __init__(self, parts: list[Any]) -> None:
        self._parts: dict[str, Any] = {}
        seen = Counter[str]()
        for part in parts:
            kind = type(part).__name__
            name = kind
            if seen[kind]:
                name = f"{kind} {seen[kind]}"
            self._parts[name] = part
            seen[kind] += 1
        self._first = self._own()
        self._counters: set[str] = set()

    def capture(self) -> States:
        return random_states.capture() | self._own()

    def put_back(self, states: States) -> None:
        random_states.put_back(states)
        self.put_back_own(states)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.capture()
        try:
            yield
        finally:
            self.put_back(states)

    def worth_saving(self, states: States) -> States:
        """Leave the settings out of what was captured."""
        for seen in (self._own(), states):
            self._counters.update(name for name in _numbers(seen) if seen[name] != self._first.get(name))
        settings = {name for name in _numbers(states) if name.rpartition(".")[2] not in _SEEDS} - self._counters
        return {name: state for name, state in states.items() if name not in settings}

    def own_states(self) -> States:
        return self.worth_saving(self._own())

    def load_own(self, states: States) -> None:
        self._counters.update(_numbers(states))
        self.put_back_own(states)

    def put_back_own(self, states: States) -> None:
        for name, fields, field in self._fields():
            if name not in states:
                continue
            if fields[field] is None and isinstance(states[name], torch.Tensor):
                fields[field] = torch.Generator()  # some are made at their first use
            if access := accessors(fields[field]):
                access.set(states[name])
            elif type(states[name]) is int:
                fields[field] = states[name]
            elif states[name] is True:
                fields[field] = os.getpid()

    def _own(self) -> States:
        states: States = {}
        for name, fields, field in self._fields():
            value = fields[field]
            if type(value) is int and field.endswith("_pid"):
                states[name] = value == os.getpid()  # it says whether a generator has been made in this process
            elif type(value) is int:
                states[name] = value
            elif value is not None and (access := accessors(value)):
                states[name] = access.get()
        return states

    def _fields(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        for name, part in self._parts.items():
            fields = vars(part)
            for field, value in fields.items():
                if value is None or type(value) is int or type(value) in _GENERATORS:
                    yield f"{name}.{field}", fields, field


def changes(before: States, after: States) -> States:
    """Pick the states in `before` that are not the same in `after`."""
    return {name: state for name, state in before.items() if not _is_same(state, after.get(name))}


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.equal(one, other)
    if isinstance(one, dict):  # NumPy's, which holds an array
        return pickle.dumps(one) == pickle.dumps(other)
    return bool(one == other)


def _numbers(states: States) -> list[str]:
    return [name for name, state in states.items() if type(state) is int]
