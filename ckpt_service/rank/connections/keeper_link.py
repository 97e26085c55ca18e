"""A trainer's keeper, and its view of that keeper's buffers. Both are replaced when the keeper dies."""

import logging
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import torch

from ckpt_service.errors import CheckpointError, GoneError, ServiceError
from ckpt_service.format.part import RankPart
from ckpt_service.memory.arena import Arena
from ckpt_service.protocol import MARGIN_S, Patience, Peer, Settings, Stop, Transport, names
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.protocol.messages.job import Caller
from ckpt_service.protocol.messages.saving import Ticket, Tier
from ckpt_service.protocol.processes import Process
from ckpt_service.rank.connections.custody import Custody
from ckpt_service.rank.connections.witness import witness
from ckpt_service.storage.run import Claim
from ckpt_service.transfer.host.numa import cpus_near
from ckpt_service.transfer.host.pool import Pool

log = logging.getLogger("ckpt_service")

# A call to the keeper holds the GIL for longer than the copies to a batch of buffers do.
_TELL_EVERY_S = 0.1
# The same while the keeper has nothing to do with the buffers yet, or is in no hurry.
_TELL_AT_LEISURE_S = 0.5


class KeeperLink:
    """Starts a keeper, without waiting for it. It can serve one generation after another.

    With a `custody`, its snapshots outlive the cluster.
    """

    def __init__(
        self, transport: Transport, settings: Settings, coordinator: str, custody: Custody | None = None
    ) -> None:
        self._custody = custody
        self._witness = witness()
        self._transport = transport
        self._settings = settings
        self._coordinator = coordinator
        self._patience = Patience(settings)
        self._lock = threading.Lock()
        self._serving: tuple[Caller, Claim]
        self._warmth: tuple[int, torch.device | None] = (0, None)
        self.process: Process | None = None
        self.pool: Pool | None = None
        self.peer: Peer[Keeper]
        self._start("this rank's keeper")

    def serve(self, caller: Caller, claim: Claim, check_storage: bool, patience: Patience) -> None:
        with self._lock:
            self._patience = patience
            self._serving = caller, claim
            self.peer = replace(self.peer, title=f"the keeper of rank {caller.rank}")
            try:
                self._attach(check_storage)
            except GoneError:
                self._replace()
            if self._custody:
                self._custody.take_over()

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Keep other threads from copying to its buffers, or replacing it."""
        if not self._lock.acquire(timeout=self._patience.stall_s()):
            raise ServiceError("the copy of an earlier save has not ended")
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def in_use(self) -> Iterator[Pool]:
        with self.undisturbed():
            if self.pool and self.is_alive:
                yield self.pool
            else:
                yield self._replace()

    def restart_if_dead(self) -> None:
        """Replace a dead keeper now, unless a save is about to."""
        if not self.is_alive and self._lock.acquire(blocking=False):
            try:
                if not self.is_alive:
                    self._replace()
            except CheckpointError as error:
                log.warning("%s could not be replaced: %s", self.peer.title, error)
            finally:
                self._lock.release()

    def warm(self, total_bytes: int, device: torch.device | None) -> None:
        self._warmth = total_bytes, device
        if self.pool:
            self._warm(self.pool)

    def close(self, linger: bool) -> None:
        """End the keeper, when no save is running. With `linger`, it first holds its snapshots for a successor."""
        self._let_go(linger)
        if linger:
            with suppress(CheckpointError):
                self.peer.call(Keeper.retire)
        else:
            self.peer.endpoint.stop()

    def abandon(self) -> None:
        """Have the keeper end once its uploads have, and do not wait for that."""
        self.peer.tell(Keeper.retire, False)
        self._let_go(linger=False)

    @property
    def is_alive(self) -> bool:
        return self.process is not None and self.process.is_alive and self._node == self._transport.node

    def _start(self, title: str) -> None:
        settings = self._settings
        coordinator = self._coordinator
        self._node = self._transport.node
        self.name = names.keepers_of(coordinator, settings) + uuid.uuid4().hex
        started = self._transport.start(Keeper, self.name, settings, coordinator, os.getpid())
        self.peer = replace(started, title=title, timeout_s=settings.timeout_s + MARGIN_S)

    def _attach(self, check_storage: bool) -> Pool:
        handle = self.peer.call(Keeper.attach, *self._serving, check_storage, self._witness)
        process = Process(handle.pid)
        if self.pool is None:
            try:
                self.pool = Pool(Arena.attach(handle))
            except CheckpointError:
                self.peer.call(Keeper.ping)  # raises if the cause is its death
                raise
        if self._custody:
            self.peer.call(Keeper.keep_ledger)
            self._custody.guard(self.pool.handle)
        self.process = process
        return self.pool

    def _replace(self) -> Pool:
        log.warning("%s has died, and is being replaced", self.peer.title)
        if self.process:
            self.process.kill()  # one whose node has left the cluster may still hold its memory
        self.process = None
        self._close_pool()
        self._start(self.peer.title)
        pool = self._attach(check_storage=False)
        self._warm(pool)
        return pool

    def _warm(self, pool: Pool) -> None:
        total_bytes, device = self._warmth
        cpus = None
        if device:
            cpus = cpus_near(device)
        if cpus:
            self.peer.tell(Keeper.stay_on, cpus)
        pool.warm(total_bytes, device, cpus)

    def _let_go(self, linger: bool) -> None:
        if self._custody:
            self._custody.close(linger)
        self._close_pool()

    def _close_pool(self) -> None:
        pool = self.pool
        self.pool = None
        if pool:
            pool.close()


class KeeperSink:
    """Implements `Sink` with the buffers that the keeper lends."""

    def __init__(
        self, keeper: Peer[Keeper], stop: Stop, pool: Pool, ticket: Ticket, device: torch.device | None
    ) -> None:
        self._keeper = keeper
        self._stop = stop
        self._pool = pool
        self._ticket = ticket
        self._device = device
        self._position = ticket.attempt.position
        self.wanted: list[int] = []
        self.taken: dict[int, int] = {}  # the buffer of each object
        self._untold: list[int] = []
        self._told_at = 0.0

    def open(self, parts: Mapping[Tier, RankPart], spread_s: float) -> None:
        longest = max(parts.values(), key=lambda part: part.object_count)
        self._sizes: list[int] = np.diff(longest.objects).tolist()
        self.wanted, lent = self._keeper.call(Keeper.begin, self._ticket, parts, spread_s)
        self._lent = deque(lent)
        replicas = self._ticket.replicas
        is_urgent = (self._ticket.durable and not spread_s) or (replicas and replicas.replica_to)
        self._tell_every_s = _TELL_EVERY_S
        if not is_urgent and len(lent) == len(self.wanted):
            self._tell_every_s = _TELL_AT_LEISURE_S
            self._told_at = time.monotonic()

    @property
    def has_buffer(self) -> bool:
        return bool(self._lent)

    def take(self, numbers: Sequence[int]) -> list[torch.Tensor]:
        if not self._lent:
            self._tell()
            wanted = len(self.wanted) - len(self.taken)
            self._lent.extend(replace(self._keeper, stop=self._stop).call(Keeper.acquire, self._position, wanted))
        buffers = []
        for number in numbers[: len(self._lent)]:
            self.taken[number] = self._lent.popleft()
            buffers.append(self._pool.buffer(self.taken[number], self._sizes[number], self._device))
        return buffers

    def filled(self, numbers: Sequence[int]) -> None:
        self._untold += numbers
        if time.monotonic() > self._told_at + self._tell_every_s:
            self._tell()

    def _tell(self) -> None:
        if self._untold:
            self._keeper.tell(Keeper.filled, self._position, {number: self.taken[number] for number in self._untold})
            self._untold = []
            self._told_at = time.monotonic()
