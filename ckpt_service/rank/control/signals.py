"""Turning a signal into a last save, and then delivering it after all, so that the process ends as it would have.

Python runs a handler only on the main thread, and not while that is inside a collective. So a thread of ours hears of
signals through the wake-up descriptor, and ends a process that does not get as far as closing.
"""

import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Protocol

from ckpt_service.rank.control import loader_workers

log = logging.getLogger("ckpt_service")

_TICK_S = 0.1
# The ranks agree on the end of the next step at the latest.
_STEPS_TO_STOP = 3
# For a job that can make no last save, to raise its own error. It may be in a collective that never ends.
_STRANDED_S = 2.0


class Job(Protocol):
    def request_stop(self) -> None: ...

    @property
    def is_saving(self) -> bool:
        """Whether it is in a wait of ours, which has a deadline of its own."""

    @property
    def is_stranded(self) -> bool:
        """Whether another rank is gone, so that no last save can be made."""

    @property
    def step_s(self) -> float:
        """How long its last step took."""


class _Handlers:
    """The handlers of this process, which all its open jobs share."""

    def __init__(self) -> None:
        self.jobs: dict[Job, tuple[Collection[int], float]] = {}  # with their signals and timeouts
        self.replaced: dict[int, Any] = {}
        self.received: int | None = None
        self._pipe: tuple[int, int] | None = None
        self._has_wakeups = False

    def install(self, number: int) -> None:
        if self._pipe is None:
            self._pipe = os.pipe()
            os.set_blocking(self._pipe[1], False)
            threading.Thread(target=self._listen, args=[self._pipe[0]], name="ckpt-signals", daemon=True).start()
        if not self._has_wakeups:
            theirs = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
            self._has_wakeups = theirs == -1
            if not self._has_wakeups:
                signal.set_wakeup_fd(theirs)  # an event loop's
        self.replaced[number] = signal.signal(number, self.handle)

    def uninstall(self) -> None:
        """Put back the handlers that no job needs, unless the program has installed others since."""
        for number in [number for number in self.replaced if not self._jobs_for(number)]:
            handler = self.replaced.pop(number)
            if signal.getsignal(number) == self.handle:
                signal.signal(number, handler)
        if self._has_wakeups and self._pipe and not self.replaced:
            self._has_wakeups = False
            if (theirs := signal.set_wakeup_fd(-1)) != self._pipe[1]:
                signal.set_wakeup_fd(theirs)

    def handle(self, number: int, _: object) -> None:
        if self._pipe and self._jobs_for(number):
            self.received = self.received or number
            with suppress(BlockingIOError):
                os.write(self._pipe[1], bytes([number]))
        else:  # its job was closed on another thread, which cannot remove a handler
            self.deliver(number)

    def deliver(self, number: int) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if _is_main_thread():
            self.jobs = {}
            self.received = None
            self.uninstall()
            signal.raise_signal(number)
        else:
            _end_by(number)

    def _jobs_for(self, number: int) -> dict[Job, float]:
        return {job: timeout_s for job, (numbers, timeout_s) in self.jobs.copy().items() if number in numbers}

    def _listen(self, pipe: int) -> None:
        while True:
            number = os.read(pipe, 1)[0]
            if signal.getsignal(number) == self.handle and self._jobs_for(number):
                self.received = self.received or number
                self._see_through(number)

    def _see_through(self, number: int) -> None:
        name = signal.Signals(number).name
        waited_s = 0.0
        jobs = self._jobs_for(number)
        limit_s = max((max(timeout_s, _STEPS_TO_STOP * job.step_s) for job, timeout_s in jobs.items()), default=0)
        for job in jobs:
            job.request_stop()
        log.warning("%s was received: the job will save at a step boundary, and then end", name)
        while jobs := self._jobs_for(number):
            if not any(job.is_saving for job in jobs):
                waited_s += _TICK_S
            if all(job.is_stranded for job in jobs):
                limit_s = min(limit_s, _STRANDED_S)
            if waited_s > limit_s:
                log.error("the job has not closed within %.0f s of %s, which now ends it", limit_s, name)
                _end_by(number)
                return
            time.sleep(_TICK_S)


_handlers = _Handlers()


def unhandled(numbers: Collection[int], is_replaceable: Callable[[object], bool]) -> list[int]:
    """Pick the signals that `watch` would take: those that the program neither handles nor ignores."""
    handlers = {number: signal.getsignal(number) for number in numbers if _is_main_thread()}
    return [
        number for number, one in handlers.items() if one in (signal.SIG_DFL, _handlers.handle) or is_replaceable(one)
    ]


def watch(job: Job, numbers: Collection[int], timeout_s: float, is_replaceable: Callable[[object], bool]) -> None:
    """Have `job` stop on those of the signals for which the program has no handler. Only the main thread can."""
    _handlers.jobs[job] = numbers, timeout_s
    _cover_loader_workers()
    for number in unhandled(numbers, is_replaceable):
        if signal.getsignal(number) != _handlers.handle:
            _handlers.install(number)


def received(job: Job) -> int | None:
    """Give the signal that is waiting for `job` to close, if one is."""
    numbers, _ = _handlers.jobs.get(job, ((), 0.0))
    if _handlers.received not in numbers:
        return None
    return _handlers.received


def share(number: int) -> None:
    """Under torchrun, end by a signal that another rank has received.

    torchrun ends the other ranks of that host. On the other hosts it would report success, after five minutes' wait.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ and signal.getsignal(number) == _handlers.handle:
        _handlers.received = _handlers.received or number


def release(job: Job) -> None:
    """Stop watching for a job that has closed. The last to close delivers a signal that was held back."""
    _handlers.jobs.pop(job, None)
    _cover_loader_workers()
    if _is_main_thread():
        _handlers.uninstall()
    if (number := _handlers.received) and not any(number in numbers for numbers, _ in _handlers.jobs.values()):
        if (error := sys.exception()) and isinstance(error, Exception):
            log.error("the job has failed while it was ending", exc_info=error)  # the signal would hide it
        _handlers.deliver(number)


def _cover_loader_workers() -> None:
    loader_workers.cover({number for numbers, _ in _handlers.jobs.copy().values() for number in numbers})


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _end_by(number: int) -> None:
    """Take a signal's default action, from any thread."""
    ctypes.pythonapi.PyOS_setsig(number, None)
    os.kill(os.getpid(), number)


def _after_fork() -> None:
    global _handlers
    old = _handlers
    _handlers = _Handlers()
    old.jobs = {}
    old.uninstall()


os.register_at_fork(after_in_child=_after_fork)
