"""The workers of one process group, and calls to all of them that end with the first real error."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Concatenate

import ray
from ray.exceptions import RayError

from ckpt_service.actors.group import placement
from ckpt_service.actors.group.fleet import Fleet, Worker
from ckpt_service.actors.group.trainer import Failure, Heartbeat, Trained, Trainer, run_on
from ckpt_service.actors.runtime.transport import cause_of
from ckpt_service.errors import CheckpointError, ServiceError
from ckpt_service.protocol import P, T
from ckpt_service.results import Hang
from ckpt_service.storage.run import Claim
from ckpt_service.storage.run.record import Culprit, Fate

_POLL_S = 0.1
# After one rank has raised: how long the others get to return, or a death that caused it to show.
_GRACE_S = 1.0
_DEATH_GRACE_S = 3.0
_ABORT_AGAIN_S = 1.0
_STAGING_S = 10.0


class LostError(ServiceError):
    """The group has broken through no fault of the user's code, so a new one may do better."""


class Workers:
    """Calls all ranks at once. After a call that leaves them out of step, `is_broken`, only `dismiss` is of use."""

    def __init__(self, fleet: Fleet, members: Sequence[Worker], generation: int) -> None:
        self._fleet = fleet
        self.generation = generation
        assignments = placement.assignments([worker.location for worker in members if worker.location])
        assigned = sorted(zip(assignments, members, strict=True), key=lambda item: item[0].rank)
        self.assignments = [assignment for assignment, _ in assigned]
        self.members = [worker for _, worker in assigned]
        self.is_broken = False
        self.culprit: Culprit | None = None  # of the error that the last call has raised
        self._progress: ray.ObjectRef | None = None

    def set_up(self, claim: Claim | None) -> None:
        first = self.members[0]
        (port,) = self._gather([run_on(first.handle, Trainer.listen, self.generation)])
        address = first.location.address if first.location else ""
        master = address, port
        calls = [
            run_on(worker.handle, Trainer.set_up, self.generation, assignment, master, claim)
            for worker, assignment in zip(self.members, self.assignments, strict=True)
        ]
        for worker, beat in zip(self.members, self._gather(calls), strict=True):
            worker.beat = beat

    def run(self, method: Callable[Concatenate[Trainer, P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run a method on every rank's training thread. Results are in rank order."""
        return self._gather([run_on(worker.handle, method, *args, **kwargs) for worker in self.members])

    def train(self, until_step: int, on_poll: Callable[[float], None]) -> Trained:
        """Train, and meanwhile call `on_poll` with the seconds since it was last called."""
        return self._gather([run_on(worker.handle, Trainer.train, until_step) for worker in self.members], on_poll)[0]

    def progress(self) -> tuple[int, dict[str, float]] | None:
        """Rank 0's step and metrics, if it has answered since the last call."""
        call = self._progress
        answer = None
        if call and ray.wait([call], timeout=0)[0]:
            with suppress(RayError):
                answer = ray.get(call)
            call = None
        self._progress = call or self.members[0].handle.progress.remote()
        return answer

    def drop_hung(self, hang: Hang) -> None:
        """Kill the workers that hang, so that `dismiss` need not wait for them."""
        for rank in hang.ranks:
            self._fleet.discard(self.members[rank], "hung", Fate.HUNG)
        if hang.ranks:
            self._blame(hang.ranks[0], Fate.HUNG)

    def dismiss(self, timeout_s: float) -> list[Heartbeat]:
        """End the process group and keep its processes, except those that stay stuck. Returns their last beats."""
        self.is_broken = True
        beats = []
        calls = {run_on(worker.handle, Trainer.dismiss): worker for worker in self._abort(self.members)}
        waited_s = 0.0
        aborted_s = 0.0
        while calls:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=_POLL_S)[0]:
                worker = calls.pop(call)
                try:
                    answer = ray.get(call)
                except RayError as error:
                    answer = Failure(CheckpointError(cause_of(error)), False, True)
                if isinstance(answer, Failure):
                    self._fleet.discard(worker, f"could not leave its group: {answer.error}")
                else:
                    beats.append(answer)
                    worker.beat = answer
            waited_s += self._fleet.poll(may_start=False)
            if waited_s > timeout_s:
                for worker in calls.values():
                    self._fleet.discard(worker, f"was still stuck {timeout_s:g} s after its group was aborted")
            calls = {call: worker for call, worker in calls.items() if worker.end is None}
            # One that was still joining the group may have begun to wait since.
            if waited_s > aborted_s + _ABORT_AGAIN_S:
                aborted_s = waited_s
                self._abort(list(calls.values()))
        return beats

    def wait_until_staged(self) -> None:
        """Wait until what the workers are saving no longer needs them."""
        calls = [worker.handle.wait_until_staged.remote(_STAGING_S) for worker in self.members if worker.end is None]
        if calls:
            ray.wait(calls, num_returns=len(calls), timeout=_STAGING_S)

    def _abort(self, workers: Sequence[Worker]) -> list[Worker]:
        alive = [worker for worker in workers if worker.end is None]
        listeners = frozenset(address for worker in self.members if worker.beat for address in worker.beat.listeners)
        for worker in alive:
            worker.handle.abort.remote(self.generation, listeners)
        return alive

    def _gather(self, calls: Sequence[ray.ObjectRef], on_poll: Callable[[float], None] | None = None) -> list[Any]:
        ranks = {call: rank for rank, call in enumerate(calls)}
        results: dict[int, Any] = {}
        failures: list[tuple[int, Failure]] = []
        deadline = float("inf")
        # Whatever ends this early, Ctrl-C too, leaves ranks in the middle of the call.
        self.culprit = None
        was_broken = self.is_broken
        self.is_broken = True
        while (ranks or any(failure.is_transport for _, failure in failures)) and time.monotonic() < deadline:
            for call in _ready(list(ranks)):
                rank = ranks.pop(call)
                try:
                    result = ray.get(call)
                    results[rank] = result
                except RayError as error:
                    self._fleet.discard(self.members[rank], f"died: {cause_of(error)}")
                    continue
                if isinstance(result, Failure) and result.is_device_lost:
                    self._fleet.discard(self.members[rank], f"lost its GPU: {_summary(result)}", Fate.RAISED)
                elif isinstance(result, Failure):
                    if not failures:
                        grace_s = _DEATH_GRACE_S if result.is_transport else _GRACE_S
                        deadline = time.monotonic() + grace_s
                    failures.append((rank, result))
            self._check_members()
            gap_s = self._fleet.poll(may_start=on_poll is not None and not failures)
            self._check_members()
            if on_poll and ranks and not failures:
                on_poll(gap_s)
        self.is_broken = was_broken or bool(ranks) or any(failure.is_transport for _, failure in failures)
        if failures:
            rank, failure = min(failures, key=lambda item: item[1].is_transport)
            message = str(failure.error)
            if not (failure.is_ours and len(failures) == len(calls)):
                message = f"rank {rank} failed: {message}"
            if failure.is_transport:
                raise LostError(message)
            alike = [other for _, other in failures if _summary(other) == _summary(failure)]
            if not failure.is_ours and (len(alike) == 1 or len(alike) < len(calls)):
                self._blame(rank, Fate.RAISED)
            raise type(failure.error)(message)
        return [results[rank] for rank in range(len(calls))]

    def _check_members(self) -> None:
        for rank, worker in enumerate(self.members):
            if worker.end:
                self._blame(rank, worker.fate)
                raise LostError(f"the worker of rank {rank} {worker.end}")

    def _blame(self, rank: int, fate: Fate) -> None:
        """Give the host's address, for a coordinator that has not heard its name."""
        location = self.members[rank].location
        self.culprit = Culprit(fate, rank, location.address if location else "")


def _summary(failure: Failure) -> str:
    return str(failure.error).partition("\n")[0]


def _ready(calls: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
    """Return the calls that have ended, as soon as one has, or none after a poll's time."""
    if not calls:
        time.sleep(_POLL_S)
    elif ray.wait(calls, timeout=_POLL_S)[0]:
        return ray.wait(calls, num_returns=len(calls), timeout=0)[0]
    return []
