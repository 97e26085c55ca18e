"""The interface for a training loop."""

import os
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Self

from torch.distributed import ProcessGroup

from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.options import SIGNALS, Keep, Schedule, SourceLike, Staging, seconds
from ckpt_service.protocol import Settings, Transport
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.rank.board import group_size
from ckpt_service.rank.rank import Rank
from ckpt_service.rank.save_job import SaveJob
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.state.entries import State


def default_transport() -> Transport:
    """Make the transport over Ray. It is found by name, so that nothing here depends on Ray."""
    return import_module("ckpt_service.actors.runtime.relayed").default_transport()


class PendingSave:
    """A save that is going on in the background."""

    def __init__(self, job: SaveJob) -> None:
        self._job = job

    def done(self) -> bool:
        """Say whether it is committed or has failed, so that `wait` would not block."""
        return self._job.settled.is_set()

    def wait(self, timeout_s: float | None = None) -> CheckpointInfo:
        """Return once the checkpoint is committed. After `timeout_s` this raises, and the save goes on."""
        job = self._job
        if not job.wait(None if timeout_s is None else timeout_s and seconds("timeout_s", timeout_s)):
            raise CheckpointError(f"the save of step {job.request.step} is not committed after {timeout_s:g} s")
        job.is_reported = True
        if job.info is None:
            raise as_checkpoint_error(job.error or CheckpointError("the save was deferred"))
        return job.info


class Checkpointer:
    """Saves and restores a training state. Every rank builds one, and makes the same calls in the same order.

    Args:
        url: The run: a path or an fsspec URL that every rank reaches. Any other job on it is taken over.
        state: What to save, by name. It is read afresh at each save, and plain data is restored by assigning to it.
        schedule: When `step` saves. By default, never.
        keep: Which checkpoints stay. By default, all.
        staging: How each rank copies its shard to host memory.
        init_from: What `restore` takes while the run has no checkpoint.
        read_only: Only restore, and leave a live job on the run alone.
        timeout_s: Bounds a save's upload, and each phase of a restore.
        join_timeout_s: Bounds the wait for the last rank to build its Checkpointer, or to call `save`.
        storage_options: For fsspec, such as an endpoint and credentials.
        incremental: Store only what differs from a base, which is an earlier whole checkpoint of the run.
        signals: On one of these, at any rank, all ranks save at one boundary and `should_stop` turns true. Closing
            then delivers the signal. One that the program handles or ignores is left alone.
        signal_timeout_s: A signal is delivered anyway after this long, or after three steps if they take longer.
            Time spent in saving does not count.
        process_group: The ranks that checkpoint together. By default, all.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        state: State,
        *,
        schedule: Schedule | None = None,
        keep: Keep | None = None,
        staging: Staging | None = None,
        init_from: SourceLike | None = None,
        read_only: bool = False,
        timeout_s: float = 600,
        join_timeout_s: float = 60,
        storage_options: Mapping[str, Any] | None = None,
        incremental: bool = False,
        signals: Iterable[int] = SIGNALS,
        signal_timeout_s: float = 20,
        process_group: ProcessGroup | None = None,
    ) -> None:
        limits = timeout_s, join_timeout_s
        settings = Settings.of(
            url, schedule, keep, staging, read_only, *limits, storage_options, incremental, signals, signal_timeout_s
        )
        # A lone reader has nobody to agree with, and so needs no Ray.
        is_alone = settings.read_only and group_size(process_group) == 1
        transport = InProcessTransport() if is_alone else default_transport()
        self._rank = Rank.join(transport, settings, state, init_from, process_group)

    @property
    def should_stop(self) -> bool:
        """Turns true on all ranks at one boundary, after a signal, a request to stop or a preemption notice."""
        return self._rank.should_stop

    def request_stop(self) -> None:
        """Have all ranks save at one boundary, and turn `should_stop` true even if that save fails.

        One rank's call is enough. It does not block, and is safe in a signal's handler or on another thread.
        """
        self._rank.request_stop()

    def step(self, step: int, metrics: Mapping[str, Any] | None = None) -> int:
        """Mark the boundary after `step`: save if that is due, and serve a remote request.

        `metrics` are numbers or one-element tensors, which the next checkpoint carries. Returns the step that the
        state is now at, which differs after a remote restore. Count on from that.
        """
        return self._rank.step(step, metrics)

    def save(self, step: int, *, kind: str = "sharded", metrics: Mapping[str, Any] | None = None) -> PendingSave:
        """Start a checkpoint of the state as it is after `step`. Parameters are copied while training goes on.

        `kind` is "sharded", which stores each element once, or "local", which stores all that each rank holds.
        `metrics` are as for `step`.
        """
        return PendingSave(self._rank.save(step, kind, metrics))

    def fence(self) -> None:
        """Wait for the late copy. Without it, a change of parameters outside `optimizer.step` can spoil a save."""
        self._rank.saver.fence()

    def restore(
        self,
        source: SourceLike | None = None,
        *,
        step: int | str | None = None,
        only: Iterable[str] | None = None,
        strict: bool = True,
    ) -> Restored:
        """Restore the state. All ranks get the same outcome, and the run goes on from it even after a crash.

        Args:
            source: A run or a checkpoint, of any format. By default this run's latest, or else `init_from`.
            step: Take the checkpoint of this step, and not the latest. "best" takes the one that `Keep` ranks first.
            only: The state keys to restore. The random states are then left alone.
            strict: If false, restore what matches and note the rest.
        """
        return self._rank.restore(source, step, only, strict)

    def close(self) -> None:
        """Wait for pending saves, and raise a failure that nobody has been told of. A signal is delivered last."""
        self._rank.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._rank.close(failing=kind is not None)


def as_checkpointer(rank: Rank) -> Checkpointer:
    """Wrap a rank that a plug-in has built with settings, hooks or a transport of its own."""
    checkpointer = Checkpointer.__new__(Checkpointer)
    checkpointer._rank = rank
    return checkpointer
