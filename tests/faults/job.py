"""A job of two real ranks on threads, with the real coordinator and keepers on the in-process transport."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from ckpt_service import PendingSave, PerRank, Staging
from ckpt_service.format.manifest import Kind
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.protocol.messages.job import Caller
from ckpt_service.protocol.settings import Settings
from ckpt_service.rank.connections.keeper_link import KeeperLink
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.rank import Rank

RANKS = range(2)
HANG_S = 100


def state_at(step, rank):
    """It takes three data objects. Two thirds of it change only at every fifth step, which then takes a new base."""
    frozen = [torch.arange(11_000) * factor + step // 5 for factor in (1000, 2000)]
    tensors = {"weights": torch.arange(10_000) * 1000 + step, "bias": torch.full((9,), step), "frozen": frozen}
    return tensors | {"step": step, "own": PerRank((step, rank))}


def check_loaded(loaded, step):
    expected = state_at(step, 0)
    assert torch.equal(loaded["weights"], expected["weights"]) and torch.equal(loaded["bias"], expected["bias"])
    assert torch.equal(torch.cat(loaded["frozen"]), torch.cat(expected["frozen"]))
    assert (loaded["step"], loaded["own"]) == (step, [(step, 0), (step, 1)])


class Job:
    """Each call is made on both ranks, and returns once the coordinator's background work has ended too."""

    def __init__(self, location, keep=None, **options):
        self.location, self._transport = location, InProcessTransport()
        options = {"staging": Staging(host_bytes=256 << 10)} | options
        settings = replace(Settings.of("unused", keep=keep, **options), location=location)
        self._sessions = [
            Session(self._transport, settings, Caller(0, rank, 2), "job", KeeperLink(self._transport, settings, "job"))
            for rank in RANKS
        ]
        self._coordinator = self._transport.services["job"]
        self.keepers = [self._transport.services[session.keeper.name].service for session in self._sessions]
        self._states, self._ranks, self._threads = [state_at(0, rank) for rank in RANKS], {}, ThreadPoolExecutor(2)
        self.epoch = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._threads:
            list(self._threads.map(lambda rank: self._ranks.get(rank, self._sessions[rank]).close(True), RANKS))
        assert self._transport.names("") == []

    @property
    def tried(self):
        """The checkpoint that the last restore ended on."""
        current = self._coordinator.service._restores._restore.offers.current
        return current and current.location.url

    def open(self):
        def open_rank(rank):
            self._sessions[rank].open()
            self._ranks[rank] = Rank(self._sessions[rank], self._states[rank])

        self._on_both(open_rank)
        self.epoch = self._sessions[0].lineage.claim.epoch
        return self

    def save(self, step, kind=Kind.SHARDED, more=lambda _: {}):
        for rank in RANKS:
            self._states[rank].update(state_at(step, rank) | more(rank))
        ranks = self._ranks
        return self._on_both(lambda rank: PendingSave(ranks[rank].save(step, kind, None), ranks[rank].saver).wait())

    def restore(self, step=None):
        """Returns the step, whose values it has checked, or None."""
        for rank in RANKS:
            self._states[rank].update(state_at(10**6, rank))
        restored = self._on_both(lambda rank: self._ranks[rank].restore(None, step, None, True))
        if restored.source is None:
            return None
        for state in self._states:
            own = [other["own"].value for other in self._states]
            check_loaded(state | {"own": own}, restored.step)
        assert step in (None, restored.step)
        return restored.step

    def _on_both(self, call):
        first, second = calls = [self._threads.submit(call, rank) for rank in RANKS]
        errors = [repr(one.exception(HANG_S)) for one in calls]
        if saves := self._coordinator.service._saves:
            asyncio.run_coroutine_threadsafe(saves.commits.finish(), self._coordinator._loop).result(HANG_S)
        assert errors[0] == errors[1], "the ranks had different outcomes"
        assert first.result() == second.result()
        return first.result()
