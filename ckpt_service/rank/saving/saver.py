"""A rank's saves, as its training thread sees them.

`Saver.start` describes the state, has its pieces hashed where they are, and returns. A `SaveJob` does the rest.
"""

import math
import threading
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np

from ckpt_service.errors import CheckpointError, UnshardableError, abbreviate, as_checkpoint_error
from ckpt_service.format import Kind, format_name
from ckpt_service.format.regions import Mask
from ckpt_service.protocol.messages.saving import SaveRequest
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.control.boundaries import Boundaries
from ckpt_service.rank.saving.accumulation import Accumulation
from ckpt_service.rank.saving.metrics import RecentMetrics
from ckpt_service.rank.saving.optimizer_watch import OptimizerWatch
from ckpt_service.rank.saving.overlap import Overlap
from ckpt_service.rank.saving.recent import RecentSaves
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.rank.saving.spread import Spread
from ckpt_service.rank.saving.states import Notice, SaveState
from ckpt_service.rank.stopwatch import Stopwatch
from ckpt_service.state.containers import State
from ckpt_service.state.describer import Describer
from ckpt_service.state.pieces import Description
from ckpt_service.transfer.gpu.kernels import kernels_for
from ckpt_service.transfer.save.boundary import Boundary, digests_of
from ckpt_service.transfer.save.capture import Capture
from ckpt_service.transfer.save.catalog import Catalog
from ckpt_service.transfer.save.geometry import Geometry
from ckpt_service.transfer.save.stage import Stages

# Optimizer state appears at the first step; with several optimizers, within the first few.
_WARM_BEFORE_STEPS = (2, 9)


class Saver:
    """Starts a rank's saves in order, and fences the optimizer."""

    def __init__(self, session: Session, state: State, boundaries: Boundaries, is_fenced: bool) -> None:
        self._session = session
        self._settings = session.settings
        self.blocked_time = Stopwatch()
        self._thread = threading.current_thread()
        self._describer = Describer(state, session.world_size)
        self.catalog = Catalog()
        self.metrics = RecentMetrics()
        self._stages = Stages(session.settings.staging.gpu_bytes)
        self._overlap = Overlap()
        self._watch = OptimizerWatch(state, self.before_optimizer_step)
        self._geometry: Geometry | None = None
        self._boundaries = boundaries
        self._spread = Spread(session.settings.schedule)
        self.last: SaveJob | None = None
        self.recent = RecentSaves(session, boundaries)
        self.held: Boundary | None = None  # the last boundary, while it may yet have to be saved
        self.is_fenced = is_fenced  # whether a framework calls `before_optimizer_step` itself
        self.updates = 0  # the calls of that
        self._accumulation = Accumulation(self._watch, boundaries, warns=session.rank == 0)

    def start(self, request: SaveRequest, boundary: Boundary | None = None) -> SaveJob:
        """Start a save of the present state or of an earlier `boundary`, and return when only late pieces are left.

        Whoever gives a `boundary` must see to its failure.
        """
        self._thread = threading.current_thread()
        with self.blocked_time.running():
            self.fence()
            self._await_last_join()
            self._learn_from(self.last)
            if request.is_accumulating:
                self.last = SaveJob(self._session, request, None).start()
                self.held = None
                return self.last
            return self._start_copy(request, boundary)

    def _start_copy(self, request: SaveRequest, boundary: Boundary | None) -> SaveJob:
        notice = Notice.OWED
        if boundary is not None or request.is_for_an_operator:
            notice = Notice.DELEGATED
        spread_s = 0.0
        if request.durable:
            self.hurry_uploads()
            spread_s = self._spread.seconds_for(request, self._step_s())
            self.recent.make_room()
        try:
            boundary = boundary or self._boundary()
            capture = self._capture(request, boundary)
        except Exception as error:
            self.last = SaveJob(self._session, request, as_checkpoint_error(error)).start()
            raise
        job = SaveJob(self._session, request, capture, notice, self.recent.on_failure, spread_s)
        job.pieces = boundary.description.pieces
        self.last = job
        self.held = None
        if request.scheduled and request.durable:
            self.held = boundary
        if request.durable:
            self.recent.add(job)
        job.start()
        capture.wait_early(self._session.patience.stall_s())
        return job

    @property
    def is_uploading(self) -> bool:
        return not all(job.is_past(SaveState.UPLOADING) for job in self.recent.jobs)

    @property
    def update_s(self) -> float:
        return self._watch.update_s

    @property
    def is_idle(self) -> bool:
        """Whether no thread but the caller's may yet start a save."""
        return self._thread is threading.current_thread() or not self._thread.is_alive()

    def is_accumulating(self, step: int) -> bool:
        """Whether a save that the loop has not called for itself should wait for an optimizer step."""
        with self.blocked_time.running():
            self._await_last_join()
            was_postponed = self.last is not None and self.last.state is SaveState.POSTPONED
            return self._accumulation.is_open(step, was_postponed)

    def fence(self) -> None:
        if capture := self._unfinished_capture():
            with self.blocked_time.running():
                capture.fence(self._session.patience.stall_s())

    def wait(self, job: SaveJob, timeout_s: float | None = None) -> bool:
        """Wait for the outcome of one save. On the thread that starts the saves, that holds training up."""
        if threading.current_thread() is not self._thread:
            return job.wait(timeout_s)
        with self.blocked_time.running():
            return job.wait(timeout_s)

    def hurry_uploads(self) -> None:
        for job in self.recent.jobs:
            job.hurry_upload()

    def settle(self) -> None:
        """Wait for the outcomes of all saves."""
        with self.blocked_time.running():
            for job in filter(None, [*self.recent.jobs, self.last]):
                job.wait()

    def forget_last(self) -> None:
        """Forget the last save, since after a restore its step may come round again with another state."""
        self._learn_from(self.last)
        self.last = None
        self.held = None

    def hold(self) -> None:
        """Note the state without saving it, in case this boundary turns out to be the last."""
        with self.blocked_time.running():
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
        schedule = self._settings.schedule
        description = self._describer.describe()
        if schedule.every_steps or schedule.every_s or schedule.overhead or schedule.memory_every_steps:
            _refuse_bound(description, Kind(schedule.kind))
        return True

    def digests(self) -> bytes:
        """Hash the tensors of the modules and the optimizers, to tell whether any has changed since an earlier call."""
        return digests_of(self._describer.outline().tensors, self._session.joined.block_bytes).tobytes()

    def warm(self) -> None:
        """Prepare buffers for the state. One that cannot be described yet gets its error at the save."""
        with suppress(Exception):
            if keeper := self._session.keeper:
                nbytes, device = self._describer.estimate(Kind(self._settings.schedule.kind) is Kind.SHARDED)
                if device:
                    kernels_for(device)  # now, since on another thread it could fall into the capture of a CUDA graph
                if self._settings.has_memory_tier:
                    nbytes *= 3  # the last snapshot, the next, and one that an upload holds on to
                keeper.warm(nbytes, device)

    def note_start(self) -> None:
        """Note the gradients and the non-persistent buffers that training starts from, so that their changes show."""
        with suppress(Exception):  # a state that cannot be described yet gets its error at the save
            if self._session.keeper:
                self._watch.mark_gradients()
                self.catalog.value_monitor.on_start(self._describer.outline())

    def on_restore(self) -> None:
        """Forget what was known of the state that a restore has replaced."""
        self.metrics.clear()
        self.recent.forget_divergence()
        self.note_start()

    def not_warming(self) -> AbstractContextManager[None]:
        """Leave the cores and the CUDA driver to a restore."""
        keeper = self._session.keeper
        if keeper and keeper.pool:
            return keeper.pool.paused()
        return nullcontext()

    def close(self) -> CheckpointError | None:
        """Wait for all saves. Returns the first failure that nobody has heard of, and no later save has made up for."""
        try:
            self.settle()
        finally:
            self._watch.close()
            self._stages.close()
            self.held = None
        return self.recent.unheard_failure()

    def raise_unheard_failures(self) -> None:
        """Raise for a loop that saves and never waits. Only what all ranks have waited for counts, so they agree."""
        with self.blocked_time.running():
            self.recent.make_room()
            self._await_last_join()
        if self.recent.seem_doomed():
            self.settle()
            if error := self.recent.too_many_failures():
                self.recent.forget()
                raise error

    def forget_failures(self) -> None:
        self.settle()
        self.recent.forget()

    def _await_last_join(self) -> None:
        if self.last:
            self.last.wait_past(SaveState.JOINING)

    def _unfinished_capture(self) -> Capture | None:
        """Give that of the last save, while it may still read the live tensors."""
        job = self.last
        if job is None or job.is_past(SaveState.COPYING):
            return None
        return job.capture

    def _step_s(self) -> float:
        """Time a step by the boundaries or the optimizer, whichever is quicker: either may span an evaluation."""
        return min(filter(None, (self._boundaries.step_s, self._watch.update_s)), default=0.0)

    def _learn_from(self, job: SaveJob | None) -> None:
        if job and job.capture and (job.request.is_periodic or not job.request.is_explicit):
            self._overlap.on_spoiled([*job.capture.spoiled, *(job.changed_tensors or ())], job.pieces)

    def _boundary(self) -> Boundary:
        self._watch.check_reach()
        description = self._describer.describe()
        block_bytes = self._session.joined.block_bytes
        if not (self._geometry and self._geometry.fits(description, block_bytes)):
            self._geometry = Geometry(description, block_bytes)
        return Boundary(description, self._geometry, self._settings.check_finite)

    def _capture(self, request: SaveRequest, boundary: Boundary) -> Capture:
        _refuse_bound(boundary.description, request.kind)
        if self.last is None or self.last.is_past(SaveState.COPYING):
            self._stages.reserve.allocate(boundary.geometry)
        if request.is_explicit:
            self._accumulation.warn_if_open(request.step)
        is_late = self._late_pieces(request, boundary)
        unseen_bytes = 0.0
        if is_late.any():
            unseen_bytes = self._unseen_bytes(boundary.geometry)
        return Capture(boundary, is_late, self._session.stop.done, self.catalog, self._stages, unseen_bytes)

    def _late_pieces(self, request: SaveRequest, boundary: Boundary) -> Mask:
        """Mark the pieces that are copied while training goes on."""
        is_hooked = self.is_fenced or self._watch.sees_every_step() or not boundary.reached
        is_late = self._overlap.late(boundary, request)
        may_inherit = self._settings.incremental and request.is_explicit
        if may_inherit and not np.delete(is_late, boundary.geometry.cloned).all():
            # What the base has is not copied, so `save` need not wait for the other ranks to learn that.
            is_late |= self.catalog.unchanged(boundary)
        is_late &= self._settings.staging.overlap and request.overlap and is_hooked
        return is_late

    def _unseen_bytes(self, geometry: Geometry) -> float:
        """Bound what the next step may need of a GPU's memory beyond the peak so far."""
        if not self.updates:
            return math.inf
        if not self._watch.update_s and self.updates < _WARM_BEFORE_STEPS[-1]:
            return int(geometry.sizes.sum())  # no pass may have run since the optimizer has had state
        return 0

    def before_optimizer_step(self) -> None:
        """Make the step wait for the late copy: on a GPU in its stream, so that this thread can run ahead."""
        self.updates += 1
        self.blocked_time.count_stream_waits()
        if capture := self._unfinished_capture():
            with self.blocked_time.running():
                self.blocked_time.stream_waits += capture.fence_streams(self._session.patience.stall_s())
        self.held = None
        if self._watch.steps in _WARM_BEFORE_STEPS:
            self.warm()


def _refuse_bound(description: Description, kind: Kind) -> None:
    if description.bound and kind is Kind.SHARDED:
        raise UnshardableError(
            f"optimizer state that is bound to this rank's shard cannot be resharded: "
            f"{abbreviate(map(format_name, description.bound), 3)}. Save with kind='local'"
        )
