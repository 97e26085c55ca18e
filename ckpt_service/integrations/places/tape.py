"""The random draws of one pass over a loader, noted so that they can be made again.

Training draws from the same generators between two batches. So a repeat needs the states at the start of the pass, and
those at each call that found a generator otherwise than the loader had left it.
"""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from ckpt_service.integrations.places.generators import Generators, States, changes

T = TypeVar("T")

# Each takes up to 10 KB in every checkpoint.
MAX_INTERRUPTIONS = 256

# The call that starts the pass. The fetches are numbered from 0.
START = -1
# Points within a call, at which a sampler may draw its order.
SAMPLER_START = -2
FIRST_INDEX = -3


class Tape:
    """Notes the first fetch, the `recent` last ones and, if it `is_whole`, all that a repeat of the pass needs."""

    def __init__(self, generators: Generators, recent: int, is_whole: bool) -> None:
        self._generators = generators
        self._recent_count = recent
        self._is_whole = is_whole
        self._start = generators.capture()
        self._left = self._start  # as the loader has left them
        self._interruptions: dict[int, States] = {}
        self._recent: dict[int, States] = {}
        self.has_gaps = False
        self.fetches = 0  # that have been made, here or by the job that saved the tape

    def run(self, number: int, call: Callable[[], T]) -> T:
        """Make a call. One that has been made before draws as it did then, and leaves the generators as they are."""
        if number < self.fetches:
            return self.repeat(number, call)
        self.fetches = number + 1
        if self._is_whole or number == 0:
            return self.record(number, call)
        if self._recent_count:
            self._note_recent(number, self._generators.capture())  # which of them it draws from is left to the save
        return call()

    def record(self, number: int, call: Callable[[], T]) -> T:
        before = self._generators.capture()
        try:
            return call()
        finally:
            after = self._generators.capture()
            drawn = changes(before, after)
            self._note(number, drawn)
            self._left = self._left | {name: after[name] for name in drawn if name in after}

    def repeat(self, number: int, call: Callable[[], T]) -> T:
        with self._generators.preserved():
            self._generators.put_back(self._left | self._interruptions.get(number, {}) | self._recent.get(number, {}))
            try:
                return call()
            finally:
                self._left = self._generators.capture()

    def mark(self, point: int) -> None:
        self._interruptions[point] = self._generators.worth_saving(self._generators.capture())

    def rewind(self, point: int) -> None:
        """Within a repeat, go to the states of a mark or a fetch."""
        self._generators.put_back(self._generators.capture() | self._interruptions.get(point, {}))

    def _note_recent(self, number: int, states: States) -> None:
        self._recent[number] = states
        self._recent.pop(number - self._recent_count, None)

    def _note(self, number: int, drawn: States) -> None:
        self._note_recent(number, drawn)
        if number == 0:
            self._interruptions[0] = drawn
        elif self._is_whole and (moved := changes(drawn, self._left)):
            if len(self._interruptions) < MAX_INTERRUPTIONS:
                self._interruptions[number] = moved
            else:
                self.has_gaps = True

    def state_dict(self) -> dict[str, Any]:
        now = self._generators.capture()
        return {
            "start": self._generators.worth_saving(self._start),
            "interruptions": dict(self._interruptions),
            "recent": {number: changes(states, now) for number, states in self._recent.items()},
            "has_gaps": self.has_gaps,
            "fetches": self.fetches,
        }

    def loaded(self, state: dict[str, Any]) -> Self:
        """Take up a saved tape. What it lacks is as for a pass that starts now."""
        self._start = self._start | state.get("start", {})
        self._left = self._start
        self._interruptions = dict(state.get("interruptions", {}))
        self._recent = dict(state.get("recent", {}))
        self.has_gaps = state.get("has_gaps", False)
        self.fetches = state["fetches"]
        return self
