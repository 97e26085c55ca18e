"""Calls to our own actors, with a deadline on each and our errors in place of Ray's."""

import time
from contextlib import suppress
from typing import Any, Self

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ckpt_service.errors import CheckpointError, as_checkpoint_error

NAMESPACE = "ckpt-service"
_EXIT_S = 10.0


class Remote:
    """An actor, and what to call it in errors."""

    def __init__(self, handle: Any, title: str, timeout_s: float) -> None:
        self.handle, self.title, self._timeout_s = handle, title, timeout_s

    @classmethod
    def start_here(
        cls, actor: type, *args: Any, name: str, title: str, timeout_s: float, detached: bool = True
    ) -> Self:
        """Start an actor on this node. It takes no resources, and is in none of the caller's placement groups."""
        node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options: Any = ray.remote(actor).options(
            name=name,
            namespace=NAMESPACE,
            lifetime="detached" if detached else None,
            num_cpus=0,
            max_concurrency=1 << 16,  # every rank may be waiting in several calls
            scheduling_strategy=node,
        )
        return cls(options.remote(*args), title, timeout_s)

    @classmethod
    def find(cls, name: str, title: str, timeout_s: float) -> Self:
        try:
            return cls(ray.get_actor(name, NAMESPACE), title, timeout_s)
        except ValueError:
            raise CheckpointError(f"{title} is not on this process's Ray cluster: all ranks must use one") from None

    def send(self, method: str, *args: Any) -> ray.ObjectRef:
        # Ray would start a new cluster to make the call on.
        if not ray.is_initialized():
            raise CheckpointError(
                f"cannot reach {self.title}: Ray was shut down first. Close the Checkpointer before that"
            )
        return getattr(self.handle, method).remote(*args)

    def result(self, call: ray.ObjectRef, timeout_s: float | None = None) -> Any:
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        try:
            return ray.get(call, timeout=timeout_s)
        except RayTaskError as error:
            raise as_checkpoint_error(error.cause) from None
        except GetTimeoutError:
            raise CheckpointError(f"{self.title} did not answer within {timeout_s:g} s") from None
        except RayError as error:
            raise CheckpointError(f"{self.title} is gone: {first_lines(error)}") from None

    def call(self, method: str, *args: Any) -> Any:
        return self.result(self.send(method, *args))

    def kill(self) -> None:
        """Returns once it is dead."""
        if ray.is_initialized():
            ray.kill(self.handle)
            self.wait_for_exit(_EXIT_S)

    def wait_for_exit(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        with suppress(RayActorError, GetTimeoutError):
            while (left_s := deadline - time.monotonic()) > 0:
                ray.get(self.send("__ray_ready__"), timeout=left_s)
                time.sleep(0.02)


def first_lines(error: Exception) -> str:
    """Ray's account of a death, without the identifiers that it lists under it."""
    return " ".join(line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t"))


def exit_self() -> None:
    """End the calling actor, from a background task too."""
    ray.kill(ray.get_runtime_context().current_actor)
