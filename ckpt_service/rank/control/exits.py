"""Closing a job that its program has left open, and failing the process if the last save has failed.

Python ends in stages. First it shuts its thread pools down, without which no save can be made. Then it runs the
`atexit` functions, which cannot change the exit status. So pending saves are finished before the one stage, and the job
is closed in the other, after the program's own functions.
"""

import atexit
import ctypes
import functools
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from ckpt_service.errors import CheckpointError

log = logging.getLogger("ckpt_service")

_watches: "list[ExitWatch]" = []


def uncaught() -> BaseException | None:
    """At the interpreter's exit, give the error that nobody has caught."""
    return getattr(sys, "last_value", None)


class ExitWatch:
    """Calls `finish` unless the program has failed, and later `close`. Either raises what nobody has heard of."""

    def __init__(self, close: Callable[[], None], finish: Callable[[], None] = lambda: None) -> None:
        self._close = close
        self._finish = finish
        self._pid = os.getpid()
        _hook_threads_shutdown()
        _watches.append(self)
        atexit.register(self._on_exit)

    def cancel(self) -> None:
        atexit.unregister(self._on_exit)
        with suppress(ValueError):
            _watches.remove(self)

    def _on_exit(self) -> None:
        self._attempt(self._close)

    def _attempt(self, stage: Callable[[], None]) -> bool:
        try:
            if os.getpid() == self._pid:
                stage()
        except CheckpointError as error:
            log.error("the program has ended, and its last save has failed: %s", error)
            if not uncaught():
                _fail_at_the_very_end()
            return False
        return True


@functools.cache
def _hook_threads_shutdown() -> None:
    """These hooks run in reverse, so this one comes before that of the thread pools."""
    with suppress(RuntimeError):  # they have run already
        threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


def _finish_all() -> None:
    watches = list(_watches)
    _watches[:] = []
    outcomes = [watch._attempt(watch._finish) for watch in watches if not uncaught()]
    if not all(outcomes) and multiprocessing.parent_process():
        raise SystemExit(1)  # a fork leaves by `os._exit`, with the status that this gives it


@functools.cache
def _fail_at_the_very_end() -> None:
    """Have the C library call `_exit(1)` once Python is done, so that all files are flushed and closed as usual."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    if multiprocessing.parent_process():
        # From Python 3.13 on a fork runs the `atexit` functions, and then calls this with a status that it has chosen.
        leave = os._exit
        vars(os)["_exit"] = lambda status: leave(status or 1)
