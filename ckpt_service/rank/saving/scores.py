"""A rank's side of saving for a score: offering the metric of `Keep` to the coordinator, whose ruling all ranks get."""

import logging
from collections.abc import Mapping
from typing import Any

from ckpt_service.errors import CheckpointError
from ckpt_service.options import as_metrics
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.saving import Offer
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.connections.together import call_together
from ckpt_service.rank.control.boundaries import Boundaries

log = logging.getLogger("ckpt_service")


class Scores:
    def __init__(self, session: Session, boundaries: Boundaries) -> None:
        self._session = session
        self._boundaries = boundaries
        self._name = None
        if not session.settings.read_only:
            self._name = session.settings.keep.metric
        self._given_at = -1  # the last boundary that had a score
        self._offered_at = -1
        self._streak = 0
        self._skips = 0

    @property
    def unscored(self) -> int:
        """The last boundary at which this rank will make no offer. Any thread may ask."""
        count = self._boundaries.count
        if self._offered_at != count:
            return count
        return count - 1

    def is_offered(self, metrics: Mapping[str, Any]) -> bool:
        """Say whether the boundary that is about to be counted has a score to offer."""
        if self._name is None or not isinstance(metrics, Mapping) or self._name not in metrics:
            return False
        boundary = self._boundaries.count + 1
        if self._given_at == boundary - 1:
            self._streak += 1
        else:
            self._streak = 0
        self._given_at = boundary
        if self._streak and self._skips:
            self._skips -= 1
            return False
        self._offered_at = boundary
        return True

    def wins(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Offer it, and wait for the other ranks and the ruling."""
        assert self._name
        session = self._session
        boundaries = self._boundaries
        score = as_metrics({self._name: metrics[self._name]})
        offer = Offer(boundaries.count, step, score, self._streak, boundaries.step_s)
        try:
            session.await_service()
            ruling = call_together(session, Coordinator.offer, session.caller, offer)
        except CheckpointError as error:
            if not self._streak:
                log.warning("step %d is not saved for its %s: %s", step, self._name, error)
            return False
        self._skips = ruling.skips
        return ruling.wins
