"""Spare GPU memory, where the end of a late copy is put first, so that the optimizer need not wait for the bus."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckpt_service.errors import BudgetError
from ckpt_service.state.pieces import bits_of

_ALIGNMENT = 256


class Spare:
    """Holds the memory. It is taken once and kept, so that training never finds it gone in the middle of a step."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._memory: Tensor | None = None
        self._views: tuple[list[tuple[torch.Size, torch.dtype]], list[Tensor]] = ([], [])

    def reserve(self, tensors: Sequence[Tensor]) -> None:
        """Take enough for `tensors`, on the training thread and when no copy is running."""
        tensors = [tensor for tensor in tensors if tensor.is_cuda] if self._budget_bytes else []
        nbytes = min(self._budget_bytes, sum(map(_room_for, tensors)))
        if nbytes and (self._memory is None or len(self._memory) < nbytes or self._memory.device != tensors[0].device):
            self.release()
            try:
                with torch.inference_mode(False):
                    self._memory = torch.empty(nbytes, dtype=torch.uint8, device=tensors[0].device)
            except torch.OutOfMemoryError:
                raise BudgetError(f"the GPU has no {nbytes} bytes to spare: lower Staging(gpu_bytes=...)") from None

    def release(self) -> None:
        self._memory, self._views = None, ([], [])

    def take_last(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Enqueue copies of as many of the last `tensors` as fit, and return those copies."""
        memory, count = self._memory, 0
        if memory is None:
            return []
        left, device = len(memory), memory.device
        for tensor in reversed(tensors):
            left -= _room_for(tensor)
            if left < 0 or tensor.device != device:
                break
            count += 1
        if not count:
            return []
        # From the last one back, so that the same tensor has the same place however many are taken.
        sources, (forms, views) = list(reversed(tensors[-count:])), self._views
        wanted = [(tensor.shape, tensor.dtype) for tensor in sources]
        if forms[:count] != wanted:
            views, start = [], 0
            for tensor in sources:
                views.append(memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape))
                start += _room_for(tensor)
            self._views = wanted, views
        views = views[:count]
        # One fused kernel for each dtype that has one. It copies within a dtype, so every bit stays.
        for dtype in {dtype for _, dtype in wanted}:
            pairs = [
                pair for pair, form in zip(zip(views, sources, strict=True), wanted, strict=True) if form[1] == dtype
            ]
            if dtype not in (torch.float32, torch.bfloat16):
                pairs = [(bits_of(view), bits_of(source)) for view, source in pairs]
            torch._foreach_copy_([view for view, _ in pairs], [source for _, source in pairs])
        return views[::-1]


def _room_for(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT
