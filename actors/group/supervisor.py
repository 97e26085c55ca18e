"""Keeping a TrainerGroup's process group alive: forming it, and forming it again after a failure or to change size."""

import logging
import signal
import time
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import Concatenate

import ray

from ckpt_service.actors.group import placement
from ckpt_service.actors.group.fleet import Fleet, Limits, Worker
from ckpt_service.actors.group.step_watch import StepWatch
from ckpt_service.actors.group.trainer import Heartbeat, Launch, Trained, Trainer
from ckpt_service.actors.group.workers import LostError, Workers
from ckpt_service.actors.runtime import liveness
from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.protocol import P, Retry, Stop, T, Transport, names
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.faults import Cause
from ckpt_service.protocol.messages.job import Caller, LineageState
from ckpt_service.rank.connections.session import start_coordinator
from ckpt_service.rank.control import signals
from ckpt_service.results import Recovery, Restored
from ckpt_service.storage.run.record import Ending

log = logging.getLogger("ckpt_service")

_POLL_S = 0.05
# Workers that were started together are taken in together.
_GATHERING_S = 2.0
_EXTRAS_S = 60.0
# A replacement on a node that is still there should have started by then.
_PERSIST_AFTER_S = 20.0

OnProgress = Callable[[int, dict[str, float]], None]


class _GrowthError(LostError):
    """A group that could train has failed to take in more workers. That does not count against its retries."""


class Supervisor:
    """Runs calls on the group through failures, for one thread at a time. Once `workers.is_broken`, close it."""

    def __init__(self, transport: Transport, launch: Launch, fleet: Fleet, limits: Limits) -> None:
        self._transport = transport
        self._launch = launch
        self.fleet = fleet
        self._limits = limits
        self.stop = Stop()
        self.coordinator = start_coordinator(transport, launch.coordinator, launch.settings, self.stop)
        self.workers = Workers(fleet, [], -1)
        self.recoveries: list[Recovery] = []
        self._lineage: LineageState | None = None
        self._is_lineage_final = False
        self.step = 0
        self._furthest_step = 0
        self._failures = 0  # since training last got further than before
        self._saved_for: set[Worker] = set()  # on draining nodes
        self.is_closing = False
        self._wants_stop = False
        self._is_persisting = False
        self._is_formed = True

    @property
    def is_saving(self) -> bool:
        is_checkpointing = self.fleet.is_watched and any(beat.is_checkpointing for beat in self._beats())
        return self.is_closing or self._is_persisting or is_checkpointing

    @property
    def is_stranded(self) -> bool:
        return False  # a group replaces its workers

    @property
    def step_s(self) -> float:
        return max((beat.step_s for beat in self._beats()), default=0.0)

    def request_stop(self) -> None:
        self._wants_stop = True

    def pursue_stop(self) -> None:
        """Pass on a request to stop, if there is one. While there is no group to save, its snapshot is stored."""
        is_signalled = any(beat.is_signalled for beat in self._beats())
        if self._wants_stop or is_signalled:
            received = signals.received(self)
            if is_signalled and not received:
                received = signal.SIGTERM
            self.coordinator.tell(Coordinator.request_stop, received)
            if not self._is_formed:
                self._persist(None)

    def start(self) -> Restored:
        fleet = self.fleet
        self.wait_for(min(fleet.maximum, placement.free_now(fleet.resources)))
        try:
            return self._form(recovering=False)
        except LostError as error:
            return self._recover(error)

    def run(self, method: Callable[Concatenate[Trainer, P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run a method on every rank, and again after each recovery."""
        while True:
            try:
                results = self.workers.run(method, *args, **kwargs)
                self.step = self.workers.run(Trainer.current_step)[0]
                return results
            except LostError as error:
                self._recover(error)

    def call_task(self, name: str, payload: bytes) -> list[bytes]:
        """Call a method of the task. That may not be repeated, so a failure in it raises after the recovery."""
        self.run(Trainer.current_step)
        try:
            return self.workers.run(Trainer.call, name, payload)
        except LostError as error:
            raise CheckpointError(f"{error}. The group has recovered, at step {self._recover(error).step}") from None

    def train(self, until_step: int, on_progress: OnProgress | None) -> Trained:
        while True:
            try:
                trained = self.workers.train(until_step, self._watcher(on_progress))
                self.step = trained.step
                if trained.trouble:
                    self.step = self.workers.run(Trainer.roll_back, trained.trouble)[0].step
                elif trained.checkpoint:
                    return trained
                else:
                    self._change()
            except LostError as error:
                self._recover(error)

    def change(self) -> None:
        """Regroup if that is called for, and lose no step."""
        try:
            self._change()
        except LostError as error:
            self._recover(error)

    def wait_for(self, wanted: int, on_shortage: Callable[[], None] | None = None) -> None:
        """Wait for the minimum of workers, and a while longer for those `wanted`."""
        fleet = self.fleet
        limit_s = self._limits.capacity_timeout_s
        waited_s = 0.0
        enough_s = 0.0
        fleet.poll(may_start=False)
        while True:
            best = fleet.best(self.workers.members, with_draining=True)
            count = len(best)
            is_enough = count >= fleet.minimum and (count >= wanted or waited_s > enough_s + min(_EXTRAS_S, limit_s))
            if is_enough and fleet.can_connect(best, self.workers.members):
                return
            if count < fleet.minimum:
                enough_s = waited_s
                if on_shortage and (waited_s > min(_PERSIST_AFTER_S, limit_s) or fleet.has_too_few_nodes):
                    on_shortage()
                    on_shortage = None
                if waited_s > limit_s:
                    last = ""
                    if fleet.last_end:
                        last = f" The last one to be lost {fleet.last_end}"
                    raise CheckpointError(
                        f"only {count} of the {fleet.minimum} workers of {placement.format_resources(fleet.resources)} "
                        f"that the group needs were there after capacity_timeout_s={limit_s:g}.{last}"
                    )
            time.sleep(_POLL_S)
            waited_s += fleet.poll()

    def close(self, failure: BaseException | None = None, is_giving_up: bool = False) -> None:
        """End the workers, and wait until the saves that they have staged are committed.

        A group that `is_giving_up` also makes its newest snapshot durable.
        """
        if self.stop.done():
            return
        self.is_closing = True
        try:
            if self._is_connected():
                try:
                    self.workers.wait_until_staged()
                finally:
                    self.fleet.close()
                if is_giving_up:
                    self._persist("it has given up")
                with suppress(CheckpointError):
                    self.coordinator.tell(Coordinator.end_generation, self._caller(), "it was closed")
                    cause = None
                    if failure:
                        cause = self._cause_of(failure)
                    replace(self.coordinator, retry=Retry.NEVER).call(Coordinator.finish, cause)
        finally:
            with suppress(InvalidStateError):  # the watch on Ray closes it too
                self.stop.set_result(None)

    def stop_services(self) -> None:
        """End the keepers and the coordinator, after `close` and when no other thread uses them."""
        launch = self._launch
        if self._is_connected():
            for name in [
                *self._transport.names(names.keepers_of(launch.coordinator, launch.settings)),
                launch.coordinator,
            ]:
                with suppress(CheckpointError):
                    self._transport.find(name).stop()

    def _cause_of(self, failure: BaseException) -> Cause:
        """The driver may have got over a worker's error, and then have failed by itself."""
        text = str(as_checkpoint_error(failure))
        culprit = self.workers.culprit
        if culprit and f"rank {culprit.rank} " in text:
            return Cause(text, culprit)
        return Cause(text)

    def _is_connected(self) -> bool:
        """Wait until the head answers, or is known to be lost."""
        while ray.is_initialized() and not self.fleet.loss:
            if liveness.head_answers():
                return True
            if self.stop.done():  # nothing watches any more
                break
            time.sleep(1)
        return False

    def _beats(self) -> list[Heartbeat]:
        return [worker.beat for worker in self.workers.members if worker.beat and not worker.end]

    def _watcher(self, on_progress: OnProgress | None) -> Callable[[float], None]:
        workers = self.workers
        watch = StepWatch(workers, self.coordinator, self._limits.step_timeout_s, 2 * self._launch.settings.timeout_s)
        paused_by = None

        def on_poll(gap_s: float) -> None:
            nonlocal paused_by
            watch.check(gap_s)
            # The command lapses with a coordinator that dies, and otherwise ends the call.
            if paused_by != self.coordinator.endpoint and self._should_change():
                paused_by = self.coordinator.endpoint
                self.coordinator.tell(Coordinator.pause)
            if on_progress and (progress := workers.progress()):
                on_progress(*progress)

        return on_poll

    def _newly_draining(self) -> set[Worker]:
        return {worker for worker in self.workers.members if worker.is_draining} - self._saved_for

    def _better_group(self) -> list[Worker]:
        best = self.fleet.best(self.workers.members)
        if len(best) >= self.fleet.minimum and set(best) != set(self.workers.members):
            return best
        return []

    def _should_change(self) -> bool:
        best = self._better_group()
        is_gathered = len(best) == self.fleet.maximum or all(
            time.monotonic() > worker.ready_at + _GATHERING_S for worker in best
        )
        return bool(
            self._newly_draining() or (best and is_gathered and self.fleet.can_connect(best, self.workers.members))
        )

    def _change(self) -> None:
        draining = self._newly_draining()
        is_better = bool(self._better_group())
        if draining or is_better:
            self.workers.run(Trainer.hold, bool(draining) or self.fleet.reserves_too_much)
            self._saved_for |= draining
        if is_better:
            self._dismiss("it is changing", Ending.RESIZED)
            if self.fleet.reserves_too_much:
                self.fleet.release_bundles()
            self.wait_for(0, self._on_shortage)
            before = set(self.workers.members)
            try:
                restored = self._form()
            except LostError as error:
                if sum(not worker.end for worker in before) < self.fleet.minimum or before >= set(self.workers.members):
                    raise
                self.fleet.leave_out(
                    [worker for worker in self.workers.members if worker not in before], "failed to join"
                )
                raise _GrowthError(str(error)) from None
            log.info("regrouped at step %d on %d workers", restored.step, len(self.workers.members))

    def _recover(self, error: LostError) -> Restored:
        if self._launch.settings.read_only:
            raise error  # it cannot tell what had been restored
        began = time.monotonic()
        cause = str(error).partition("\n")[0]
        step = None
        while True:
            log.warning("recovering, since %s", str(error).partition("\n")[0])
            self._dismiss(cause, Ending.FAILED)
            if step is None:
                step = self.step
            if self.step > self._furthest_step:
                self._failures = 0
            if not isinstance(error, _GrowthError):
                self._failures += 1
            self._furthest_step = max(self._furthest_step, self.step)
            if self._failures > self._limits.max_retries:
                times = ""
                if self._failures > 1:
                    times = f" {self._failures} times without getting further"
                raise CheckpointError(f"the group has failed{times}: {error}")
            self.wait_for(0, self._on_shortage)
            try:
                restored = self._form()
                break
            except LostError as again:
                error = again
        size = len(self.workers.members)
        seconds = time.monotonic() - began
        self.recoveries = [
            *self.recoveries,
            Recovery(restored.step, size, restored.tier, seconds, max(0, step - restored.step), cause),
        ]
        log.warning(
            "recovered at step %d on %d workers, from %s, in %.1f s",
            restored.step,
            size,
            restored.tier or "the start",
            seconds,
        )
        return restored

    def _dismiss(self, why: str, ending: Ending) -> None:
        self.coordinator.tell(Coordinator.end_generation, self._caller(), why, ending, self.workers.culprit)
        heard = [worker.beat for worker in self.workers.members if worker.beat]
        beats = self.workers.dismiss(self._limits.heartbeat_s)
        self.step = max((beat.step for beat in beats or heard), default=self.step)
        lineages = [item for item in (self._lineage, *(beat.lineage for beat in heard + beats)) if item]
        self._lineage = max(lineages, key=lambda lineage: lineage.recency, default=None)
        # Only a rank that was there to the end has heard of every position in use.
        self._is_lineage_final = bool(beats)
        self._is_formed = False

    def _form(self, recovering: bool = True) -> Restored:
        members = self.fleet.best(self.workers.members, with_draining=True)
        workers = Workers(self.fleet, members, self.workers.generation + 1)
        self.workers = workers
        claim = self._lineage.claim if self._lineage else None
        try:
            workers.set_up(claim)
            if recovering:
                restored = workers.run(Trainer.recover)[0]
            else:
                restored = workers.run(Trainer.restore, None, None, None, True)[0]
        except BaseException:
            workers.is_broken = True
            raise
        self.step = restored.step
        self._is_formed = True
        self.fleet.trim(workers.members)
        return restored

    def _on_shortage(self) -> None:
        log.warning("waiting for the minimum of %d workers", self.fleet.minimum)
        self._persist("there are too few workers")

    def _persist(self, why: str | None) -> None:
        """Make the newest snapshot durable, after ending the generation for the reason `why` if there is one."""
        if self._launch.settings.has_memory_tier and self._is_connected():
            self._is_persisting = True
            try:
                if why:
                    self.coordinator.call(Coordinator.end_generation, self._caller(), why)
                lineage = self._lineage if self._is_lineage_final else None
                self.coordinator.call(Coordinator.persist, lineage)
            except CheckpointError as error:
                log.warning("the newest snapshot could not be written to storage: %s", error)
            finally:
                self._is_persisting = False

    def _caller(self) -> Caller:
        return Caller(self.workers.generation, 0, len(self.workers.members))
