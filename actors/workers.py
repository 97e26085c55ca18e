"""The actors of one process group, and calls to all of them that end with the first real error."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ckpt_service.actors import placement
from ckpt_service.actors.rpc import Remote, first_lines
from ckpt_service.actors.trainer import Failure, Launch, Trainer
from ckpt_service.errors import CheckpointError

_POLL_S = 0.2
# After one rank has raised: how long the others get to return, or a death that caused it to show.
_GRACE_S = 1.0
_DEATH_GRACE_S = 5.0
_STAGING_S = 10.0


class Workers:
    """`is_broken` turns true when a call leaves the ranks out of step. Only `stop` is of use after that."""

    def __init__(self, minimum: int, maximum: int, resources: Mapping[str, float], timeout_s: float) -> None:
        self.is_broken = False
        self._timeout_s = timeout_s
        self._services: list[Remote] = []
        self._bundles = placement.reserve(minimum, maximum, resources, timeout_s)
        others = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU", "memory")}
        self._actors: list[Any] = [
            ray.remote(Trainer)
            .options(
                num_cpus=resources.get("CPU", 0),
                num_gpus=resources.get("GPU", 0),
                memory=resources.get("memory"),
                resources=others,
                max_concurrency=4,
                runtime_env={"env_vars": placement.WORKER_ENV} if "GPU" in resources else None,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._bundles, index),
            )
            .remote()
            for index in range(self._bundles.bundle_count)
        ]

    def __len__(self) -> int:
        return len(self._actors)

    def seat(self) -> list[tuple[placement.Seat, placement.Place]]:
        """Put the workers in the order of their ranks."""
        places = self._gather([actor.place.remote() for actor in self._actors], timeout_s=self._timeout_s)
        seated = sorted(zip(placement.seats(places), places, self._actors, strict=True), key=lambda item: item[0].rank)
        self._actors = [actor for _, _, actor in seated]
        return [(seat, place) for seat, place, _ in seated]

    def set_up(self, launch: Launch) -> None:
        seated = self.seat()
        address = seated[0][1].address
        (port,) = self._gather([self._actors[0].listen.remote(address, launch.timeout_s)], timeout_s=self._timeout_s)
        calls = [
            actor.run.remote("setup", launch, *item, (address, port))
            for actor, item in zip(self._actors, seated, strict=True)
        ]
        services = self._gather(calls)
        self._services = services[0][:1] + [remote for found in services for remote in found[1:]]

    def run(self, method: str, *args: Any, on_poll: Callable[[], None] | None = None) -> list[Any]:
        """Run a method on every rank's training thread. Results are in rank order."""
        return self._gather([actor.run.remote(method, *args) for actor in self._actors], on_poll)

    def progress(self) -> tuple[int, dict[str, float]] | None:
        """Rank 0's step and metrics, unless it is too busy to answer at once."""
        with suppress(RayError):
            call: ray.ObjectRef = self._actors[0].progress.remote()
            return ray.get(call, timeout=1)
        return None

    def stop(self) -> None:
        """Kill the workers, once what they were saving no longer needs them."""
        actors, self._actors, self.is_broken = self._actors, [], True
        if actors and ray.is_initialized():
            try:
                calls = [actor.wait_until_staged.remote(_STAGING_S) for actor in actors]
                ray.wait(calls, num_returns=len(calls), timeout=_STAGING_S)
            finally:
                for actor in actors:
                    ray.kill(actor)
                remove_placement_group(self._bundles)
            for actor in actors:
                Remote(actor, "a worker", self._timeout_s).kill()

    def stop_services(self) -> None:
        """After `stop` the keepers finish their uploads and exit, and the last one ends the coordinator."""
        services, self._services = self._services, []
        deadline = time.monotonic() + self._timeout_s
        try:
            for keeper in services[1:] if ray.is_initialized() else ():
                keeper.wait_for_exit(deadline - time.monotonic())
        finally:
            for service in services:
                service.kill()

    def _gather(
        self,
        calls: Sequence[ray.ObjectRef],
        on_poll: Callable[[], None] | None = None,
        timeout_s: float | None = None,
    ) -> list[Any]:
        ranks = {call: rank for rank, call in enumerate(calls)}
        results: dict[int, Any] = {}
        failures: list[tuple[int, Failure]] = []
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        # Whatever ends this early, Ctrl-C too, leaves ranks in the middle of the call.
        was_broken, self.is_broken = self.is_broken, True
        while ranks and (deadline is None or time.monotonic() < deadline):
            for call in ray.wait(list(ranks), timeout=_POLL_S)[0]:
                rank = ranks.pop(call)
                try:
                    results[rank] = result = ray.get(call)
                except RayError as error:
                    raise CheckpointError(f"the worker of rank {rank} died: {first_lines(error)}") from None
                if isinstance(result, Failure):
                    if not failures:
                        deadline = time.monotonic() + (_DEATH_GRACE_S if result.is_transport else _GRACE_S)
                    failures.append((rank, result))
            if on_poll and not failures:
                on_poll()
        self.is_broken = was_broken or bool(ranks) or any(failure.is_transport for _, failure in failures)
        if failures:
            rank, failure = min(failures, key=lambda item: item[1].is_transport)
            alike = failure.is_ours and len(failures) == len(calls)
            raise failure.error if alike else type(failure.error)(f"rank {rank} failed: {failure.error}")
        if ranks:
            raise CheckpointError(f"{len(ranks)} of {len(calls)} workers did not start within {timeout_s:g} s")
        return [results[rank] for rank in range(len(calls))]
