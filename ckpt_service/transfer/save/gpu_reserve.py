"""The reserve: GPU memory where the end of a late copy is put first, so that the optimizer need not wait for it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ckpt_service.errors import BudgetError
from ckpt_service.format.part import RankPart
from ckpt_service.transfer.save.geometry import Geometry

_ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    """Round up the bytes of an object, so that the next one in GPU memory is aligned."""
    return nbytes + -nbytes % _ALIGNMENT


class GpuReserve:
    """Holds the memory. It is taken once and kept, so that training never finds it gone in the middle of a step."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self.memory: Tensor | None = None

    def allocate(self, geometry: Geometry) -> None:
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

    def on(self, device: torch.device) -> Tensor:
        """Give the memory, which is empty if there is none on that device."""
        if self.memory is not None and self.memory.device == device:
            return self.memory
        return torch.empty(0, dtype=torch.uint8, device=device)


def places_in(room_bytes: int, part: RankPart, numbers: Sequence[int]) -> dict[int, int]:
    """Give an offset in the reserve to as many of the last of these objects as fit."""
    places: dict[int, int] = {}
    sizes = np.diff(part.objects).tolist()
    used = 0
    for number in reversed(numbers):
        if used + sizes[number] > room_bytes:
            break
        places[number] = used
        used += aligned(sizes[number])
    return places
