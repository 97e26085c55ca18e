"""Telling a caller how many bytes are done."""

import threading
from collections.abc import Callable

# Is told the bytes done and the bytes in all.
OnProgress = Callable[[int, int], None]


class Tally:
    """Counts bytes from any thread, and reports the counts in rising order."""

    def __init__(self, total_bytes: int, on_progress: OnProgress | None) -> None:
        self._done_bytes = 0
        self._total_bytes = total_bytes
        self._on_progress = on_progress
        self._lock = threading.Lock()

    def add(self, nbytes: int) -> None:
        if self._on_progress:
            with self._lock:
                self._done_bytes += nbytes
                self._on_progress(self._done_bytes, self._total_bytes)
