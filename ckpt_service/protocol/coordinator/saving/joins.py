"""The ranks' arrival at a save. Each gets its ticket, or the save's error, once all have joined."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from ckpt_service.errors import CheckpointError, ServiceError
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.saving.saves import Listener
from ckpt_service.protocol.messages.job import Resend
from ckpt_service.protocol.messages.saving import Postponement, RankInventory, SaveJoin, SaveRequest, Ticket, Tier

# Begins the save, from each rank's request or error. It gives the ranks' tickets, or None if the save is deferred.
Begin = Callable[[Generation, list[SaveRequest | CheckpointError]], Awaitable[list[Ticket] | None]]
Answer = Ticket | Postponement | None


class Joins:
    """Serves the coordinator whose id is `coordinator`. `listener` hears once of each save that could not begin."""

    def __init__(self, coordinator: str, begin: Begin, listener: Listener) -> None:
        self._coordinator = coordinator
        self._begin = begin
        self._listener = listener
        self._failed_label = ""

    def join(self, generation: Generation, rank: int, join: SaveJoin) -> asyncio.Future[Answer] | Resend:
        """Give the answer to wait for. A repeat of the rank's last call gets the same one, and joins nothing more."""
        last_serial, _ = generation.joins.get(rank, (-1, None))
        if join.serial < last_serial:  # from a speaker that the rank has given up
            raise ServiceError(f"rank {rank} has gone on from {join.request.label}")
        if join.serial > last_serial:
            if isinstance(join.inventory, RankInventory | int) and not generation.on_inventory(rank, join.inventory):
                return Resend.INVENTORY
            generation.joins[rank] = join.serial, asyncio.ensure_future(self._wait(generation, rank, join))
        return generation.joins[rank][1]

    async def _wait(self, generation: Generation, rank: int, join: SaveJoin) -> Answer:
        request = join.request
        was_behind = rank in generation.behind
        generation.behind.discard(rank)
        if join.coordinator != self._coordinator and was_behind:
            raise ServiceError(f"{request.label} failed: the coordinator died as it began")
        generation.keepers[rank] = join.keeper
        generation.rank_specific_digests[rank] = join.rank_specific_digests
        generation.sightings[rank] = join.sightings
        payload: SaveRequest | CheckpointError = request
        if isinstance(join.inventory, CheckpointError):
            payload = join.inventory
        begin = functools.partial(self._begin_unless_postponed, generation)
        if request.ballot:
            limit_s = generation.patience.stall_s
        else:
            limit_s = generation.patience.join_s
        try:
            tickets = await generation.barriers.wait(rank, request.label, payload, begin, limit_s)
        except CheckpointError as error:
            if self._failed_label != request.label:
                self._failed_label = request.label
                tier = Tier.STORAGE if request.durable else Tier.MEMORY
                self._listener(request, tier, error)
            generation.ballots.acted(rank, request.ballot or "", error)
            raise
        if isinstance(tickets, Postponement):
            return tickets
        if tickets is None:
            generation.ballots.acted(rank, request.ballot or "", None)
            return None
        generation.ballots.acted(rank, request.ballot or "", tickets[0].attempt.position)
        return tickets[rank]

    async def _begin_unless_postponed(
        self, generation: Generation, payloads: list[SaveRequest | CheckpointError]
    ) -> list[Ticket] | Postponement | None:
        requests = [item for item in payloads if isinstance(item, SaveRequest)]
        if len(requests) == len(payloads) and any(request.is_accumulating for request in requests):
            return Postponement.POSTPONED
        return await self._begin(generation, payloads)
