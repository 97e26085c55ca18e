"""Calls to our own actors, with a deadline on each and our errors in place of Ray's."""

import asyncio
import time
from concurrent import futures
from contextlib import suppress
from typing import Any, Self

import numpy as np
import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ckpt_service.actors import names
from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error

_EXIT_S = 10.0
_RESEND_S = 0.1


class Stop(futures.Future[None]):
    """Set to end the waits that were given it."""


class GoneError(ServiceError):
    """The actor has died, or cannot be reached."""


class Remote:
    """An actor, and what to call it in errors."""

    def __init__(self, handle: Any, title: str, timeout_s: float) -> None:
        self.handle, self.title, self._timeout_s = handle, title, timeout_s

    @classmethod
    def start_here(
        cls, actor: type, *args: Any, name: str, title: str, timeout_s: float, detached: bool = True
    ) -> Self:
        """Start an actor on this node, unless one has that name. It takes no resources and no bundle."""
        _check_connected(title)
        node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options: Any = ray.remote(actor).options(
            name=name,
            namespace=names.NAMESPACE,
            get_if_exists=True,
            lifetime="detached" if detached else None,
            num_cpus=0,
            max_concurrency=1 << 16,  # every rank may be waiting in several calls
            scheduling_strategy=node,
        )
        try:
            return cls(options.remote(*args), title, timeout_s)
        except (ValueError, RayError) as error:  # one that another process had started has died already
            raise GoneError(f"cannot start {title}: {cause_of(error)}") from None

    @classmethod
    def find(cls, name: str, title: str, timeout_s: float) -> Self:
        try:
            return cls(ray.get_actor(name, names.NAMESPACE), title, timeout_s)
        except ValueError:
            raise GoneError(f"{title} is not on this process's Ray cluster") from None

    def send(self, method: str, *args: Any) -> ray.ObjectRef:
        _check_connected(self.title)
        return getattr(self.handle, method).remote(*args)

    def result(self, call: ray.ObjectRef, timeout_s: float | None = None, stop: Stop | None = None) -> Any:
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        try:
            if stop is not None:
                # Outside Ray's own code, which ends the process if Ray is shut down under a thread.
                answer: futures.Future[Any] = call.future()
                futures.wait([answer, stop], timeout_s, futures.FIRST_COMPLETED)
                if answer.done():
                    return answer.result()
                raise ServiceError("the group has ended") if stop.done() else GetTimeoutError()
            return ray.get(call, timeout=timeout_s)
        except (RayError, GetTimeoutError) as error:
            raise _translated(error, self.title, timeout_s) from None

    def call(self, method: str, *args: Any, stop: Stop | None = None) -> Any:
        return self.result(self.send(method, *args), stop=stop)

    def ping(self) -> ray.ObjectRef:
        return self.send("__ray_ready__")

    def kill(self) -> None:
        """Returns once it is dead."""
        if ray.is_initialized():
            ray.kill(self.handle)
            deadline = time.monotonic() + _EXIT_S
            with suppress(RayError):
                while (left_s := deadline - time.monotonic()) > 0:
                    ray.get(self.ping(), timeout=left_s)
                    time.sleep(0.02)


class RayPeers:
    """Implements `Peers` for the run at `url`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._found: dict[str, Remote] = {}

    async def keepers(self) -> list[str]:
        return await asyncio.to_thread(names.live, names.keepers(self._url, with_memory=True))

    async def call(self, name: str, method: str, *args: Any, timeout_s: float) -> Any:
        return await self._call(await self._find(name, timeout_s), name, method, args, timeout_s)

    async def deliver(self, name: str, method: str, *args: Any, timeout_s: float) -> Any:
        deadline = time.monotonic() + timeout_s
        while True:
            remote = await self._find(name, timeout_s)  # raises once Ray knows that nobody has the name
            try:
                return await self._call(remote, name, method, args, timeout_s)
            except GoneError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RESEND_S)

    async def _find(self, name: str, timeout_s: float) -> Remote:
        if name not in self._found:
            self._found[name] = await asyncio.to_thread(Remote.find, name, f"a {name.partition('/')[0]}", timeout_s)
        return self._found[name]

    async def _call(self, remote: Remote, name: str, method: str, args: tuple[Any, ...], timeout_s: float) -> Any:
        # Sending an array copies it.
        is_bulky = any(isinstance(item, np.ndarray) for item in args)
        call = await asyncio.to_thread(remote.send, method, *args) if is_bulky else remote.send(method, *args)
        try:
            return await asyncio.wait_for(call, timeout_s)
        except (RayError, TimeoutError) as error:
            if isinstance(error, RayActorError):
                self._found.pop(name, None)
            raise _translated(error, remote.title, timeout_s) from None


def _check_connected(title: str) -> None:
    # Ray would start a new cluster to make the call on.
    if not ray.is_initialized():
        raise CheckpointError(f"cannot reach {title}: Ray was shut down first. Close the Checkpointer before that")


def _translated(error: Exception, title: str, timeout_s: float) -> CheckpointError:
    if isinstance(error, RayTaskError):
        return as_checkpoint_error(error.cause)
    if isinstance(error, TimeoutError):
        return ServiceError(f"{title} did not answer within {timeout_s:g} s")
    return GoneError(f"{title} is gone: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    """Ray's account of a death, without its identifiers and its guesses."""
    text = " ".join(line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t"))
    if isinstance(error, ActorUnavailableError):
        return "its process or its node cannot be reached"
    if "exits with a connection error" in text:
        return "its process ended abruptly, as after a kill, a crash or running out of memory"
    return text


def exit_self() -> None:
    """End the calling actor, from a background task too."""
    ray.kill(ray.get_runtime_context().current_actor)
