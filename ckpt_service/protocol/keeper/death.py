"""Noticing at once that a trainer has died, and learning how, without being its parent."""

import asyncio
import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path

from ckpt_service.protocol import is_set_within
from ckpt_service.protocol.processes import Process

_WATCH_S = 0.2
# From linux/pidfd.h. Since Linux 6.15 it tells how a process has ended, also once its parent has collected it.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")
_EXIT_CODE_FIELD = 49  # in /proc/PID/stat, after the command's name


class DeathWatch:
    """Build it on the keeper's loop, while the process lives."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._is_over = asyncio.Event()
        self._pidfd: int | None = None
        self.exit_code: int | None = None  # negative for a signal, as in `subprocess`. None if it is not known.
        with suppress(OSError, AttributeError):  # the kernel or this build of Python has none, so it only polls
            self._pidfd = os.pidfd_open(process.pid)

    def cancel(self) -> None:
        self._is_over.set()

    async def wait(self) -> bool:
        """Wait until the process has died, or else return False once the watch is cancelled. Call it once."""
        loop = asyncio.get_running_loop()
        if self._pidfd is not None:
            loop.add_reader(self._pidfd, self._is_over.set)
        try:
            while self._process.is_alive and not await is_set_within(self._is_over, _WATCH_S):
                pass
            if self._process.is_alive:
                return False
            status = self._status_of_zombie() or self._status_from_pidfd()
            if status is not None:
                self.exit_code = os.waitstatus_to_exitcode(status)
            return True
        finally:
            if self._pidfd is not None:
                loop.remove_reader(self._pidfd)
                os.close(self._pidfd)

    def _status_of_zombie(self) -> int | None:
        """Read it before the parent has collected it. Whoever may not see it reads 0."""
        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{self._process.pid}/stat").read_bytes().rpartition(b") ")[2].split()
            if fields[0] == b"Z":
                return int(fields[_EXIT_CODE_FIELD])
        return None

    def _status_from_pidfd(self) -> int | None:
        if self._pidfd is None:
            return None
        with suppress(OSError):
            answer = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            known, status = _PIDFD_INFO.unpack(answer)
            if known & _PIDFD_INFO_EXIT:
                return int(status)
        return None
