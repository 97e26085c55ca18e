"""The transport that runs each service as a named Ray actor."""

import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ckpt_service.actors.runtime import internals
from ckpt_service.actors.runtime.cluster import RayConnection
from ckpt_service.actors.runtime.discovery import JobFile, running_address
from ckpt_service.actors.runtime.liveness import head_answers
from ckpt_service.errors import CheckpointError, GoneError, ServiceError
from ckpt_service.protocol import Cluster, DisconnectedError, Endpoint, Host, Transport
from ckpt_service.protocol.names import READER

NAMESPACE = "ckpt-service"
_EXIT_S = 10.0


@dataclass(frozen=True)
class Actor:
    """Implements `Endpoint`."""

    handle: Any

    def send(self, method: str, args: tuple[Any, ...]) -> futures.Future[Any]:
        def translate(reply: futures.Future[Any]) -> None:
            error = reply.exception()
            if error is None:
                answer.set_result(reply.result())
            elif isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                answer.set_exception(error.cause)
            else:
                answer.set_exception(DisconnectedError(cause_of(error)))

        _check_connected()
        answer: futures.Future[Any] = futures.Future()
        # Callers wait outside Ray's own code, which ends the process if Ray is shut down under a thread.
        getattr(self.handle, method).remote(*args).future().add_done_callback(translate)
        return answer

    def stop(self) -> None:
        """Ask it to exit, and kill only one that does not: Ray aborts an actor that is called while it is killed."""
        if ray.is_initialized():
            self.handle.exit.remote()
            if not wait_until_dead(self.handle):
                ray.kill(self.handle)


class RayTransport(Transport):
    def __init__(self) -> None:
        super().__init__()
        self.connection: RayConnection | None = None
        self._job_file: JobFile | None = None

    @property
    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    @property
    def host(self) -> str:
        return ray.util.get_node_ip_address()

    @property
    def memory_threshold(self) -> float:
        is_watched = internals.setting("memory_monitor_refresh_ms", 250) > 0
        if not is_watched:
            return 1.0
        return internals.setting("memory_usage_threshold", 0.95)

    def names(self, prefix: str) -> list[str]:
        actors = ray.util.list_named_actors(all_namespaces=True)
        return [item["name"] for item in actors if item["namespace"] == NAMESPACE and item["name"].startswith(prefix)]

    def live_nodes(self) -> set[str]:
        return {node["NodeID"] for node in ray.nodes() if node["Alive"]}

    def draining_nodes(self) -> set[str]:
        return internals.draining_nodes()

    def connect(self, cluster: Cluster | None, host: Host) -> Cluster:
        address = cluster.address if cluster else running_address()
        connection = RayConnection(address, host.signals)
        self.connection = connection
        self._job_file = None
        if host.url:
            self._job_file = JobFile(host.url, connection.cluster)
        return Cluster(connection.cluster.address)  # no other host is to add a node to it

    def disconnect(self, patience_s: float = 0) -> None:
        if self._job_file:
            self._job_file.remove()
        connection = self.connection
        self.connection = None
        if connection:
            connection.release()

    def is_own_handler(self, handler: object) -> bool:
        return internals.is_drivers_handler(handler)

    def _start(self, kind: Callable[..., Any], name: str, args: tuple[Any, ...]) -> Endpoint:
        """Start it on this node. It takes no resources and no bundle."""
        self._check_head()
        lifetime = None if name.startswith(READER) else "detached"
        actor: Any = ray.remote(import_module("ckpt_service.actors.service.hosts").ACTORS[kind]).options(
            name=name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime=lifetime,
            num_cpus=0,
            max_concurrency=1 << 16,  # every rank may be waiting in several calls
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False),
        )
        try:
            return Actor(actor.remote(name, *args))
        except (ValueError, RayError) as error:  # one that another process had started has died already
            raise GoneError(f"cannot start a {name.partition('/')[0]}: {cause_of(error)}") from None

    def _check_head(self) -> None:
        _check_connected()
        if self.connection and self.connection.is_ours and not head_answers(_EXIT_S):
            raise ServiceError("Ray's head does not answer")

    def find(self, name: str) -> Endpoint:
        self._check_head()
        try:
            return Actor(ray.get_actor(name, NAMESPACE))
        except ValueError:
            raise GoneError(f"a {name.partition('/')[0]} is not on this process's Ray cluster") from None


def wait_until_dead(handle: Any) -> bool:
    """Wait for an actor that was told to end. It asks Ray, and not the actor."""
    deadline = time.monotonic() + _EXIT_S
    with suppress(RayError):
        while not internals.is_dead(handle):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


def cause_of(error: BaseException) -> str:
    """Word Ray's account of a death for people, without its identifiers and its guesses."""
    text = " ".join(line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t"))
    if isinstance(error, ActorUnavailableError):
        return "its process or its node cannot be reached"
    if "a connection error" in text:
        return "its process ended abruptly, as after a kill, a crash or running out of memory"
    return text


def _check_connected() -> None:
    # Ray would start a new cluster to make the call on.
    if not ray.is_initialized():
        raise CheckpointError("cannot reach the service: Ray was shut down first. Close the Checkpointer before that")
