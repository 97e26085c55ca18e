"""The real coordinator with no Ray, for ranks that a test or a benchmark plays itself."""

import asyncio
import itertools

from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.protocol.messages.job import Caller, RankInfo
from ckpt_service.protocol.messages.saving import SaveJoin, Tier
from ckpt_service.protocol.settings import Settings

_serials = itertools.count()


class Simulated:
    """Build it on a running loop."""

    def __init__(self, url, world_size):
        self.coordinator = Coordinator(InProcessTransport(), "job", Settings.of(url))
        self.callers = [Caller(0, rank, world_size) for rank in range(world_size)]

    async def open(self):
        await asyncio.gather(
            *(self.coordinator.enter(one, RankInfo("node", "keeper", None, None)) for one in self.callers)
        )
        return self

    async def join(self, request, inventories):
        """Returns the tickets."""
        serial = next(_serials)
        joins = (SaveJoin(request, held, "", "", b"", serial) for held in inventories)
        pairs = zip(self.callers, joins, strict=True)
        return await asyncio.gather(*(self.coordinator.join_save(caller, join) for caller, join in pairs))

    async def commit(self, tickets, receipts):
        outcomes = asyncio.gather(*(self.coordinator.outcome(Tier.STORAGE, ticket.attempt) for ticket in tickets))
        for ticket, receipt in zip(tickets, receipts, strict=True):
            await self.coordinator.report(Tier.STORAGE, ticket.attempt.position, ticket.rank, receipt)
        return (await outcomes)[0]
