"""A save's stream on its way into the keeper's buffers."""

import time
from collections import deque
from typing import Self

import torch
from torch import Tensor

from ckpt_service.actors.rpc import Remote, Stop
from ckpt_service.format.part import Part
from ckpt_service.protocol.messages import Ticket
from ckpt_service.transfer.pool import Pool

# A call to the keeper holds the GIL for as long as the copies to ten buffers do.
_TELL_EVERY_S = 0.025


class KeeperSink:
    """Implements `Sink`."""

    def __init__(self, keeper: Remote, pool: Pool, ticket: Ticket, device: torch.device | None, stop: Stop) -> None:
        self._stop, self._keeper, self._pool, self._ticket, self._device = stop, keeper, pool, ticket, device
        self._position = ticket.attempt.position
        self.taken: list[int] = []  # the buffer of each object
        self._filled = self._told = 0
        self._told_at = 0.0

    def open(self, part: Part) -> Self:
        self._part, self._lent = part, deque(self._keeper.call("begin", self._ticket, part))
        return self

    @property
    def has_buffer(self) -> bool:
        return bool(self._lent)

    def take(self, number: int) -> Tensor:
        if not self._lent:
            self._tell()
            wanted = self._part.objects - number
            self._lent.extend(self._keeper.call("acquire", self._position, wanted, stop=self._stop))
        self.taken.append(self._lent.popleft())
        return self._pool.buffer(self.taken[number], self._part.size_of(number), self._device)

    def filled(self, count: int) -> None:
        self._filled = count
        if time.monotonic() > self._told_at + _TELL_EVERY_S:
            self._tell()

    def _tell(self) -> None:
        if self._told < self._filled:
            self._keeper.send("filled", self._position, self._told, self.taken[self._told : self._filled])
            self._told, self._told_at = self._filled, time.monotonic()
