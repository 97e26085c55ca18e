"""Noticing that Ray is lost. A head that is only busy is not, since its host's kernel still accepts connections.

Any process asks `head_answers` before a call that would block without a head. A driver leaves Ray when `wait_for_loss`
returns. An actor has nobody to tell, and calls `end_without_head`.
"""

import os
import threading
import time
from collections.abc import Callable

import ray
from ray.exceptions import AuthenticationError, RayError

from ckpt_service.actors.runtime import internals
from ckpt_service.protocol.network import Reply, answers, probe

_ASKING_S = 1.0
_MISSES = 5


def head_answers(timeout_s: float = 2 * _ASKING_S) -> bool:
    """Check before a call to the head. Without it, the call blocks until Ray ends this process."""
    return ray.is_initialized() and answers(_head_address(), timeout_s)


def head_patience_s() -> float:
    """Give the time without a head after which Ray ends a driver."""
    return internals.setting("gcs_rpc_server_reconnect_timeout_s", 60)


def wait_for_loss(silence_s: float, refusal_s: float, pause: Callable[[], bool]) -> str | None:
    """Block until this driver has lost its head or its node, and say which.

    The head is lost once it has been silent for `silence_s`, or has refused connections for `refusal_s`. `pause` is
    called before each check, and ends the wait by returning False.
    """
    watch = _Watch(silence_s, refusal_s)
    while pause():
        if loss := watch.check():
            return loss
    return None


def end_without_head() -> None:
    """End this actor once its head has been gone for Ray's own limit. Behind a partition, Ray itself would not.

    A job has thousands of actors, so each only opens a connection now and then, and asks the head nothing.
    """
    head = _head_address()
    period_s = head_patience_s() / _MISSES

    def watch() -> None:
        misses = 0
        while misses < _MISSES:
            next_at = time.monotonic() + period_s
            if answers(head, period_s):
                misses = 0
            else:
                misses += 1
            time.sleep(max(0, next_at - time.monotonic()))
        os._exit(1)

    threading.Thread(target=watch, name="ckpt-head-watch", daemon=True).start()


class _Watch:
    def __init__(self, silence_s: float, refusal_s: float) -> None:
        self._limits_s = {Reply.SILENT: silence_s, Reply.REFUSED: refusal_s}
        self._head = _head_address()
        self._node = ray.get_runtime_context().get_node_id()
        self._raylet = internals.raylet_address()
        self._heard_at = time.monotonic()

    def check(self) -> str | None:
        """Say what has been lost, if anything. It takes a few seconds at most."""
        try:
            is_node_alive = internals.is_node_alive(self._node, _ASKING_S)
            reply = Reply.ACCEPTED
        except AuthenticationError:
            return f"Ray's head at {self._head} is gone, and another has taken its place"
        except RayError:
            is_node_alive = True
            reply = probe(self._head, _ASKING_S)
        if reply is Reply.ACCEPTED:
            self._heard_at = time.monotonic()
        if probe(self._raylet, _ASKING_S) is Reply.REFUSED:
            is_node_alive = False
        if is_node_alive and not self._is_overdue(reply):
            return None
        if reply is Reply.REFUSED:
            return f"Ray's head at {self._head} is gone"
        if reply is Reply.SILENT:
            return f"Ray's head at {self._head} does not answer"
        return "the Ray node of this host is gone"

    def _is_overdue(self, reply: Reply) -> bool:
        return reply is not Reply.ACCEPTED and time.monotonic() > self._heard_at + self._limits_s[reply]


def _head_address() -> str:
    return ray.get_runtime_context().gcs_address
