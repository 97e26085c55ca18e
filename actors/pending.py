"""One save on one rank, from the capture to the commit, on a thread of its own."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress

import ray
from torch import Tensor

from ckpt_service.actors.session import Session
from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.format.part import Part
from ckpt_service.options import seconds
from ckpt_service.protocol.messages import Holdings, SaveRequest, Ticket
from ckpt_service.results import CheckpointInfo
from ckpt_service.transfer.capture import Capture

log = logging.getLogger("ckpt_service")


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
    """Give an error in place of a capture to fail the save on the other ranks too.

    `known` is what the coordinator already has of this rank. Each wait of the thread has a deadline.
    """

    def __init__(
        self,
        session: Session,
        request: SaveRequest,
        capture: Capture | CheckpointError,
        known: Holdings | None,
    ) -> None:
        self.request = request
        self.capture = capture if isinstance(capture, Capture) else None
        self.holdings: Holdings | None = None
        self.ticket: Ticket | None = None
        self.info: CheckpointInfo | None = None
        self.error: CheckpointError | None = None
        self.is_reported = self.capture is None
        self.joined, self.staged, self.settled = threading.Event(), threading.Event(), threading.Event()
        self._session = session
        threading.Thread(target=self._run, args=(capture, known), name="ckpt-save", daemon=True).start()

    @property
    def was_put_off(self) -> bool:
        return self.joined.is_set() and self.ticket is None and self.error is None

    def wait(self, timeout_s: float | None = None) -> bool:
        """Whoever waits here is not training, so the copy need not be paced."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        if self.capture:
            self.capture.hurry(timeout_s)
        return self.settled.wait(None if deadline is None else max(0, deadline - time.monotonic()))

    def _run(self, capture: Capture | CheckpointError, known: Holdings | None) -> None:
        session, began = self._session, time.monotonic()
        try:
            holdings = capture.holdings() if isinstance(capture, Capture) else capture
            self.ticket = session.coordinator.call(
                "join_save", session.rank, self.request, None if holdings == known else holdings
            )
            self.holdings = holdings if isinstance(holdings, Holdings) else None
            self.joined.set()
            if self.ticket and self.capture:
                self.info = self._write(self.ticket, self.capture)
                if session.rank == 0:
                    elapsed_s = time.monotonic() - began
                    log.info(
                        "step %d is committed at %s: %.1f MB in %.1f s",
                        self.info.step,
                        self.info.path,
                        self.info.nbytes / 1e6,
                        elapsed_s,
                    )
        except Exception as error:
            self.error = as_checkpoint_error(error)
            if not self.is_reported and (session.rank == 0 or self.ticket is None):
                log.warning("%s", self.error)
        finally:
            if self.capture:
                self.capture.release()
            for event in (self.joined, self.staged, self.settled):
                event.set()

    def _write(self, ticket: Ticket, capture: Capture) -> CheckpointInfo:
        session, position = self._session, ticket.attempt.position
        outcome = session.coordinator.send("outcome", position)
        try:
            values, digests = capture.copy(
                ticket.writes, session.pool, lambda part: _KeeperSink(session, ticket, capture, part)
            )
            ending = session.keeper.send("finish", position, values, digests)
        except Exception as error:
            ending = session.keeper.send("abort", position, as_checkpoint_error(error))
        capture.release()
        self.staged.set()
        # The keeper reports to the coordinator itself, so that the commit does not need this process.
        if ending in ray.wait([ending, outcome], timeout=session.settings.timeout_s)[0]:
            try:
                session.keeper.result(ending)
            except CheckpointError as error:
                session.coordinator.call("report", position, session.rank, as_checkpoint_error(error))
        try:
            return session.coordinator.result(outcome)
        except CheckpointError as error:
            with suppress(CheckpointError):
                session.keeper.result(session.keeper.send("abort", position, as_checkpoint_error(error)), 5)
            raise


class _KeeperSink:
    def __init__(self, session: Session, ticket: Ticket, capture: Capture, part: Part) -> None:
        self._session, self._part, self._device = session, part, capture.cuda_device
        self._position = ticket.attempt.position
        self._lent = deque(session.keeper.call("begin", ticket.attempt, part))
        self._taken: dict[int, int] = {}

    @property
    def has_buffer(self) -> bool:
        return bool(self._lent)

    def take(self, number: int) -> Tensor:
        part = self._part
        if not self._lent:
            self._lent.extend(self._session.keeper.call("acquire", self._position, part.objects - number))
        buffer = self._taken[number] = self._lent.popleft()
        return self._session.pool.buffer(
            buffer, min(part.object_bytes, part.stream_bytes - number * part.object_bytes), self._device
        )

    def filled(self, number: int) -> None:
        self._session.keeper.send("filled", self._position, number, self._taken.pop(number))
