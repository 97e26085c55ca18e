"""One save on one rank, on a thread of its own.

It joins the other ranks at the coordinator, copies the pieces that are wanted into the keeper's buffers, checks the
copies against the boundary's checksums, and waits for the commit. The keeper uploads and reports by itself, so a save
that is staged needs nothing more from this process.
"""

import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

from ckpt_service.errors import (
    CheckpointError,
    DivergedError,
    ServiceError,
    SpoiledError,
    as_checkpoint_error,
    divergence,
)
from ckpt_service.format import Name
from ckpt_service.format.part import RankPart
from ckpt_service.protocol import Peer
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.protocol.messages import Postponement, RankInventory, Resend, SaveJoin, SaveRequest, Ticket, Tier
from ckpt_service.rank.connections.keeper_link import KeeperLink, KeeperSink
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.connections.together import call_together, send_together
from ckpt_service.rank.saving.metrics import gpu_of
from ckpt_service.results import CheckpointInfo
from ckpt_service.state.pieces import Piece
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.host.pool import Pool
from ckpt_service.transfer.save.capture import Capture

log = logging.getLogger("ckpt_service")

_serials = itertools.count()


class SaveJob:
    """One save on one rank. Give it an error in place of a capture to fail the save on the other ranks too.

    A rank that is accumulating gradients has no capture either, and joins only to have the save postponed.
    """

    def __init__(
        self,
        session: Session,
        request: SaveRequest,
        capture: Capture | CheckpointError | None,
        on_failure: Callable[["SaveJob"], None] = lambda _: None,
        spread_s: float = 0,
    ) -> None:
        self._spread_s = spread_s
        self._is_hurried = False
        self._serial = next(_serials)
        self._keeper: Peer[Keeper] | None = None
        self._session = session
        self.request = request
        self._on_failure = on_failure
        self.capture = None
        if isinstance(capture, Capture):
            self.capture = capture
        self.error = None
        if not isinstance(capture, Capture):
            self.error = capture
        self.pieces: list[Piece] = []
        self.ticket: Ticket | None = None
        self.is_postponed = False
        self.spoiled: list[Name] | None = None  # if the ranks are to make it up: the names that one of them gave
        self._check: futures.Future[list[Name] | None] | None = None
        self._checking = threading.Lock()
        self.info: CheckpointInfo | None = None
        # An operator hears how the save that they asked for has ended.
        self.is_reported = self.capture is None or (request.ballot is not None and not request.is_final)
        self.joined = threading.Event()
        self.staged = threading.Event()
        self.settled = threading.Event()
        # The keeper, its answer to `finish` or `abort`, and why the save was aborted.
        self._ending: tuple[Peer[Keeper], futures.Future[Any], CheckpointError | None] | None = None

    @property
    def was_deferred(self) -> bool:
        """Whether it is known not to go to storage."""
        if self.spoiled is not None:
            return True
        return self.joined.is_set() and (self.error is None if self.ticket is None else not self.ticket.durable)

    @property
    def divergence(self) -> DivergedError | None:
        """How it has diverged, which all ranks know once it has joined."""
        if self.ticket is None or not self.ticket.diverged or self.was_deferred:
            return None
        return DivergedError(divergence(self.request.step, self.ticket.diverged))

    @property
    def is_good(self) -> bool:
        return self.info is not None and self.info.is_good

    def await_check(self) -> None:
        """Wait until all ranks know whether to make it up. Call it once the live state is copied, or never will be."""
        with suppress(CheckpointError):
            if check := self._send_check():
                self.spoiled = self._session.coordinator.wait(check)

    def start(self) -> Self:
        threading.Thread(target=self._run, name="ckpt-save", daemon=True).start()
        return self

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait for the outcome. Whoever waits here is not training, so the copy need not be paced."""
        deadline = None
        if timeout_s is not None:
            deadline = time.monotonic() + timeout_s
        self.hurry_upload()
        self.wait_until_copied(timeout_s)
        return self.settled.wait(None if deadline is None else max(0, deadline - time.monotonic()))

    def wait_until_copied(self, timeout_s: float | None = None) -> None:
        """Wait for the copy of the live state, which is not paced meanwhile."""
        if self.capture:
            self.capture.hurry(timeout_s)

    def hurry_upload(self) -> None:
        if self._spread_s and not self._is_hurried:
            self._is_hurried = True
            self._tell_to_hurry()

    def _tell_to_hurry(self) -> None:
        """Tell this rank's keeper, and through the coordinator the others, since perhaps no other rank is waiting."""
        if self._keeper and self.ticket and not self.settled.is_set():
            self._keeper.tell(Keeper.hurry, self.ticket.attempt.position)
            self._session.coordinator.tell(Coordinator.hurry, self.ticket.attempt.position)

    def _run(self) -> None:
        session = self._session
        began = time.monotonic()
        device = None
        if self.capture:
            device = self.capture.cuda_device
        try:
            with cuda.using(device or gpu_of(self.request.metrics)):
                outcome = self._stage()
            self.await_check()
            if self.spoiled is not None:
                session.relay_log()
            elif outcome := outcome or self._ask_for_commit():
                info = self._await_commit(outcome)
                self.info = info
                if session.rank == 0 and self.request.durable:
                    elapsed_s = time.monotonic() - began
                    size = info.nbytes / 1e6
                    log.info("step %d is committed at %s: %.1f MB in %.1f s", info.step, info.path, size, elapsed_s)
                    session.relay_log()
                if diverged := self.divergence:
                    if session.rank == 0:
                        log.warning("%s. It is kept for a post-mortem, and no job will resume from it", diverged)
                    self._on_failure(self)
        except Exception as error:
            self.error = as_checkpoint_error(error)
            if self.request.durable and not (self.is_reported or session.stop.done()):
                if session.rank == 0 or self.ticket is None:
                    log.warning("%s", self.error)
                self._on_failure(self)
        finally:
            if self.capture:
                self.capture.release()
            for event in (self.joined, self.staged, self.settled):
                event.set()
        self._report_for_keeper()

    def _stage(self) -> futures.Future[CheckpointInfo] | None:
        """Join the other ranks, and copy the shard to the keeper. Returns the outcome, if it had to be asked for."""
        session = self._session
        link = self._session.keeper
        capture = self.capture
        assert link is not None
        with ExitStack() as stack:
            pool, self.ticket = self._join_despite_outages(link, stack)
            self.joined.set()
            if (ticket := self.ticket) is None or capture is None or pool is None:
                return None
            session.on_lineage(None if ticket.location else ticket.lineage)
            session.speaker = ticket.speaker
            keeper = link.peer
            position = ticket.attempt.position
            outcome = self._ask_at_once(ticket)
            try:
                sink = KeeperSink(keeper, session.stop, pool, ticket, capture.cuda_device)
                staged = capture.copy(ticket, pool, functools.partial(self._open, keeper, sink), self._send_check)
                # A call that is only on its way could be lost with this process.
                keeper.call(Keeper.stage, position, sink.taken, staged)
                self._ending = keeper, keeper.send(Keeper.finish, position), None
            except Exception as error:
                failure = as_checkpoint_error(error)
                if isinstance(failure, SpoiledError):
                    failure = self._on_spoiled(failure, capture.spoiled)
                self._ending = keeper, keeper.send(Keeper.abort, position, failure), failure
        capture.release()
        self.staged.set()
        return outcome

    def _ask_at_once(self, ticket: Ticket) -> futures.Future[CheckpointInfo] | None:
        """Ask for an outcome that is wanted, and that the coordinator forgets when the next save begins."""
        if ticket.location:
            return self._session.coordinator.send(Coordinator.outcome, Tier.STORAGE, ticket.attempt)
        if not (ticket.durable or self.request.scheduled):
            return self._session.coordinator.send(Coordinator.outcome, Tier.MEMORY, ticket.attempt)
        return None

    def _ask_for_commit(self) -> futures.Future[CheckpointInfo] | None:
        """Ask after the copy, so that these calls do not get in the way of the other ranks' tickets."""
        if self._ending and self.ticket and self.ticket.durable:
            return send_together(self._session, Coordinator.outcome, Tier.STORAGE, self.ticket.attempt)
        return None

    def _open(self, keeper: Peer[Keeper], sink: KeeperSink, parts: Mapping[Tier, RankPart]) -> KeeperSink:
        sink.open(parts, 0 if self._is_hurried else self._spread_s)
        self._keeper = keeper
        if self._is_hurried:
            self._tell_to_hurry()
        return sink

    def _on_spoiled(self, error: SpoiledError, names: list[Name]) -> SpoiledError:
        """Tell the other ranks, or else add advice for the user."""
        if not self.request.is_explicit:
            if check := self._send_check((error, names)):
                # Before the keeper reports the failure, which would end the save for another reason.
                with suppress(CheckpointError):
                    self._session.coordinator.wait(check)
            return error
        return SpoiledError(f"{error}. Call fence() before such a change, or use Staging(overlap=False)")

    def _send_check(
        self, spoilage: tuple[SpoiledError, list[Name]] | None = None
    ) -> futures.Future[list[Name] | None] | None:
        """Tell the coordinator, once, whether this rank's copy is sound."""
        with self._checking:
            if self._check is None and self.request.is_retried_if_spoiled and self.ticket and self.ticket.durable:
                session = self._session
                position = self.ticket.attempt.position
                self._check = send_together(session, Coordinator.check_save, position, session.rank, spoilage)
            return self._check

    def _join_despite_outages(self, link: KeeperLink, stack: ExitStack) -> tuple[Pool | None, Ticket | None]:
        """Take the keeper's buffers until `stack` closes, and join.

        A join that an outage cuts off is made again. A rank that saw the outage sooner waits it out and joins then,
        and it would hold training up for `join_timeout_s` if the others had given the save up.
        """
        session = self._session
        to = None
        while True:
            session.await_service()
            pool = None
            to = to or session.joined.coordinator_id
            try:
                pool = stack.enter_context(link.in_use())
                if self.capture:
                    inventory = self.capture.inventory()
                else:
                    inventory = self.error
            except CheckpointError as error:
                inventory = as_checkpoint_error(error)
            try:
                return pool, self._join(inventory, link.name, to)
            except ServiceError:
                if not session.outage:
                    raise
            stack.close()  # so that the keeper can be replaced

    def _join(self, inventory: RankInventory | CheckpointError | None, keeper: str, to: str) -> Ticket | None:
        """Wait for all ranks. The digest stands for an inventory that the coordinator has already."""
        session = self._session
        digests = b""
        if self.capture:
            digests = self.capture.rank_specific_digests()
        sightings = b""
        if self.capture:
            sightings = self.capture.sightings()
        request = replace(self.request, metrics={name: float(value) for name, value in self.request.metrics.items()})

        def join(held: RankInventory | int | CheckpointError | None) -> Ticket | Postponement | Resend | None:
            message = SaveJoin(request, held, keeper, to, digests, self._serial, sightings)
            return call_together(session, Coordinator.join_save, session.caller, message)

        answer = join(inventory.digest if isinstance(inventory, RankInventory) else inventory)
        if isinstance(answer, Resend):
            answer = join(inventory)
        assert not isinstance(answer, Resend)
        self.is_postponed = isinstance(answer, Postponement)
        if isinstance(answer, Postponement):
            return None
        return answer

    def _await_commit(self, outcome: futures.Future[CheckpointInfo]) -> CheckpointInfo:
        assert self._ending and self.ticket
        session = self._session
        (keeper, ending, _) = self._ending
        futures.wait([ending, outcome, session.stop], session.settings.timeout_s, futures.FIRST_COMPLETED)
        if ending.done():
            self._report_for_keeper()
        try:
            return session.coordinator.wait(outcome)
        except CheckpointError as error:
            if self.ticket.durable and not session.stop.done():
                keeper.tell(Keeper.give_up_upload, self.ticket.attempt.position, as_checkpoint_error(error))
            raise

    def _report_for_keeper(self) -> None:
        """Wait until the keeper has reported to the coordinator, and report in its place if it could not."""
        session = self._session
        ending = self._ending
        self._ending = None
        if ending is None or self.ticket is None or session.stop.done():
            return
        keeper, answer, failure = ending
        try:
            if replace(keeper, stop=session.stop).wait(answer) is not False:
                failure = None
        except CheckpointError as error:
            failure = as_checkpoint_error(error)
        if failure and not session.stop.done():
            for tier in Tier:
                session.coordinator.tell(Coordinator.report, tier, self.ticket.attempt.position, session.rank, failure)
