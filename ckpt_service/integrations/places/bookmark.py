"""The place of one loader, or of any other iterable, in its data."""

import copy
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ckpt_service.errors import CheckpointError
from ckpt_service.integrations.patching import same
from ckpt_service.integrations.places import stateful
from ckpt_service.integrations.places.generators import Generators, States, parts_of
from ckpt_service.integrations.places.tape import MAX_INTERRUPTIONS, START, Tape
from ckpt_service.integrations.places.workers import Origin, Workers, states_after
from ckpt_service.state import loaders
from ckpt_service.state.data import accessors

log = logging.getLogger("ckpt_service")

_END = object()


class _Way(Enum):
    """How a resumed pass gets past the batches that were used."""

    INDEXES = auto()  # it skips their indexes, and loads nothing
    OWN_STATE = auto()  # the loader has a state dict
    REREADING = auto()  # it loads them again, and drops them


@dataclass
class Pass:
    """One iteration over the loader."""

    tape: Tape
    origin: Origin
    position: int = 0  # the number of the next fetch
    worker_states: dict[int, dict[int, bytes]] = field(default_factory=dict)  # by position, for the last few
    loader_states: dict[int, Any] = field(default_factory=dict)  # likewise, from before it was read ahead


class _Batches(Iterator[Any]):
    """The batches of a pass. A worker that is sent a whole trainer gets none of them."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._batches = iter(fetch, _END)

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)


class Bookmark:
    """Iterates in the loader's stead, and notes where it is.

    Args:
        loader: Any iterable.
        ahead: The most batches that the framework has fetched and not used, at a save.
    """

    def __init__(self, loader: Any, ahead: int = 0) -> None:
        self.loader = loader
        self._ahead = ahead
        self._access = accessors(loader)
        is_plain = False
        if isinstance(loader, DataLoader):
            is_plain = type(loader).__iter__ is DataLoader.__iter__
        if isinstance(loader, DataLoader) and loader.num_workers and not loader.in_order:
            raise CheckpointError("a loader with in_order=False has no place that a resume could go on from. Remove it")
        parts = parts_of(loader)
        if self._access:
            self._way = _Way.OWN_STATE
            parts = _not_in_its_state(loader, parts)
        elif is_plain and not isinstance(loader.dataset, IterableDataset):
            self._way = _Way.INDEXES
        else:
            self._way = _Way.REREADING
        self._generators = Generators(parts)
        self._workers = None
        if is_plain and loader.num_workers and not self._access:
            self._workers = Workers(loader)
        self.current: Pass | None = None
        self._resumed: dict[str, Any] | None = None  # a saved pass, which the next iteration goes on with

    def __len__(self) -> int:
        return len(self.loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return same, (self.loader,)

    def __iter__(self) -> Iterator[Any]:
        if self._workers:
            origin = self._workers.origin()
        else:
            origin = Origin({})
        current = Pass(self._new_tape(), origin)
        self.current = current
        if saved := self._resumed:
            self._resumed = None
            iterator = self._resume(current, saved)
        else:
            iterator = current.tape.record(START, functools.partial(self._start, current.tape))
        return _Batches(functools.partial(self._fetch, current, iterator))

    def _new_tape(self) -> Tape:
        if getattr(self.loader, "num_workers", 0) and isinstance(self.loader, DataLoader):
            return Tape(self._generators, recent=0, is_whole=False)  # it loads nothing in this process
        return Tape(self._generators, self._ahead, is_whole=self._way is _Way.REREADING)

    def _start(self, tape: Tape) -> Iterator[Any]:
        if loaders.is_stateful_loader(self.loader):
            return stateful.start(self.loader, tape, self._generators)
        if self._workers:
            return self._workers.start()
        return iter(self.loader)

    def _start_again(self, tape: Tape, skipped: int) -> Iterator[Any]:
        if loaders.is_stateful_loader(self.loader):
            return stateful.resume(self.loader, tape)
        if self._workers:
            return self._workers.start(skipped)
        return iter(self.loader)

    def _fetch(self, current: Pass, iterator: Iterator[Any]) -> Any:
        number = current.position
        if self._workers:
            current.worker_states[number] = states_after(iterator)
            current.worker_states.pop(number - self._workers.count - self._ahead, None)
        if self._access and self._ahead:
            current.loader_states[number] = copy.deepcopy(self._access.get())
            current.loader_states.pop(number - self._ahead, None)
        current.position += 1
        batch = current.tape.run(number, functools.partial(next, iterator, _END))
        if self._workers:
            current.worker_states[number + 1] = states_after(iterator)
        return batch

    def _resume(self, current: Pass, saved: dict[str, Any]) -> Iterator[Any]:
        tape = current.tape.loaded(saved["tape"])
        position = saved["position"]
        skipped = self._skipped(position)
        current.position = skipped
        iterator: Any = tape.repeat(START, functools.partial(self._start_again, tape, skipped))
        if self._way is _Way.INDEXES and skipped and not self._workers:
            tape.repeat(0, lambda: deque(islice(iterator._sampler_iter, skipped), maxlen=0))
        if tape.has_gaps:
            log.warning(
                "the data is read again up to its place. It has drawn from a random generator in turns with training "
                "more than %d times, so if its order depends on those draws, it goes on in another order. Give the "
                "dataset a generator of its own, or give the loader workers",
                MAX_INTERRUPTIONS,
            )
        while current.position < position and self._fetch(current, iterator) is not _END:
            pass
        return iterator

    def _skipped(self, position: int) -> int:
        """Count the batches before a position that need not be loaded. Workers take turns, so they skip rounds."""
        if self._way is _Way.REREADING:
            return 0
        if not self._workers:
            return position
        return position - position % self._workers.count

    def state_dict(self, ahead: int | None) -> dict[str, Any]:
        """Give the place `ahead` fetches back, or with None the state for a new pass."""
        current = None if ahead is None else self.current
        if self._workers and not current:
            origin = self._workers.origin()
        else:
            origin = Origin({})
        state: dict[str, Any] = {"pass": None}
        if current:
            position = max(current.position - (ahead or 0), 0)
            state["pass"] = {"position": position, "tape": current.tape.state_dict()}
            states = current.worker_states.get(self._skipped(position)) or current.origin.states
            origin = current.origin._replace(states=states)
            if self._access:
                state["loader"] = current.loader_states.get(position) or self._access.get()
        elif self._access:
            if self.current:
                state["loader"] = self._finished_state()
            else:
                state["loader"] = self._access.get()
        state["own"] = self._generators.own_states()
        if self._workers:
            state["workers"] = {"count": self._workers.count, **origin._asdict()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next iteration go on from there."""
        self.current = None
        self._resumed = state["pass"]
        if self._access and state.get("loader") is not None:
            self._access.set(state["loader"])
        self._generators.load_own(state.get("own", {}))
        workers = dict(state.get("workers", {}))
        count = workers.pop("count", None)
        if self._workers:
            origin = Origin({})
            if count == self._workers.count:
                origin = Origin(**workers)
            self._workers.restart_from(origin)
        if (
            self._resumed
            and self._way is _Way.REREADING
            and count not in (None, getattr(self.loader, "num_workers", 0))
        ):
            log.warning("the iterable dataset was read by %d workers, and may go on in another order", count)

    def forget_pass(self) -> None:
        """Have the next iteration start from the beginning after all."""
        if self._resumed and self._access:
            self.load_state_dict({"pass": None, "loader": self._finished_state()})
        self._resumed = None

    def _finished_state(self) -> Any:
        assert self._access
        state = self._access.get()
        if not loaders.is_stateful_loader(self.loader):
            return state
        return loaders.as_finished(state)

    def upgraded(self, start: States | None, loader_states: Iterator[Any]) -> dict[str, Any]:
        """Make a state at the start of a pass from what release 0.2.0 saved: the states that its order came from."""
        if self._access:
            return {"pass": {"position": 0, "tape": {"fetches": 0}}, "loader": next(loader_states)}
        tape: dict[str, Any] = {"fetches": 0}
        if start:
            names = [name for name in self._generators.own_states() if name.endswith("Sampler.generator")]
            if start["own"] is not None:
                start = start | dict.fromkeys(names, start["own"])
            tape = {"start": start, "interruptions": {0: start}, "fetches": 1}
        state: dict[str, Any] = {"pass": {"position": 0, "tape": tape}}
        if self._workers:
            state["workers"] = {"count": self._workers.count, "states": {}, "seeded_from": torch.get_rng_state()}
        return state


def moved(state: dict[str, Any], position: int) -> dict[str, Any]:
    """Give a place in the same order as a saved one, for a loader whose batches are cut in another way."""
    tape = {}
    if state["pass"]:
        tape = state["pass"]["tape"]
    first = {number: drawn for number, drawn in tape.get("interruptions", {}).items() if number <= 0}
    fetches = position
    if 0 in first:
        fetches = max(position, 1)
    tape = {"start": tape.get("start", {}), "interruptions": first, "fetches": fetches}
    workers = {}
    if state.get("workers"):
        workers = state["workers"] | {"states": {}}
    return state | {"pass": {"position": position, "tape": tape}, "workers": workers}


def _not_in_its_state(loader: Any, parts: list[Any]) -> list[Any]:
    """torchdata's state leaves out the parts that have none of their own. Any other loader is taken at its word."""
    if not loaders.is_stateful_loader(loader):
        return []
    return [part for part in parts if not (accessors(part) or isinstance(part, IterableDataset))]
