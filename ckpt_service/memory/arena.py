"""A keeper's buffers: one sparse file in memory, which its trainer maps too. Needs no torch.

It is a memfd, so it ignores the size of /dev/shm, and vanishes with the last process that holds it.
"""

import ctypes
import mmap
import os
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from ckpt_service.errors import BudgetError, CheckpointError, explain
from ckpt_service.format.part import MAX_OBJECT_BYTES
from ckpt_service.memory import host
from ckpt_service.memory.ledger import Ledger

BUFFER_BYTES = MAX_OBJECT_BYTES
_NAME = "ckpt-service"


class ArenaHandle(NamedTuple):
    pid: int
    descriptor: int
    inode: int
    buffer_bytes: int
    buffers: int
    threshold: float  # the share of the host's memory that must not be passed

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.descriptor}"


def arena_sizes(host_bytes: int | None, fine: bool) -> tuple[int, int]:
    """Give the bytes of an arena, and of each of its buffers. A `fine` one wastes less on the ends of shards."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    total = min(total, host_bytes or total)
    # At least two, so that one fills while the other drains.
    fewest_buffers = 64 if fine else 2
    power_of_two = 1 << ((total // fewest_buffers).bit_length() - 1)
    return total, min(BUFFER_BYTES, power_of_two)


class Arena:
    def __init__(self, descriptor: int, buffer_bytes: int, buffers: int, threshold: float) -> None:
        self.buffer_bytes = buffer_bytes
        self.buffers = buffers
        self._threshold = threshold
        self._descriptor = descriptor
        self.ledger = Ledger(descriptor, buffer_bytes * buffers)
        self._reserved: dict[int, int] = {}
        self._map = mmap.mmap(descriptor, buffer_bytes * buffers)
        # DataLoader workers are forks, and would keep the memory alive.
        self._map.madvise(mmap.MADV_DONTFORK)

    @classmethod
    def create(cls, host_bytes: int | None, fine: bool = False, threshold: float = 1.0) -> Self:
        """Make an arena, which takes memory only as it is reserved."""
        total, buffer_bytes = arena_sizes(host_bytes, fine)
        try:
            descriptor = _create_memfd()
            os.ftruncate(descriptor, total // buffer_bytes * buffer_bytes)
            return cls(descriptor, buffer_bytes, total // buffer_bytes, threshold)
        except OSError as error:
            raise BudgetError(
                f"cannot map {total} bytes for buffers: {explain(error)}. Lower Staging(host_bytes=...), or raise "
                "this process's limits"
            ) from error

    @classmethod
    def attach(cls, handle: ArenaHandle) -> Self:
        path = handle.path
        try:
            if os.stat(path).st_ino != handle.inode:
                raise OSError("it is another process's file")
            return cls(os.open(path, os.O_RDWR), handle.buffer_bytes, handle.buffers, handle.threshold)
        except OSError as error:
            raise CheckpointError(
                f"cannot share memory with this rank's keeper through {path}: {explain(error)}. The trainer must "
                "run in the same container as its Ray node, and as the same user"
            ) from error

    @property
    def handle(self) -> ArenaHandle:
        inode = os.fstat(self._descriptor).st_ino
        return ArenaHandle(os.getpid(), self._descriptor, inode, self.buffer_bytes, self.buffers, self._threshold)

    def reserve(self, buffer: int, nbytes: int) -> None:
        """Reserve a buffer's memory. Writing to shared memory that is not ends in SIGBUS when the host runs out."""
        if (more := nbytes - self._reserved.get(buffer, 0)) <= 0:
            return
        what = f"buffer {buffer + 1}"
        advice = "Set Staging(host_bytes=...) to what the host can spare"
        host.require(more, what, advice, self._threshold)
        try:
            os.posix_fallocate(self._descriptor, buffer * self.buffer_bytes, nbytes)
        except OSError as error:
            raise BudgetError(f"cannot reserve host memory for {what}: {error.strerror}. {advice}") from error
        self._reserved[buffer] = nbytes

    def has_room_for(self, buffers: int) -> bool:
        """Whether the host could spare the memory of so many more buffers."""
        with suppress(BudgetError):
            host.require(buffers * self.buffer_bytes, "", "", self._threshold)
            return True
        return False

    def touch(self, buffer: int) -> None:
        """Map the pages of a reserved buffer into this process, without the GIL and without changing a byte."""
        np.frombuffer(self.view(buffer, self.buffer_bytes), np.uint8)[:: mmap.PAGESIZE].max()

    def write(self, buffer: int, data: np.ndarray) -> None:
        self.reserve(buffer, len(data))
        np.copyto(np.frombuffer(self.view(buffer, len(data)), np.uint8), data)  # without the GIL

    def discard(self, buffer: int) -> None:
        self._reserved.pop(buffer, None)
        self._map.madvise(mmap.MADV_REMOVE, buffer * self.buffer_bytes, self.buffer_bytes)

    def view(self, buffer: int, nbytes: int) -> memoryview:
        start = buffer * self.buffer_bytes
        return memoryview(self._map)[start : start + nbytes]

    def close(self) -> None:
        """The mapping goes with the last view of it."""
        os.close(self._descriptor)
        del self._map


def _create_memfd() -> int:
    """A Python that was built for an old C library, as conda's is, has no `os.memfd_create`."""
    close_on_exec = 1
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(_NAME.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _let_go_after_fork() -> None:
    """Close a fork's descriptors of arenas, those that mmap keeps for itself too. Their numbers stay taken."""
    with suppress(OSError), open(os.devnull) as nothing:
        for number in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/self/fd/{number}").startswith(f"/memfd:{_NAME} "):
                    os.dup2(nothing.fileno(), int(number), inheritable=False)


os.register_at_fork(after_in_child=_let_go_after_fork)
