"""The transport of a process that is not on Ray itself. It calls through a relay, and imports no Ray."""

import os
import secrets
import sys
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from ckpt_service.actors.runtime.discovery import JobFile, running_address
from ckpt_service.actors.runtime.relay_link import NodeSpec, Relay, start_private_cluster
from ckpt_service.errors import CheckpointError, ServiceError
from ckpt_service.protocol import TOKEN_VARIABLE, Cluster, Endpoint, Host, Stop, Transport
from ckpt_service.protocol.names import COORDINATOR, READER
from ckpt_service.protocol.network import address_towards, split_address

_POLL_S = 0.05


def is_on_ray() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def default_transport() -> Transport:
    """Use this process's own connection to Ray if it has one, and otherwise a relay."""
    if is_on_ray():
        return import_module("ckpt_service.actors.runtime.transport").RayTransport()
    return RelayedTransport()


class RelayedTransport(Transport):
    can_reconnect = True

    def __init__(self) -> None:
        super().__init__()
        self.relay: Relay
        self._job_file: JobFile | None = None

    @property
    def node(self) -> str:
        return self.relay.node_id

    @property
    def host(self) -> str:
        return self.relay.host

    @property
    def outage(self) -> str | None:
        return self.relay.end

    def names(self, prefix: str) -> list[str]:
        return self.relay.call("names", prefix)

    def find(self, name: str) -> Endpoint:
        return _Relayed(self, self.relay.call("find", name))

    def connect(self, cluster: Cluster | None, host: Host) -> Cluster:
        self.relay = _start_relay(cluster, host)
        self._job_file = None
        if host.url:
            self._job_file = JobFile(host.url, self.relay.cluster)
        return self.relay.cluster

    def reconnect(self, stop: Stop) -> None:
        relay = self.relay
        if relay.end:
            self.relay = relay.replacement(stop)

    def disconnect(self, patience_s: float = 0) -> None:
        if self._job_file:
            self._job_file.remove()
        if relay := getattr(self, "relay", None):
            is_in_use = relay.node is not None and not self._wait_until_unused(patience_s)
            relay.close(wait=not is_in_use or relay.end is not None)

    def _wait_until_unused(self, patience_s: float) -> bool:
        """Wait for the cluster's coordinators and readers to end. Returns whether they are known to have."""
        deadline = time.monotonic() + patience_s
        with suppress(CheckpointError):
            while time.monotonic() < deadline:
                if not self.names(COORDINATOR) + self.names(READER):
                    return True
                time.sleep(_POLL_S)
        return False

    def _start(self, kind: Callable[..., Any], name: str, args: tuple[Any, ...]) -> Endpoint:
        return _Relayed(self, self.relay.call("start", kind, name, args))


def _start_relay(cluster: Cluster | None, host: Host) -> Relay:
    """Join `cluster`, or else the user's, or else start a private one."""
    if cluster is None and (address := running_address()):
        cluster = Cluster(address)
    if cluster is None:
        # Ray keeps its own token in the home folder, which may be full, read-only or another on each host.
        token = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(32)
        return start_private_cluster(NodeSpec(is_head=True, ip=host.ip, ranks=host.ranks), token, host.signals)
    node = None
    if cluster.is_private and host.starts_node:
        head_ip, _ = split_address(cluster.address)
        node = NodeSpec(is_head=False, ip=address_towards(head_ip), ranks=host.ranks)
    return Relay(cluster, node, host.signals)


@dataclass(frozen=True)
class _Relayed:
    """Implements `Endpoint`."""

    transport: RelayedTransport = field(compare=False)
    key: tuple[str, str]

    def send(self, method: str, args: tuple[Any, ...]) -> futures.Future[Any]:
        return self.transport.relay.send("send", self.key, method, args)

    def stop(self) -> None:
        with suppress(ServiceError):
            self.transport.relay.call("stop", self.key)
