"""The interface for a training loop."""

import atexit
import os
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

from ckpt_service.actors.pending import PendingSave, SaveJob
from ckpt_service.actors.restorer import Restorer
from ckpt_service.actors.saver import Saver
from ckpt_service.actors.scheduler import Scheduler
from ckpt_service.actors.session import Session
from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.format.manifest import Kind
from ckpt_service.options import (
    Keep,
    Schedule,
    Source,
    SourceLike,
    Staging,
    as_metrics,
    as_source,
    option,
    seconds,
    state_keys,
    whole_number,
)
from ckpt_service.protocol.messages import RestoreRequest, SaveRequest
from ckpt_service.protocol.settings import Settings
from ckpt_service.results import Restored
from ckpt_service.state import entries, random_states
from ckpt_service.storage.location import Location


class Checkpointer:
    """Saves and restores `state` in the run at `url`. Every rank builds one, and makes the same calls.

    `state` is read afresh at each save, and plain data is restored by assigning to it. Unless it is
    `read_only`, building one takes the run over from any other job. `timeout_s` bounds a save's upload
    and each phase of a restore, and `join_timeout_s` the wait for the last rank to call `save`.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        state: entries.State,
        *,
        schedule: Schedule | None = None,
        keep: Keep | None = None,
        staging: Staging | None = None,
        init_from: SourceLike | None = None,
        read_only: bool = False,
        timeout_s: float = 600,
        join_timeout_s: float = 60,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        entries.check_keys(state)
        self._location = Location.of(url, storage_options)
        self._schedule = option("schedule", schedule, Schedule)
        self._init_from = self._locate(init_from)
        if read_only and self._schedule != Schedule():
            raise CheckpointError("a read_only Checkpointer never saves, so it takes no schedule")
        settings = Settings(
            self._location,
            read_only=bool(read_only),
            keep=option("keep", keep, Keep),
            staging=option("staging", staging, Staging),
            timeout_s=seconds("timeout_s", timeout_s),
            join_timeout_s=seconds("join_timeout_s", join_timeout_s),
        )
        with random_states.preserved():
            self._session = session = Session(settings)
            self._restorer = Restorer(session, state)
            self._saver = Saver(session, state, Kind(self._schedule.kind))
            self._scheduler = Scheduler(self._schedule, session, self._saver, self._start)
        self._must_restore = session.has_checkpoints
        self._is_closed = False
        self._pid = os.getpid()
        self._quiet_from = self._quiet_until = 0.0
        self._refresh()
        self._saver.warm()
        atexit.register(self._close_at_exit)

    @property
    def should_stop(self) -> bool:
        """Turns true on all ranks at one boundary, when the job has been asked to stop."""
        return False

    def step(self, step: int, metrics: Mapping[str, Any] | None = None) -> int:
        """Mark the boundary after `step`, and save if that is due. Returns the step that the state is at."""
        if type(step) is int and self._quiet_from <= step < self._quiet_until:
            return step
        step = whole_number("step", step, 0)
        self._check_usable()
        try:
            self._scheduler.at_boundary(step, metrics)
        finally:
            self._refresh()
        return step

    def save(self, step: int, *, kind: str = "sharded", metrics: Mapping[str, Any] | None = None) -> PendingSave:
        """Start a checkpoint of the state as it is now. Parameters are copied while training goes on."""
        request = SaveRequest(whole_number("step", step, 0), Kind.parse(kind), False, as_metrics(metrics))
        self._check_usable()
        self._scheduler.forgive()
        self._refresh()
        self._saver.raise_if_unheard(self._schedule.max_failures)
        return PendingSave(self._start(request))

    def fence(self) -> None:
        """Wait for the late copy. Call it before changing parameters outside `optimizer.step`."""
        self._saver.fence()

    def restore(
        self,
        source: SourceLike | None = None,
        *,
        step: int | None = None,
        only: Iterable[str] | None = None,
        strict: bool = True,
    ) -> Restored:
        """Restore from `source`, or else this run's latest checkpoint, or else `init_from`, or else nothing.

        All ranks get the same outcome, and the run goes on from it even after a crash.
        """
        step = None if step is None else whole_number("step", step, 0)
        return self._restore(
            RestoreRequest(self._locate(source), self._init_from, step, state_keys(only), bool(strict))
        )

    def close(self) -> None:
        """Wait for pending saves, and raise a failure that nobody has been told of."""
        self._close(failing=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close(failing=kind is not None)

    def _locate(self, source: SourceLike | None) -> tuple[Location, Source] | None:
        if source is None:
            return None
        source = as_source(source)
        return self._location.beside(source.path, source.storage_options), source

    def _start(self, request: SaveRequest) -> SaveJob:
        if self._session.settings.read_only:
            raise CheckpointError("this Checkpointer is read_only, and cannot save")
        if self._must_restore:
            raise CheckpointError(
                f"{self._location.url} already has checkpoints, which a save would bury. Call restore() first, "
                "or give a new run a new URL"
            )
        return self._saver.start(request)

    def _restore(self, request: RestoreRequest) -> Restored:
        self._check_open()
        self._scheduler.forgive()
        self._saver.settle()
        self._saver.forget_last()
        try:
            restored = self._restorer.restore(request)
            self._must_restore = False
            if restored.source is not None:
                self._scheduler.restart(restored.step)
        finally:
            self._refresh()
        self._saver.warm()
        return restored

    def _refresh(self) -> None:
        is_usable = not self._is_closed and not self._restorer.is_half_written
        self._quiet_from, self._quiet_until = self._scheduler.quiet_steps if is_usable else (0, 0)

    def _check_open(self) -> None:
        if self._is_closed:
            raise CheckpointError("this Checkpointer is closed")

    def _check_usable(self) -> None:
        self._check_open()
        if self._restorer.is_half_written:
            raise CheckpointError("a restore failed after it had changed the state. Restore again before going on")

    def _close(self, failing: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._refresh()
        atexit.unregister(self._close_at_exit)
        try:
            try:
                if not failing:
                    self._scheduler.make_good()
            finally:
                error = self._saver.close()
        finally:
            self._session.close(failing=failing)
        if error and not failing:
            raise as_checkpoint_error(error)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._close(failing=True)
