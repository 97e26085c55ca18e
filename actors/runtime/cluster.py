"""This process's own connection to Ray: making it, sharing it, and noticing that it is lost."""

import logging
import os
import signal
import threading
import time
from collections.abc import Collection
from contextlib import nullcontext

import ray
from ray.exceptions import AuthenticationError, RayError

from ckpt_service.actors.runtime import internals
from ckpt_service.actors.runtime.relay_link import NodeSpec, Relay
from ckpt_service.errors import CheckpointError
from ckpt_service.protocol import Cluster
from ckpt_service.protocol.network import LOOPBACK, Reply, answers, probe, split_address

_ASKING_S = 1.0
_MISSES = 5

_lock = threading.Lock()
_leases = 0  # on a connection that we made
_private: Relay | None = None  # holds the node, if we started one


class RayConnection:
    """Connects to `address`, or with None starts a private node. A connection of the user's is left alone.

    The node's processes outlast `signals`.
    """

    def __init__(self, address: str | None, signals: Collection[int] = ()) -> None:
        global _leases, _private
        with _lock:
            if not ray.is_initialized():
                _leases = 0
                _private = None
                if address is None:
                    node = NodeSpec(is_head=True, ip=LOOPBACK, has_workers=True)
                    _private = Relay(Cluster("", is_private=True, token=internals.own_token()), node, signals)
                try:
                    connect(_private.cluster if _private else Cluster(address or ""))
                except BaseException:
                    _disconnect()
                    raise
                self.is_ours = True
            else:
                self.is_ours = _leases > 0
            _leases += self.is_ours
            self.cluster = Cluster(ray.get_runtime_context().gcs_address)
            if self.is_ours and _private:
                self.cluster = _private.cluster

    def release(self) -> None:
        """The last lease disconnects, and ends a private node."""
        global _leases
        with _lock:
            _leases -= self.is_ours
            is_last = self.is_ours and _leases == 0
            self.is_ours = False
            if is_last:
                _disconnect()


def connect(cluster: Cluster) -> None:
    """Make this process a driver of `cluster`. Its handler of SIGTERM stays as it is."""
    address = cluster.address
    if "://" not in address and ":" in address and not answers(address):
        raise CheckpointError(f"no Ray cluster answers at {address}. Start it, or unset RAY_ADDRESS")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        is_local = cluster.is_private and split_address(address)[0] == LOOPBACK
        with internals.keeping_to_loopback(is_local), internals.showing_token() if cluster.token else nullcontext():
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise CheckpointError(f"cannot join Ray at {address}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _disconnect() -> None:
    try:
        ray.shutdown()
    finally:
        if _private:
            _private.close()
            internals.reread_settings()


def head_answers(timeout_s: float = 2 * _ASKING_S) -> bool:
    """Check before a call to the head. Without it, the call blocks until Ray ends this process."""
    return ray.is_initialized() and answers(ray.get_runtime_context().gcs_address, timeout_s)


def head_patience_s() -> float:
    """Give the time without a head after which Ray ends a driver."""
    return internals.setting("gcs_rpc_server_reconnect_timeout_s", 60)


def end_without_head() -> None:
    """End this actor once its head has been gone for Ray's own limit. Behind a partition, Ray itself would not."""

    head = ray.get_runtime_context().gcs_address
    patience_s = head_patience_s()

    def watch() -> None:
        misses = 0
        while misses < _MISSES:
            next_at = time.monotonic() + patience_s / _MISSES
            if answers(head, patience_s / _MISSES):
                misses = 0
            else:
                misses = misses + 1
            time.sleep(max(0, next_at - time.monotonic()))
        os._exit(1)

    threading.Thread(target=watch, name="ckpt-head-watch", daemon=True).start()


class Watch:
    """Watches the head and the node that this process is connected to. One that is only busy is not lost.

    The head is lost once it has been silent for `silence_s`, or has refused connections for `refusal_s`.
    """

    def __init__(self, silence_s: float, refusal_s: float) -> None:
        self._limits = {Reply.SILENT: silence_s, Reply.REFUSED: refusal_s}
        context = ray.get_runtime_context()
        self._head = context.gcs_address
        self._node = context.get_node_id()
        self._raylet = internals.raylet_address()
        self._heard_at = time.monotonic()

    def check(self) -> str | None:
        """Say what has been lost, if anything. It takes a few seconds at most."""
        try:
            reply, is_node_alive = Reply.ACCEPTED, internals.is_node_alive(self._node, _ASKING_S)
        except AuthenticationError:
            return f"Ray's head at {self._head} is gone, and another has taken its place"
        except RayError:
            reply = probe(self._head, _ASKING_S)
            is_node_alive = True
        if reply is Reply.ACCEPTED:
            self._heard_at = time.monotonic()
        is_node_alive &= probe(self._raylet, _ASKING_S) is not Reply.REFUSED
        if reply is not Reply.ACCEPTED and (
            not is_node_alive or time.monotonic() > self._heard_at + self._limits[reply]
        ):
            return f"Ray's head at {self._head} {'is gone' if reply is Reply.REFUSED else 'does not answer'}"
        if is_node_alive:
            return None
        return "the Ray node of this host is gone"
