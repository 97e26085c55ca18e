"""This process's own connection to Ray: making it, and sharing it."""

import logging
import signal
import threading
from collections.abc import Collection
from contextlib import ExitStack

import ray

from ckpt_service.actors.runtime import internals
from ckpt_service.actors.runtime.relay_link import NodeSpec, Relay, start_private_cluster
from ckpt_service.errors import CheckpointError
from ckpt_service.protocol import Cluster
from ckpt_service.protocol.network import LOOPBACK, answers, split_address

_lock = threading.Lock()
_users = 0  # of a connection that we made
_private: Relay | None = None  # holds the node, if we started one


class RayConnection:
    """Connects to `address`, or with None starts a private node. A connection of the user's is left alone.

    The node's processes outlast `signals`.
    """

    def __init__(self, address: str | None, signals: Collection[int] = ()) -> None:
        global _users
        with _lock:
            if ray.is_initialized():
                self.is_ours = _users > 0
            else:
                _users = 0
                _open(address, signals)
                self.is_ours = True
            if self.is_ours:
                _users += 1
            self.cluster = Cluster(ray.get_runtime_context().gcs_address)
            if self.is_ours and _private:
                self.cluster = _private.cluster

    def release(self) -> None:
        """The last user disconnects, and ends a private node."""
        global _users
        with _lock:
            if not self.is_ours:
                return
            self.is_ours = False
            _users -= 1
            if _users == 0:
                _disconnect()


def connect(cluster: Cluster) -> None:
    """Make this process a driver of `cluster`. Its handler of SIGTERM stays as it is."""
    address = cluster.address
    if "://" not in address and ":" in address and not answers(address):
        raise CheckpointError(f"no Ray cluster answers at {address}. Start it, or unset RAY_ADDRESS")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        is_local = cluster.is_private and split_address(address)[0] == LOOPBACK
        with ExitStack() as stack:
            stack.enter_context(internals.keeping_to_loopback(is_local))
            if cluster.token:
                stack.enter_context(internals.showing_token())
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise CheckpointError(f"cannot join Ray at {address}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _open(address: str | None, signals: Collection[int]) -> None:
    global _private
    _private = None
    if address is None:
        head = NodeSpec(is_head=True, ip=LOOPBACK, has_workers=True)
        _private = start_private_cluster(head, internals.own_token(), signals)
        cluster = _private.cluster
    else:
        cluster = Cluster(address)
    try:
        connect(cluster)
    except BaseException:
        _disconnect()
        raise


def _disconnect() -> None:
    try:
        ray.shutdown()
    finally:
        if _private:
            _private.close()
            internals.reread_settings()
