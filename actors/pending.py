"""One save on one rank, from the capture to the commit, on a thread of its own."""

import logging
import threading
import time
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass

import ray

from ckpt_service.actors.coordinator import Call
from ckpt_service.actors.keeper_sink import KeeperSink
from ckpt_service.actors.rpc import GoneError, Remote
from ckpt_service.actors.session import Session
from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.options import seconds
from ckpt_service.protocol.messages import Again, Holdings, SaveRequest, Ticket, Tier
from ckpt_service.results import CheckpointInfo
from ckpt_service.transfer.capture import Capture

log = logging.getLogger("ckpt_service")

_JOIN_TRIES = 8


class PendingSave:
    """A save that is going on in the background."""

    def __init__(self, job: "SaveJob") -> None:
        self._job = job

    def done(self) -> bool:
        """Whether it is committed or has failed, so that `wait` would not block."""
        if self._job.capture:
            self._job.capture.poll()
        return self._job.settled.is_set()

    def wait(self, timeout_s: float | None = None) -> CheckpointInfo:
        """Return once the checkpoint is committed in storage. The save goes on after a timeout."""
        job = self._job
        if not job.wait(None if timeout_s is None else timeout_s and seconds("timeout_s", timeout_s)):
            raise CheckpointError(f"the save of step {job.request.step} is not committed after {timeout_s:g} s")
        job.is_reported = True
        if job.info is None:
            raise as_checkpoint_error(job.error or CheckpointError("the save was put off"))
        return job.info


class SaveJob:
    """Give an error in place of a capture to fail the save on the other ranks too."""

    def __init__(self, session: Session, request: SaveRequest, capture: Capture | CheckpointError) -> None:
        self.request = request
        self.capture = capture if isinstance(capture, Capture) else None
        self.ticket: Ticket | None = None
        self.info: CheckpointInfo | None = None
        self.error: CheckpointError | None = None
        # An operator hears how the save that they asked for has ended.
        self.is_reported = self.capture is None or request.ballot is not None
        self.joined, self.staged, self.settled = threading.Event(), threading.Event(), threading.Event()
        self._session = session
        self._ending: _Ending | None = None
        threading.Thread(target=self._run, args=(capture,), name="ckpt-save", daemon=True).start()

    @property
    def was_put_off(self) -> bool:
        """Whether it is known not to go to storage."""
        return self.joined.is_set() and (self.error is None if self.ticket is None else not self.ticket.durable)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Whoever waits here is not training, so the copy need not be paced."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        if self.capture:
            self.capture.hurry(timeout_s)
        return self.settled.wait(None if deadline is None else max(0, deadline - time.monotonic()))

    def _run(self, capture: Capture | CheckpointError) -> None:
        session, began = self._session, time.monotonic()
        try:
            outcome = self._stage(capture)
            if outcome:
                self.info = info = self._conclude(outcome)
                if session.rank == 0 and self.request.durable:
                    elapsed_s, size = time.monotonic() - began, info.nbytes / 1e6
                    log.info("step %d is committed at %s: %.1f MB in %.1f s", info.step, info.path, size, elapsed_s)
        except Exception as error:
            self.error = as_checkpoint_error(error)
            is_news = self.request.durable and not (self.is_reported or session.stop.done())
            if is_news and (session.rank == 0 or self.ticket is None):
                log.warning("%s", self.error)
        finally:
            if self.info and self.request.durable:
                session.relay_log()
            if self.capture:
                self.capture.release()
            for event in (self.joined, self.staged, self.settled):
                event.set()
        if self._ending:
            self._ending.check()

    def _stage(self, capture: Capture | CheckpointError) -> Call | None:
        """Returns the call that waits for the outcome, if anyone wants that."""
        session, keeper = self._session, self._session.keeper
        if keeper is None:
            raise CheckpointError("this Checkpointer is read_only, and cannot save")
        with ExitStack() as stack:
            try:
                pool = stack.enter_context(keeper.in_use())
                holdings = capture.holdings() if isinstance(capture, Capture) else capture
            except CheckpointError as error:
                holdings = as_checkpoint_error(error)
            self.ticket = ticket = self._join(holdings, keeper.name)
            self.joined.set()
            if ticket is None or not isinstance(capture, Capture):
                return None
            session.hear(ticket.standing)
            outcome, remote, position = None, keeper.remote, ticket.attempt.position
            if ticket.durable or not self.request.scheduled:
                tier = Tier.STORAGE if ticket.durable else Tier.MEMORY
                outcome = session.coordinator.begin("outcome", tier, ticket.attempt)
            try:
                sink = KeeperSink(remote, pool, ticket, capture.cuda_device, session.stop)
                values, digests = capture.copy(ticket.writes, pool, sink.open)
                ending, failure = remote.send("finish", position, sink.taken, values, digests), None
            except Exception as error:
                failure = as_checkpoint_error(error)
                ending = remote.send("abort", position, failure)
        self._ending = _Ending(session, remote, ticket, ending, failure)
        capture.release()
        self.staged.set()
        return outcome

    def _join(self, holdings: Holdings | CheckpointError, keeper: str) -> Ticket | None:
        session, again = self._session, False
        sent: Holdings | int | CheckpointError = holdings.digest if isinstance(holdings, Holdings) else holdings
        for _ in range(_JOIN_TRIES):
            try:
                call = session.coordinator.begin("join_save", session.caller, self.request, sent, keeper, again)
                answer = session.coordinator.wait(call)
            except GoneError:
                again = True
                continue
            if answer is not Again.SEND_HOLDINGS:
                return answer
            sent = holdings
        raise ServiceError(f"{self.request.label} failed: the coordinator keeps dying")

    def _conclude(self, outcome: Call) -> CheckpointInfo:
        session, ending = self._session, self._ending
        # The keeper reports to the coordinator itself, so that the commit does not need this process.
        if ending and ending.comes_before(outcome.ref):
            ending.check()
        try:
            return outcome.result()
        except CheckpointError as error:
            if ending and ending.ticket.durable and not session.stop.done():
                ending.keeper.send("give_up_upload", ending.ticket.attempt.position, as_checkpoint_error(error))
            raise


@dataclass
class _Ending:
    """The keeper's answer to `finish` or `abort`, which comes once it has reported to the coordinator."""

    session: Session
    keeper: Remote
    ticket: Ticket
    call: ray.ObjectRef
    failure: CheckpointError | None
    is_checked: bool = False

    def comes_before(self, other: ray.ObjectRef) -> bool:
        answer, session = self.call.future(), self.session
        futures.wait([answer, other.future(), session.stop], session.settings.timeout_s, futures.FIRST_COMPLETED)
        return answer.done()

    def check(self) -> None:
        """Wait for it, and report in the keeper's place if that could not."""
        session, was_checked, self.is_checked = self.session, self.is_checked, True
        if was_checked or session.stop.done():
            return
        try:
            failure = self.failure if self.keeper.result(self.call, stop=session.stop) is False else None
        except CheckpointError as error:
            failure = as_checkpoint_error(error)
        for tier in Tier if failure and not session.stop.done() else ():
            session.coordinator.send("report", tier, self.ticket.attempt.position, session.rank, failure)
