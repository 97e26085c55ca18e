"""Keeping a TrainerGroup's process group alive: forming it, and forming it again after a failure or to change size."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from ckpt_service.actors import names, placement
from ckpt_service.actors.coordinator import CoordinatorLink
from ckpt_service.actors.fleet import Fleet, Worker
from ckpt_service.actors.rpc import Remote, Stop
from ckpt_service.actors.trainer import Launch, Trained
from ckpt_service.actors.workers import LostError, Workers
from ckpt_service.errors import CheckpointError
from ckpt_service.protocol.messages import Caller, Standing
from ckpt_service.results import Recovery, Restored

log = logging.getLogger("ckpt_service")

_POLL_S = 0.05
# Workers that were started together are taken in together.
_GATHERING_S = 2.0
_EXTRAS_S = 60.0
# A replacement on a node that is still there should have started by then.
_PERSIST_AFTER_S = 20.0

OnProgress = Callable[[int, dict[str, float]], None]


@dataclass(frozen=True)
class Limits:
    heartbeat_s: float
    step_timeout_s: float
    capacity_timeout_s: float
    max_retries: int


class Supervisor:
    """One thread at a time may call it. After an error that leaves `workers.is_broken`, only `close` is of use."""

    def __init__(self, launch: Launch, fleet: Fleet, limits: Limits) -> None:
        self._launch, self.fleet, self._limits = launch, fleet, limits
        self.stop = Stop()
        self.coordinator = CoordinatorLink(launch.coordinator, launch.settings, self.stop)
        self.workers = Workers(fleet, [], -1)
        self.recoveries: list[Recovery] = []
        self._standing: Standing | None = None
        self._is_standing_final = False
        self.step = self._furthest_step = 0
        self._failures = 0  # since training last got further than before
        self._saved_for: set[Worker] = set()  # on draining nodes

    def start(self) -> Restored:
        fleet = self.fleet
        self.wait_for(min(fleet.maximum, placement.free_now(fleet.resources)))
        try:
            return self._form("restore", None, {})
        except LostError as error:
            return self._recover(error)

    def run(self, method: str, *args: Any, repeatable: bool = True) -> list[Any]:
        """Run a method on every rank, through failures. One that is not `repeatable` raises after the recovery."""
        while True:
            try:
                if not repeatable:
                    self.workers.run("check")
            except LostError as error:
                self._recover(error)
                continue
            try:
                results = self.workers.run(method, *args)
                if method in ("restore", "boundary"):
                    self.step = self.workers.run("check")[0]
                return results
            except LostError as error:
                step = self._recover(error).step
                if not repeatable:
                    raise CheckpointError(f"{error}. The group has recovered, at step {step}") from None

    def train(self, until_step: int, on_progress: OnProgress | None) -> Trained:
        while True:
            try:
                trained: Trained = self.workers.run("train", until_step, on_poll=self._watcher(on_progress))[0]
                self.step = trained.step
                if trained.checkpoint:
                    return trained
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
        fleet, limit_s, waited_s, enough_s = self.fleet, self._limits.capacity_timeout_s, 0.0, 0.0
        fleet.poll(may_start=False)
        while (count := len(fleet.best(self.workers.members, True))) < max(wanted, fleet.minimum):
            if count >= fleet.minimum and waited_s > enough_s + min(_EXTRAS_S, limit_s):
                return
            if count < fleet.minimum:
                enough_s = waited_s
                if on_shortage and (waited_s > min(_PERSIST_AFTER_S, limit_s) or self._has_too_few_nodes()):
                    on_shortage()
                    on_shortage = None
                if waited_s > limit_s:
                    last = f" The last one to be lost {fleet.last_end}" if fleet.last_end else ""
                    raise CheckpointError(
                        f"only {count} of the {fleet.minimum} workers of {placement.spell_resources(fleet.resources)} "
                        f"that the group needs were there after capacity_timeout_s={limit_s:g}.{last}"
                    )
            time.sleep(_POLL_S)
            waited_s += fleet.poll()

    def close(self) -> None:
        """Saves that are staged commit first."""
        if self.stop.done():
            return
        try:
            if ray.is_initialized():
                try:
                    self.workers.wait_until_staged()
                finally:
                    self.fleet.close()
                with suppress(CheckpointError):
                    self.coordinator.send("end_generation", self._caller(), "it was closed")
                    self.coordinator.remote.call("finish")
        finally:
            self.stop.set_result(None)

    def stop_services(self) -> None:
        """Call after `close`, when no other thread uses the coordinator."""
        launch = self._launch
        if ray.is_initialized():
            for name in [launch.coordinator, *names.live(names.keepers_of(launch.coordinator, launch.settings))]:
                with suppress(CheckpointError):
                    Remote.find(name, "an actor", 1).kill()

    def _watcher(self, on_progress: OnProgress | None) -> Callable[[float], None]:
        workers, limit_s = self.workers, self._limits.step_timeout_s
        steps, stuck_s, excused_s, pause = None, 0.0, 0.0, None

        def on_poll(gap_s: float) -> None:
            nonlocal steps, stuck_s, excused_s, pause
            beats = [worker.beat for worker in workers.members if worker.beat]
            if (now := [beat.step for beat in beats]) != steps:
                steps, stuck_s, excused_s = now, 0.0, 0.0
            elif any(beat.is_held_up for beat in beats) and excused_s < 2 * self._launch.settings.timeout_s:
                excused_s += gap_s
            elif (stuck_s := stuck_s + gap_s) > limit_s:
                raise LostError(f"step {min(now) + 1} did not end within step_timeout_s={limit_s:g}")
            # The order lapses with a coordinator that dies, and otherwise ends the call.
            if (pause is None or pause.remote is not self.coordinator.remote) and self._should_change():
                pause = self.coordinator.begin("pause")
            if on_progress and (progress := workers.progress()):
                on_progress(*progress)

        return on_poll

    def _newly_draining(self) -> set[Worker]:
        return {worker for worker in self.workers.members if worker.is_draining} - self._saved_for

    def _better_group(self) -> list[Worker]:
        best = self.fleet.best(self.workers.members)
        return best if len(best) >= self.fleet.minimum and set(best) != set(self.workers.members) else []

    def _should_change(self) -> bool:
        best = self._better_group()
        is_gathered = len(best) == self.fleet.maximum or all(
            time.monotonic() > worker.ready_at + _GATHERING_S for worker in best
        )
        return bool(self._newly_draining() or (best and is_gathered))

    def _change(self) -> None:
        draining, is_better = self._newly_draining(), bool(self._better_group())
        if draining or is_better:
            self.workers.run("hold", bool(draining) or self.fleet.reserves_too_much)
            self._saved_for |= draining
        if is_better:
            self._dismiss("it is changing")
            if self.fleet.reserves_too_much:
                self.fleet.release_bundles()
            self.wait_for(0)
            restored = self._form("recover")
            log.info("regrouped at step %d on %d workers", restored.step, len(self.workers.members))

    def _recover(self, error: LostError) -> Restored:
        if self._launch.settings.read_only:
            raise error  # it cannot tell what had been restored
        began, cause, step = time.monotonic(), str(error).partition("\n")[0], None
        while True:
            log.warning("recovering, since %s", str(error).partition("\n")[0])
            self._dismiss(cause)
            step = self.step if step is None else step
            self._failures = 1 if self.step > self._furthest_step else self._failures + 1
            self._furthest_step = max(self._furthest_step, self.step)
            if self._failures > self._limits.max_retries:
                times = f" {self._failures} times without getting further" if self._failures > 1 else ""
                raise CheckpointError(f"the group has failed{times}: {error}")
            self.wait_for(0, self._persist)
            try:
                restored = self._form("recover")
                break
            except LostError as again:
                error = again
        size, seconds = len(self.workers.members), time.monotonic() - began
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

    def _dismiss(self, why: str) -> None:
        self.coordinator.send("end_generation", self._caller(), why)
        heard = [worker.beat for worker in self.workers.members if worker.beat]
        beats = self.workers.dismiss(self._limits.heartbeat_s)
        self.step = max((beat.step for beat in beats or heard), default=self.step)
        standings = [item for item in (self._standing, *(beat.standing for beat in heard + beats)) if item]
        self._standing = max(standings, key=lambda standing: standing.recency, default=None)
        # Only a rank that was there to the end has heard of every position in use.
        self._is_standing_final = bool(beats)

    def _form(self, method: str, *args: Any) -> Restored:
        members = self.fleet.best(self.workers.members, with_draining=True)
        self.workers = workers = Workers(self.fleet, members, self.workers.generation + 1)
        try:
            workers.set_up(self._standing and self._standing.claim)
            restored: Restored = workers.run(method, *args)[0]
        except BaseException:
            workers.is_broken = True
            raise
        self.step = restored.step
        self.fleet.trim(workers.members)
        return restored

    def _has_too_few_nodes(self) -> bool:
        return placement.present_capacity(self.fleet.resources) < self.fleet.minimum

    def _persist(self) -> None:
        log.warning("waiting for the minimum of %d workers", self.fleet.minimum)
        if self._launch.settings.has_memory_tier:
            try:
                self.coordinator.call("end_generation", self._caller(), "there are too few workers")
                self.coordinator.call("persist", self._standing if self._is_standing_final else None)
            except CheckpointError as error:
                log.warning("the newest snapshot was not made durable: %s", error)

    def _caller(self) -> Caller:
        return Caller(self.workers.generation, 0, len(self.workers.members))
