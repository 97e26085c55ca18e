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
        self._cached_bytes = 0  # what was lent in this era, and so is still reserved
        self._peak_bytes = 0  # torch's, when it was last read
        self._needed_bytes = 0  # the highest that the job's own has been, though it may have reset torch's since

    def take(self, unit_bytes: int, units: int, unseen_bytes: float) -> Tensor | None:
        """Take as many of these units as there is room for, though the peak may yet grow by `unseen_bytes`."""
        room_bytes = self._headroom_bytes() - unseen_bytes - _MARGIN_BYTES
        nbytes = min(units, int(max(0, room_bytes)) // unit_bytes) * unit_bytes
        memory = None
        if nbytes:
            with suppress(torch.OutOfMemoryError):
                memory = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        self._update_era()  # the program may have emptied the cache meanwhile
        if memory is not None:
            self._cached_bytes = max(nbytes, self._cached_bytes)
        return memory

    def _headroom_bytes(self) -> int:
        """It goes by what torch has reserved, since the job may need all of that however little of it holds tensors."""
        if torch.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync"):
            return 0  # an allocator of the program's own keeps no statistics
        # Training reserves and frees memory meanwhile, and none of that may count as both reserved and free.
        before = _reserved(self._device)
        free, total = torch.cuda.mem_get_info(self._device)
        after = _reserved(self._device)
        self._update_era()
        if after["peak"] != self._peak_bytes:  # it was reached while torch had what we were lent
            self._peak_bytes = after["peak"]
            self._needed_bytes = max(self._needed_bytes, self._peak_bytes - self._cached_bytes)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
        return min(free + min(before["current"], after["current"]), allowed) - self._needed_bytes

    def _update_era(self) -> None:
        frees = None  # only torch's native allocator counts them
        if torch.cuda.get_allocator_backend() == "native":
            frees = torch.cuda.memory_stats_as_nested_dict(self._device)["num_device_free"]
        if frees is None or frees != self._frees:
            self.era = object()
            self._frees = frees
            self._cached_bytes = 0


def _reserved(device: torch.device) -> dict[str, int]:
    return torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]
