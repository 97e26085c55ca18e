"""One process group of a job, as the coordinator sees it."""

import asyncio

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.format.manifest import Kind
from ckpt_service.protocol.ballots import Ballots
from ckpt_service.protocol.meetings import Meetings
from ckpt_service.protocol.messages import Holdings, Opened, Pulse
from ckpt_service.protocol.planner import SavePlan, make_plan
from ckpt_service.protocol.settings import Settings
from ckpt_service.protocol.tasks import is_set_within


class Generation:
    def __init__(self, number: int, world_size: int, settings: Settings) -> None:
        self.number, self.world_size, self._settings = number, world_size, settings
        self.meetings = Meetings(world_size)
        self.ballots = Ballots(world_size, settings.join_timeout_s)
        self.nodes: list[str] = []
        self.keepers: list[str] = []
        self.replicas: list[int | None] = []
        self.pulses: dict[int, Pulse] = {}
        self.opened: Opened | None = None
        self.ended: CheckpointError | None = None
        # Ranks that may have missed a ticket which others got from the coordinator before.
        self.behind: set[int] = set()
        self._entered = asyncio.Event()
        self._holdings: dict[int, tuple[int, Holdings]] = {}
        self._catalogs: dict[bytes, bytes] = {}  # since the last plan
        self._plans: dict[Kind, SavePlan] = {}

    def open(self, opened: Opened) -> None:
        self.opened = opened
        self._entered.set()

    async def wait_until_entered(self) -> None:
        """A call can reach a new coordinator before the control threads of all ranks have."""
        await is_set_within(self._entered, self._settings.join_timeout_s)
        if self.ended or self.opened is None:
            raise as_checkpoint_error(self.ended or ServiceError("the coordinator was replaced, and a rank is missing"))

    def leave(self, rank: int, why: str) -> None:
        self.meetings.leave(rank, why)
        self.ballots.leave(rank, CheckpointError(f"the job is ending: rank {rank} {why}"))
        self._entered.set()

    def end(self, why: str) -> None:
        self.ended = error = self.ended or ServiceError(f"the group has ended: {why}")
        self.meetings.end(error)
        self.ballots.leave(-1, error)
        self._entered.set()

    def hear_pulse(self, rank: int, pulse: Pulse) -> None:
        self.pulses[rank] = max(pulse, self.pulses.get(rank, pulse), key=lambda item: item.serial)

    def hear_holdings(self, rank: int, holdings: Holdings | int) -> bool:
        """A rank sends only their digest while they stay the same. False if we need more than that."""
        digest = holdings if isinstance(holdings, int) else holdings.digest
        if rank in self._holdings and self._holdings[rank][0] == digest:
            return True
        if isinstance(holdings, Holdings):
            # Thousands of ranks send the same catalog.
            catalog = self._catalogs.setdefault(holdings.catalog, holdings.catalog)
            self._holdings[rank] = digest, holdings._replace(catalog=catalog)
            self._plans.clear()
        return isinstance(holdings, Holdings)

    async def plan(self, kind: Kind) -> SavePlan:
        if kind not in self._plans:
            self._catalogs.clear()
            holdings = [self._holdings[rank][1] for rank in range(self.world_size)]
            self._plans[kind] = await asyncio.to_thread(make_plan, holdings, kind)
        return self._plans[kind]
