"""What a TrainerGroup's worker needs of its Checkpointer, beyond what a user's loop does."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckpt_service.actors.checkpointer import Checkpointer
from ckpt_service.actors.pending import PendingSave
from ckpt_service.actors.session import Session
from ckpt_service.errors import ServiceError
from ckpt_service.format.manifest import Kind
from ckpt_service.options import Source, as_metrics
from ckpt_service.protocol.messages import Action, Order, RestoreRequest, SaveRequest
from ckpt_service.protocol.settings import Settings
from ckpt_service.results import CheckpointInfo, Restored
from ckpt_service.state.entries import State
from ckpt_service.storage.writer import Claim

_SAVE_TRIES = 3


class GroupCheckpointer(Checkpointer):
    def __init__(self, session: Session, claim: Claim | None, state: State, init_from: Source | None) -> None:
        self._session, self._claim = session, claim
        self.is_paused = False
        self.last_restored: Restored | None = None
        self._open(session.settings, state, init_from)

    @property
    def is_held_up(self) -> bool:
        return self._saver.held_up.is_running

    @property
    def restored_from(self) -> tuple[CheckpointInfo | None, dict[str, float] | None]:
        """The checkpoint of this run that holds just what the last restore left, and the metrics of that state."""
        return self._restorer.whole, self._restorer.metrics

    def recover(self) -> Restored:
        return self._restore(RestoreRequest(init_from=self._init_from, recovering=True))

    def commit(self, step: int, kind: str, metrics: Mapping[str, Any] | None) -> CheckpointInfo:
        """Save and wait, through the death of the coordinator or a keeper."""
        with self._saver.held_up.running():
            for _ in range(_SAVE_TRIES - 1):
                with suppress(ServiceError):
                    return self.save(step, kind=kind, metrics=metrics).wait()
                self.check_poison()
            return self.save(step, kind=kind, metrics=metrics).wait()

    def snapshot(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        request = SaveRequest(step, Kind(self._session.settings.schedule.kind), False, as_metrics(metrics), False)
        self._check_usable()
        with self._saver.held_up.running():
            PendingSave(self._start(request)).wait()

    def committed_at(self, step: int) -> CheckpointInfo | None:
        """The checkpoint that the last boundary made, if it was that of `step`."""
        job = self._saver.last
        with self._saver.held_up.running():
            return job.info if job and job.request.step == step and job.request.durable and job.wait() else None

    def tell_step(self) -> None:
        """Call before the driver hears of a new step, since the control thread may take a second to pass it on."""
        if self._session.rank == 0:
            with suppress(ServiceError):
                self._session.coordinator.call("stands_at", self._session.caller, self._pulse())

    def before_change(self) -> None:
        """The state may be about to change with no step."""
        self.fence()
        self._saver.forget_last()

    def wait_until_staged(self, timeout_s: float) -> None:
        if job := self._saver.last:
            job.staged.wait(timeout_s)

    def check_poison(self) -> None:
        if self._session.stop.done():
            raise ServiceError("the group has ended")

    def abandon(self) -> None:
        """Call when poisoned. Saves that are staged go on without this rank."""
        self._close(failing=True)

    def _open_session(self, settings: Settings) -> Session:
        self._session.open(self._claim)
        return self._session

    def _restore(self, request: RestoreRequest) -> Restored:
        self.last_restored = super()._restore(request)
        return self.last_restored

    def _obey(self, order: Order) -> None:
        super()._obey(order)
        self.is_paused |= order.action is Action.PAUSE
