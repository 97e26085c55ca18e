"""Keeping one version from being dropped or deleted while it is read, for a bounded time."""

import functools
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ckpt_service.errors import CheckpointError, MissingError, StorageError
from ckpt_service.format import Attempt, Manifest
from ckpt_service.protocol import Transport
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.protocol.messages.saving import Tier
from ckpt_service.rank.restoring.snapshot_store import SnapshotStore
from ckpt_service.storage.run import LAPSE_S, Purpose, Run, Snapshot
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.storage.run.holds import is_being_deleted
from ckpt_service.storage.run.marks import IntentMarkers, reader
from ckpt_service.storage.stores import Location, in_parallel

log = logging.getLogger("ckpt_service")

MAX_LEASE_S = LAPSE_S
_SILENCE_S = 5.0


@dataclass
class Lease:
    """An open version. What is read from it is checked as ever, so a lease that has run out gives an error at worst."""

    checkpoint: Checkpoint
    seconds: float
    snapshot: Snapshot | None = None
    release: Callable[[], None] = lambda: None

    @property
    def attempt(self) -> Attempt:
        return self.checkpoint.manifest.attempt

    @property
    def tier(self) -> Tier:
        if self.snapshot:
            return Tier.MEMORY
        return Tier.STORAGE

    def describe(self) -> dict[str, Any]:
        """Give what `shared` takes, as JSON."""
        snapshot = self.snapshot
        holders = None
        if snapshot:
            holders = [snapshot.metadata_holders, snapshot.holders, snapshot.nodes]
        return {"manifest": self.checkpoint.manifest.encode().hex(), "holders": holders}

    @classmethod
    def shared(
        cls, location: Location, run: Run, transport: Transport | None, seconds: float, manifest: str, holders: Any
    ) -> "Lease":
        """Open the version on which another rank holds the lease."""
        decoded = Manifest.decode(bytes.fromhex(manifest), "a version's manifest")
        if holders and transport:
            return _open_snapshot(location, run, Snapshot(decoded, *holders), transport, seconds, lambda: None)
        return cls(Checkpoint(run.folder_of(decoded.attempt)), seconds)


def lease_checkpoint(run: Run, attempt: Attempt, token: str, seconds: float) -> Lease:
    """Mark a checkpoint as being read, and open it. Raises DamageError if it is being deleted."""
    markers = IntentMarkers(run, reader(token, math.ceil(seconds)))

    def release() -> None:
        with suppress(StorageError):
            markers.remove(Purpose.READING, [attempt])

    try:
        markers.add(Purpose.READING, [attempt])
    except StorageError:
        _warn_of_no_mark(run.folder.url)
    try:
        if is_being_deleted(run, attempt):
            raise MissingError(f"{run.folder_of(attempt).url} is being deleted")
        return Lease(Checkpoint(run.folder_of(attempt)), seconds, None, release)
    except BaseException:
        release()
        raise


def lease_snapshot(
    location: Location, run: Run, snapshot: Snapshot, transport: Transport, token: str, seconds: float
) -> Lease | None:
    """Have one holder of each shard keep it, and open it. Returns None if one of them has no room for that."""
    node = transport.node
    holders = [[min(names, key=lambda name: snapshot.nodes[name] != node)] for names in snapshot.holders]
    snapshot = snapshot._replace(holders=holders, metadata_holders=snapshot.metadata_holders[:1])
    names = dict.fromkeys([*snapshot.metadata_holders, *(name for (name,) in holders)])
    keepers = [transport.peer(Keeper, name, _SILENCE_S) for name in names]
    position = snapshot.attempt.position

    def release() -> None:
        for keeper in keepers:
            keeper.tell(Keeper.end_lease, token, position)

    try:
        if all(in_parallel(lambda keeper: keeper.call(Keeper.lease, token, position, seconds), keepers)):
            return _open_snapshot(location, run, snapshot, transport, seconds, release)
    except BaseException:
        release()
        raise
    release()
    return None


def _open_snapshot(
    location: Location, run: Run, snapshot: Snapshot, transport: Transport, seconds: float, release: Callable[[], None]
) -> Lease:
    def close() -> None:
        store.close()
        with suppress(CheckpointError):
            release()

    store = SnapshotStore(snapshot, location.beside(run.folder_of(snapshot.attempt).url), transport)
    try:
        store.map_nearby()
        return Lease(Checkpoint(store.folder, manifest=snapshot.manifest), seconds, snapshot, close)
    except BaseException:
        store.close()
        raise


@functools.cache
def _warn_of_no_mark(url: str) -> None:
    log.warning("%s cannot be written to from here, so its job may delete a checkpoint while it is being read", url)
