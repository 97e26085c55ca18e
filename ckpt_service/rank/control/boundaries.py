"""A rank's count of step boundaries, where its training thread meets what its control thread has agreed on."""

import math
import threading
import time
from typing import NamedTuple

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.protocol.messages.commands import Command


class Vote(NamedTuple):
    ballot: str
    boundary: int  # the first that the loop had not reached. It waits there for the decision.


class Boundaries:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self.count = 0
        self._next: float = math.inf  # the first boundary that cannot simply be passed
        self._commands: dict[int, Command] = {}
        self._ended: CheckpointError | None = None
        self._interruption: CheckpointError | None = None
        self.vote: Vote | None = None
        self.last_command: Command | None = None
        self._arrivals = 0.0, 0.0  # at the last two

    @property
    def step_s(self) -> float:
        before, last = self._arrivals
        if not before:
            return 0.0
        return last - before

    @property
    def previous_at(self) -> float:
        """When the boundary before the last was reached, by the monotonic clock."""
        return self._arrivals[0]

    @property
    def arrived_at(self) -> float:
        """When the last boundary was reached, in Unix time."""
        last = self._arrivals[1]
        if not last:
            return 0.0
        return time.time() - (time.monotonic() - last)

    # On the training thread

    def arrive(self) -> bool:
        """Count a boundary. If this is true, call `command` before passing it."""
        self._arrivals = self._arrivals[1], time.monotonic()
        with self._lock:
            self.count += 1
            return self.count >= self._next

    def command(self, timeout_s: float) -> Command | None:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._interruption or not self._is_held(), timeout_s)
            if error := self._interruption:
                self._interruption = None
                self._update()
                raise as_checkpoint_error(error)
            if self._is_held() or min(self._commands, default=self.count) < self.count:
                late = ServiceError(f"the ranks did not agree on a step boundary within {timeout_s:g} s")
                raise as_checkpoint_error(self._ended or late)
            command = self._commands.pop(self.count, None)
            self._update()
            return command

    def await_vote(self, timeout_s: float) -> None:
        """Wait until some boundary ahead is held, or has a command."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._next < math.inf, timeout_s)

    # On the control thread

    def cast(self, ballot: str) -> None:
        with self._changed:
            self.vote = Vote(ballot, max([self.count, *self._commands]) + 1)
            self._update()
            self._changed.notify_all()

    def decide(self, command: Command | None) -> None:
        with self._changed:
            self.vote = None
            if command:
                self._commands[command.boundary] = command
                self.last_command = command
            self._update()
            self._changed.notify_all()

    def interrupt(self, error: CheckpointError) -> None:
        """Raise at this rank's next boundary, since the ranks can agree on none."""
        with self._changed:
            self._interruption = error
            self._next = 0
            self._changed.notify_all()

    def end(self, error: CheckpointError) -> None:
        with self._changed:
            self._ended = error
            self._changed.notify_all()

    def _is_held(self) -> bool:
        return self.vote is not None and self.vote.boundary <= self.count

    def _update(self) -> None:
        if self._interruption:
            self._next = 0
            return
        stops = list(self._commands)
        if self.vote:
            stops.append(self.vote.boundary)
        self._next = min(stops, default=math.inf)
