"""A worker of a TrainerGroup: it holds the user's task and a Checkpointer, in one generation after another."""

import gc
import importlib
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from ray import cloudpickle
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ckpt_service.actors.group_checkpointer import GroupCheckpointer
from ckpt_service.actors.keeper_link import KeeperLink
from ckpt_service.actors.membership import Membership
from ckpt_service.actors.placement import Place, Seat
from ckpt_service.actors.session import Session
from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.options import Source, as_metrics
from ckpt_service.protocol.messages import Caller, Standing
from ckpt_service.protocol.settings import Settings
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.storage.writer import Claim

# What the first step would otherwise spend seconds importing.
_WARM_MODULES = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.debug")
_MISTAKES = ("out of memory", "alloc_failed", "device-side assert", "invalid", "not_supported", "captur")


@dataclass
class TaskContext:
    """What a task's `setup` and `step` are given.

    `device` is the compute device, wherever the parameters rest. `mesh` has one dimension, over all
    ranks. `step` is the step being taken, from 1. `state` is the dict that `setup` returned.
    """

    device: torch.device
    rank: int
    world_size: int
    local_rank: int
    mesh: DeviceMesh
    step: int = 0
    state: dict[str, Any] = field(default_factory=dict)


class Failure(NamedTuple):
    """An exception on a worker. It is returned, so that the driver need not import its class."""

    error: CheckpointError
    is_ours: bool  # raised by ckpt-service, on all ranks alike
    is_transport: bool  # more likely the effect of another worker's death than a cause
    is_device_lost: bool = False  # the worker's CUDA context is of no more use


class Beat(NamedTuple):
    step: int
    is_held_up: bool  # by a save or a restore, which has deadlines of its own
    keeper: str | None
    standing: Standing | None


class Trained(NamedTuple):
    step: int
    metrics: dict[str, float]
    checkpoint: CheckpointInfo | None  # None if the group has paused
    stopped: bool


@dataclass(frozen=True)
class Launch:
    task: bytes  # pickled, and loaded only once `path` is in place
    path: list[str]
    folder: str
    settings: Settings
    init_from: Source | None
    coordinator: str
    backend: str | None
    collective_timeout_s: float
    gpus_per_worker: float


class Trainer:
    """The user's code runs on one thread of its own, so that the other methods can answer meanwhile."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "trainer")
        self._keeper: KeeperLink | None = None
        self._session: Session | None = None
        self._standing: Standing | None = None  # of the session before
        self._aborted = -1  # the last generation that was
        self._ckpt: GroupCheckpointer
        self._step = 0
        self._metrics: Mapping[str, Any] | None = None
        self._checkpoint: CheckpointInfo | None = None  # one that holds the present state
        self._was_called = False

    def run(self, method: str, *args: Any) -> Any:
        """Run `_method` on the training thread. Returns its result, or a Failure."""
        return self._thread.submit(_catching, getattr(self, f"_{method}"), *args).result()

    def beat(self) -> Beat:
        ckpt, session = getattr(self, "_ckpt", None), self._session
        standing = session.standing if session else self._standing
        return Beat(self._step, bool(ckpt and ckpt.is_held_up), self._keeper.name if self._keeper else None, standing)

    def progress(self) -> tuple[int, dict[str, float]]:
        return self._step, as_metrics(self._metrics)

    def abort(self, generation: int) -> None:
        """Poison first: a collective that is aborted returns garbage, and no error."""
        self._aborted = max(self._aborted, generation)
        session = self._session
        if session and session.caller.generation <= generation:
            session.poison()
            self._membership.abort()
        elif session is None:
            self._membership.abort()

    def wait_until_staged(self, timeout_s: float) -> None:
        """Once it is, the last save commits even if this process is killed."""
        if ckpt := getattr(self, "_ckpt", None):
            ckpt.wait_until_staged(timeout_s)

    def _prepare(self, launch: Launch) -> Place:
        """All that can be done before there is a group, so that a spare is warm."""
        self._launch, place = launch, Place.here(launch.gpus_per_worker)
        sys.path[:0] = [entry for entry in launch.path if entry not in sys.path]
        if os.path.isdir(launch.folder):
            os.chdir(launch.folder)
        if not launch.settings.read_only:
            self._keeper = KeeperLink(launch.settings, launch.coordinator)
        self._membership = Membership(place, launch.backend, launch.collective_timeout_s)
        for module in _WARM_MODULES:
            importlib.import_module(module)
        cloudpickle.loads(launch.task)
        # Each regroup collects the old model, and need not walk all these modules to do so.
        gc.freeze()
        return place

    def _check(self) -> int:
        return self._step

    def _listen(self) -> int:
        return self._membership.listen()

    def _setup(self, generation: int, seat: Seat, master: tuple[str, int], claim: Claim | None) -> Beat:
        launch, device = self._launch, self._membership.device
        caller = Caller(generation, seat.rank, seat.world_size)
        session = Session(launch.settings, caller, launch.coordinator, self._keeper)
        session.hear(self._standing)
        self._session = session
        if self._aborted >= generation:
            raise ServiceError("the group has ended")
        self._membership.join(seat, master)
        mesh = init_device_mesh(device.type, (seat.world_size,))
        self._context = context = TaskContext(device, seat.rank, seat.world_size, seat.local_rank, mesh)
        self._task = cloudpickle.loads(launch.task)()
        state = self._task.setup(context)
        if not isinstance(state, dict):
            raise CheckpointError(f"setup must return the state, such as {{'model': model}}, not {state!r:.80}")
        context.state = state
        self._ckpt = GroupCheckpointer(session, claim, state, launch.init_from)
        return self.beat()

    def _dismiss(self) -> Beat:
        """Call after `abort`. Lets go of all that belongs to the generation."""
        beat = self.beat()
        if ckpt := vars(self).pop("_ckpt", None):
            ckpt.abandon()
        ckpt = self._task = self._session = self._metrics = self._checkpoint = None
        vars(self).pop("_context", None)
        self._standing, self._step = beat.standing, 0
        self._membership.leave()
        return beat

    def _train(self, until_step: int) -> Trained:
        ckpt, context, first = self._ckpt, self._context, self._step
        if self._was_called and self._launch.settings.has_memory_tier:
            self._hold(durable=False)  # a recovery must not undo what the call did
        self._was_called = ckpt.is_paused = False
        while self._step < until_step and not (ckpt.should_stop or ckpt.is_paused):
            self._checkpoint, context.step = None, self._step + 1
            metrics = self._task.step(context)
            if self._step == first:
                as_metrics(metrics)  # refuse now what the first save would
            self._step, self._metrics = context.step, metrics
            self._boundary()
        ckpt.tell_step()
        if self._step < until_step and not ckpt.should_stop:
            return Trained(self._step, {}, None, False)
        checkpoint = self._checkpoint = self._checkpoint or ckpt.committed_at(self._step)
        checkpoint = checkpoint or self._save(self._launch.settings.schedule.kind)
        return Trained(self._step, as_metrics(self._metrics), checkpoint, ckpt.should_stop)

    def _boundary(self) -> None:
        self._ckpt.check_poison()
        self._ckpt.last_restored = None
        self._ckpt.step(self._step, self._metrics)
        if self._ckpt.last_restored:
            self._adopt(self._ckpt.last_restored)

    def _hold(self, durable: bool) -> None:
        """Put the present state where the next generation finds it."""
        if self._checkpoint is None:
            if durable or not self._launch.settings.has_memory_tier:
                self._save(self._launch.settings.schedule.kind)
            else:
                self._ckpt.snapshot(self._step, self._metrics)

    def _save(self, kind: str) -> CheckpointInfo:
        self._checkpoint = self._ckpt.commit(self._step, kind, self._metrics)
        return self._checkpoint

    def _restore(self, source: Any, options: dict[str, Any]) -> Restored:
        self._checkpoint = None
        return self._adopt(self._ckpt.restore(source, **options))

    def _recover(self) -> Restored:
        return self._adopt(self._ckpt.recover())

    def _adopt(self, restored: Restored) -> Restored:
        if restored.source is not None:
            self._step = self._context.step = restored.step
            self._checkpoint, self._metrics = self._ckpt.restored_from
        self._ckpt.tell_step()
        return restored

    def _call(self, name: str, payload: bytes) -> Any:
        method = getattr(self._task, name, None)
        if not callable(method):
            raise CheckpointError(f"{type(self._task).__name__} has no method {name!r}")
        self._ckpt.before_change()
        self._checkpoint, self._was_called = None, True
        args, kwargs = cloudpickle.loads(payload)
        return cloudpickle.dumps(method(*args, **kwargs))

    def _close(self) -> None:
        try:
            self._ckpt.close()
        finally:
            dist.destroy_process_group()


def _catching(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except CheckpointError as error:
        return Failure(as_checkpoint_error(error), True, isinstance(error, ServiceError))
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_code.co_filename == __file__:
            trace = trace.tb_next
        text = "".join(traceback.format_exception(type(error), error, trace)).rstrip()
        is_transport = isinstance(error, dist.DistError) or (
            isinstance(error, RuntimeError) and "gloo" in str(error).lower()
        )
        return Failure(
            CheckpointError(f"{type(error).__name__}: {error}\n\n{text}"), False, is_transport, _is_device_lost(error)
        )


def _is_device_lost(error: BaseException) -> bool:
    """Torch gives all CUDA errors one class or two. Those that the user's code has plainly caused would recur."""
    summary = str(error).partition("\n")[0].lower()
    is_cuda = isinstance(error, torch.AcceleratorError) or (isinstance(error, RuntimeError) and "cuda error" in summary)
    return is_cuda and not any(words in summary for words in _MISTAKES)
