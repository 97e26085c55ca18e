"""The trainer's view of its keeper's buffers, each reserved and registered with CUDA once."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.memory.arena import Arena, ArenaHandle
from ckpt_service.transfer.gpu import cuda

log = logging.getLogger("ckpt_service")

# A small state takes only the start of its one buffer.
_GRAIN_BYTES = 2 << 20
_WARMERS = 2


class Pool:
    def __init__(self, arena: Arena) -> None:
        self.buffer_bytes = arena.buffer_bytes
        self._arena = arena
        self._ready: dict[int, Tensor] = {}
        self._pinned: dict[int, torch.device] = {}
        self.pinning = object()  # is replaced whenever a buffer is unpinned
        self._lock = threading.Lock()
        self._warmers: list[threading.Thread] = []
        self._warmed = 0  # buffers that were given to them
        self._may_warm = threading.Event()
        self._may_warm.set()
        self._closed = False

    def buffer(self, number: int, nbytes: int, device: torch.device | None) -> Tensor:
        """At least `nbytes` from the start of a buffer, pinned if a CUDA `device` will copy to it."""
        if not self._is_ready(number, nbytes, device):
            with self._lock:
                self._prepare(number, nbytes, device)
        return self._ready[number]

    def view(self, number: int, offset: int, count: int) -> memoryview | None:
        """Part of a buffer that this process has written."""
        is_mine = self._is_ready(number, offset + count, None)
        if not is_mine:
            return None
        return self._arena.view(number, offset + count)[offset:]

    def warm(self, total_bytes: int, device: torch.device | None, cpus: set[int] | None = None) -> None:
        """Prepare buffers in the background, so that the first save does not wait for them, on the node of `cpus`."""
        # A last buffer that is needed only in part is left to the save, which knows how much.
        count = min(total_bytes // self.buffer_bytes, self._arena.buffers)
        cold = range(self._warmed, count)
        self._warmed = max(self._warmed, count)
        args = iter(cold), device, cpus
        for _ in cold[:_WARMERS]:
            self._warmers.append(threading.Thread(target=self._warm, args=args, name="ckpt-warm", daemon=True))
            self._warmers[-1].start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Warm no buffer meanwhile."""
        self._may_warm.clear()
        try:
            yield
        finally:
            self._may_warm.set()

    @property
    def handle(self) -> ArenaHandle:
        return self._arena.handle

    def close(self) -> None:
        """Unpin and unmap the buffers, when no copy is running."""
        self._closed = True
        self._may_warm.set()
        for thread in self._warmers:
            thread.join()
        with self._lock:
            for number in list(self._pinned):
                self._unpin(number)
            self._ready.clear()
            self._arena.close()

    def _warm(self, numbers: Iterator[int], device: torch.device | None, cpus: set[int] | None) -> None:
        try:
            if cpus:
                os.sched_setaffinity(0, cpus)  # memory comes from the node of the thread that first asks for it
            for number in numbers:
                self._may_warm.wait()
                with self._lock:
                    if self._closed:
                        return
                    self._arena.reserve(number, self.buffer_bytes)
                self._arena.touch(number)  # so that pinning is quick
                with self._lock:
                    # One that is there may be in use, and only its user may change it.
                    if number not in self._ready and not self._closed:
                        self._prepare(number, self.buffer_bytes, device)
                time.sleep(0)  # a save may be waiting for the lock
        except Exception as error:
            log.warning("%s", as_checkpoint_error(error))

    def _is_ready(self, number: int, nbytes: int, device: torch.device | None) -> bool:
        ready = self._ready.get(number)
        return ready is not None and ready.numel() >= nbytes and (device is None or number in self._pinned)

    def _prepare(self, number: int, nbytes: int, device: torch.device | None) -> None:
        if self._closed:
            raise CheckpointError("the Checkpointer was closed")
        if self._is_ready(number, nbytes, device):
            return
        self._unpin(number)
        nbytes = min(self.buffer_bytes, -(-nbytes // _GRAIN_BYTES) * _GRAIN_BYTES)
        self._arena.reserve(number, nbytes)
        buffer = torch.frombuffer(self._arena.view(number, nbytes), dtype=torch.uint8)
        if device is not None:
            cuda.pin(buffer, device)
            self._pinned[number] = device
        self._ready[number] = buffer

    def _unpin(self, number: int) -> None:
        if number in self._pinned:
            self.pinning = object()
            cuda.unpin(self._ready[number], self._pinned.pop(number))
