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
from ckpt_service.actors.runtime.relay_link import NodeSpec, Relay
from ckpt_service.errors import CheckpointError, ServiceError
from ckpt_service.protocol import TOKEN_VARIABLE, Cluster, Endpoint, Host, Stop, Transport
from ckpt_service.protocol.names import COORDINATOR, READER
from ckpt_service.protocol.network import address_towards, answers, split_address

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
        self._signals = host.signals
        self._spec = None
        if cluster is None and (address := running_address()):
            cluster = Cluster(address)
        elif cluster is None:
            # Ray keeps its own token in the home folder, which may be full, read-only or another on each host.
            cluster = Cluster("", True, os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(32))
            self._spec = NodeSpec(True, host.ip, host.ranks)
        elif cluster.is_private and host.starts_node:
            self._spec = NodeSpec(False, address_towards(split_address(cluster.address)[0]), host.ranks)
        self.relay = Relay(cluster, self._spec, host.signals)
        if host.url:
            self._job_file = JobFile(host.url, self.relay.cluster)
        else:
            self._job_file = None
        return self.relay.cluster

    def reconnect(self, stop: Stop) -> None:
        if (old := self.relay).end:
            if not ((self._spec and self._spec.is_head) or answers(old.cluster.address)):
                raise ServiceError(old.end)
            old.close()
            self.relay = Relay(old.cluster, self._spec, self._signals, stop)

    def disconnect(self, patience_s: float = 0) -> None:
        if self._job_file:
            self._job_file.remove()
        if relay := getattr(self, "relay", None):
            deadline = time.monotonic() + patience_s
            is_in_use = self._spec is not None
            with suppress(CheckpointError):
                while is_in_use and time.monotonic() < deadline:
                    is_in_use = bool(self.names(COORDINATOR) + self.names(READER))
                    time.sleep(_POLL_S * is_in_use)
            relay.close(wait=not is_in_use or relay.end is not None)

    def _start(self, kind: Callable[..., Any], name: str, args: tuple[Any, ...]) -> Endpoint:
        return _Relayed(self, self.relay.call("start", kind, name, args))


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
