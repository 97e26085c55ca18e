"""An object's one state, which changes only as a table of transitions allows."""

import asyncio
import threading
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from typing import Generic, TypeVar

State = TypeVar("State", bound=Enum)
Event = TypeVar("Event", threading.Event, asyncio.Event)
Transitions = Mapping[State, Collection[State]]


class StateMachine(Generic[State]):
    """`transitions` lists the states that may follow each. One that it has no entry for is final."""

    def __init__(self, transitions: Transitions[State], state: State) -> None:
        self._transitions = transitions
        self.state = state

    def move_to(self, state: State) -> None:
        if state not in self._transitions.get(self.state, ()):
            raise AssertionError(f"{state} cannot follow {self.state}")
        self.state = state


class Lifecycle(StateMachine[State], Generic[State, Event]):
    """A state machine that others can wait for. It only moves on, to states that its enum lists later."""

    def __init__(self, transitions: Transitions[State], state: State, make_event: Callable[[], Event]) -> None:
        super().__init__(transitions, state)
        self._passed: dict[State, Event] = {passable: make_event() for passable in transitions}

    def move_to(self, state: State) -> None:
        super().move_to(state)
        for earlier, event in self._passed.items():
            if earlier.value < state.value:
                event.set()

    def past(self, state: State) -> Event:
        """Give the event that is set once `state` has been left, or skipped."""
        return self._passed[state]
