"""Timing how long checkpointing holds training up."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """Measures how long training has been held up, on its thread or its stream."""

    def __init__(self) -> None:
        self.total_s = 0.0
        self.is_running = False
        self.stream_waits: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def count_stream_waits(self) -> None:
        while self.stream_waits and not torch.cuda.is_current_stream_capturing() and self.stream_waits[0][1].query():
            before, after = self.stream_waits.pop(0)
            self.total_s += before.elapsed_time(after) / 1000

    @contextmanager
    def running(self, counted: bool = True) -> Iterator[None]:
        was_running = self.is_running
        began = time.perf_counter()
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = was_running
            if counted and not was_running:
                self.total_s += time.perf_counter() - began
