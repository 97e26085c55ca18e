"""Finding a Ray cluster, or embedding one, for as long as something in this process needs it."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

import ray

from ckpt_service.actors.runtime import internals
from ckpt_service.errors import CheckpointError

# Logical CPUs cost nothing, and let a small machine try several workers.
_MIN_CPUS = 8
# Only small messages pass through it. The default is 30% of the host's memory.
_OBJECT_STORE_BYTES = 256 << 20

# Ray kills a process that is still connected when its cluster stops, such as one that watches the job.
_LEAVING_S = 5.0

_lock = threading.Lock()
_leases = 0  # on a connection that we made
_is_embedded = False


def running_address() -> str | None:
    """The cluster that this process is on, or would join. None if it would have to embed one."""
    if ray.is_initialized():
        return ray.get_runtime_context().gcs_address
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    address = internals.started_cluster_address()
    # Ray would wait for minutes for a cluster that died without clearing its address.
    return address if address and answers(address) else None


class Lease:
    """Connects to `address`, or with None embeds a cluster. A connection of the user's is left alone."""

    def __init__(self, address: str | None) -> None:
        global _leases, _is_embedded
        with _lock:
            if not ray.is_initialized():
                _connect(address)
                _leases, _is_embedded = 0, address is None
                self._held = True
            else:
                self._held = _leases > 0
            _leases += self._held
        self.address: str = ray.get_runtime_context().gcs_address

    def release(self, before_stopping: Callable[[], None] | None = None) -> None:
        """The last lease disconnects. `before_stopping` runs first if that stops an embedded cluster."""
        global _leases
        with _lock:
            _leases -= self._held
            is_last, self._held = self._held and _leases == 0, False
            if is_last:
                try:
                    if _is_embedded and before_stopping:
                        before_stopping()
                    deadline = time.monotonic() + _LEAVING_S
                    while _is_embedded and internals.count_drivers() > 1 and time.monotonic() < deadline:
                        time.sleep(0.05)
                finally:
                    ray.shutdown()


def _connect(address: str | None) -> None:
    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    if address and "://" not in address and ":" in address and not answers(address):
        raise CheckpointError(f"no Ray cluster answers at {address}. Start it, or unset RAY_ADDRESS")
    try:
        if address is None:
            os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
            ray.init(
                "local",
                num_cpus=max(os.cpu_count() or 1, _MIN_CPUS),
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                _system_config=internals.NO_IDLE_WORKERS,
            )
        else:
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise CheckpointError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from error
    # Ray replaces the handler, which a job that saves on SIGTERM depends on.
    if on_main_thread and callable(handler):
        signal.signal(signal.SIGTERM, handler)


def answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True
