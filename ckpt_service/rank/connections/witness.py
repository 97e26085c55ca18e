"""The thread that tells a rank's keeper where the process is. It sleeps until asked, and lasts as long as the process.

`protocol/keeper/observer.py` is the other side.
"""

import faulthandler
import fcntl
import functools
import json
import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from ckpt_service.protocol.messages.hangs import DUMP_SIGNAL, Descriptor, Question, WitnessHandle
from ckpt_service.rank.connections import flight_recorder

log = logging.getLogger("ckpt_service")


def witness() -> WitnessHandle | None:
    """Start this process's witness, unless it has one. A job can do without, if the process has no room for it."""
    try:
        return _witness_of(os.getpid()).for_a_job()
    except (OSError, RuntimeError):
        return None


class _Errands:
    """A thread for what may wait for ever, for a lock that a hung thread holds. At most one more waits behind it."""

    def __init__(self) -> None:
        self._waiting = SimpleQueue[Callable[[], None]]()
        threading.Thread(target=self._run, name="ckpt-errands", daemon=True).start()

    def add(self, errand: Callable[[], None]) -> None:
        if self._waiting.empty():
            self._waiting.put(errand)

    def _run(self) -> None:
        while True:
            with suppress(Exception):  # the keeper does without the answer
                self._waiting.get()()


class _Witness:
    """Waits only for a question or for the GIL, so its keeper can tell by it that another thread holds that.

    To start a thread would be a third kind of wait.
    """

    has_signal = False  # a fork inherits this together with the handler

    def __init__(self) -> None:
        self._answers = os.memfd_create("ckpt-witness")
        try:
            self._questions, write_end = os.pipe()
        except OSError:
            os.close(self._answers)
            raise
        self._logging = _Errands()
        self._recording = _Errands()
        _append_only(self._answers)
        thread = threading.Thread(target=self._serve, name="ckpt-witness", daemon=True)
        thread.start()
        assert thread.native_id
        self._handle = WitnessHandle(_named(write_end), _named(self._answers), thread.native_id, takes_signal=False)

    def for_a_job(self) -> WitnessHandle:
        """Take the signal each time. A framework that puts back the handlers that Python knows of removes ours."""
        if not _is_handled(DUMP_SIGNAL):
            faulthandler.unregister(DUMP_SIGNAL)  # or else it takes its handler to be still in place
            _Witness.has_signal = True
        elif signal.getsignal(DUMP_SIGNAL) != signal.SIG_DFL:
            _Witness.has_signal = False
        if _Witness.has_signal:
            faulthandler.register(DUMP_SIGNAL, self._answers, all_threads=True)
        return self._handle._replace(takes_signal=_Witness.has_signal)

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {DUMP_SIGNAL})
        unread = b""
        with suppress(OSError):  # the program has closed our descriptors
            while more := os.read(self._questions, 1 << 16):
                *lines, unread = (unread + more).split(b"\n")
                # The keeper has given up on all but the last.
                for line in [line for line in lines if line][-1:]:
                    with suppress(ValueError):  # it was cut short
                        self._answer(Question(*json.loads(line)))

    def _answer(self, question: Question) -> None:
        def warn() -> None:
            log.warning("%s", question.warning)
            self._write(question.token)

        def tell_collectives() -> None:
            self._write(question.token + json.dumps(flight_recorder.collectives()))

        if question.warning:
            self._logging.add(warn)
            return
        faulthandler.dump_traceback(self._answers, all_threads=True)  # it keeps the GIL, and holds on to no frame
        self._write(question.token)
        self._recording.add(tell_collectives)

    def _write(self, line: str) -> None:
        os.write(self._answers, f"{line}\n".encode())


@functools.cache
def _witness_of(pid: int) -> _Witness:
    """A fork has another `pid`, and none of its parent's threads."""
    return _Witness()


def _append_only(descriptor: int) -> None:
    """Write at the end, also after the keeper has emptied the file."""
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)


def _named(descriptor: int) -> Descriptor:
    return Descriptor(descriptor, os.fstat(descriptor).st_ino)


def _is_handled(number: int) -> bool:
    """Ask the kernel, since Python does not know of the handlers that libraries install."""
    _, _, rest = Path("/proc/self/status").read_bytes().partition(b"\nSigCgt:")
    caught = int(rest.partition(b"\n")[0] or b"0", 16)
    return bool(caught >> (number - 1) & 1) or signal.getsignal(number) != signal.SIG_DFL
