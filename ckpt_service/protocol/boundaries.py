"""A rank's side of a ballot: its count of boundaries, its vote, and the orders that it has yet to reach."""

import math
import threading

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.protocol.messages import Order


class Boundaries:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._count = 0
        self._next: float = math.inf  # the first boundary that cannot simply be passed
        self._orders: dict[int, Order] = {}
        self._ended: CheckpointError | None = None
        self._interruption: CheckpointError | None = None
        self.vote: tuple[str, int] | None = None
        self.last_order: Order | None = None

    # On the training thread

    def arrive(self) -> bool:
        """Count a boundary. If this is true, call `order` before passing it."""
        with self._lock:
            self._count += 1
            return self._count >= self._next

    def order(self, timeout_s: float) -> Order | None:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._interruption or not self._is_held(), timeout_s)
            if error := self._interruption:
                self._interruption = None
                self._update()
                raise as_checkpoint_error(error)
            if self._is_held() or min(self._orders, default=self._count) < self._count:
                late = ServiceError(f"the ranks did not agree on a step boundary within {timeout_s:g} s")
                raise as_checkpoint_error(self._ended or late)
            order = self._orders.pop(self._count, None)
            self._update()
            return order

    # On the control thread

    def cast(self, ballot: str) -> None:
        with self._lock:
            self.vote = ballot, max([self._count, *self._orders]) + 1
            self._update()

    def decide(self, order: Order | None) -> None:
        with self._changed:
            self.vote = None
            if order:
                self._orders[order.boundary] = self.last_order = order
            self._update()
            self._changed.notify_all()

    def interrupt(self, error: CheckpointError) -> None:
        """Raise at this rank's next boundary, since the ranks can agree on none."""
        with self._changed:
            self._interruption, self._next = error, 0
            self._changed.notify_all()

    def end(self, error: CheckpointError) -> None:
        with self._changed:
            self._ended = error
            self._changed.notify_all()

    def _is_held(self) -> bool:
        return self.vote is not None and self.vote[1] <= self._count

    def _update(self) -> None:
        self._next = 0 if self._interruption else min([self.vote[1] if self.vote else math.inf, *self._orders])
