"""The interface for a training loop."""

import logging
import os
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Self

from torch.distributed import ProcessGroup

from ckpt_service.errors import CheckpointError, as_checkpoint_error, is_failure
from ckpt_service.options import SIGNALS, Keep, Rollback, Schedule, Staging, seconds
from ckpt_service.protocol import Settings, Transport
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.rank.connections.mailbox import group_size
from ckpt_service.rank.rank import Rank
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.rank.saving.saver import Saver
from ckpt_service.rank.saving.states import Notice, SaveState
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.source import SourceLike
from ckpt_service.state.entries import State

log = logging.getLogger("ckpt_service")


def default_transport() -> Transport:
    """Make the transport over Ray. It is found by name, so that nothing here depends on Ray."""
    return import_module("ckpt_service.actors.runtime.relayed").default_transport()


class PendingSave:
    """A save that is going on in the background."""

    def __init__(self, job: SaveJob, saver: Saver) -> None:
        self._job = job
        self._saver = saver

    def done(self) -> bool:
        """Say whether it is committed or has failed, so that `wait` would not block."""
        return self._job.is_past(SaveState.UPLOADING)

    def wait(self, timeout_s: float | None = None) -> CheckpointInfo:
        """Return once the checkpoint is committed. After `timeout_s` this raises, and the save goes on.

        One that has diverged is committed too. The result's `diverged` then names the tensors.
        """
        job = self._job
        limit_s = timeout_s
        if timeout_s:
            limit_s = seconds("timeout_s", timeout_s)
        if not self._saver.wait(job, limit_s):
            raise CheckpointError(f"the save of step {job.request.step} is not committed after {timeout_s:g} s")
        job.notice = Notice.GIVEN
        if job.info is None:
            raise as_checkpoint_error(job.error or CheckpointError("the save was deferred"))
        return job.info


class Checkpointer:
    """Saves and restores a training state. Every rank builds one, and makes the same calls in the same order.

    Args:
        url: The run's path or fsspec URL, which every rank must reach. Any other job on this run is taken over.
        state: A dict of the things to save. It is read again at each save. A restore assigns plain data to it.
        schedule: When `step` saves. By default it does after half an hour with no save, and only the newest of those
            safety saves is kept. `Schedule()` turns that off.
        keep: Which checkpoints are kept. By default all are.
        staging: How each rank copies its shard to host memory.
        init_from: A checkpoint of any format, which `restore` takes while the run has none of its own.
        read_only: Only restore, and do not disturb a job that is writing to the run.
        timeout_s: How long an upload may take, and how long each phase of a restore may take.
        join_timeout_s: How long to wait for the last rank to build its Checkpointer, or to call `save`.
        storage_options: Options for fsspec, such as an endpoint and credentials.
        incremental: Store only what differs from an earlier, whole checkpoint of the run.
        signals: When any rank gets one of these, all ranks save at the same step and `should_stop` turns true. The
            signal takes its usual effect once the Checkpointer is closed. A signal that the program already handles or
            ignores is left alone.
        signal_timeout_s: A signal takes effect anyway after this long, or after three steps if those take longer. The
            time spent in saving does not count.
        process_group: The ranks that save together. By default these are all ranks.
        check_finite: A save in which a tensor has turned to NaN or an infinity has diverged: it counts as a failure,
            and `restore` passes over it. If false, no checkpoint is treated as diverged.
        buffers: What a restore does with non-persistent buffers that differ from the saved ones. "saved" writes those,
            and "live" keeps the model's. By default it fails, if they were constant in the job that saved.
        rollback: When `step` goes back to a good state by itself. By default it never does.
        on_hang: "warn" only tells of ranks that hang. "exit" then ends the job, so that its launcher restarts it.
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
        check_finite: bool = True,
        buffers: str | None = None,
        rollback: Rollback | None = None,
        on_hang: str = "warn",
    ) -> None:
        settings = Settings.of(
            url,
            schedule=schedule,
            keep=keep,
            staging=staging,
            read_only=read_only,
            timeout_s=timeout_s,
            join_timeout_s=join_timeout_s,
            storage_options=storage_options,
            incremental=incremental,
            signals=signals,
            signal_timeout_s=signal_timeout_s,
            check_finite=check_finite,
            buffers=buffers,
            rollback=rollback,
            on_hang=on_hang,
        )
        # A lone reader has nobody to agree with, and so needs no Ray.
        is_alone = settings.read_only and group_size(process_group) == 1
        transport: Transport
        if is_alone:
            transport = InProcessTransport()
        else:
            transport = default_transport()
        self._rank = Rank.join(transport, settings, state, init_from, process_group)

    @property
    def should_stop(self) -> bool:
        """This turns true on all ranks at the same step, after a signal, a preemption notice or a request to stop."""
        return self._rank.should_stop

    def request_stop(self) -> None:
        """Have all ranks save at the same step, after which `should_stop` is true, even if that save fails.

        One rank's call is enough. It does not block, and is safe in a signal handler or on another thread.
        """
        self._rank.request_stop()

    def step(self, step: int, metrics: Mapping[str, Any] | None = None) -> int:
        """Say that a step has ended. This saves if a save is due, and serves any remote request.

        It returns the step that the state is now at. That differs from `step` after a rollback or a remote restore,
        so count on from it.

        Args:
            step: The number of the step that has just ended.
            metrics: Numbers or one-element tensors by name, which are stored with a checkpoint of this very step.
        """
        return self._rank.step(step, metrics)

    def save(self, step: int, *, kind: str = "sharded", metrics: Mapping[str, Any] | None = None) -> PendingSave:
        """Start a checkpoint of the present state. The tensors are copied and uploaded while training goes on.

        Args:
            step: The number of the step that has just ended.
            kind: "sharded" stores each element once. "local" stores all that each rank holds.
            metrics: Numbers or one-element tensors by name, which are stored with the checkpoint.
        """
        return PendingSave(self._rank.save(step, kind, metrics), self._rank.saver)

    def fence(self) -> None:
        """Wait until pending saves have copied the tensors. Call it before you change them outside `optimizer.step`."""
        self._rank.saver.fence()

    def restore(
        self,
        source: SourceLike | None = None,
        *,
        step: int | str | None = None,
        only: Iterable[str] | None = None,
        strict: bool = True,
        skip_data: Iterable[str] = (),
    ) -> Restored:
        """Restore the state. All ranks get the same outcome. The run goes on from what was restored, even after a
        crash.

        Args:
            source: A run or a checkpoint, of any format. By default it is this run, or `init_from` if the run is empty.
            step: Take the checkpoint of this step instead of the latest. "best" takes the one that `Keep` ranks first.
            only: The state keys to restore. If this is given, the random states are not restored.
            strict: If false, restore what matches, and list the rest in the result's `notes`.
            skip_data: The state keys that are not taken back, such as a loader's. In a job that has yet to restore,
                they come from the run's last checkpoint.
        """
        return self._rank.restore(source, step, only, strict, skip_data)

    def close(self) -> None:
        """Wait for pending saves, and raise the error of a failed one that has not been raised yet.

        If a signal has arrived, it takes its usual effect afterwards. Leaving a `with` block calls this, and so
        does the end of the program.
        """
        self._close(failing=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None = None, *_: object) -> None:
        if error:
            self._close(failing=is_failure(error))
        else:
            self._close(failing=kind is not None)

    def _close(self, failing: bool) -> None:
        if not failing and self._rank.has_only_stepped and self._rank.session.rank == 0:
            log.warning("this job has saved nothing. For step() to save, pass schedule=Schedule(every_steps=...)")
        self._rank.close(failing)


class JoinedCheckpointer(Checkpointer):
    """The Checkpointer of a rank that has joined its job already, with a plug-in's settings, hooks or transport."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
