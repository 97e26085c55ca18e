"""A job of two ranks in this process: the real coordinator, keepers, copy and restore, with calls in place of Ray."""

import asyncio
import threading
from dataclasses import replace
from types import SimpleNamespace

import torch

from ckpt_service import CheckpointError, PerRank, Staging
from ckpt_service.actors.keeper_sink import KeeperSink
from ckpt_service.errors import as_checkpoint_error
from ckpt_service.format.manifest import Kind
from ckpt_service.interop.opening import open_saved
from ckpt_service.memory.arena import Arena
from ckpt_service.protocol.coordinator import Coordinator
from ckpt_service.protocol.keeper import Keeper
from ckpt_service.protocol.messages import Caller, Member, Progress, RestoreRequest, SaveRequest, Tier
from ckpt_service.protocol.settings import Settings
from ckpt_service.state.describer import Describer
from ckpt_service.transfer.capture import Capture
from ckpt_service.transfer.catalog import Catalog
from ckpt_service.transfer.pool import Pool
from ckpt_service.transfer.restoration import Restoration
from ckpt_service.transfer.spare import Spare

CALLERS = [Caller(0, rank, 2) for rank in range(2)]
HANG_S = 100


def state_at(step, rank):
    """It takes two data objects, and no two steps or ranks share one."""
    weights = torch.arange(20_000) * 1000 + step
    return {"weights": weights, "bias": torch.full((9,), step), "step": step, "own": PerRank((step, rank))}


def check_values(step, weights, bias, count, own):
    expected = state_at(step, 0)
    assert torch.equal(weights, expected["weights"]) and torch.equal(bias, expected["bias"])
    assert (count, own) == (step, [(step, 0), (step, 1)])


def check_loaded(loaded, step):
    check_values(step, loaded["weights"], loaded["bias"], loaded["step"], loaded["own"])


class Job:
    def __init__(self, location, keep=None):
        self.location = location
        self._settings = replace(
            Settings.of("unused", keep=keep, staging=Staging(host_bytes=256 << 10)), location=location
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._coordinator = Coordinator(self._settings, self)
        self._keepers = [Keeper(self._settings, self, "coordinator", "node") for _ in CALLERS]
        self._pools = []
        self.epoch = self.tried = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._wait(self._finish())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for pool in self._pools:
            pool.close()
        for keeper in self._keepers:
            keeper._arena.close()

    def open(self):
        claim = self._all("enter", lambda _: [Member("node", "keeper", None, None)]).standing.claim
        for rank, keeper in enumerate(self._keepers):
            self._pools.append(Pool(Arena.attach(self._wait(keeper.attach(claim, rank, True)))))
        self.epoch = claim.epoch
        self._wait(self._coordinator._saves.commits.finish())
        return self

    def save(self, step, kind=Kind.SHARDED):
        """Returns once retention has ended too."""
        described = [Describer(state_at(step, rank), 2).describe() for rank in range(2)]
        captures = [Capture(description, False, lambda: False, Catalog(), Spare(0)) for description in described]
        request = SaveRequest(step, kind)
        tickets = self._each("join_save", lambda rank: [request, captures[rank].holdings(), "keeper", False])
        for ticket, capture, keeper, pool in zip(tickets, captures, self._keepers, self._pools, strict=True):
            sink, position = KeeperSink(self._remote(keeper), pool, ticket, None, None), ticket.attempt.position
            try:
                values, digests = capture.copy(ticket.writes, pool, sink.open)
                self._wait(keeper.finish(position, sink.taken, values, digests))
            except CheckpointError as error:
                self._wait(keeper.abort(position, error))
        try:
            return self._wait(self._coordinator.outcome(Tier.STORAGE, tickets[0].attempt))
        finally:
            self._wait(self._coordinator._saves.commits.finish())

    def restore(self, step=None):
        """Returns the step, whose values it has checked, or None. `tried` is the last checkpoint that it was given."""
        try:
            return self._restore(step)
        finally:
            self._wait(self._coordinator._saves.commits.finish())

    def _restore(self, step):
        self.tried = None
        candidate = self._all("begin_restore", lambda _: [RestoreRequest(step=step)])
        while candidate:
            self.tried = candidate.location.url
            states, opened = [state_at(0, rank) for rank in range(2)], {}

            def check(rank, candidate=candidate, states=states, opened=opened):
                saved = open_saved(candidate, states[rank], rank, 2)
                opened[rank] = saved.step, Restoration(saved, states[rank], None, True, rank, 2)

            candidate = self._phase("restore_checked", check) or self._phase(
                "restore_written", lambda rank, opened=opened: opened[rank][1].write()
            )
            if not candidate:
                for state in states:
                    own = [other["own"].value for other in states]
                    check_values(opened[0][0], state["weights"], state["bias"], state["step"], own)
                assert step in (None, opened[0][0])
                return opened[0][0]
        return None

    async def deliver(self, _name, method, *args, timeout_s):
        """Implements `Peers`, for keepers that report."""
        return await getattr(self._coordinator, method)(*args)

    def _phase(self, method, work):
        errors = {}
        for rank in range(2):
            try:
                work(rank)
            except CheckpointError as error:
                errors[rank] = as_checkpoint_error(error)
        return self._all(method, lambda rank: [Progress(errors.get(rank), [])]).fallback

    def _remote(self, keeper):
        def call(method, *args, stop=None):
            return self._wait(getattr(keeper, method)(*args))

        return SimpleNamespace(call=call, send=call)

    def _all(self, method, arguments):
        return self._each(method, arguments)[0]

    def _each(self, method, arguments):
        async def meet():
            calls = (getattr(self._coordinator, method)(caller, *arguments(caller.rank)) for caller in CALLERS)
            return await asyncio.gather(*calls, return_exceptions=True)

        first, second = results = self._wait(meet())
        assert isinstance(first, Exception) == isinstance(second, Exception), "the ranks had different outcomes"
        if isinstance(first, Exception):
            raise first
        return results

    async def _finish(self):
        await self._coordinator._tasks.finish()
        await self._loop.shutdown_default_executor()

    def _wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(HANG_S)
