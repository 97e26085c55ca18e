"""A metric's values in the order of their steps, each as soon as it can be read with no wait for a GPU."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from ckpt_service.options import as_metrics
from ckpt_service.rank.saving.metrics import GpuScalar


class Readings:
    """Is used on the training thread. The queue is as long as that has run ahead of the GPU, which CUDA bounds."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._on_their_way: deque[tuple[int, GpuScalar | float]] = deque()

    def add(self, step: int, value: Any) -> Sequence[tuple[int, float]]:
        """Take a step's value, and give those that have arrived since the last call."""
        number = self._number(value)
        queue = self._on_their_way
        if not queue and isinstance(number, float):
            return ((step, number),)
        queue.append((step, number))
        arrived = []
        while queue and _has_arrived(queue[0][1]):
            earlier, number = queue.popleft()
            arrived.append((earlier, float(number)))
        return arrived

    def clear(self) -> None:
        self._on_their_way.clear()

    def _number(self, value: Any) -> GpuScalar | float:
        if type(value) is float:
            return value
        if type(value) is DTensor:
            value = value.to_local()
        if isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point():
            if value.is_cuda:
                return GpuScalar(value)
            return value.item()
        return as_metrics({self._name: value})[self._name]


def _has_arrived(number: GpuScalar | float) -> bool:
    return isinstance(number, float) or number.has_arrived
