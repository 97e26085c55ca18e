"""A snapshot as a store, so that it is read, checked and resharded like any checkpoint.

Each object comes from the nearest place that has it sound: a keeper on this node, whose memory is mapped; a keeper
on another; then storage, if the same save was committed there.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import methodcaller
from typing import Any, NoReturn, TypeVar

import numpy as np

from ckpt_service.errors import CheckpointError, DamageError, MissingError, ServiceError
from ckpt_service.format import MANIFEST
from ckpt_service.format.index import INDEX
from ckpt_service.memory.arena import Arena
from ckpt_service.protocol import Peer, Stop, Transport
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.rank.connections.keeper_link import KeeperLink
from ckpt_service.storage.run import Snapshot
from ckpt_service.storage.stores import Folder, Location, Store

T = TypeVar("T")

_SILENCE_S = 30.0


class SnapshotStore(Store):
    """Serves one restore or follower. `stored` is the folder that the same save has in storage, if it was committed."""

    def __init__(
        self,
        snapshot: Snapshot,
        stored: Location,
        transport: Transport,
        stop: Stop | None = None,
        own: KeeperLink | None = None,
    ) -> None:
        self._snapshot = snapshot
        self._stored = stored
        self._transport = transport
        self._own = own
        self._position = snapshot.attempt.position
        self._node = transport.node
        self._stop = stop or Stop()
        self._locate = functools.cache(lambda name, rank: self._keeper(name).call(Keeper.locate, self._position, rank))
        self._arenas: dict[str, Arena | None] = {}
        self._lock = threading.Lock()
        self._distrusted: set[tuple[str, str | None]] = set()  # a keeper, and one of its objects or all
        self._last_read = threading.local()
        self.used_storage = False

    @property
    def folder(self) -> Folder:
        return Folder(self, "", Snapshot.path_of(self._snapshot.attempt))

    def get(self, path: str, max_bytes: int) -> bytes:
        name = path.lstrip("/")
        stored = methodcaller("get", name, max_bytes)
        if name in (MANIFEST, INDEX):
            holders = self._snapshot.metadata_holders
            at = self._position
            return self._nearest(name, holders, lambda one: self._keeper(one).call(Keeper.metadata, at, name), stored)
        (rank,) = _numbers(name)
        holders = self._snapshot.holders[rank]
        return self._nearest(name, holders, lambda keeper: self._locate(keeper, rank)[0] or b"", stored)

    def read_into(self, path: str, offset: int, into: memoryview) -> int:
        name = path.lstrip("/")
        rank, number = _numbers(name)

        def read(keeper: str) -> None:
            if arena := self._arena(keeper, rank):
                buffer = self._locate(keeper, rank)[2][number]
                data = np.frombuffer(arena.view(buffer, offset + len(into))[offset:], np.uint8)
            else:
                data = self._keeper(keeper).call(Keeper.read, self._position, rank, number, offset, len(into))
            np.copyto(np.frombuffer(into, np.uint8), data)

        self._nearest(name, self._snapshot.holders[rank], read, lambda folder: folder.read_into(name, offset, into))
        return len(into)

    def view(self, path: str, offset: int, count: int) -> memoryview | None:
        (rank, number) = _numbers(path.lstrip("/"))
        own = self._own
        with suppress(ServiceError, DamageError):
            if own and own.name in self._snapshot.holders[rank] and (pool := own.pool):
                return pool.view(self._locate(own.name, rank)[2][number], offset, count)
        return None

    def is_remote(self, path: str) -> bool:
        """The reading is spread over the keepers already."""
        return False

    def distrust_last_read(self) -> None:
        self._distrusted.add(self._last_read.source)

    def map_nearby(self) -> None:
        """Map the shards on this node now, so that they can be read even after their keepers have ended."""
        for rank, keepers in enumerate(self._snapshot.holders):
            for keeper in keepers:
                if self._arena(keeper, rank):
                    self._locate(keeper, rank)

    def close(self) -> None:
        """Let go of the keepers. Only storage is read from then on."""
        self._distrusted |= {(keeper, None) for keeper in (*self._snapshot.nodes, *self._snapshot.metadata_holders)}
        while self._arenas:
            if arena := self._arenas.popitem()[1]:
                arena.close()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError("a snapshot can only be read")

    put = _refuse
    create = _refuse
    put_file = _refuse
    size = _refuse
    modified_at = _refuse
    names = _refuse
    delete = _refuse

    @functools.cached_property
    def _storage(self) -> Folder:
        return self._stored.open(is_known=True)

    def _nearest(self, name: str, keepers: list[str], read: Callable[[str], T], stored: Callable[[Folder], T]) -> T:
        for keeper in sorted(keepers, key=lambda keeper: self._snapshot.nodes.get(keeper) != self._node):
            if not self._distrusted & {(keeper, name), (keeper, None)}:
                self._last_read.source = keeper, name
                try:
                    return read(keeper)
                except (ServiceError, DamageError):
                    if self._stop.done():
                        raise
                    self._distrusted.add((keeper, None))
        self._last_read.source = "", name
        try:
            result = stored(self._storage)
        except MissingError:
            raise DamageError(f"no keeper has a sound copy of {self.folder.url_of(name)}") from None
        self.used_storage = True
        return result

    def _arena(self, keeper: str, rank: int) -> Arena | None:
        with self._lock:
            if keeper not in self._arenas and self._snapshot.nodes[keeper] == self._node:
                handle = self._locate(keeper, rank)[1]
                self._arenas[keeper] = None
                with suppress(CheckpointError):
                    self._arenas[keeper] = Arena.attach(handle)
            return self._arenas.get(keeper)

    def _keeper(self, name: str) -> Peer[Keeper]:
        return replace(self._transport.peer(Keeper, name, _SILENCE_S), stop=self._stop)


def _numbers(name: str) -> list[int]:
    return [int(field) for field in name.partition(".")[0].split("-")[1:]]
