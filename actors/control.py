"""A rank's control thread: it votes in ballots, tells the coordinator how far the rank is, and replaces dead actors."""

import logging
import threading
from collections.abc import Callable
from concurrent import futures

from ckpt_service.actors.session import Session
from ckpt_service.errors import CheckpointError, ServiceError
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
        stop, last_error = self._session.stop, ""
        while not stop.done():
            try:
                self._turn()
            except CheckpointError as error:
                if not futures.wait([stop], _POLL_S).done and str(error) != last_error:
                    log.warning("remote requests and timed saves cannot be served: %s", error)
                last_error = str(error)
        self._boundaries.end(ServiceError("the group has ended"))

    def _turn(self) -> None:
        session, boundaries = self._session, self._boundaries
        if vote := boundaries.vote:
            answer = session.coordinator.call("vote", session.caller, *vote)
            if answer is not Again.ENTER:
                boundaries.decide(answer)
        else:
            if session.keeper:
                session.keeper.look_after()
            answer = session.coordinator.call("poll", session.caller, self._pulse(), self._poll_s)
            if isinstance(answer, str):
                boundaries.cast(answer)
        if answer is Again.ENTER:
            # If any rank heard the last coordinator's decision, it stands.
            orders = session.enter(boundaries.last_order).orders
            if vote:
                boundaries.decide(next((order for order in orders if order.ballot == vote[0]), None))
