"""Telling whether a process on this host is still the one that it was: ids are used again."""

import os
from typing import NamedTuple, Self


class Process(NamedTuple):
    pid: int
    started: str | None  # None once it has ended

    @classmethod
    def of(cls, pid: int) -> Self:
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return cls(pid, None)
        return cls(pid, None if fields[0] in (b"Z", b"X") else fields[19].decode())

    @property
    def is_alive(self) -> bool:
        try:
            return self.started is not None and Process.of(self.pid) == self
        except OSError:  # this process has no descriptor to spare
            return os.path.exists(f"/proc/{self.pid}")
