"""The coordinator's side of the memory tier.

A snapshot is a checkpoint whose objects lie in keepers. It is complete once every rank's shard is in its
keeper's cache, and its replica on another node's; then its manifest and index are put beside rank 0's
shard. One is taken at a time, and the keepers drop all before it but the newest complete one. Finding a
snapshot asks only the keepers, so it works for a new coordinator and for a new job. One that has diverged is
never taken.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from ckpt_service.errors import CheckpointError, ServiceError
from ckpt_service.format import Manifest, Position
from ckpt_service.format.index import INDEX
from ckpt_service.protocol import Patience, Peer, Settings, Tasks, Transport, is_set_within
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.saving.tier_save import TierSave
from ckpt_service.protocol.keeper.buffers import CacheInventory
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.protocol.messages.saving import ReplicaAssignment
from ckpt_service.protocol.names import keeper_prefix
from ckpt_service.storage.run import Attempt, Snapshot

T = TypeVar("T")

# A snapshot is staged at the optimizer's step, so its receipts are still on their way at the next boundary.
_RECEIPTS_S = 0.15
# A keeper on a lost node is silent until the cluster has noticed.
_SILENCE_S = 10.0
_STRAGGLERS_S = 0.2


def replica_ranks(nodes: Sequence[str]) -> list[int | None]:
    """Choose for each rank one on another node, whose keeper holds its replica. They share the load evenly."""
    by_node: dict[str, list[int]] = defaultdict(list)
    for rank, node in enumerate(nodes):
        by_node[node].append(rank)
    largest, *rest = sorted(by_node.values(), key=len, reverse=True)
    others = [rank for ranks in rest for rank in ranks]
    if not others:
        return [None] * len(nodes)
    if len(largest) > len(others):
        found = {rank: others[at % len(others)] for at, rank in enumerate(largest)}
        found |= dict(zip(others, largest, strict=False))
    else:
        ring = largest + others
        found = dict(zip(ring, ring[len(largest) :] + largest, strict=True))
    return [found[rank] for rank in range(len(nodes))]


class Snapshots:
    def __init__(
        self,
        run_id: str,
        settings: Settings,
        patience: Patience,
        transport: Transport,
        journal: Journal,
        on_settled: Callable[[TierSave], None],
    ) -> None:
        self._run_id = run_id
        self._settings = settings
        self._transport = transport
        self._on_settled = on_settled
        self._patience = patience
        self._tasks = Tasks(journal.warn)
        self._swept_generation = -1
        self.taking: TierSave | None = None  # the last one begun
        self.newest: Manifest | None = None  # complete, or restored from

    async def is_free(self, patient: bool) -> bool:
        """Whether the last one has ended. Only a `patient` caller waits for long."""
        taking = self.taking
        if taking is None:
            return True
        if patient:
            wait_s = self._settings.timeout_s
        else:
            wait_s = max(taking.worth_waiting_s, _RECEIPTS_S)
        return await is_set_within(taking.settled, wait_s)

    def begin(self, snapshot: TierSave, replicas: Sequence[int | None]) -> list[ReplicaAssignment]:
        keepers = snapshot.keepers
        keep = None
        if self.newest:
            keep = self.newest.position
        timeout_s = self._patience.join_s()
        holders = [None if other is None else keepers[other] for other in replicas]
        assignments = [ReplicaAssignment(keep, holder, [], timeout_s) for holder in holders]
        for load, other in zip(snapshot.plan.loads, replicas, strict=True):
            if other is not None:
                assignments[other].incoming_bytes.append(load)
        self.taking = snapshot
        self._tasks.start(self._see_through(snapshot, list(filter(None, (keepers[0], assignments[0].replica_to)))))
        return assignments

    async def abandon(self) -> None:
        """Give up the one being taken, unless all that it lacks is its manifest."""
        if self.taking:
            for rank in self.taking.missing:
                self.taking.report(rank, ServiceError("its group had ended"))
            await is_set_within(self.taking.settled, _STRAGGLERS_S)

    async def survey(self) -> list[Snapshot]:
        """This run's snapshots that were once complete, newest first, with whoever holds their shards now."""

        async def ask(name: str) -> None:
            with suppress(ServiceError):
                answers[name] = await self._keeper(name).ask(Keeper.inventory)

        answers: dict[str, CacheInventory] = {}
        asking = {asyncio.create_task(ask(name)) for name in await self._holders()}
        while asking:
            _, asking = await asyncio.wait(asking, timeout=_STRAGGLERS_S)
            found = self._collate(answers)
            if found and not found[0].lost and not (self.newest and found[0].attempt.position < self.newest.position):
                break
        for task in asking:
            task.cancel()
        return self._collate(answers)

    async def upload(self, snapshot: Snapshot, attempt: Attempt) -> tuple[bytes, Manifest]:
        """Have its holders store a snapshot's data in the folder of `attempt`. Returns what commits it."""
        position = snapshot.attempt.position

        async def store(rank: int) -> None:
            holders = snapshot.holders[rank]
            await self._from_any(holders, lambda keeper: keeper.ask(Keeper.store, position, rank, attempt))

        index = await self.index_of(snapshot)
        await asyncio.gather(*map(store, range(len(snapshot.holders))))
        return index, replace(snapshot.manifest, position=attempt.position)

    async def index_of(self, snapshot: Snapshot) -> bytes:
        position = snapshot.attempt.position
        return await self._from_any(snapshot.metadata_holders, lambda one: one.ask(Keeper.metadata, position, INDEX))

    async def _from_any(self, names: Sequence[str], ask: Callable[[Peer[Keeper]], Awaitable[T]]) -> T:
        for name in names[:-1]:
            with suppress(CheckpointError):
                return await ask(self._keeper(name, self._settings.timeout_s))
        return await ask(self._keeper(names[-1], self._settings.timeout_s))

    def _collate(self, answers: dict[str, CacheInventory]) -> list[Snapshot]:
        found: dict[Position, Snapshot] = {}
        answers = {name: inventory for name, inventory in answers.items() if inventory.run_id == self._run_id}
        for name, inventory in answers.items():
            for manifest in inventory.manifests:
                if manifest.position not in found:
                    found[manifest.position] = Snapshot(manifest, [], [[] for _ in range(manifest.world_size)], {})
                found[manifest.position].metadata_holders.append(name)
        for name, inventory in answers.items():
            for position, rank in inventory.shards:
                if position in found:
                    found[position].holders[rank].append(name)
                    found[position].nodes[name] = inventory.node
        return [found[position] for position in sorted(found, reverse=True)]

    async def _see_through(self, snapshot: TierSave, metadata_holders: Sequence[str]) -> None:
        try:
            index, manifest = await snapshot.metadata(self._run_id, self._patience.stall_s)
            keepers = [self._keeper(name, self._patience.join_s()) for name in metadata_holders]
            await asyncio.gather(*(keeper.ask(Keeper.keep_metadata, manifest, index) for keeper in keepers))
            if self.taking is not snapshot:
                raise ServiceError("its group had ended")
            snapshot.result = manifest.info(Snapshot.path_of(snapshot.attempt))
            self.newest = manifest
        except Exception as error:
            snapshot.fail("snapshot", error)
        snapshot.settle()
        self._on_settled(snapshot)
        if not isinstance(snapshot.result, CheckpointError) and self._swept_generation < snapshot.generation:
            self._swept_generation = snapshot.generation
            others = set(await self._holders()) - set(snapshot.keepers)
            await asyncio.gather(*(self._release(name, snapshot.attempt.position) for name in others))

    async def _release(self, name: str, newer: Position) -> None:
        with suppress(ServiceError):
            await self._keeper(name).ask(Keeper.release, self._run_id, newer)

    def _keeper(self, name: str, timeout_s: float = _SILENCE_S) -> Peer[Keeper]:
        return self._transport.peer(Keeper, name, timeout_s)

    async def _holders(self) -> list[str]:
        """List the keepers of this run that may hold snapshots, whichever job started them."""
        return await asyncio.to_thread(
            self._transport.names, keeper_prefix(self._settings.location.url, with_memory=True)
        )
