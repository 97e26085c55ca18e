"""The interface for training as a service: Ray actors form the process group and hold the model."""

import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import ray
from ray import cloudpickle

from ckpt_service.actors.group import datasets as ray_data, placement
from ckpt_service.actors.group.fleet import Fleet, Limits
from ckpt_service.actors.group.supervisor import OnProgress, Supervisor
from ckpt_service.actors.group.trainer import Launch, Trainer
from ckpt_service.actors.group.workers import LostError
from ckpt_service.actors.runtime import liveness
from ckpt_service.actors.runtime.transport import RayTransport
from ckpt_service.errors import CheckpointError, as_checkpoint_error, is_failure
from ckpt_service.format import Kind
from ckpt_service.options import data_keys, seconds, state_keys, whole_number
from ckpt_service.protocol import Host, Settings, names
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.keeper.keeper import HEARTBEAT_S
from ckpt_service.rank.control import signals
from ckpt_service.rank.control.exits import ExitWatch, uncaught
from ckpt_service.results import CheckpointInfo, Restored, RunStatus, TrainResult
from ckpt_service.source import Source, SourceLike, as_source

log = logging.getLogger("ckpt_service")

_BOUNDARY_S = 0.02


class TrainerGroup:
    """Trains on Ray actors, which form the process group, hold the model, and regroup after a failure.

    Args:
        task: A class or function that each worker calls with no arguments. It gives an object whose `setup(ctx)`
            returns the state, and whose `step(ctx)` trains for one step.
        url: The run's path or fsspec URL. The group resumes from it.
        workers: The number of workers, or (min, max) for as many as fit on the cluster.
        use_gpu: Whether each worker takes a GPU. By default it does if the cluster has any.
        resources_per_worker: Ray resources, such as {"CPU": 4, "GPU": 1}.
        spares: How many more workers to keep started, so that they can take over at once.
        on_hang: "exit" replaces a worker that hangs, and the others keep their processes. "warn" only tells of it.
        heartbeat_s: A worker that is silent for this long is dropped. One that only holds the GIL gets 20 times that.
        step_timeout_s: A worker that keeps a step from ending for this long is dropped, even if it is at work.
        host_timeout_s: The workers of a host that accepts no connection for this long are dropped.
        capacity_timeout_s: How long to wait while there are fewer workers than the minimum.
        max_retries: How many failures in a row to recover from, if training makes no progress between them.
        backend: The process group's backend. By default it is NCCL on GPUs, and gloo otherwise.
        collective_timeout_s: The process group's timeout.
        init_from: A checkpoint of any format to start from, while the run has none of its own.
        datasets: Ray datasets by name, or functions that make them. A task gets its shard from `ctx.dataset_shard`.
        dataset_config: A `ray.train.DataConfig` that names the id column of each, as for a `TorchTrainer`.
        options: The other arguments of `Checkpointer`.
    """

    def __init__(
        self,
        task: Callable[[], Any],
        url: str | os.PathLike[str],
        *,
        workers: int | tuple[int, int],
        use_gpu: bool | None = None,
        resources_per_worker: Mapping[str, float] | None = None,
        spares: int = 0,
        on_hang: str = "exit",
        heartbeat_s: float = 30,
        step_timeout_s: float | None = None,
        host_timeout_s: float = 6,
        capacity_timeout_s: float = 1800,
        max_retries: int = 5,
        backend: str | None = None,
        collective_timeout_s: float = 1800,
        init_from: SourceLike | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: Any = None,
        **options: Any,
    ) -> None:
        self._sizes = _worker_range(workers)
        spares = whole_number("spares", spares, 0)
        if step_timeout_s is not None:
            step_timeout_s = seconds("step_timeout_s", step_timeout_s)
        limits = Limits(
            seconds("heartbeat_s", heartbeat_s),
            step_timeout_s,
            seconds("capacity_timeout_s", capacity_timeout_s),
            whole_number("max_retries", max_retries, 0),
            seconds("host_timeout_s", host_timeout_s),
        )
        collective_timeout_s = seconds("collective_timeout_s", collective_timeout_s)
        for name in options.keys() - inspect.signature(Settings.of).parameters:
            raise TypeError(f"TrainerGroup() got an unexpected keyword argument {name!r}")
        settings = replace(Settings.of(url, on_hang=on_hang, **options), is_supervised=True)
        self._location = settings.location
        pickled = _pickle_task(task)
        first = self._settle(init_from)
        # A wrong bucket or key should not wait for a model to be built.
        self._location.open(settings.timeout_s).names()
        self._lock = threading.RLock()
        self._ended: str | None = None
        self._is_training = False
        self._supervisor: Supervisor | None = None
        self._heartbeats: threading.Thread | None = None
        self._dealers = ExitStack()
        self._transport = RayTransport()
        self._transport.connect(None, Host(self._location.url, signals=settings.signals))
        self._exit_watch = ExitWatch(self._close_at_exit)
        try:
            resources = placement.worker_resources(use_gpu, resources_per_worker)
            connection = self._transport.connection
            stops_on = None
            if connection and connection.cluster.is_private:
                stops_on = signals.unhandled(settings.signals, self._transport.is_own_handler)
            launch = Launch(
                pickled,
                [os.path.abspath(entry) for entry in sys.path],
                os.getcwd(),
                settings,
                first,
                names.new_coordinator(settings),
                backend,
                collective_timeout_s,
                resources.get("GPU", 0),
                stops_on,
                ray_data.start_dealers(datasets, dataset_config, self._dealers),
            )
            fleet = Fleet(launch, resources, self._sizes, spares, limits)
            supervisor = Supervisor(self._transport, launch, fleet, limits)
            self._supervisor = supervisor
            with self._lock:
                threading.Thread(target=self._watch_ray, args=[supervisor], name="ckpt-ray-watch", daemon=True).start()
                if not settings.read_only:
                    self._heartbeats = threading.Thread(target=self._send_heartbeats, args=[supervisor], daemon=True)
                    self._heartbeats.start()
                self.restored = supervisor.start()
        except BaseException as error:
            self._release(error)
            raise
        signals.watch(supervisor, settings.signals, settings.signal_timeout_s, self._transport.is_own_handler)

    def train(self, until_step: int, *, on_progress: OnProgress | None = None) -> TrainResult:
        """Train to `until_step` or a stop, through failures, and return once a checkpoint of it is committed.

        `on_progress(step, metrics)` is called a few times a second. An error in the task ends the group, and so does a
        last checkpoint that has diverged, unless the group can roll back.
        """
        until_step = whole_number("until_step", until_step, 0)
        with self._supervised(fatal=True) as supervisor:
            before = len(supervisor.recoveries)
            self._is_training = True
            try:
                step, metrics, checkpoint, stopped, _ = supervisor.train(until_step, on_progress)
            finally:
                self._is_training = False
            assert checkpoint is not None
            return TrainResult(step, metrics, checkpoint, supervisor.recoveries[before:], stopped)

    def save(self, *, kind: str = "sharded") -> CheckpointInfo:
        """Save the present step, and return once it is committed. `kind` is as for `Checkpointer.save`."""
        kind = Kind.parse(kind).value
        with self._supervised() as supervisor:
            return supervisor.run(Trainer.save, kind)[0]

    def restore(
        self,
        source: SourceLike | None = None,
        *,
        step: int | str | None = None,
        only: Iterable[str] | None = None,
        strict: bool = True,
        skip_data: Iterable[str] = (),
    ) -> Restored:
        """Restore on every rank. The arguments are those of `Checkpointer.restore`."""
        source = self._settle(source)
        keys = state_keys(only)
        skipped = data_keys(skip_data)
        with self._supervised() as supervisor:
            return supervisor.run(Trainer.restore, source, step, keys, strict, skipped)[0]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the task's method `name` with `args` and `kwargs`, on every rank. Results are in rank order."""
        payload = cloudpickle.dumps((args, kwargs))
        with self._supervised() as supervisor:
            return [cloudpickle.loads(result) for result in supervisor.call_task(name, payload)]

    def resize(self, workers: int) -> None:
        """Go on with this many workers, and lose no step. It becomes the maximum, and the minimum if it is below that.

        If `train` is running, call it from another thread or from `on_progress`. It then returns at once.
        """
        workers = whole_number("workers", workers, 1)
        fleet = self._live().fleet
        placement.check_capacity(workers, fleet.resources)
        fleet.minimum = min(self._sizes[0], workers)
        fleet.maximum = workers
        if not self._is_training:
            with self._supervised() as supervisor:
                supervisor.wait_for(workers)
                supervisor.change()

    def request_stop(self) -> None:
        """Have the group save at a boundary, where `train` then returns. Any thread or handler may call it."""
        if supervisor := self._supervisor:
            supervisor.request_stop()

    def status(self) -> RunStatus:
        """Describe the job, as `connect(url).status()` does. Any thread may call it, at any time."""
        supervisor = self._live()
        status = supervisor.coordinator.call(Coordinator.status)
        # A coordinator that has just replaced another has not heard from the workers.
        if status.state == "starting":
            step = supervisor.step
        else:
            step = status.step
        return replace(status, step=step, recoveries=supervisor.recoveries)

    def close(self) -> None:
        """Wait for pending saves, and end every actor of the group."""
        try:
            with self._lock, suppress(LostError):
                if self._supervisor and not self._ended and not self._supervisor.workers.is_broken:
                    self._ended = "it was closed"
                    self._supervisor.is_closing = True
                    self._supervisor.workers.run(Trainer.close)
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None = None, *_: object) -> None:
        has_failed = kind is not None
        if error:
            has_failed = is_failure(error)
        if has_failed:
            self._release(error)
        else:
            self.close()

    def _live(self) -> Supervisor:
        if self._supervisor is None or self._ended:
            raise CheckpointError(f"this TrainerGroup has ended: {self._ended or 'it was closed'}")
        return self._supervisor

    @contextmanager
    def _supervised(self, fatal: bool = False) -> Iterator[Supervisor]:
        with self._lock:
            supervisor = self._live()
            if self._is_training:
                raise CheckpointError("on_progress runs in the middle of a step, and may only call status and resize")
            try:
                yield supervisor
            except BaseException as error:
                if fatal or supervisor.workers.is_broken:
                    self._ended = str(error).partition("\n")[0] or type(error).__name__
                    supervisor.close(error, is_giving_up=isinstance(error, Exception))
                raise

    def _send_heartbeats(self, supervisor: Supervisor) -> None:
        """Tell the coordinator that the driver lives. An idle group is at a boundary, where it serves requests."""
        while not supervisor.stop.done():
            pause_s: float = _BOUNDARY_S
            try:
                supervisor.pursue_stop()
                is_wanted = supervisor.coordinator.call(
                    Coordinator.driver_heartbeat, supervisor.recoveries, HEARTBEAT_S / 2
                )
                if is_wanted and self._lock.acquire(blocking=False):
                    try:
                        with self._supervised():
                            supervisor.run(Trainer.boundary)
                    finally:
                        self._lock.release()
            except Exception as error:
                pause_s = HEARTBEAT_S
                if not (supervisor.stop.done() or self._ended) and ray.is_initialized():
                    log.warning("%s", as_checkpoint_error(error))
            futures.wait([supervisor.stop], pause_s)

    def _watch_ray(self, supervisor: Supervisor) -> None:
        """End the group if its head or the driver's node is lost, and leave Ray before that ends this process."""

        def pause() -> bool:
            return not futures.wait([supervisor.stop], 1).done

        with suppress(Exception):  # Ray was shut down
            patience_s = liveness.head_patience_s() * 2 / 3  # a head with a store of its own may come back
            supervisor.fleet.loss = liveness.wait_for_loss(patience_s, patience_s, pause)
        if supervisor.fleet.loss:
            supervisor.close()  # ends the waits of the thread that has the lock
            with self._lock:
                self._ended = self._ended or supervisor.fleet.loss
                self._transport.disconnect()

    def _release(self, failure: BaseException | None = None) -> None:
        self._exit_watch.cancel()
        with self._lock:
            supervisor = self._supervisor
            self._supervisor = None
        try:
            if supervisor:
                try:
                    supervisor.close(failure)
                finally:
                    if self._heartbeats:
                        self._heartbeats.join()
                    supervisor.stop_services()
        finally:
            with self._lock:
                self._dealers.close()
                self._transport.disconnect()
            if supervisor:
                signals.release(supervisor)

    def _close_at_exit(self) -> None:
        if self._is_training:
            return
        if error := uncaught():
            self._release(error)
        else:
            self.close()

    def _settle(self, source: SourceLike | None) -> Source | None:
        if source is None:
            return None
        source = as_source(source)
        location = self._location.beside(source.path, source.storage_options)
        return replace(source, path=location.target_url, storage_options=location.options)


def _worker_range(workers: int | tuple[int, int]) -> tuple[int, int]:
    if isinstance(workers, tuple | list) and len(workers) == 2:
        minimum = whole_number("the minimum of workers", workers[0], 1)
        return minimum, whole_number("the maximum of workers", workers[1], minimum)
    count = whole_number("workers", workers, 1)
    return count, count


def _pickle_task(task: Callable[[], Any]) -> bytes:
    if not callable(task):
        raise CheckpointError(
            f"the task must be a class, or a function that makes one, not an instance of {type(task).__name__}"
        )
    made = getattr(task, "func", task)
    if isinstance(made, type):
        for method in ("setup", "step"):
            if not callable(getattr(made, method, None)):
                raise CheckpointError(f"the task {made.__name__} has no {method}(self, ctx) method")
    try:
        return cloudpickle.dumps(task)
    except Exception as error:
        raise CheckpointError(
            f"the task cannot be sent to the workers: {error}. Build such objects in setup"
        ) from error
