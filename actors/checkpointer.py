"""The interface for a training loop."""

import atexit
import itertools
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from ckpt_service.actors.control import Control
from ckpt_service.actors.pending import PendingSave, SaveJob
from ckpt_service.actors.restorer import Restorer
from ckpt_service.actors.saver import Saver
from ckpt_service.actors.scheduler import Scheduler
from ckpt_service.actors.session import OwnSession, Session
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
    state_keys,
    whole_number,
)
from ckpt_service.protocol.boundaries import Boundaries
from ckpt_service.protocol.messages import Action, Order, Pulse, RestoreRequest, SaveRequest
from ckpt_service.protocol.settings import Settings
from ckpt_service.results import Restored
from ckpt_service.state import entries, random_states
from ckpt_service.storage.location import Location

log = logging.getLogger("ckpt_service")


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
        settings = Settings.of(
            url,
            schedule=schedule,
            keep=keep,
            staging=staging,
            read_only=read_only,
            timeout_s=timeout_s,
            join_timeout_s=join_timeout_s,
            storage_options=storage_options,
        )
        self._open(settings, state, init_from)

    @property
    def should_stop(self) -> bool:
        """Turns true on all ranks at one boundary, after a remote stop or a preemption notice."""
        return self._should_stop

    def step(self, step: int, metrics: Mapping[str, Any] | None = None) -> int:
        """Mark the boundary after `step`: save if that is due, and serve a remote request.

        Returns the step that the state is now at, which differs after a remote restore. Go on from that.
        """
        has_order = self._boundaries.arrive()
        if metrics is not None:
            self._scheduler.metrics.note(metrics)
        if not has_order and type(step) is int and self._quiet_from <= step < self._quiet_until:
            self._step = step
            return step
        step = whole_number("step", step, 0)
        self._check_usable()
        self._check_count(step)
        stride, self._step = step - self._step, step
        try:
            with self._saver.held_up.running():
                order = self._boundaries.order(self._session.settings.stall_s) if has_order else None
            if order is None:
                self._scheduler.at_boundary(step, metrics, None)
            elif order.action in (Action.SAVE, Action.STOP):
                self._save_on_order(order, step, metrics)
            elif order.action is Action.RESTORE:
                self._restore_on_order(order, max(stride, 1))
            else:
                self._acted(order, None)
                self._obey(order)
                self._scheduler.at_boundary(step, metrics, order.action)
        finally:
            self._refresh()
        return self._step

    def save(self, step: int, *, kind: str = "sharded", metrics: Mapping[str, Any] | None = None) -> PendingSave:
        """Start a checkpoint of the state as it is now. Parameters are copied while training goes on."""
        request = SaveRequest(whole_number("step", step, 0), Kind.parse(kind), False, as_metrics(metrics))
        self._check_usable()
        self._check_count(request.step)
        self._scheduler.forgive()
        request = replace(request, metrics=self._scheduler.metrics.merged_with(request.metrics))
        self._step = request.step
        self._refresh()
        self._saver.raise_if_unheard(self._session.settings.schedule.max_failures)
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
        """Restore from `source`, or else this run's latest checkpoint or snapshot, or else `init_from` if given.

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

    def _open(self, settings: Settings, state: entries.State, init_from: SourceLike | None) -> None:
        entries.check_keys(state)
        self._location = settings.location
        self._init_from = self._locate(init_from)
        with random_states.preserved():
            self._session = session = self._open_session(settings)
            self._restorer = Restorer(session, state)
            self._saver = Saver(session, state)
            self._scheduler = Scheduler(settings.schedule, self._saver, self._start)
        self._must_restore, self._should_stop = session.opened.has_checkpoints, session.opened.is_stopped
        self._is_closed = False
        self._pid = os.getpid()
        self._step = 0
        self._pulses = itertools.count()
        self._old_count: tuple[int, int] | None = None  # after a remote restore: the step before it, and the stride
        self._quiet_from: float = 0
        self._quiet_until: float = 0
        self._boundaries: Boundaries = Boundaries()
        self._control = None if settings.read_only else Control(session, self._boundaries, self._pulse)
        self._refresh()
        self._saver.warm()
        atexit.register(self._close_at_exit)

    def _open_session(self, settings: Settings) -> Session:
        return OwnSession(settings)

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
        job = self._saver.start(request)
        if request.durable:
            self._scheduler.metrics.clear()
        return job

    def _restore(self, request: RestoreRequest) -> Restored:
        self._check_open()
        self._saver.settle()
        self._saver.forget_last()
        try:
            with self._saver.held_up.running(counted=False):
                restored = self._restorer.restore(request)
            self._must_restore = False
            if restored.source is not None:
                self._scheduler.restart(restored.step)
                self._scheduler.metrics.clear()
                self._step, self._old_count = restored.step, None
        finally:
            self._refresh()
        self._saver.warm()
        return restored

    def _obey(self, order: Order) -> None:
        """For orders that the ranks only have to hear."""
        if order.error:
            self._saver.forget_failures()
            raise order.error

    def _save_on_order(self, order: Order, step: int, metrics: Mapping[str, Any] | None) -> None:
        """A failure is the operator's to hear of, and training goes on."""
        kind = order.kind or Kind(self._session.settings.schedule.kind)
        try:
            merged = self._scheduler.metrics.merged_with(metrics)
            job = self._start(SaveRequest(step, kind, False, merged, ballot=order.ballot))
        except CheckpointError as error:
            self._acted(order, as_checkpoint_error(error))
            return
        self._scheduler.restart(step)
        self._scheduler.metrics.clear()
        if order.action is Action.STOP:
            with self._saver.held_up.running():
                job.wait()
            self._should_stop |= job.info is not None

    def _restore_on_order(self, order: Order, stride: int) -> None:
        before = self._step
        try:
            # A snapshot is as good as the present state, which is what an operator wants to get away from.
            restored = self._restore(RestoreRequest(self._locate(order.source), None, order.step, from_memory=False))
        except CheckpointError as error:
            self._acted(order, as_checkpoint_error(error))
            if self._restorer.is_half_written:
                raise
            return
        if restored.source is None:
            self._acted(order, CheckpointError(f"{self._location.url} has no checkpoint to restore"))
            return
        self._old_count = None if restored.step == before else (before, stride)
        self._acted(order, restored)
        if self._session.rank == 0:
            log.warning("on request, went from step %d to step %d of %s", before, restored.step, restored.source)

    def _acted(self, order: Order, result: Restored | CheckpointError | None) -> None:
        self._session.coordinator.send("acted", self._session.caller, order.ballot, result, self._pulse())

    def _pulse(self) -> Pulse:
        return Pulse(next(self._pulses), self._step, self._saver.held_up.total_s)

    def _refresh(self) -> None:
        is_plain = not (self._is_closed or self._restorer.is_half_written or self._old_count)
        self._quiet_from, self._quiet_until = self._scheduler.quiet_steps if is_plain else (0, 0)

    def _check_count(self, step: int) -> None:
        if self._old_count and step != self._step:
            before, stride = self._old_count
            if step != self._step + stride and (
                step == before or abs(step - before - stride) < abs(step - self._step - stride)
            ):
                raise CheckpointError(
                    f"a remote restore took the state from step {before} to step {self._step}, but the loop has gone "
                    f"on to {step}. Count from what step() returns, as in step = ckpt.step(step + 1)"
                )
            self._old_count = None

    def _check_open(self) -> None:
        if self._is_closed:
            raise CheckpointError("this Checkpointer is closed")

    def _check_usable(self) -> None:
        self._check_open()
        if self._session.lost:
            raise as_checkpoint_error(self._session.lost)
        if self._restorer.is_half_written:
            raise CheckpointError("a restore failed after it had changed the state. Restore again before going on")

    def _before_closing(self) -> None:
        """Unless the job is failing."""
        self._scheduler.make_good()

    def _close(self, failing: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._refresh()
        atexit.unregister(self._close_at_exit)
        try:
            try:
                if not failing:
                    self._before_closing()
            finally:
                error = self._saver.close()
        finally:
            self._session.poison()
            if self._control:
                self._control.join()
            self._session.close(failing=failing)
        if error and not failing:
            raise as_checkpoint_error(error)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._close(failing=True)
