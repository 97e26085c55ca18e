"""Borrowing GPU memory that the job leaves over at its peak."""

from contextlib import suppress

import torch
from torch import Tensor

# What is left alone, for our tables and graphs and for a peak that is a little higher.
_MARGIN_BYTES = 64 << 20


class BorrowedMemory:
    """Lends memory of one GPU to one save after another, on the side stream.

    It goes back to torch's cache after each, so the job can have it if its needs grow. Otherwise it comes back at the
    same address. `era` is replaced whenever torch may have given memory back to the driver.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.era = object()
        self._frees: int | None = None
        self._cached_bytes = 0  # what was lent in this era, and so counts in torch's peak

    def take(self, unit_bytes: int, units: int, unseen_bytes: float) -> Tensor | None:
        """Take as many of these units as there is room for, though the peak may yet grow by `unseen_bytes`."""
        headroom_bytes, frees = _measure(self._device)
        if frees is None or frees != self._frees:
            self.era = object()
            self._frees = frees
            self._cached_bytes = 0
        room_bytes = int(max(0, headroom_bytes + self._cached_bytes - unseen_bytes - _MARGIN_BYTES))
        if nbytes := min(units, room_bytes // unit_bytes) * unit_bytes:
            with suppress(torch.OutOfMemoryError):
                memory = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
                self._cached_bytes = max(nbytes, self._cached_bytes)
                return memory
        return None


def _measure(device: torch.device) -> tuple[int, int | None]:
    """Give the bytes that the peak leaves over, and how often torch has freed memory if it says so.

    It goes by what torch has reserved, since the job may need all of that however little of it holds tensors.
    """
    backend = torch.cuda.get_allocator_backend()
    if backend not in ("native", "cudaMallocAsync"):  # an allocator of the program's own keeps no statistics
        return 0, None
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved = statistics["reserved_bytes"]["all"]
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    frees = statistics["num_device_free"] if backend == "native" else None
    return min(free + reserved["current"], allowed) - reserved["peak"], frees
