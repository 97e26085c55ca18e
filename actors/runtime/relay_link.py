"""Starting a relay, and calling it. This imports no Ray.

Ray ends a driver that loses its head or its node. So a process of the user's is never one: a child of it, the relay,
is the driver in its place. The relay also holds this host's private node, if the job needs one.
"""

import itertools
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Collection
from concurrent import futures
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from ckpt_service.actors.runtime.folders import NodeFolder
from ckpt_service.errors import CheckpointError, ServiceError, explain
from ckpt_service.protocol import TOKEN_VARIABLE, Cluster, DisconnectedError, Stop
from ckpt_service.protocol.network import answers
from ckpt_service.protocol.processes import start_apart

# A loaded host, or a Python on a network file system, can take minutes.
STARTING_S = 300
_SEND_S = 60
_EXIT_S = 5.0
# Variables of Ray's, for a private node. It runs this very Python, and so needs no runtime environment.
_PATIENCES = "RAY_gcs_server_request_timeout_seconds", "RAY_gcs_server_port_wait_time_s"
_SWITCHED_OFF = "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_FOR_OTHER_CLUSTERS = (
    "RAY_RUNTIME_ENV_HOOK",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_REDIS_ADDRESS",
    "RAY_GCS_SERVER_PORT",
    "RAY_ENABLE_K8S_TOKEN_AUTH",
)


class NodeSpec(NamedTuple):
    """A private node."""

    is_head: bool
    ip: str | None = None  # by default, Ray's choice
    ranks: int = 1
    has_workers: bool = False  # that run the user's code, as a TrainerGroup's do


class Greeting(NamedTuple):
    """What a relay is told first."""

    cluster: Cluster  # with no address, if `node` is to be a new head
    node: NodeSpec | None
    folder: str | None  # for the node's files
    script: str  # Ray lets actors import from its folder


class Link:
    """Messages over a socket. Any thread may send, and one receives."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_S, 0))
        self._socket = end
        self._connection = Connection(os.dup(end.fileno()))
        self._lock = threading.Lock()

    def send(self, *message: Any) -> None:
        """Send a message, or else end the link. Whoever receives learns of that."""
        data = cloudpickle.dumps(message)
        with self._lock:
            try:
                self._connection.send_bytes(data)
            except OSError:
                self.end()

    def receive(self) -> bytes | None:
        with suppress(OSError, EOFError):
            return self._connection.recv_bytes()
        return None

    def end(self) -> None:
        """End it in both directions, even though forks of this process hold it open."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self._connection.close()
            self._socket.close()


class Relay:
    """A relay that is connected to Ray. `signals` are more that it and its node must outlast."""

    def __init__(
        self, cluster: Cluster, node: NodeSpec | None, signals: Collection[int] = (), stop: Stop | None = None
    ) -> None:
        self.node = node
        self._signals = signals
        self.end: str | None = None  # why it has ended
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        started = futures.Future[Any]()
        self._calls: dict[int, futures.Future[Any]] = {0: started}
        self._folder: NodeFolder | None = None
        try:
            if node:
                self._folder = NodeFolder()
            self._process, self._link = _spawn(_environment(cluster), signals, self._folder)
        except OSError as error:
            raise CheckpointError(f"cannot start a process to reach Ray: {explain(error)}") from error
        self._receiving = threading.Thread(target=self._receive, name="ckpt-relay", daemon=True)
        self._receiving.start()
        try:
            folder = None
            if self._folder:
                folder = self._folder.path
            script = sys.argv[0] if sys.argv else ""
            self._link.send(Greeting(cluster, node, folder, script))
            awaited = [started]
            if stop:
                awaited.append(stop)
            futures.wait(awaited, STARTING_S, futures.FIRST_COMPLETED)
            if not started.done():
                raise ServiceError(f"Ray did not start, or could not be joined, within {STARTING_S} s")
            address, self.node_id, self.host = self._result(started)
            self.cluster = cluster._replace(address=address)
        except BaseException:
            self.close()
            raise

    def replacement(self, stop: Stop) -> "Relay":
        """Start another in the place of one that has ended. A head takes its address again."""
        is_head = self.node is not None and self.node.is_head
        if not (is_head or answers(self.cluster.address)):
            raise ServiceError(self.end)
        self.close()
        return Relay(self.cluster, self.node, self._signals, stop)

    def send(self, method: str, *args: Any) -> futures.Future[Any]:
        """Begin a call to a method of the relay's `Server`."""
        answer = futures.Future[Any]()
        number = next(self._numbers)
        with self._lock:
            if self.end:
                answer.set_exception(DisconnectedError(self.end))
                return answer
            self._calls[number] = answer
        try:
            self._link.send(number, method, cloudpickle.dumps(args))
        except Exception:
            self._calls.pop(number, None)
            raise
        return answer

    def call(self, method: str, *args: Any) -> Any:
        answer = self.send(method, *args)
        if not futures.wait([answer], STARTING_S).done:
            raise ServiceError(f"Ray did not answer within {STARTING_S} s")
        return self._result(answer)

    def close(self, wait: bool = True) -> None:
        """Let it go. That of a rank stays until staged saves have ended, and one with a node until the job has."""
        self.end = self.end or "this process has left Ray"
        self._link.end()
        if wait:
            self._receiving.join(_EXIT_S)

    def _result(self, answer: futures.Future[Any]) -> Any:
        error = answer.exception()
        if isinstance(error, DisconnectedError):
            raise ServiceError(str(error))
        return answer.result()

    def _receive(self) -> None:
        while data := self._link.receive():
            number, is_error, pickled = cloudpickle.loads(data)
            try:
                value = cloudpickle.loads(pickled)
            except Exception as error:
                is_error = True
                value = error
            if number is None:
                self.end = self.end or value
            elif answer := self._calls.pop(number, None):
                if is_error:
                    answer.set_exception(value)
                else:
                    answer.set_result(value)
            del data, pickled, value  # they may be large
        with self._lock:
            self.end = self.end or "the process that connects this one to Ray was killed, or has crashed"
        while self._calls:
            self._calls.popitem()[1].set_exception(DisconnectedError(self.end))
        self._link.close()
        self._process.wait()
        if self._folder:
            self._folder.remove()


def start_private_cluster(head: NodeSpec, token: str, signals: Collection[int]) -> Relay:
    """Start a cluster of the job's own, which only those with `token` can join. It lasts as long as the relay."""
    return Relay(Cluster("", is_private=True, token=token), head, signals)


def _environment(cluster: Cluster) -> dict[str, str]:
    env = dict(os.environ)
    if cluster.token:
        env |= {TOKEN_VARIABLE: cluster.token, "RAY_AUTH_MODE": "token"}
    if cluster.is_private:
        env |= dict.fromkeys(_PATIENCES, str(STARTING_S)) | dict.fromkeys(_SWITCHED_OFF, "0")
        env = {name: value for name, value in env.items() if name not in _FOR_OTHER_CLUSTERS}
    return env


def _spawn(
    env: dict[str, str], signals: Collection[int], folder: NodeFolder | None
) -> tuple[subprocess.Popen[bytes], Link]:
    ours, theirs = socket.socketpair()
    with theirs:
        descriptors = [theirs.fileno()]
        if folder:
            descriptors.append(folder.descriptor)
        arguments = "ckpt_service.actors.runtime.relay", str(theirs.fileno()), str(os.getpid())
        process = start_apart(arguments, descriptors, signals, env, output=2)
    return process, Link(ours)
