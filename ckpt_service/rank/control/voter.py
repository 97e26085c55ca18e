"""A rank's side of a ballot: its count of boundaries, and the control thread that votes and reports its progress."""

import _thread
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.protocol import call_spacing_s
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages import Command, RankProgress, Resend
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.connections.together import call_together

log = logging.getLogger("ckpt_service")

_POLL_S = 1.0
# Timed saves that are missed raise, but not before a private cluster could have started again.
_MIN_SILENCE_S = 30.0


class Boundaries:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self.count = 0
        self._next: float = math.inf  # the first boundary that cannot simply be passed
        self._commands: dict[int, Command] = {}
        self._ended: CheckpointError | None = None
        self._interruption: CheckpointError | None = None
        self.vote: tuple[str, int] | None = None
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
        return self._arrivals[1] and time.time() - (time.monotonic() - self._arrivals[1])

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

    # On the control thread

    def cast(self, ballot: str) -> None:
        with self._lock:
            self.vote = ballot, max([self.count, *self._commands]) + 1
            self._update()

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
        return self.vote is not None and self.vote[1] <= self.count

    def _update(self) -> None:
        if self._interruption:
            self._next = 0
        else:
            self._next = min([self.vote[1] if self.vote else math.inf, *self._commands])


class Voter:
    """Runs until the session's `stop` is set."""

    def __init__(self, session: Session, boundaries: Boundaries, progress: Callable[[], RankProgress]) -> None:
        self._session = session
        self._boundaries = boundaries
        self._progress = progress
        if session.rank:
            self._poll_s = max(_POLL_S, call_spacing_s(session.world_size))
        else:
            self._poll_s = _POLL_S
        self.wants_stop = False
        self.has_lost_a_rank = False  # known only while it wants to stop
        self._signal: int | None = None
        self._thread = threading.Thread(target=self._run, name="ckpt-control", daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join()

    def request_stop(self, signal: int | None) -> None:
        """Ask the coordinator to stop the job. It takes no lock, so a signal's handler may call it."""
        if not self.wants_stop:
            self.wants_stop = True
            self._signal = signal
            _thread.start_new_thread(self._session.coordinator.tell, (Coordinator.request_stop, signal))

    def _run(self) -> None:
        session = self._session
        last_error = ""
        served_at = time.monotonic()
        schedule = session.settings.schedule
        limit_s = session.settings.timeout_s
        limit_s = min(limit_s, max((schedule.every_s or math.inf) * schedule.max_failures, _MIN_SILENCE_S))
        while not session.stop.done():
            try:
                self._turn()
                last_error = ""
                served_at = time.monotonic()
            except Exception as caught:
                error = session.outage or as_checkpoint_error(caught)
                if not futures.wait([session.stop], _POLL_S).done and str(error) != last_error:
                    log.warning("remote requests and timed saves cannot be served: %s", error)
                last_error = str(error)
                silent_s = time.monotonic() - served_at
                if session.keeper and not session.keeper.is_alive:
                    with suppress(Exception):  # Ray may have noticed the node's loss during the call that failed
                        session.check_node()
                # The coordinator keeps the time for saves, and cannot report its own loss.
                if session.lost:
                    self._boundaries.interrupt(session.lost)
                elif silent_s > min(limit_s, session.settings.signal_timeout_s if self.wants_stop else limit_s):
                    self._boundaries.interrupt(ServiceError(f"no save could be made for {silent_s:.0f} s: {error}"))
                    served_at = time.monotonic()
        self._boundaries.end(ServiceError("the group has ended"))

    def _turn(self) -> None:
        session = self._session
        boundaries = self._boundaries
        coordinator = self._session.coordinator
        if session.outage:
            session.reconnect(boundaries.last_command)
            log.warning("rank %d has reached the service again, and saves go on", session.rank)
        if self.wants_stop:
            coordinator.tell(Coordinator.request_stop, self._signal)  # again, in case it has been replaced
            self.has_lost_a_rank = coordinator.call(Coordinator.has_lost_a_rank)
        if vote := boundaries.vote:
            decision = call_together(session, Coordinator.vote, session.caller, *vote)
            if isinstance(decision, Resend):
                session.enter(boundaries.last_command)
            # If any rank heard the last coordinator's decision, it stands.
            heard = next((command for command in session.joined.commands if command.ballot == vote[0]), None)
            boundaries.decide(decision if isinstance(decision, Command) else heard)
            return
        if session.keeper and not session.keeper.is_alive:
            session.check_node()
            session.keeper.restart_if_dead()
        ballot = coordinator.call(Coordinator.poll, session.caller, self._progress(), self._poll_s)
        if isinstance(ballot, Resend):
            session.enter(boundaries.last_command)
        elif ballot:
            boundaries.cast(ballot)
        else:
            session.relay_log()
