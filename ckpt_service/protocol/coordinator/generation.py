"""One process group of a job, as the coordinator sees it."""

import asyncio
import math

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.format import Kind
from ckpt_service.protocol import HeardTimeouts, Patience, is_set_in_time, now
from ckpt_service.protocol.coordinator.barriers import Barriers
from ckpt_service.protocol.coordinator.control.ballots import Ballots
from ckpt_service.protocol.coordinator.saving.planner import SavePlan, differing_keys, make_plan
from ckpt_service.protocol.coordinator.saving.snapshots import replica_ranks
from ckpt_service.protocol.messages.job import Departure, JoinResult, RankInfo, RankProgress, Speaker
from ckpt_service.protocol.messages.saving import Postponement, RankInventory, Ticket


class Generation:
    def __init__(self, number: int, world_size: int, patience: Patience) -> None:
        self.number = number
        self.world_size = world_size
        self.patience = patience
        self.group_timeouts = HeardTimeouts()
        self.barriers = Barriers(world_size)
        self.ballots = Ballots(world_size, patience.join_s)
        self.nodes: list[str] = []
        self.hosts: list[str] = []  # by name, for people
        self.host_count = 0
        self._ranks_on: dict[str, list[int]] = {}  # by node
        self.keepers: list[str] = []
        self.replicas: list[int | None] = []
        self.progress: dict[int, RankProgress] = {}
        self.joined: JoinResult | None = None
        self.ended: CheckpointError | None = None
        # Ranks that may have missed a ticket which others got from the coordinator before.
        self.behind: set[int] = set()
        # Each rank's last join: its serial and its answer.
        self.joins: dict[int, tuple[int, asyncio.Future[Ticket | Postponement | None]]] = {}
        self.entered = asyncio.Event()
        self._first_waited_at = math.inf
        self.rank_specific_digests: dict[int, bytes] = {}  # of what may differ between ranks, as each last gave them
        self.sightings: dict[int, bytes] = {}
        self._inventory: dict[int, tuple[int, RankInventory]] = {}
        self._catalogs: dict[bytes, bytes] = {}  # since the last plan
        self._plans: dict[Kind, tuple[frozenset[int], SavePlan]] = {}

    @property
    def is_deserted(self) -> bool:
        """Whether it has had ranks, and all have left."""
        return 0 < len(self.barriers.gone) == self.world_size

    def admit(self, members: list[RankInfo], joined: JoinResult) -> JoinResult:
        """Let the ranks in. Returns `joined`, which tells of the run, with what they must know of each other."""
        self._place(members)
        commands = {member.command.ballot: member.command for member in members if member.command}
        self.joined = joined._replace(
            commands=tuple(commands.values()),
            block_bytes=min(member.block_bytes for member in members),
            is_on_one_node=len(self._ranks_on) == 1,
        )
        self.entered.set()
        return self.joined

    def host_of(self, rank: int) -> str:
        """Name it, or give nothing until all ranks have entered."""
        if not self.hosts:
            return ""
        return self.hosts[rank]

    def speaker_of(self, rank: int) -> Speaker | None:
        """Name the keeper of the first rank on the same node, unless that would only add a hop."""
        ranks = self._ranks_on[self.nodes[rank]]
        keeper = self.keepers[ranks[0]]
        if not keeper or len(ranks) in (1, self.world_size):
            return None
        return Speaker(keeper, len(ranks))

    def _place(self, members: list[RankInfo]) -> None:
        """Note where the ranks and their keepers are, and which ranks have not heard of the latest save."""
        self.nodes = [member.node for member in members]
        self.hosts = [member.host for member in members]
        self.host_count = len(set(self.hosts))
        for rank, node in enumerate(self.nodes):
            self._ranks_on.setdefault(node, []).append(rank)
        self.keepers = [member.keeper or "" for member in members]
        self.replicas = replica_ranks(self.nodes)
        heard = [member.lineage.sequence if member.lineage else 0 for member in members]
        newest = max(heard)
        self.behind = {rank for rank, sequence in enumerate(heard) if sequence < newest}

    async def wait_until_entered(self) -> None:
        """Wait until all ranks have entered. A call can reach a new coordinator before they have.

        All calls share one deadline, or a rank that was lost with the old coordinator would hold up each save anew.
        """
        if not self.entered.is_set():
            self._first_waited_at = min(self._first_waited_at, now())
            spent_s = now() - self._first_waited_at
            await is_set_in_time(self.entered, lambda: self.patience.join_s() - spent_s)
        if self.ended or self.joined is None:
            timeout_s = self.patience.join_s()
            missing = f"the coordinator was replaced, and not every rank has reached the new one within {timeout_s:g} s"
            raise as_checkpoint_error(self.ended or ServiceError(missing))

    def leave(self, rank: int, why: Departure) -> None:
        self.barriers.leave(rank, why)
        self.ballots.leave(rank, CheckpointError(f"the job is ending: rank {rank} {why}"))
        self.entered.set()

    def end(self, why: str) -> None:
        error = self.ended or ServiceError(f"the group has ended: {why}")
        self.ended = error
        self.barriers.end(error)
        self.ballots.leave(-1, error)
        self.entered.set()

    def on_progress(self, rank: int, progress: RankProgress) -> None:
        self.progress[rank] = max(progress, self.progress.get(rank, progress), key=lambda item: item.serial)

    def on_inventory(self, rank: int, inventory: RankInventory | int) -> bool:
        """Note a rank's inventory, or only its digest while it stays the same. False if the digest is not enough."""
        if isinstance(inventory, int):
            digest = inventory
        else:
            digest = inventory.digest
        if rank in self._inventory and self._inventory[rank][0] == digest:
            return True
        if isinstance(inventory, RankInventory):
            # Thousands of ranks send the same catalog.
            catalog = self._catalogs.setdefault(inventory.catalog, inventory.catalog)
            self._inventory[rank] = digest, inventory._replace(catalog=catalog)
            self._plans.clear()
        return isinstance(inventory, RankInventory)

    async def plan(self, kind: Kind) -> SavePlan:
        """Plan the save that all ranks have just joined."""
        digests = set(self.rank_specific_digests.values())
        if len(digests) > 1:
            differing = await asyncio.to_thread(differing_keys, digests)
        else:
            differing = frozenset()
        if kind not in self._plans or self._plans[kind][0] != differing:
            self._catalogs.clear()
            inventory = [self._inventory[rank][1] for rank in range(self.world_size)]
            self._plans[kind] = differing, await asyncio.to_thread(make_plan, inventory, kind, differing)
        return self._plans[kind][1]
