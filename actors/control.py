"""A rank's control thread: it votes in ballots, tells the coordinator how far the rank is, and replaces dead actors."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent import futures

from ckpt_service.actors.session import Session
from ckpt_service.errors import ServiceError, as_checkpoint_error
from ckpt_service.protocol.boundaries import Boundaries
from ckpt_service.protocol.messages import Again, Pulse

log = logging.getLogger("ckpt_service")

_POLL_S = 1.0
# All ranks together make no more polls than this in a second.
_POLLS_PER_S = 200


class Control:
    """Runs until the session's `stop` is set."""

    def __init__(self, session: Session, boundaries: Boundaries, pulse: Callable[[], Pulse]) -> None:
        self._session, self._boundaries, self._pulse = session, boundaries, pulse
        self._poll_s = max(_POLL_S, session.world_size / _POLLS_PER_S) if session.rank else _POLL_S
        self._thread = threading.Thread(target=self._run, name="ckpt-control", daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        stop, last_error, served_at = self._session.stop, "", time.monotonic()
        while not stop.done():
            try:
                self._turn()
                last_error, served_at = "", time.monotonic()
            except Exception as caught:
                error = as_checkpoint_error(caught)
                if not futures.wait([stop], _POLL_S).done and str(error) != last_error:
                    log.warning("remote requests and timed saves cannot be served: %s", error)
                last_error, silent_s = str(error), time.monotonic() - served_at
                # The coordinator counts failed saves and keeps the time, and so cannot report its own loss.
                if self._session.lost:
                    self._boundaries.interrupt(self._session.lost)
                elif silent_s > self._session.settings.timeout_s:
                    self._boundaries.interrupt(ServiceError(f"no save could be made for {silent_s:.0f} s: {error}"))
                    served_at = time.monotonic()
        self._boundaries.end(ServiceError("the group has ended"))

    def _turn(self) -> None:
        session, boundaries = self._session, self._boundaries
        if vote := boundaries.vote:
            answer = session.coordinator.call("vote", session.caller, *vote)
            if answer is not Again.ENTER:
                boundaries.decide(answer)
        else:
            if session.keeper:
                if not session.keeper.is_alive:
                    session.check_node()
                session.keeper.look_after()
            answer = session.coordinator.call("poll", session.caller, self._pulse(), self._poll_s)
            if isinstance(answer, str):
                boundaries.cast(answer)
            elif answer is None:
                session.relay_log()
        if answer is Again.ENTER:
            # If any rank heard the last coordinator's decision, it stands.
            orders = session.enter(boundaries.last_order).orders
            if vote:
                boundaries.decide(next((order for order in orders if order.ballot == vote[0]), None))
