"""Looking at a trainer from outside, through /proc and the trainer's witness. Every method blocks for a few seconds.

The witness is a Python thread, so it cannot answer while another holds the GIL. Only then is it sent a signal, whose
handler writes the stacks without the GIL. That is safe just because no other thread can be running Python code. The
signal goes to the witness's thread, so that it interrupts no system call of the program's.
"""

import fcntl
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ckpt_service.protocol.keeper import stacks
from ckpt_service.protocol.messages.hangs import (
    DUMP_SIGNAL,
    Collectives,
    Condition,
    Descriptor,
    Look,
    Place,
    Question,
    Usage,
    WitnessHandle,
)

ANSWER_S = 2.0
_POLL_S = 0.02
_SETTLING_S = 0.2
# A thread that waits for the GIL wakes every 5 ms. One that the host has no time for does not.
_FEWEST_WAKEUPS = 5
_MAX_ANSWER_BYTES = 4 << 20


class Observer:
    def __init__(self, pid: int, witness: WitnessHandle) -> None:
        self._pid = pid
        self._witness = witness

    def look(self, training_thread: int) -> Look:
        try:
            process = psutil.Process(self._pid)
            status = process.status()
            if status == psutil.STATUS_STOPPED:
                return Look(Condition.STOPPED)
            if status == psutil.STATUS_TRACING_STOP:
                return Look(Condition.STOPPED, Place.OUTSIDE)
            look = Look(Condition.UNSEEN, usage=_usage(process), is_in_kernel=self._is_in_kernel())
            with self._answers() as read:
                return self._completed(look, read, training_thread)
        except (OSError, psutil.Error):
            return Look(Condition.UNSEEN)

    def warn(self, text: str) -> None:
        """Have the trainer log a warning. If it cannot, write that to its standard error."""
        with suppress(OSError), self._answers() as read:
            if self._is_answered(read, self._ask(text)):
                return
        flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
        with suppress(OSError), open(os.open(f"/proc/{self._pid}/fd/2", flags), "wb", buffering=0) as stderr:
            stderr.write(f"{text}\n".encode(errors="replace"))

    def _completed(self, look: Look, read: Callable[[], str], training_thread: int) -> Look:
        token = self._ask()
        if self._is_answered(read, token):
            self._is_answered(read, token, lines=2)
            dump, _, rest = read().partition(f"{token}\n")
            look = look._replace(condition=Condition.ANSWERS, collectives=_collectives(rest, token))
            return stacks.with_stack(look, stacks.parse(dump), training_thread)
        if not self._is_waiting_for_gil() or token in read():
            return look
        look = look._replace(condition=Condition.HOLDS_GIL)
        if not self._witness.takes_signal:
            return look
        os.kill(self._witness.thread_id, DUMP_SIGNAL)  # Linux gives it to the thread that is named, if that takes it
        if dump := _once_written(read):
            return stacks.with_stack(look, stacks.parse(dump), training_thread)
        return look

    @contextmanager
    def _answers(self) -> Iterator[Callable[[], str]]:
        """Give a function that reads what is written from now on. A trainer has a keeper for each of its jobs."""
        with self._opened(self._witness.answers, os.O_RDWR) as answers:
            fcntl.flock(answers, fcntl.LOCK_EX)
            try:
                os.ftruncate(answers, 0)
                yield lambda: os.pread(answers, _MAX_ANSWER_BYTES, 0).decode(errors="replace")
            finally:
                fcntl.flock(answers, fcntl.LOCK_UN)

    def _ask(self, warning: str = "") -> str:
        question = Question(uuid.uuid4().hex, warning)
        with suppress(BlockingIOError), self._opened(self._witness.questions, os.O_WRONLY) as questions:
            os.write(questions, f"\n{json.dumps(question)}\n".encode())  # the one before may have been cut short
        return question.token

    def _is_answered(self, read: Callable[[], str], token: str, lines: int = 1) -> bool:
        deadline = time.monotonic() + ANSWER_S
        while read().count(token) < lines:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        return True

    @contextmanager
    def _opened(self, descriptor: Descriptor, flags: int) -> Iterator[int]:
        path = f"/proc/{self._pid}/fd/{descriptor.number}"
        if os.stat(path).st_ino != descriptor.inode:
            raise FileNotFoundError(path)
        opened = os.open(path, flags | os.O_NONBLOCK)
        try:
            yield opened
        finally:
            os.close(opened)

    def _is_waiting_for_gil(self) -> bool:
        before = self._wakeups()
        time.sleep(_SETTLING_S)
        return self._wakeups() - before >= _FEWEST_WAKEUPS

    def _wakeups(self) -> int:
        status = Path(f"/proc/{self._pid}/task/{self._witness.thread_id}/status").read_bytes()
        _, _, rest = status.partition(b"\nvoluntary_ctxt_switches:")
        return int(rest.partition(b"\n")[0] or 0)

    def _is_in_kernel(self) -> bool:
        for stat in Path(f"/proc/{self._pid}/task").glob("*/stat"):
            with suppress(OSError):  # that thread has ended
                if stat.read_bytes().rpartition(b") ")[2].startswith(b"D"):
                    return True
        return False


def _once_written(read: Callable[[], str]) -> str:
    """Wait for the signal's dump, which has no mark at its end."""
    deadline = time.monotonic() + ANSWER_S
    dump = ""
    while time.monotonic() < deadline:
        before = dump
        time.sleep(_SETTLING_S)
        dump = read()
        if dump and dump == before:
            break
    return dump


def _collectives(answer: str, token: str) -> tuple[Collectives, ...]:
    with suppress(ValueError, TypeError):  # the flight recorder has not answered in time
        line = answer.partition(token)[2].partition("\n")[0]
        return tuple(Collectives(*fields) for fields in json.loads(line))
    return ()


def _usage(trainer: psutil.Process) -> Usage:
    """Add up what the program uses. It may be waiting for a loader's workers, or for an evaluation in a child."""
    children = trainer.children(recursive=True)
    our_sessions = {child.pid for child in children if _is_ours(child)}
    cpu_s = 0.0
    io_bytes = 0
    memory_bytes = 0
    for process in [trainer, *children]:
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) in our_sessions:
                continue
            times = process.cpu_times()
            cpu_s += times.user + times.system + times.children_user + times.children_system
            memory_bytes += process.memory_info().rss
            with suppress(AttributeError):  # the kernel does not count it
                counters = process.io_counters()
                io_bytes += counters.read_chars + counters.write_chars
    return Usage(cpu_s, io_bytes, memory_bytes)


def _is_ours(process: psutil.Process) -> bool:
    """Tell a relay or a custodian. Each leads a session, and a private cluster's processes are in the relay's."""
    with suppress(psutil.Error):
        return " -P -m ckpt_service." in " ".join(process.cmdline())
    return False
