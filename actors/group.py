"""The interface for training as a service: Ray actors form the process group and hold the model."""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from ray import cloudpickle

from ckpt_service.actors import cluster, placement
from ckpt_service.actors.checkpointer import Checkpointer
from ckpt_service.actors.trainer import Launch
from ckpt_service.actors.workers import Workers
from ckpt_service.errors import CheckpointError
from ckpt_service.format.manifest import Kind
from ckpt_service.options import (
    Keep,
    Schedule,
    Source,
    SourceLike,
    Staging,
    as_source,
    option,
    seconds,
    state_keys,
    whole_number,
)
from ckpt_service.results import CheckpointInfo, Restored, TrainResult
from ckpt_service.storage.location import Location


class TrainerGroup:
    """Starts `workers` actors, each of which calls `task()`, then its `setup`, and then restores.

    `workers` is a number, or (min, max) for as many as are free. `options` are those of `Checkpointer`.
    `backend` is NCCL on GPUs and gloo otherwise, and `collective_timeout_s` is the process group's timeout.
    """

    def __init__(
        self,
        task: Callable[[], Any],
        url: str | os.PathLike[str],
        *,
        workers: int | tuple[int, int],
        use_gpu: bool | None = None,
        resources_per_worker: Mapping[str, float] | None = None,
        backend: str | None = None,
        collective_timeout_s: float = 600,
        **options: Any,
    ) -> None:
        minimum, maximum = _worker_range(workers)
        _check_options(options)
        self._location = location = Location.of(url, options.get("storage_options"))
        # Workers have another folder and environment, and must still mean the same places.
        options |= {"storage_options": location.options, "init_from": self._settle(options.get("init_from"))}
        path = [os.path.abspath(entry) for entry in sys.path]
        timeout = seconds("collective_timeout_s", collective_timeout_s)
        launch = Launch(_pickle_task(task), path, os.getcwd(), location.target_url, options, backend, timeout)
        timeout_s = seconds("timeout_s", options.get("timeout_s", 600))
        # A wrong bucket or key should not wait for a model to be built.
        location.open(timeout_s).names()
        self._lock = threading.RLock()
        self._workers: Workers | None = None
        self._ended = "it was closed"
        self._lease = cluster.Lease(cluster.running_address())
        try:
            resources = placement.worker_resources(use_gpu, resources_per_worker)
            self._workers = Workers(minimum, maximum, resources, timeout_s)
            self._workers.set_up(launch)
            self.restored = self.restore()
        except BaseException:
            self._release()
            raise

    def train(
        self, until_step: int, *, on_progress: Callable[[int, dict[str, float]], None] | None = None
    ) -> TrainResult:
        """Train to `until_step`, and return once a checkpoint of it is committed.

        `on_progress(step, metrics)` is called a few times a second. A failure ends the group.
        """
        until_step = whole_number("until_step", until_step, 0)

        def poll() -> None:
            if on_progress and self._workers is not None and (progress := self._workers.progress()):
                on_progress(*progress)

        return TrainResult(*self._run("train", until_step, on_poll=poll, fatal=True)[0])

    def save(self, *, kind: str = "sharded") -> CheckpointInfo:
        """Save the present step, and return once it is committed."""
        return self._run("save", Kind.parse(kind).value)[0]

    def restore(
        self,
        source: SourceLike | None = None,
        *,
        step: int | None = None,
        only: Iterable[str] | None = None,
        strict: bool = True,
    ) -> Restored:
        """As `Checkpointer.restore`, on every rank."""
        return self._run("restore", self._settle(source), {"step": step, "only": state_keys(only), "strict": strict})[0]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Run a method of the task on every rank. Results are in rank order."""
        return [cloudpickle.loads(result) for result in self._run("call", name, cloudpickle.dumps((args, kwargs)))]

    def close(self) -> None:
        """Wait for pending saves, and end every actor of the group."""
        try:
            if self._workers is not None and not self._workers.is_broken:
                self._run("close")
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._release()

    def _run(
        self, method: str, *args: Any, on_poll: Callable[[], None] | None = None, fatal: bool = False
    ) -> list[Any]:
        with self._lock:
            workers = self._workers
            if workers is None or workers.is_broken:
                raise CheckpointError(f"this TrainerGroup has ended: {self._ended}")
            try:
                return workers.run(method, *args, on_poll=on_poll)
            except BaseException as error:
                if fatal or workers.is_broken:
                    self._ended = str(error).partition("\n")[0] or type(error).__name__
                    workers.stop()
                raise

    def _release(self) -> None:
        workers, self._workers = self._workers, None
        try:
            if workers is not None:
                try:
                    workers.stop()
                finally:
                    workers.stop_services()
        finally:
            self._lease.release()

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


def _check_options(options: dict[str, Any]) -> None:
    known = [
        name for name, item in inspect.signature(Checkpointer).parameters.items() if item.kind is item.KEYWORD_ONLY
    ]
    for name in options.keys() - known:
        raise TypeError(f"TrainerGroup() got an unexpected keyword argument {name!r}")
    option("schedule", options.get("schedule"), Schedule)
    option("keep", options.get("keep"), Keep)
    option("staging", options.get("staging"), Staging)


def _pickle_task(task: Callable[[], Any]) -> bytes:
    if not callable(task):
        raise CheckpointError(
            f"the task must be a class, or a function that makes one, not an instance of {type(task).__name__}"
        )
    made = getattr(task, "func", task)
    for method in ("setup", "step") if isinstance(made, type) else ():
        if not callable(getattr(made, method, None)):
            raise CheckpointError(f"the task {made.__name__} has no {method}(self, ctx) method")
    try:
        return cloudpickle.dumps(task)
    except Exception as error:
        raise CheckpointError(
            f"the task cannot be sent to the workers: {error}. Build such objects in setup"
        ) from error
