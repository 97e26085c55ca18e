"""One save on one rank, on a thread of its own. `SaveJob._run` takes it through the states of `states.py`.

It joins the other ranks at the coordinator, copies the pieces that are wanted into the keeper's buffers, checks the
copies against the boundary's checksums, and waits for the commit. The keeper uploads and reports by itself, so a save
that is staged needs nothing more from this process.
"""

import functools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch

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
from ckpt_service.protocol import Peer, Retry
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.protocol.lifecycle import Lifecycle
from ckpt_service.protocol.messages.saving import Postponement, SaveRequest, Ticket, Tier
from ckpt_service.rank.connections.keeper_link import KeeperSink
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.connections.together import send_together
from ckpt_service.rank.saving.joining import Join
from ckpt_service.rank.saving.metrics import gpu_of
from ckpt_service.rank.saving.states import TRANSITIONS, Notice, SaveState, UploadPace
from ckpt_service.results import CheckpointInfo
from ckpt_service.state.pieces import Piece
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.host.pool import Pool
from ckpt_service.transfer.save.capture import Capture

log = logging.getLogger("ckpt_service")

_Outcome = futures.Future[CheckpointInfo]
_CheckAnswer = futures.Future[list[Name] | None]


class _Handoff(NamedTuple):
    """The keeper that was told to `finish` or `abort`, its answer, and why the save was aborted."""

    keeper: Peer[Keeper]
    answer: futures.Future[Any]
    failure: CheckpointError | None = None


class SaveJob:
    """One save on one rank. Give it an error in place of a capture to fail the save on the other ranks too.

    A rank that is accumulating gradients has no capture either, and joins only to have the save postponed.
    """

    def __init__(
        self,
        session: Session,
        request: SaveRequest,
        capture: Capture | CheckpointError | None,
        notice: Notice = Notice.DELEGATED,
        on_failure: Callable[["SaveJob"], None] = lambda _: None,
        spread_s: float = 0,
    ) -> None:
        self._session = session
        self._lifecycle = Lifecycle(TRANSITIONS, SaveState.JOINING, threading.Event)
        self._join = Join(session, request, capture)
        self._spread_s = spread_s
        self._pace = UploadPace.SPREAD if spread_s else UploadPace.FULL_SPEED
        self._uploader: Peer[Keeper] | None = None  # once it has begun the save
        self._on_failure = on_failure
        self._check_answer: _CheckAnswer | None = None
        self._checking = threading.Lock()
        self._handoff: _Handoff | None = None
        self.request = request
        self.notice = notice
        self.capture = capture if isinstance(capture, Capture) else None
        self.pieces: list[Piece] = []
        self.ticket: Ticket | None = None
        self.changed_tensors: list[Name] | None = None  # as one rank gave them, once the ranks know that it is spoiled
        self.info: CheckpointInfo | None = None
        self.error: CheckpointError | None = None

    # On any thread

    @property
    def state(self) -> SaveState:
        return self._lifecycle.state

    def is_past(self, state: SaveState) -> bool:
        return self._lifecycle.past(state).is_set()

    def wait_past(self, state: SaveState, timeout_s: float | None = None) -> bool:
        """Wait until it has left or skipped `state`, at its own pace."""
        return self._lifecycle.past(state).wait(timeout_s)

    @property
    def skips_storage(self) -> bool:
        """Whether it is known not to go to storage, for another reason than a failure."""
        if self.changed_tensors is not None:
            return True
        if self.ticket:
            return not self.ticket.durable
        return self.state in (SaveState.DEFERRED, SaveState.POSTPONED)

    @property
    def divergence(self) -> DivergedError | None:
        """How it has diverged, which all ranks know once it has joined."""
        if self.ticket is None or not self.ticket.diverged or self.skips_storage:
            return None
        return DivergedError(divergence(self.request.step, self.ticket.diverged))

    @property
    def is_good(self) -> bool:
        return self.info is not None and self.info.is_good

    def start(self) -> Self:
        threading.Thread(target=self._run, name="ckpt-save", daemon=True).start()
        return self

    def await_check(self) -> None:
        """Wait until all ranks know whether it is spoiled. Call it once the live state is copied, or never will be."""
        with suppress(CheckpointError):
            if check := self._send_check():
                self.changed_tensors = self._session.coordinator.wait(check)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait for the outcome. Whoever waits here is not training, so neither the copy nor the upload is paced."""
        began = time.monotonic()
        self.hurry_upload()
        self.wait_until_copied(timeout_s)
        if timeout_s is not None:
            timeout_s = max(0, began + timeout_s - time.monotonic())
        return self.wait_past(SaveState.UPLOADING, timeout_s)

    def wait_until_copied(self, timeout_s: float | None = None) -> None:
        """Wait for the copy of the live state, which is not paced meanwhile."""
        if self.capture:
            self.capture.hurry(timeout_s)

    def hurry_upload(self) -> None:
        if self._pace is UploadPace.SPREAD:
            self._pace = UploadPace.HURRIED
            self._tell_to_hurry()

    def _tell_to_hurry(self) -> None:
        """Tell this rank's keeper, and through the coordinator the others, since perhaps no other rank is waiting."""
        if self._uploader and self.ticket and not self.is_past(SaveState.UPLOADING):
            self._uploader.tell(Keeper.hurry, self.ticket.attempt.position)
            self._session.coordinator.tell(Coordinator.hurry, self.ticket.attempt.position)

    def await_clearing(self, timeout_s: float | None = None) -> None:
        """Once it has ended, wait until what it replaced, or what is left of it, has been deleted."""
        if self.ticket is None:
            return
        coordinator = replace(self._session.coordinator, retry=Retry.NEVER)
        if timeout_s is not None:
            coordinator = replace(coordinator, timeout_s=timeout_s)
        with suppress(CheckpointError):  # the save's outcome stands, whatever becomes of the deletions
            coordinator.call(Coordinator.await_clearing, self.ticket.attempt.position)

    # On its own thread

    def _run(self) -> None:
        ending = SaveState.FAILED
        try:
            ending = self._see_through()
        except Exception as error:
            self._fail(as_checkpoint_error(error))
        finally:
            if self.capture:
                self.capture.release()
            self._lifecycle.move_to(ending)
        self._report_for_keeper()

    def _see_through(self) -> SaveState:
        """Take the save as far as it goes, and return its final state."""
        session = self._session
        began = time.monotonic()
        assert session.keeper
        with cuda.using(self._device()), ExitStack() as buffers:
            pool, answer = self._join.despite_outages(session.keeper, buffers)
            if answer is None:
                return SaveState.DEFERRED
            if isinstance(answer, Postponement):
                return SaveState.POSTPONED
            assert self.capture  # or this rank would have failed the join
            ticket = answer
            self.ticket = ticket
            self._lifecycle.move_to(SaveState.COPYING)
            session.on_ticket(ticket)
            outcome = self._ask_at_once(ticket)
            self._handoff = self._copy(self.capture, ticket, pool, session.keeper.peer)
        self.capture.release()
        self._lifecycle.move_to(SaveState.UPLOADING)

        self.await_check()
        if self.changed_tensors is not None:
            session.relay_log()
            return SaveState.SPOILED
        if outcome is None and ticket.durable:
            # Asked only now, so that these calls do not get in the way of the other ranks' tickets.
            outcome = send_together(session, Coordinator.outcome, Tier.STORAGE, ticket.attempt)
        if outcome is None:
            return SaveState.LEFT_TO_KEEPER
        self.info = self._await_commit(ticket, outcome)
        self._announce(self.info, time.monotonic() - began)
        return SaveState.COMMITTED

    def _device(self) -> torch.device | None:
        if self.capture and self.capture.cuda_device:
            return self.capture.cuda_device
        return gpu_of(self.request.metrics)

    def _ask_at_once(self, ticket: Ticket) -> _Outcome | None:
        """Ask for an outcome that is wanted, and that the coordinator forgets when the next save begins."""
        if ticket.location:
            return self._session.coordinator.send(Coordinator.outcome, Tier.STORAGE, ticket.attempt)
        if not (ticket.durable or self.request.scheduled):
            return self._session.coordinator.send(Coordinator.outcome, Tier.MEMORY, ticket.attempt)
        return None

    def _copy(self, capture: Capture, ticket: Ticket, pool: Pool | None, keeper: Peer[Keeper]) -> _Handoff:
        """Copy the shard to the keeper, and have that finish the save. If the copy fails, have it abort."""
        position = ticket.attempt.position
        try:
            if pool is None:  # the ticket is for a join that an outage has cut off
                raise ServiceError("it has lost its keeper")
            sink = KeeperSink(keeper, self._session.stop, pool, ticket, capture.cuda_device)
            open_sink = functools.partial(self._open, keeper, sink)
            staged = capture.copy(ticket, pool, open_sink, self._send_check)
            # A call that is only on its way could be lost with this process.
            keeper.call(Keeper.stage, position, sink.taken, staged)
            return _Handoff(keeper, keeper.send(Keeper.finish, position))
        except Exception as error:
            failure = as_checkpoint_error(error)
            if isinstance(failure, SpoiledError):
                failure = self._on_spoiled(failure, capture.spoiled)
            return _Handoff(keeper, keeper.send(Keeper.abort, position, failure), failure)

    def _open(self, keeper: Peer[Keeper], sink: KeeperSink, parts: Mapping[Tier, RankPart]) -> KeeperSink:
        spread_s = self._spread_s if self._pace is UploadPace.SPREAD else 0
        sink.open(parts, spread_s)
        self._uploader = keeper
        if self._pace is UploadPace.HURRIED:
            self._tell_to_hurry()
        return sink

    def _on_spoiled(self, error: SpoiledError, names: list[Name]) -> SpoiledError:
        """Tell the other ranks, or else add advice for the user."""
        if self.request.is_explicit:
            return SpoiledError(f"{error}. Call fence() before such a change, or use Staging(overlap=False)")
        if check := self._send_check((error, names)):
            # Before the keeper reports the failure, which would end the save for another reason.
            with suppress(CheckpointError):
                self._session.coordinator.wait(check)
        return error

    def _send_check(self, spoilage: tuple[SpoiledError, list[Name]] | None = None) -> _CheckAnswer | None:
        """Tell the coordinator, once, whether this rank's copy is sound."""
        with self._checking:
            if (
                self._check_answer is None
                and self.request.is_retried_if_spoiled
                and self.ticket
                and self.ticket.durable
            ):
                session = self._session
                position = self.ticket.attempt.position
                self._check_answer = send_together(session, Coordinator.check_save, position, session.rank, spoilage)
            return self._check_answer

    def _await_commit(self, ticket: Ticket, outcome: _Outcome) -> CheckpointInfo:
        assert self._handoff
        session = self._session
        keeper, answer, _ = self._handoff
        futures.wait([answer, outcome, session.stop], session.settings.timeout_s, futures.FIRST_COMPLETED)
        if answer.done():
            self._report_for_keeper()
        try:
            return session.coordinator.wait(outcome)
        except CheckpointError as error:
            if ticket.durable and not session.stop.done():
                keeper.tell(Keeper.give_up_upload, ticket.attempt.position, as_checkpoint_error(error))
            raise

    def _announce(self, info: CheckpointInfo, elapsed_s: float) -> None:
        session = self._session
        if session.rank == 0 and self.request.durable:
            megabytes = info.nbytes / 1e6
            log.info("step %d is committed at %s: %.1f MB in %.1f s", info.step, info.path, megabytes, elapsed_s)
            session.relay_log()
        if diverged := self.divergence:
            if session.rank == 0:
                log.warning("%s. It is kept for a post-mortem, and no job will resume from it", diverged)
            self._on_failure(self)

    def _fail(self, error: CheckpointError) -> None:
        self.error = error
        if self.request.durable and self.notice is Notice.OWED and not self._session.stop.done():
            if self._session.rank == 0 or self.ticket is None:
                log.warning("%s", error)
            self._on_failure(self)

    def _report_for_keeper(self) -> None:
        """Wait until the keeper has reported to the coordinator, and report in its place if it could not."""
        session = self._session
        handoff = self._handoff
        self._handoff = None
        if handoff is None or self.ticket is None or session.stop.done():
            return
        keeper, answer, failure = handoff
        try:
            had_not_begun = replace(keeper, stop=session.stop).wait(answer) is False  # as `Keeper.abort` says
            if not had_not_begun:
                failure = None
        except CheckpointError as error:
            failure = as_checkpoint_error(error)
        if failure and not session.stop.done():
            for tier in Tier:
                session.coordinator.tell(Coordinator.report, tier, self.ticket.attempt.position, session.rank, failure)
