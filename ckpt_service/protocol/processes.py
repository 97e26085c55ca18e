"""Watching a process on this host. psutil tells it from a later one with the same id."""

from contextlib import suppress

import psutil


class Process:
    def __init__(self, pid: int) -> None:
        self.pid, self._process = pid, None
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)

    @property
    def is_alive(self) -> bool:
        try:
            return bool(self._process and self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False
        except OSError:  # this process has no descriptor to spare
            return psutil.pid_exists(self.pid)

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.kill()
