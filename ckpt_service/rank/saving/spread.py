"""Over how long a save's upload is spread. Training suffers less from a slow one, but the next save must not wait."""

import math
import time

from ckpt_service.options import Schedule
from ckpt_service.protocol.messages.saving import SaveRequest

SPREAD_S = 5.0


class Spread:
    """An upload that nobody waits for takes SPREAD_S, or half the time until the next save if that is less."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._last_at = -math.inf

    def seconds_for(self, request: SaveRequest, step_s: float) -> float:
        """Note the start of a durable save, and give its spread. `step_s` is 0 until a step has been timed."""
        now = time.monotonic()
        until_next_s = min(now - self._last_at, self._schedule.every_s or math.inf)
        self._last_at = now
        if request.is_final or (request.ballot is not None and not request.scheduled):
            return 0.0
        if every := self._schedule.every_steps:
            until_next_s = min(until_next_s, step_s * (every - request.step % every))
        return min(SPREAD_S, until_next_s / 2)
