"""Spare GPU memory, where the end of a late copy is put first, so that the optimizer need not wait for the bus."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckpt_service.errors import BudgetError
from ckpt_service.format.regions import Marks
from ckpt_service.transfer.save.geometry import Geometry
from ckpt_service.transfer.save.packing import ALIGNMENT
from ckpt_service.transfer.save.route import Route


class Spare:
    """Holds the memory. It is taken once and kept, so that training never finds it gone in the middle of a step."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self.memory: Tensor | None = None

    def reserve(self, geometry: Geometry) -> None:
        """Take enough for the pieces on the first GPU, on the training thread and when no copy is running."""
        device = next((device for device in geometry.devices if device.type == "cuda"), None)
        if device is None or not self._budget_bytes:
            return
        held = int(geometry.sizes[geometry.lies_on(device)].sum())
        nbytes = min(self._budget_bytes, held + held // 256 + (1 << 20))  # with room for the alignment
        if self.memory is None or len(self.memory) < nbytes or self.memory.device != device:
            self.release()
            try:
                with torch.inference_mode(False):
                    self.memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
            except torch.OutOfMemoryError:
                raise BudgetError(f"the GPU has no {nbytes} bytes to spare: lower Staging(gpu_bytes=...)") from None

    def release(self) -> None:
        self.memory = None

    def places_for(self, route: Route, numbers: Sequence[int], is_late: Marks) -> dict[int, int]:
        """Give an offset in the memory to as many of the last of these objects as fit."""
        places, used = dict[int, int](), 0
        if self.memory is not None:
            elsewhere = route.objects_with(is_late & ~route.geometry.lies_on(self.memory.device))
            for number in (number for number in reversed(numbers) if number not in elsewhere):
                if used + (nbytes := route.part.size_of(number)) > self.memory.numel():
                    break
                places[number], used = used, used + nbytes + -nbytes % ALIGNMENT
        return places
