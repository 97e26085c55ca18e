"""A worker of a TrainerGroup: one rank, which holds the user's task and its Checkpointer."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from ray import cloudpickle
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ckpt_service.actors.checkpointer import Checkpointer
from ckpt_service.actors.placement import Place, Seat, interface_with
from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.options import as_metrics
from ckpt_service.results import CheckpointInfo, Restored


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


@dataclass(frozen=True)
class Launch:
    task: bytes  # pickled, and loaded only once `path` is in place
    path: list[str]
    folder: str
    url: str
    options: dict[str, Any]
    backend: str | None
    timeout_s: float


class _GroupCheckpointer(Checkpointer):
    def committed_at(self, step: int) -> CheckpointInfo | None:
        """Call straight after the boundary of `step`: the checkpoint that it made, if it made one."""
        job = self._saver.last
        return job.info if job and job.request.step == step and job.wait() else None

    @property
    def restored_whole(self) -> CheckpointInfo | None:
        return self._restorer.whole

    @property
    def usual_kind(self) -> str:
        return self._schedule.kind

    @property
    def services(self) -> list[Any]:
        session = self._session
        return [session.coordinator] + ([] if session.settings.read_only else [session.keeper])

    def wait_until_staged(self, timeout_s: float) -> None:
        if self._saver.last:
            self._saver.last.staged.wait(timeout_s)


class Trainer:
    """The user's code runs on one thread of its own, so that `progress` can answer meanwhile."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "trainer")
        self._store: dist.Store | None = None
        self._ckpt: _GroupCheckpointer
        self._step = 0
        self._metrics: Mapping[str, Any] | None = None
        self._checkpoint: CheckpointInfo | None = None  # one that holds the present state

    def place(self) -> Place:
        return Place.here()

    def listen(self, address: str, timeout_s: float) -> int:
        """Open the process group's store, on rank 0, and return its port."""
        self._store = store = dist.TCPStore(
            address, 0, is_master=True, timeout=timedelta(seconds=timeout_s), wait_for_workers=False
        )
        return store.port

    def run(self, method: str, *args: Any) -> Any:
        """Run `_method` on the training thread. Returns its result, or a Failure."""
        return self._thread.submit(_catching, getattr(self, f"_{method}"), *args).result()

    def progress(self) -> tuple[int, dict[str, float]]:
        return self._step, as_metrics(self._metrics)

    def wait_until_staged(self, timeout_s: float) -> None:
        """Once it is, the last save commits even if this process is killed."""
        if hasattr(self, "_ckpt"):
            self._ckpt.wait_until_staged(timeout_s)

    def _setup(self, launch: Launch, seat: Seat, place: Place, master: tuple[str, int]) -> list[Any]:
        sys.path[:0] = [entry for entry in launch.path if entry not in sys.path]
        if os.path.isdir(launch.folder):
            os.chdir(launch.folder)
        device = self._join(launch, seat, place, master)
        mesh = init_device_mesh(device.type, (seat.world_size,))
        self._context = context = TaskContext(device, seat.rank, seat.world_size, seat.local_rank, mesh)
        self._task = cloudpickle.loads(launch.task)()
        state = self._task.setup(context)
        if not isinstance(state, dict):
            raise CheckpointError(f"setup must return the state, such as {{'model': model}}, not {state!r:.80}")
        context.state = state
        self._ckpt = _GroupCheckpointer(launch.url, state, **launch.options)
        return self._ckpt.services

    def _join(self, launch: Launch, seat: Seat, place: Place, master: tuple[str, int]) -> torch.device:
        # Libraries take LOCAL_RANK for the index of the GPU.
        local_rank = seat.local_rank if seat.gpu is None else seat.gpu
        env = {"RANK": seat.rank, "WORLD_SIZE": seat.world_size, "LOCAL_RANK": local_rank}
        env |= {"LOCAL_WORLD_SIZE": seat.local_world_size, "MASTER_PORT": master[1]}
        os.environ.update({name: str(value) for name, value in env.items()}, MASTER_ADDR=master[0], **seat.env)
        # Gloo would go by the host's name, which often resolves to loopback.
        if interface := interface_with(place.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        device = torch.device("cpu") if seat.gpu is None else torch.device("cuda", seat.gpu)
        if seat.gpu is not None:
            if seat.gpu >= torch.cuda.device_count():
                raise CheckpointError(
                    f"Ray gave rank {seat.rank} GPU {seat.gpu}, but torch {torch.__version__} sees "
                    f"{torch.cuda.device_count()} there. Install a CUDA build, or pass use_gpu=False"
                )
            torch.cuda.set_device(device)
        timeout = timedelta(seconds=launch.timeout_s)
        dist.init_process_group(
            launch.backend or ("gloo" if seat.gpu is None else "nccl"),
            store=self._store or dist.TCPStore(*master, timeout=timeout),
            rank=seat.rank,
            world_size=seat.world_size,
            timeout=timeout,
            device_id=None if seat.gpu is None else device,
        )
        return device

    def _train(self, until_step: int) -> tuple[int, dict[str, float], CheckpointInfo]:
        ckpt, context, first = self._ckpt, self._context, self._step
        while self._step < until_step and not ckpt.should_stop:
            self._checkpoint, context.step = None, self._step + 1
            metrics = self._task.step(context)
            if self._step == first:
                as_metrics(metrics)  # refuse now what the first save would
            self._metrics = metrics
            self._step = ckpt.step(context.step, metrics)
        if self._step != first:
            self._checkpoint = ckpt.committed_at(self._step)
        checkpoint = self._checkpoint or self._save(ckpt.usual_kind)
        return self._step, as_metrics(self._metrics), checkpoint

    def _save(self, kind: str) -> CheckpointInfo:
        self._checkpoint = self._ckpt.save(self._step, kind=kind, metrics=self._metrics).wait()
        return self._checkpoint

    def _restore(self, source: Any, options: dict[str, Any]) -> Restored:
        self._checkpoint = None
        restored = self._ckpt.restore(source, **options)
        if restored.source is not None:
            self._step = self._context.step = restored.step
            self._checkpoint = whole = self._ckpt.restored_whole
            self._metrics = whole.metrics if whole else None
        return restored

    def _call(self, name: str, payload: bytes) -> Any:
        method = getattr(self._task, name, None)
        if not callable(method):
            raise CheckpointError(f"{type(self._task).__name__} has no method {name!r}")
        self._ckpt.fence()
        self._checkpoint = None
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
        return Failure(as_checkpoint_error(error), True, False)
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_code.co_filename == __file__:
            trace = trace.tb_next
        text = "".join(traceback.format_exception(type(error), error, trace)).rstrip()
        is_transport = isinstance(error, dist.DistError) or (
            isinstance(error, RuntimeError) and "gloo" in str(error).lower()
        )
        return Failure(CheckpointError(f"{type(error).__name__}: {error}\n\n{text}"), False, is_transport)
