"""A rank's control thread, which votes in the coordinator's ballots and reports the rank's progress."""

import _thread
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress

from ckpt_service.errors import ServiceError, as_checkpoint_error
from ckpt_service.protocol import call_spacing_s
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.commands import Command
from ckpt_service.protocol.messages.job import RankProgress, Resend
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.connections.together import call_together
from ckpt_service.rank.control.boundaries import Boundaries, Vote

log = logging.getLogger("ckpt_service")

_POLL_S = 1.0
# Timed saves that are missed raise, but not before a private cluster could have started again.
_MIN_SILENCE_S = 30.0


class Voter:
    """Runs until the session's `stop` is set."""

    def __init__(self, session: Session, boundaries: Boundaries, progress: Callable[[], RankProgress]) -> None:
        self._session = session
        self._boundaries = boundaries
        self._progress = progress
        self._poll_s = _POLL_S
        if session.rank:
            self._poll_s = max(_POLL_S, call_spacing_s(session.world_size))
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
                elif silent_s > self._silence_limit_s():
                    self._boundaries.interrupt(ServiceError(f"no save could be made for {silent_s:.0f} s: {error}"))
                    served_at = time.monotonic()
        self._boundaries.end(ServiceError("the group has ended"))

    def _silence_limit_s(self) -> float:
        """How long the coordinator may be out of reach before the loop is told."""
        settings = self._session.settings
        missed_saves_s = (settings.schedule.every_s or math.inf) * settings.schedule.max_failures
        limit_s = min(settings.timeout_s, max(missed_saves_s, _MIN_SILENCE_S))
        if self.wants_stop:
            return min(limit_s, settings.signal_timeout_s)
        return limit_s

    def _vote(self, vote: Vote) -> Command | None:
        session = self._session
        decision = call_together(session, Coordinator.vote, session.caller, vote.ballot, vote.boundary)
        if isinstance(decision, Command):
            return decision
        if isinstance(decision, Resend):
            session.enter(self._boundaries.last_command)
        # If any rank heard the last coordinator's decision, it stands.
        return next((command for command in session.joined.commands if command.ballot == vote.ballot), None)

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
            boundaries.decide(self._vote(vote))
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
