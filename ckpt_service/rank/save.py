"""A save, from top to bottom.

On the training thread, `Saver.start` describes the state, has its pieces hashed where they are, and returns. A thread
of the save's own then joins the other ranks at the coordinator, copies the pieces that are wanted into the keeper's
buffers, checks the copies against those checksums, and waits for the commit. The keeper uploads and reports by itself,
so a save that is staged needs nothing more from this process.
"""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from ckpt_service.errors import (
    CheckpointError,
    ServiceError,
    SpoiledError,
    SupersededError,
    abbreviate,
    as_checkpoint_error,
)
from ckpt_service.format import Kind, Name, format_name
from ckpt_service.format.part import Part
from ckpt_service.protocol import Peer
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.protocol.messages import RankInventory, Resend, SaveRequest, Ticket, Tier
from ckpt_service.rank.keeper_link import KeeperSink
from ckpt_service.rank.optimizer_watch import OptimizerWatch, Stopwatch
from ckpt_service.rank.overlap import Overlap
from ckpt_service.rank.session import Session
from ckpt_service.results import CheckpointInfo
from ckpt_service.state.containers import State
from ckpt_service.state.describer import Describer
from ckpt_service.state.pieces import Description, Piece
from ckpt_service.transfer.gpu.kernels import kernels_for
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.capture import Capture
from ckpt_service.transfer.save.catalog import Catalog
from ckpt_service.transfer.save.geometry import Geometry
from ckpt_service.transfer.save.spare import Spare

log = logging.getLogger("ckpt_service")

MAX_UNSETTLED = 4
# An upload that nobody waits for is spread over this long, or over half the time between saves if that is less.
SPREAD_S = 5.0
# Optimizer state appears at the first step; with several optimizers, within the first few.
_WARM_BEFORE_STEPS = (2, 9)


class Saver:
    """Starts a rank's saves in order, fences the optimizer, and counts failures.

    `interrupt` raises an error at this rank's next boundary, for when the ranks cannot agree on one.
    """

    def __init__(self, session: Session, state: State, interrupt: Callable[[CheckpointError], None]) -> None:
        self._session, self._settings, self._interrupt = session, session.settings, interrupt
        self.held_up = Stopwatch()
        self._describer = Describer(state, session.world_size)
        self.catalog, self._spare, self._overlap = Catalog(), Spare(session.settings.staging.gpu_bytes), Overlap()
        self._watch = OptimizerWatch(state, self._before_optimizer_step)
        self._geometry: Geometry | None = None
        self._durable_at = -math.inf  # when the last durable save started
        self.last: SaveJob | None = None
        self._recent: list[SaveJob] = []  # the newest durable saves, and the failures that still matter
        self.held: Boundary | None = None  # the last boundary, while it may yet have to be saved
        self._has_warned_of_gradients = session.rank > 0

    def start(self, request: SaveRequest, boundary: Boundary | None = None) -> "SaveJob":
        """Start a save of the present state or of an earlier `boundary`, and return when only late pieces are left.

        Whoever gives a `boundary` must see to its failure.
        """
        is_reported = boundary is not None
        with self.held_up.running():
            self.fence()
            if self.last:
                self.last.joined.wait()
                self._learn_from(self.last)
            spread_s = 0.0
            if request.durable:
                spread_s = self._spread_s(request)
                self._make_room()
            try:
                boundary = boundary or self._boundary()
                capture = self._capture(request, boundary)
            except Exception as error:
                self.last = SaveJob(self._session, request, as_checkpoint_error(error)).start()
                raise
            job = self.last = SaveJob(self._session, request, capture, self._on_failure, spread_s)
            job.pieces, self.held = (
                boundary.description.pieces,
                boundary if request.scheduled and request.durable else None,
            )
            job.is_reported |= is_reported
            self._recent = self._recent + [job] * request.durable
            job.start()
            capture.wait_early(self._settings.stall_s)
        return job

    @property
    def is_uploading(self) -> bool:
        return not all(job.settled.is_set() for job in self._recent)

    def fence(self) -> None:
        if self.last and self.last.capture and not self.last.staged.is_set():
            with self.held_up.running():
                self.last.capture.fence(self._settings.stall_s)

    def settle(self) -> None:
        """Wait for the outcomes of all saves."""
        with self.held_up.running():
            for job in filter(None, [*self._recent, self.last]):
                job.wait()

    def forget_last(self) -> None:
        """Forget the last save, since after a restore its step may come round again with another state."""
        self._learn_from(self.last)
        self.last = self.held = None

    def hold(self) -> None:
        """Note the state without saving it, in case this boundary turns out to be the last."""
        with self.held_up.running():
            self.held = self._boundary()

    def check_state(self, is_training: bool) -> bool:
        """Raise now if the state could not be saved. Returns whether all of it was looked at.

        Before the first optimizer step only plain data is, since an object's `state_dict` may take a step of its own
        to make the optimizer's state appear, as torch's `get_state_dict` does.
        """
        if not (is_training and self._watch.steps):
            self._describer.check_data()
            return False
        self._watch.check_reach()
        schedule, description = self._settings.schedule, self._describer.describe()
        if schedule.every_steps or schedule.every_s or schedule.overhead or schedule.memory_every_steps:
            _refuse_bound(description, Kind(schedule.kind))
        return True

    def warm(self) -> None:
        """Prepare buffers for the state. One that cannot be described yet gets its error at the save."""
        with suppress(Exception):
            if keeper := self._session.keeper:
                nbytes, device = self._describer.estimate(Kind(self._settings.schedule.kind) is Kind.SHARDED)
                if device:
                    kernels_for(device)  # now, since on another thread it could fall into the capture of a CUDA graph
                # The last snapshot, the next, and one that an upload holds on to.
                keeper.warm(nbytes * (3 if self._settings.has_memory_tier else 1), device)

    def not_warming(self) -> AbstractContextManager[None]:
        """Leave the cores and the CUDA driver to a restore."""
        keeper = self._session.keeper
        return keeper.pool.paused() if keeper and keeper.pool else nullcontext()

    def close(self) -> CheckpointError | None:
        """Wait for all saves. Returns the first failure that nobody has heard of, and no later save has made up for."""
        try:
            self.settle()
        finally:
            self._watch.close()
            self._spare.release()
            self.held = None
        return next((job.error for job in _still_failed(self._recent) if not job.is_reported), None)

    def raise_unheard_failures(self) -> None:
        """Raise for a loop that saves and never waits. Only what all ranks have waited for counts, so they agree."""
        with self.held_up.running():
            self._make_room()
        older = self._recent[: 1 - MAX_UNSETTLED]
        if self._too_many_failures(older) and not older[-1].is_reported:
            self.settle()
            if error := self._too_many_failures(self._recent):
                self.forget_failures()
                raise error

    def forget_failures(self) -> None:
        """Start counting again, since the failures so far are being raised."""
        self.settle()
        self._recent = []

    def _too_many_failures(self, jobs: list["SaveJob"]) -> CheckpointError | None:
        """Count the failures since the last commit among `jobs`. Returns the error to raise, if it is time to."""
        errors: list[CheckpointError] = []
        for job in jobs:
            # A death is no sign that the next save will fail too, and a driver counts deaths itself.
            if job.error and not (self._settings.is_supervised and isinstance(job.error, ServiceError)):
                errors.append(job.error)
            errors = [] if job.info else errors
        if not errors or (
            len(errors) < self._settings.schedule.max_failures and not isinstance(errors[-1], SupersededError)
        ):
            return None
        return type(errors[-1])(
            f"{len(errors)} saves in a row have failed. The last: " * (len(errors) > 1) + str(errors[-1])
        )

    def _on_failure(self, job: "SaveJob") -> None:
        """Have the ranks raise if a scheduled save is one failure too many. Runs on the save's thread."""
        session = self._session
        is_ours_to_raise = job.request.scheduled and (session.rank == 0 or session.outage)
        if is_ours_to_raise and (error := self._too_many_failures(self._recent)):
            try:
                session.await_service()
                session.coordinator.call(Coordinator.raise_on_all_ranks, error)
            except ServiceError:
                self._interrupt(error)

    def _spread_s(self, request: SaveRequest) -> float:
        """Decide how slowly a save may upload, and hurry those before it."""
        for job in self._recent:
            job.hurry_upload()
        before, self._durable_at = self._durable_at, time.monotonic()
        is_awaited = request.is_final or (request.ballot is not None and not request.scheduled)
        return 0.0 if is_awaited else min(SPREAD_S, (self._durable_at - before) / 2)

    def _make_room(self) -> None:
        """Wait until fewer than MAX_UNSETTLED saves can be under way."""
        jobs = [job for job in self._recent if not job.was_deferred]
        older, newest = jobs[: 1 - MAX_UNSETTLED], jobs[1 - MAX_UNSETTLED :]
        if not all(job.wait(self._settings.stall_s) for job in older):
            raise CheckpointError(
                f"{MAX_UNSETTLED} saves are still uploading after {self._settings.stall_s:g} s: "
                "storage is too slow for this rate of saves"
            )
        kept = {
            *_still_failed(older)[-16 - self._settings.schedule.max_failures :],
            *[job for job in older if job.info][-1:],
        }
        self._recent = [job for job in older if job in kept] + newest

    def _learn_from(self, job: "SaveJob | None") -> None:
        if job and job.capture and not job.request.is_explicit:
            self._overlap.on_spoiled([*job.capture.spoiled, *(job.spoiled or ())], job.pieces)

    def _boundary(self) -> Boundary:
        self._watch.check_reach()
        wanted = self._describer.describe(), self._session.joined.block_bytes
        self._geometry = self._geometry if self._geometry and self._geometry.fits(*wanted) else Geometry(*wanted)
        return Boundary(wanted[0], self._geometry)

    def _capture(self, request: SaveRequest, boundary: Boundary) -> Capture:
        description = boundary.description
        _refuse_bound(description, request.kind)
        if self.last is None or self.last.staged.is_set():
            self._spare.reserve(boundary.geometry)
        if not self._has_warned_of_gradients and self._watch.has_pending_gradients():
            self._has_warned_of_gradients = True
            log.warning(
                "step %d is saved inside a window of gradient accumulation. Gradients are not saved, so a resume "
                "from it would not be exact: save only after optimizer.step()",
                request.step,
            )
        is_hooked = self._watch.sees_every_step() or not boundary.reached
        is_late = self._overlap.late(boundary, request)
        if (
            self._settings.incremental
            and request.is_explicit
            and not np.delete(is_late, boundary.geometry.cloned).all()
        ):
            # What the base has is not copied, so `save` need not wait for the other ranks to learn that.
            is_late |= self.catalog.unchanged(boundary)
        is_late &= self._settings.staging.overlap and request.overlap and is_hooked
        return Capture(boundary, is_late, self._session.stop.done, self.catalog, self._spare)

    def _before_optimizer_step(self) -> None:
        self.held_up.count_stream_waits()
        if self.last and self.last.capture and not self.last.staged.is_set():
            with self.held_up.running():
                self.held_up.stream_waits += self.last.capture.fence_streams(self._settings.stall_s)
        self.held = None
        if self._watch.steps in _WARM_BEFORE_STEPS:
            self.warm()


def _refuse_bound(description: Description, kind: Kind) -> None:
    if description.bound and kind is Kind.SHARDED:
        raise CheckpointError(
            f"optimizer state that is bound to this rank's shard cannot be resharded: "
            f"{abbreviate(map(format_name, description.bound), 3)}. Save with kind='local'"
        )


def _still_failed(jobs: list["SaveJob"]) -> list["SaveJob"]:
    """Pick the failures, but for scheduled saves that a later commit has made up for."""
    last_commit = max((at for at, job in enumerate(jobs) if job.info), default=-1)
    return [job for at, job in enumerate(jobs) if job.error and not (job.request.scheduled and at < last_commit)]


class SaveJob:
    """One save on one rank. Give it an error in place of a capture to fail the save on the other ranks too."""

    def __init__(
        self,
        session: Session,
        request: SaveRequest,
        capture: Capture | CheckpointError,
        on_failure: Callable[["SaveJob"], None] = lambda _: None,
        spread_s: float = 0,
    ) -> None:
        self._spread_s, self._is_hurried = spread_s, False
        self._keeper: Peer[Keeper] | None = None
        self._session, self.request, self._on_failure = session, request, on_failure
        self.capture = capture if isinstance(capture, Capture) else None
        self.error = None if isinstance(capture, Capture) else capture
        self.pieces: list[Piece] = []
        self.ticket: Ticket | None = None
        self.spoiled: list[Name] | None = None  # if the ranks are to make it up: the names that one of them gave
        self._check: futures.Future[list[Name] | None] | None = None
        self._checking = threading.Lock()
        self.info: CheckpointInfo | None = None
        # An operator hears how the save that they asked for has ended.
        self.is_reported = self.capture is None or (request.ballot is not None and not request.is_final)
        self.joined, self.staged, self.settled = threading.Event(), threading.Event(), threading.Event()
        # The keeper, its answer to `finish` or `abort`, and why the save was aborted.
        self._ending: tuple[Peer[Keeper], futures.Future[Any], CheckpointError | None] | None = None

    @property
    def was_deferred(self) -> bool:
        """Whether it is known not to go to storage."""
        if self.spoiled is not None:
            return True
        return self.joined.is_set() and (self.error is None if self.ticket is None else not self.ticket.durable)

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
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self.hurry_upload()
        if self.capture:
            self.capture.hurry(timeout_s)
        return self.settled.wait(None if deadline is None else max(0, deadline - time.monotonic()))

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
        session, began = self._session, time.monotonic()
        try:
            outcome = self._stage()
            self.await_check()
            if self.spoiled is not None:
                session.relay_log()
            elif outcome:
                self.info = info = self._await_commit(outcome)
                if session.rank == 0 and self.request.durable:
                    elapsed_s, size = time.monotonic() - began, info.nbytes / 1e6
                    log.info("step %d is committed at %s: %.1f MB in %.1f s", info.step, info.path, size, elapsed_s)
                    session.relay_log()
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
        """Join the other ranks, and copy the shard to the keeper. Returns the outcome to wait for, if one is wanted."""
        session, link, capture = self._session, self._session.keeper, self.capture
        assert link is not None
        session.await_service()
        with ExitStack() as stack:
            try:
                pool = stack.enter_context(link.in_use())
                inventory = capture.inventory() if capture else self.error
            except CheckpointError as error:
                inventory = as_checkpoint_error(error)
            self.ticket = ticket = self._join(inventory or ServiceError("it has nothing to save"), link.name)
            self.joined.set()
            if ticket is None or capture is None:
                return None
            session.on_lineage(ticket.lineage)
            outcome, keeper, position = None, link.peer, ticket.attempt.position
            if ticket.durable or not self.request.scheduled:
                tier = Tier.STORAGE if ticket.durable else Tier.MEMORY
                outcome = session.coordinator.send(Coordinator.outcome, tier, ticket.attempt)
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

    def _open(self, keeper: Peer[Keeper], sink: KeeperSink, parts: Mapping[Tier, Part]) -> KeeperSink:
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
            if self._check is None and self.request.can_be_made_up and self.ticket and self.ticket.durable:
                session, position = self._session, self.ticket.attempt.position
                self._check = session.coordinator.send(Coordinator.check_save, position, session.rank, spoilage)
            return self._check

    def _join(self, inventory: RankInventory | CheckpointError, keeper: str) -> Ticket | None:
        """Wait for all ranks. The digest stands for an inventory that the coordinator has already."""
        session, to = self._session, self._session.joined.coordinator_id
        digests = self.capture.free_digests() if self.capture else b""
        request = replace(self.request, metrics={name: float(value) for name, value in self.request.metrics.items()})

        def join(held: RankInventory | int | CheckpointError) -> Ticket | Resend | None:
            return session.coordinator.call(Coordinator.join_save, session.caller, request, held, keeper, to, digests)

        answer = join(inventory.digest if isinstance(inventory, RankInventory) else inventory)
        if isinstance(answer, Resend):
            answer = join(inventory)
        assert not isinstance(answer, Resend)
        return answer

    def _await_commit(self, outcome: futures.Future[CheckpointInfo]) -> CheckpointInfo:
        assert self._ending and self.ticket
        session, (keeper, ending, _) = self._session, self._ending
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
        session, ending, self._ending = self._session, self._ending, None
        if ending is None or self.ticket is None or session.stop.done():
            return
        keeper, answer, failure = ending
        try:
            failure = failure if replace(keeper, stop=session.stop).wait(answer) is False else None
        except CheckpointError as error:
            failure = as_checkpoint_error(error)
        if failure and not session.stop.done():
            for tier in Tier:
                session.coordinator.tell(Coordinator.report, tier, self.ticket.attempt.position, session.rank, failure)
