"""What the coordinator has to say. Rank 0 fetches it and logs it, since that is where the user's handlers are."""

import logging
import math
import time
from collections import deque

log = logging.getLogger("ckpt_service")

_KEPT = 1000
_REPEAT_S = 60.0


class Journal:
    """Holds lines until they are fetched. Any thread may write to it."""

    def __init__(self) -> None:
        self._lines: deque[tuple[int, str]] = deque()
        self._warned_at: dict[str, float] = {}

    def info(self, text: str) -> None:
        self._add(logging.INFO, text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Warnings with one `topic` are given once a minute at most."""
        if topic is None or time.monotonic() > self._warned_at.get(topic, -math.inf) + _REPEAT_S:
            self._warned_at[topic or ""] = time.monotonic()
            self._add(logging.WARNING, text)

    def take(self) -> list[tuple[int, str]]:
        """Each line's level and text."""
        return [self._lines.popleft() for _ in range(len(self._lines))]

    def flush(self) -> None:
        """Log here what no rank is left to fetch."""
        for level, text in self.take():
            log.log(level, "%s", text)

    def _add(self, level: int, text: str) -> None:
        if len(self._lines) < _KEPT:
            self._lines.append((level, text))
        else:
            log.log(level, "%s", text)
