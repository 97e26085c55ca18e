"""A trainer's keeper, and its view of that keeper's buffers. Both are replaced when the keeper dies."""

import logging
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ckpt_service.actors import names
from ckpt_service.actors.coordinator import MARGIN_S
from ckpt_service.actors.keeper import KeeperActor
from ckpt_service.actors.processes import Process
from ckpt_service.actors.rpc import GoneError, Remote
from ckpt_service.errors import CheckpointError, ServiceError
from ckpt_service.memory.arena import Arena
from ckpt_service.protocol.messages import Caller
from ckpt_service.protocol.settings import Settings
from ckpt_service.storage.writer import Claim
from ckpt_service.transfer.pool import Pool

log = logging.getLogger("ckpt_service")


class KeeperLink:
    """Building one starts the keeper, without waiting for it. It can serve one generation after another."""

    def __init__(self, settings: Settings, coordinator: str) -> None:
        self._settings, self._coordinator = settings, coordinator
        self._lock = threading.Lock()
        self._serving: tuple[Caller, Claim]
        self._warmth: tuple[int, torch.device | None] = (0, None)
        self._process: Process | None = None
        self.pool: Pool | None = None
        self._start()

    def serve(self, caller: Caller, claim: Claim, check_storage: bool) -> None:
        with self._lock:
            self._serving = caller, claim
            self.remote.title = f"the keeper of rank {caller.rank}"
            try:
                self._attach(check_storage)
            except GoneError:
                self._replace()

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Meanwhile no other thread copies to its buffers, or replaces it."""
        if not self._lock.acquire(timeout=self._settings.stall_s):
            raise ServiceError("the copy of an earlier save has not ended")
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def in_use(self) -> Iterator[Pool]:
        with self.undisturbed():
            yield self.pool if self.pool and self.is_alive else self._replace()

    def look_after(self) -> None:
        """Replace a dead keeper now, unless a save is about to."""
        if not self.is_alive and self._lock.acquire(blocking=False):
            try:
                if not self.is_alive:
                    self._replace()
            except CheckpointError as error:
                log.warning("%s could not be replaced: %s", self.remote.title, error)
            finally:
                self._lock.release()

    def warm(self, total_bytes: int, device: torch.device | None) -> None:
        self._warmth = total_bytes, device
        if self.pool:
            self.pool.warm(*self._warmth)

    def close(self, linger: bool) -> None:
        """Call when no save is running. With `linger`, the keeper holds its snapshots for a successor."""
        self._close_pool()
        if linger:
            with suppress(CheckpointError):
                self.remote.call("retire")
        else:
            self.remote.kill()

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.is_alive

    def _start(self) -> None:
        settings, title = self._settings, self.remote.title if hasattr(self, "remote") else "this rank's keeper"
        self.name = names.keepers_of(self._coordinator, settings) + uuid.uuid4().hex
        arguments = settings, self._coordinator, Process.of(os.getpid())
        self.remote: Remote = Remote.start_here(
            KeeperActor, *arguments, name=self.name, title=title, timeout_s=settings.timeout_s + MARGIN_S
        )

    def _attach(self, check_storage: bool) -> Pool:
        handle = self.remote.call("serve", *self._serving, check_storage)
        process = Process.of(handle.pid)
        if self.pool is None:
            try:
                self.pool = Pool(Arena.attach(handle))
            except CheckpointError:
                self.remote.result(self.remote.ping())  # raises if the cause is its death
                raise
        self._process = process
        return self.pool

    def _replace(self) -> Pool:
        log.warning("%s has died, and is being replaced", self.remote.title)
        self._process = None
        self._close_pool()
        self._start()
        pool = self._attach(check_storage=False)
        pool.warm(*self._warmth)
        return pool

    def _close_pool(self) -> None:
        pool, self.pool = self.pool, None
        if pool:
            pool.close()
