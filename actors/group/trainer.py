"""A worker of a TrainerGroup: it holds the user's task and a Checkpointer, in one generation after another."""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple

import torch
import torch.distributed as dist
from ray import ObjectRef, cloudpickle
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ckpt_service.actors.data.listing import require_listed
from ckpt_service.actors.group import datasets, reach
from ckpt_service.actors.group.membership import Membership
from ckpt_service.actors.group.placement import RankAssignment, WorkerLocation
from ckpt_service.actors.group.sockets import Address
from ckpt_service.actors.runtime.liveness import end_without_head
from ckpt_service.actors.runtime.transport import RayTransport
from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.interop.skipped import require_data
from ckpt_service.options import as_metrics
from ckpt_service.protocol import P, Settings
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.commands import Trouble
from ckpt_service.protocol.messages.job import Caller, LineageState
from ckpt_service.protocol.processes import BLOCKED
from ckpt_service.rank.checkpointer import PendingSave
from ckpt_service.rank.connections.faults import is_transport_error
from ckpt_service.rank.connections.group_timeout import GroupTimeout
from ckpt_service.rank.connections.keeper_link import KeeperLink
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.control import signals
from ckpt_service.rank.hooks import Hooks, OwnSave
from ckpt_service.rank.rank import Rank
from ckpt_service.rank.saving.states import SaveState
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.source import Source
from ckpt_service.state import entries, random_states
from ckpt_service.storage.run import Claim
from ckpt_service.storage.stores import environment

if TYPE_CHECKING:
    from ckpt_service.actors.data.dealer import Desk
    from ckpt_service.actors.data.shard import DatasetShard

# What the first step would otherwise spend seconds importing.
_WARM_MODULES = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.debug")
_SAVE_TRIES = 3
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
    _shards: dict[str, "DatasetShard"] = field(default_factory=dict, init=False, repr=False)

    def dataset_shard(self, name: str) -> "DatasetShard":
        """Give this worker's shard of the group's dataset `name`, to be listed in the state."""
        if name not in self._shards:
            raise CheckpointError(f"the group has no dataset {name!r}. Give it datasets={{{name!r}: dataset}}")
        return self._shards[name]


class Failure(NamedTuple):
    """An exception on a worker. It is returned, so that the driver need not import its class."""

    error: CheckpointError
    is_ours: bool  # raised by ckpt-service, on all ranks alike
    is_transport: bool  # more likely the effect of another worker's death than a cause
    is_device_lost: bool = False  # the worker's CUDA context is of no more use


class Heartbeat(NamedTuple):
    step: int
    is_checkpointing: bool  # by a save or a restore, which has deadlines of its own
    keeper: str | None
    lineage: LineageState | None
    listeners: frozenset[Address] = frozenset()  # of its gloo groups
    step_s: float = 0.0
    is_signalled: bool = False


class Trained(NamedTuple):
    step: int
    metrics: dict[str, float]
    checkpoint: CheckpointInfo | None  # None if the group has paused
    stopped: bool
    trouble: Trouble | None = None  # that the last steps have left no time to get away from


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
    signals: list[int] | None  # on which the driver stops; None on a cluster of the user's
    desks: tuple["Desk", ...] = ()


class Trainer(Hooks):
    """The actor. The user's code runs on one thread of its own, so that the actor can answer meanwhile."""

    def __init__(self, settings: Settings, stops_on: list[int] | None) -> None:
        self._thread = ThreadPoolExecutor(1, "trainer")
        self._transport = RayTransport()
        self._is_signalled = False
        environment.adopt(settings.variables)
        end_without_head()
        # Only a fork has the classes of the user's script, which came here by value.
        multiprocessing.set_start_method("fork", force=True)
        if stops_on is not None:  # on a cluster of the user's, SIGTERM is how Ray ends a worker
            for number in settings.signals:  # the program has its own use for the others
                if number in stops_on:
                    signal.signal(number, signal.SIG_DFL)
                else:
                    signal.signal(number, lambda *_: None)
            signals.watch(self, settings.signals, settings.signal_timeout_s, lambda _: False)
            # The node's mask would pass to each process that the task starts.
            self._thread.submit(signal.pthread_sigmask, signal.SIG_UNBLOCK, {*BLOCKED, *settings.signals})
        self._keeper: KeeperLink | None = None
        self._session: Session | None = None
        self._lineage: LineageState | None = None  # of the session before
        self._aborted = -1  # the last generation that was
        self._rank: Rank
        self._step = 0
        self._metrics: Mapping[str, Any] | None = None
        self._checkpoint: CheckpointInfo | None = None  # one that holds the present state
        self._was_called = False
        self._is_paused = False

    # On any thread

    def run(self, method: str, *args: Any) -> Any:
        """Run a method on the training thread. Returns its result, or a Failure."""
        return self._thread.submit(_catching, getattr(self, method), *args).result()

    @property
    def is_saving(self) -> bool:
        rank = getattr(self, "_rank", None)
        return bool(rank and rank.saver.blocked_time.is_running)

    @property
    def is_stranded(self) -> bool:
        return False  # a group replaces its workers

    @property
    def step_s(self) -> float:
        if rank := getattr(self, "_rank", None):
            return rank.step_s
        return 0.0

    def request_stop(self) -> None:
        """Leave it to the driver, which no longer listens to a worker that it has had Ray end."""
        self._is_signalled = True

    def heartbeat(self) -> Heartbeat:
        session = self._session
        keeper = None
        if self._keeper:
            keeper = self._keeper.name
        if session:
            lineage = session.lineage
        else:
            lineage = self._lineage
        listeners = self._membership.listeners.addresses
        return Heartbeat(self._step, self.is_saving, keeper, lineage, listeners, self.step_s, self._is_signalled)

    def unreachable(self, hosts: list[str]) -> list[str]:
        return reach.unreachable(hosts)

    def progress(self) -> tuple[int, dict[str, float]]:
        return self._step, as_metrics(self._metrics)

    def abort(self, generation: int, peers: frozenset[Address]) -> None:
        """End a generation's saves and then its collectives, since those return garbage and no error."""
        self._aborted = max(self._aborted, generation)
        session = self._session
        if session and session.caller.generation > generation:
            return
        if session:
            session.poison()
        self._membership.abort(generation, peers)

    def wait_until_staged(self, timeout_s: float) -> None:
        """Wait until the last save would commit even if this process were killed."""
        if (rank := getattr(self, "_rank", None)) and (job := rank.saver.last):
            job.wait_past(SaveState.COPYING, timeout_s)

    # On the training thread

    def prepare(self, launch: Launch) -> WorkerLocation:
        """Do all that can be done before there is a group, so that a spare is warm."""
        location = WorkerLocation.here(launch.gpus_per_worker)
        self._launch = launch
        sys.path[:0] = [entry for entry in launch.path if entry not in sys.path]
        if os.path.isdir(launch.folder):
            os.chdir(launch.folder)
        if not launch.settings.read_only:
            self._keeper = KeeperLink(self._transport, launch.settings, launch.coordinator)
        self._membership = Membership(location, launch.backend, launch.collective_timeout_s)
        for module in _WARM_MODULES:
            importlib.import_module(module)
        cloudpickle.loads(launch.task)
        # Each regroup collects the old model, and need not walk all these modules to do so.
        gc.freeze()
        return location

    def current_step(self) -> int:
        return self._step

    def listen(self, generation: int) -> int:
        return self._membership.listen(generation)

    def set_up(
        self, generation: int, assigned: RankAssignment, master: tuple[str, int], claim: Claim | None
    ) -> Heartbeat:
        """Join a process group, and build the task in it."""
        launch = self._launch
        device = self._membership.device
        size = assigned.world_size
        caller = Caller(generation, assigned.rank, size)
        session = Session(self._transport, launch.settings, caller, launch.coordinator, self._keeper)
        session.on_lineage(self._lineage)
        self._session = session
        if self._aborted >= generation:
            raise ServiceError("the group has ended")
        session.patience.group_timeout_s = GroupTimeout(self._membership.join(generation, assigned, master))
        mesh = init_device_mesh(device.type, (size,))
        context = TaskContext(device, assigned.rank, size, assigned.local_rank, mesh)
        context._shards = datasets.shards(launch.desks, caller, session.stop)
        self._context = context
        self._task = cloudpickle.loads(launch.task)()
        state = self._task.setup(context)
        context.state = state
        if not isinstance(state, dict):
            raise CheckpointError(f"setup must return the state, such as {{'model': model}}, not {state!r:.80}")
        entries.check_keys(state)
        if rollback := launch.settings.rollback:
            require_data(state, rollback.skip_data)
        with random_states.preserved():
            session.open(claim)
            self._rank = Rank(session, state, launch.init_from, hooks=self)
        return self.heartbeat()

    def dismiss(self) -> Heartbeat:
        """Let go of all that belongs to an aborted generation. Saves that are staged go on without it."""
        last = self.heartbeat()
        if rank := vars(self).pop("_rank", None):
            rank.close(failing=True)
        rank = None
        self._task = None
        self._session = None
        self._metrics = None
        self._checkpoint = None
        vars(self).pop("_context", None)
        self._lineage = last.lineage
        self._step = 0
        self._was_called = False  # as for a worker that is new
        self._membership.leave()
        return last

    def train(self, until_step: int) -> Trained:
        rank = self._rank
        context = self._context
        first = self._step
        if self._was_called and self._launch.settings.has_memory_tier:
            self.hold(durable=False)  # a recovery must not undo what the call did
        self._was_called = False
        self._is_paused = False
        while self._step < until_step and not (rank.should_stop or self._is_paused):
            self._checkpoint = None
            context.step = self._step + 1
            metrics = self._task.step(context)
            if self._step == first:
                as_metrics(metrics)  # refuse now what the first save would
            self._step = context.step
            self._metrics = metrics
            self.boundary()
        self._tell_step()
        if self._step < until_step and not rank.should_stop:
            return Trained(self._step, {}, None, False)
        job = rank.saver.last
        if not self._checkpoint and job and job.request.step == self._step and job.request.durable:
            with rank.saver.blocked_time.running():
                self._checkpoint = job.info if job.wait() else None
        checkpoint = self._checkpoint or self.save(self._launch.settings.schedule.kind)
        trouble = None
        if self._launch.settings.rollback and not rank.should_stop:
            trouble = rank.watch.at_last_step(rank.saver.last)
        elif error := rank.saver.recent.divergence():
            raise error
        return Trained(self._step, as_metrics(self._metrics), checkpoint, rank.should_stop, trouble)

    def boundary(self) -> None:
        if self._rank.session.stop.done():
            raise ServiceError("the group has ended")
        self._rank.step(self._step, self._metrics)

    def hold(self, durable: bool) -> None:
        """Put the present state where the next generation finds it."""
        if self._checkpoint is None:
            self.save(self._launch.settings.schedule.kind, durable or not self._launch.settings.has_memory_tier)

    def save(self, kind: str, durable: bool = True) -> CheckpointInfo:
        """Save and wait. A durable save that is lost with the coordinator or a keeper is made again."""
        rank = self._rank
        tries_left = _SAVE_TRIES
        with rank.saver.blocked_time.running():
            while True:
                try:
                    info = PendingSave(rank.save(self._step, kind, self._metrics, durable), rank.saver).wait()
                except ServiceError:
                    tries_left -= 1
                    if not durable or not tries_left or rank.session.stop.done():
                        raise
                else:
                    self._checkpoint = info if durable else None
                    return info

    def restore(
        self,
        source: Source | None,
        step: int | str | None,
        only: tuple[str, ...] | None,
        strict: bool,
        skip_data: tuple[str, ...] = (),
    ) -> Restored:
        self._checkpoint = None
        return self._rank.restore(source, step, only, strict, skip_data)

    def roll_back(self, trouble: Trouble) -> Restored:
        return self._rank.rewinds.roll_back(trouble)

    def recover(self) -> Restored:
        return self._rank.recover()

    def call(self, name: str, payload: bytes) -> bytes:
        """Call a method of the task, which may change the state with no step."""
        method = getattr(self._task, name, None)
        if not callable(method):
            raise CheckpointError(f"{type(self._task).__name__} has no method {name!r}")
        self._rank.saver.fence()
        self._rank.saver.forget_last()
        self._checkpoint = None
        self._was_called = True
        args, kwargs = cloudpickle.loads(payload)
        return cloudpickle.dumps(method(*args, **kwargs))

    def close(self) -> None:
        try:
            self._rank.close()
        finally:
            dist.destroy_process_group()

    def check_state(self) -> None:
        require_listed(self._context._shards, self._context.state)

    def on_pause(self) -> None:
        self._is_paused = True

    def on_restore(self, restored: Restored, own: OwnSave | None) -> None:
        if restored.source is not None:
            self._step = restored.step
            self._context.step = self._step
            self._checkpoint = own.checkpoint if own else None
            self._metrics = own.metrics if own else None
        self._tell_step()

    def _tell_step(self) -> None:
        """Tell the coordinator before the driver hears of a new step: the control thread may take a second."""
        session = self._rank.session
        if session.rank == 0:
            with suppress(ServiceError):
                session.coordinator.call(Coordinator.on_progress, session.caller, self._rank.progress.report())


def run_on(worker: Any, method: Callable[Concatenate[Trainer, P], Any], *args: P.args, **_: P.kwargs) -> ObjectRef:
    """Begin a call on a worker's training thread."""
    return worker.run.remote(method.__name__, *args)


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
        is_transport = is_transport_error(error)
        return Failure(
            CheckpointError(f"{type(error).__name__}: {error}\n\n{text}"), False, is_transport, _is_device_lost(error)
        )


def _is_device_lost(error: BaseException) -> bool:
    """Tell a CUDA fault from a mistake that would recur. Torch gives both one class, so it goes by the words."""
    summary = str(error).partition("\n")[0].lower()
    is_cuda = isinstance(error, torch.AcceleratorError) or (isinstance(error, RuntimeError) and "cuda error" in summary)
    return is_cuda and not any(words in summary for words in _MISTAKES)
