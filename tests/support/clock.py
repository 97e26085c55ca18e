"""Clocks that skip whatever is only waited for."""

import asyncio
import functools
import selectors
import threading
import time


class _Skipping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return super().select(0)


def on_a_virtual_clock(test):
    """Run an async test on a loop whose time jumps to the next timer whenever no task can run."""

    def make_loop():
        loop = asyncio.SelectorEventLoop(selector := _Skipping())
        loop.time = lambda: selector.now
        return loop

    @functools.wraps(test)
    def run(**fixtures):
        with asyncio.Runner(loop_factory=make_loop) as runner:
            runner.run(test(**fixtures))

    return run


class Sleepless(threading.local):
    """Stands in for the `time` module. Each thread's sleeps pass at once, and move only its own clock."""

    slept_s = 0.0

    def __init__(self, on_sleep=lambda slept_s: None, base=time.monotonic):
        self._on_sleep, self._base = on_sleep, base

    def monotonic(self):
        return self._base() + self.slept_s

    def sleep(self, seconds):
        self.slept_s += seconds
        self._on_sleep(self.slept_s)
