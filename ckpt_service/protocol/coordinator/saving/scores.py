"""Whether a step is saved for its score. A later save would hold other weights, so the ranks wait for the ruling.

Rank 0's score counts, as its metrics do in a manifest.
"""

import asyncio
import math
from dataclasses import dataclass, field

from ckpt_service.errors import name_ranks
from ckpt_service.protocol import Settings, is_set_within, now
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.saving.saves import Saves
from ckpt_service.protocol.messages.saving import Offer, Ruling
from ckpt_service.storage.run.retention import score_of

# A score that has come at this many boundaries in a row is a running figure, such as the training loss.
RUNNING_STREAK = 30
# Such a figure is looked at this often, since each look holds training up.
RUNNING_EVERY_S = 30.0
_KEPT = 8
_LOOK_S = 0.1


@dataclass
class _Round:
    offers: dict[int, Offer] = field(default_factory=dict)
    ruling: Ruling = field(default_factory=Ruling)
    ruled: asyncio.Event = field(default_factory=asyncio.Event)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class Scores:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._settings = settings
        self._journal = journal
        self._rounds: dict[tuple[int, int], _Round] = {}  # by generation and boundary

    async def offer(self, generation: Generation, saves: Saves, rank: int, offer: Offer) -> Ruling:
        """Wait for the other ranks' offers. All get the same ruling."""
        key = generation.number, offer.boundary
        if len(self._rounds) == _KEPT and key < min(self._rounds):
            return Ruling()  # from a speaker that the rank has given up
        is_first = key not in self._rounds
        found = self._rounds.setdefault(key, _Round())
        found.offers[rank] = offer
        if len(found.offers) == generation.world_size:
            found.complete.set()
        if is_first:
            if len(self._rounds) > _KEPT:
                del self._rounds[min(self._rounds)]
            try:
                found.ruling = await self._rule(generation, saves, found, offer)
            finally:
                found.ruled.set()
        await found.ruled.wait()
        return found.ruling

    async def _rule(self, generation: Generation, saves: Saves, found: _Round, first: Offer) -> Ruling:
        skips = 0
        if first.streak:
            skips = int(RUNNING_EVERY_S / max(first.step_s, 1e-3))
        if absent := await self._absent(generation, found, first.boundary):
            self._journal.warn(
                f"step {first.step} is not saved for its {self._settings.keep.metric}, since {name_ranks(absent)} did "
                "not pass that to step(). Pass it on every rank",
                "score",
            )
            return Ruling(False, skips)
        offer = found.offers[0]
        wins = self._ranks_among_best(saves, offer)
        if wins and offer.streak:
            wins = await saves.has_caught_up()  # the next step brings another, so training need not wait for this one
        if offer.streak < RUNNING_STREAK:
            return Ruling(wins)
        return Ruling(wins, skips)

    async def _absent(self, generation: Generation, found: _Round, boundary: int) -> set[int]:
        """Wait until all ranks have made their offers, or name some that will not."""
        began = now()
        while not await is_set_within(found.complete, _LOOK_S):
            missing = set(range(generation.world_size)) - found.offers.keys()
            if generation.ended or generation.barriers.gone or now() > began + generation.patience.stall_s():
                return missing
            progress = generation.progress
            if passed := {rank for rank in missing & progress.keys() if progress[rank].unscored >= boundary}:
                return passed
        return set()

    def _ranks_among_best(self, saves: Saves, offer: Offer) -> bool:
        keep = self._settings.keep
        score = score_of(keep, offer.metrics)
        rivals = {(step, score_of(keep, metrics)) for step, metrics in saves.commits.good_metrics()}
        if math.isnan(score) or (offer.step, score) in rivals:
            return False
        return sum(other <= score for _, other in rivals) < (keep.best or 0)
