"""A rank's saves, in order: starting them, fencing the optimizer, and keeping count of failures."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ckpt_service.actors.optimizer_watch import OptimizerWatch
from ckpt_service.actors.pending import SaveJob
from ckpt_service.actors.session import Session
from ckpt_service.errors import CheckpointError, as_checkpoint_error, some
from ckpt_service.format.layout import spell
from ckpt_service.format.manifest import Kind
from ckpt_service.protocol.messages import SaveRequest
from ckpt_service.state.describer import Describer
from ckpt_service.state.pieces import Description
from ckpt_service.transfer.capture import Capture
from ckpt_service.transfer.catalog import Catalog
from ckpt_service.transfer.spare import Spare

log = logging.getLogger("ckpt_service")

MAX_UNSETTLED = 4
# Optimizer state appears at the first step; with several optimizers, within the first few.
_WARM_BEFORE_STEPS = (2, 9)


class Stopwatch:
    """How long training has been held up, on its thread or its stream. Other threads may read it."""

    def __init__(self) -> None:
        self.total_s = 0.0
        self.is_running = False
        self.stream_waits: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def count_stream_waits(self) -> None:
        while self.stream_waits and not torch.cuda.is_current_stream_capturing() and self.stream_waits[0][1].query():
            before, after = self.stream_waits.pop(0)
            self.total_s += before.elapsed_time(after) / 1000

    @contextmanager
    def running(self, counted: bool = True) -> Iterator[None]:
        was_running, began, self.is_running = self.is_running, time.perf_counter(), True
        try:
            yield
        finally:
            self.is_running = was_running
            self.total_s += (time.perf_counter() - began) * (counted and not was_running)


class Saver:
    def __init__(self, session: Session, state: Mapping[str, Any]) -> None:
        self._session = session
        self.held_up = Stopwatch()
        self._describer = Describer(state, session.world_size)
        self._catalog, self._spare = Catalog(), Spare(session.settings.staging.gpu_bytes)
        self._jobs: deque[SaveJob] = deque()  # not yet counted
        self._failed: deque[SaveJob] = deque(maxlen=16)
        self.last: SaveJob | None = None
        self._held: tuple[Description, list[Any]] | None = None
        self._failures_in_row = 0
        self._watch = OptimizerWatch(state, self._before_optimizer_step)
        self._steps_at_save = 0
        self._is_hooked = True  # as far as the last save could tell
        self._has_warned_of_gradients = session.rank > 0

    @property
    def is_busy(self) -> bool:
        return any(not job.settled.is_set() for job in self._jobs)

    def start(self, request: SaveRequest, description: Description | None = None) -> SaveJob:
        """Returns when all but the late pieces are captured."""
        session = self._session
        with self.held_up.running():
            self.fence()
            if self.last:
                self.last.joined.wait()
            if self._jobs and self._jobs[-1].was_put_off:
                self._jobs.pop()
            if request.durable:
                self._make_room()
            try:
                capture = self._capture(request, description or self._describer.describe())
            except Exception as error:
                self.last = SaveJob(session, request, as_checkpoint_error(error))
                raise
            job = self.last = SaveJob(session, request, capture)
            if request.durable:
                self._jobs.append(job)
            capture.wait_early(session.settings.stall_s)
        return job

    def fence(self) -> None:
        if self.last and self.last.capture and not self.last.staged.is_set():
            with self.held_up.running():
                self.last.capture.fence(self._session.settings.stall_s)

    def settle(self) -> None:
        """Wait for the outcomes of all saves, and count them."""
        with self.held_up.running():
            while self._jobs:
                self._jobs[0].wait()
                self._count(self._jobs.popleft())
            if self.last:
                self.last.wait()

    def forget_failures(self) -> None:
        """Call when they are being raised."""
        self.settle()
        self._failures_in_row = 0
        self._failed.clear()

    def raise_if_unheard(self, max_failures: int) -> None:
        """For a loop that saves and never waits. Only what every rank has waited for counts, so all raise at once."""
        with self.held_up.running():
            self._make_room()
        if self._failures_in_row >= max_failures and not self._failed[-1].is_reported:
            self.settle()
            if (count := self._failures_in_row) and (error := self._failed[-1].error):
                self.forget_failures()
                raise type(error)(f"{count} saves in a row have failed. The last: {error}" if count > 1 else str(error))

    def forget_last(self) -> None:
        """Call after a restore: the last save's step may come round again, with another state."""
        self.last = self._held = None

    def close(self) -> CheckpointError | None:
        """Wait for all saves. Returns the first failure that nobody has heard of, and no save has made good."""
        try:
            self.settle()
        finally:
            self._watch.close()
            self._spare.release()
        return next((job.error for job in self._failed if not job.is_reported), None)

    def hold(self) -> None:
        """Describe the state without saving it, in case this boundary turns out to be the last."""
        description = self._describer.describe()
        self._held = (description, self._describer.write_marks(description)) if self._is_hooked else None

    def held(self) -> Description | None:
        """That description, unless one of its tensors has been written to since."""
        return self._held[0] if self._held and self._held[1] == self._describer.write_marks(self._held[0]) else None

    def warm(self) -> None:
        # A state that cannot be described yet gets its error at the save.
        with suppress(Exception):
            if keeper := self._session.keeper:
                settings = self._session.settings
                nbytes, device = self._describer.estimate(Kind(settings.schedule.kind) is Kind.SHARDED)
                # The last snapshot, the next, and one that an upload holds on to.
                keeper.warm(nbytes * (3 if settings.has_memory_tier else 1), device)

    def _capture(self, request: SaveRequest, description: Description) -> Capture:
        if description.bound and request.kind is Kind.SHARDED:
            raise CheckpointError(
                f"optimizer state that is bound to this rank's shard cannot be resharded: "
                f"{some(map(spell, description.bound), 3)}. Save with kind='local'"
            )
        if self.last is None or self.last.staged.is_set():
            self._spare.reserve(description.tensors)
        watch = self._watch
        if not self._has_warned_of_gradients and watch.has_pending_gradients():
            self._has_warned_of_gradients = True
            log.warning(
                "step %d is saved inside a window of gradient accumulation. Gradients are not saved, so a resume "
                "from it would not be exact: save only after optimizer.step()",
                request.step,
            )
        on_gpu = any(tensor.is_cuda for tensor in description.tensors)
        self._is_hooked = not on_gpu or (watch.steps > self._steps_at_save and watch.sees_every_step())
        self._steps_at_save = watch.steps
        overlap = self._session.settings.staging.overlap and self._is_hooked
        return Capture(description, overlap, self._session.stop.done, self._catalog, self._spare)

    def _make_room(self) -> None:
        while len(self._jobs) >= MAX_UNSETTLED:
            if not self._jobs[0].wait(self._session.settings.stall_s):
                raise CheckpointError(
                    f"{len(self._jobs)} saves are still uploading after {self._session.settings.stall_s:g} s: "
                    "storage is too slow for this rate of saves"
                )
            self._count(self._jobs.popleft())

    def _count(self, job: SaveJob) -> None:
        if job.error:
            self._failed.append(job)
            self._failures_in_row += 1
        elif job.info:
            self._failures_in_row = 0
            self._failed = deque((other for other in self._failed if not other.request.scheduled), self._failed.maxlen)

    def _before_optimizer_step(self) -> None:
        self.held_up.count_stream_waits()
        if self.last and self.last.capture and not self.last.staged.is_set():
            with self.held_up.running():
                self.held_up.stream_waits += self.last.capture.fence_streams(self._session.settings.stall_s)
        self._held = None
        if self._watch.steps in _WARM_BEFORE_STEPS:
            self.warm()
