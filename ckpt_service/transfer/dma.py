"""A copy between two addresses, by the CUDA driver.

Through torch, each slice takes half a dozen views and calls, and each of those takes the GIL from the training thread.
"""

import ctypes
import functools
from typing import Any

import torch

from ckpt_service.errors import CheckpointError


@functools.cache
def _driver_copy(keeps_gil: bool) -> Any:
    try:
        function = (ctypes.PyDLL if keeps_gil else ctypes.CDLL)("libcuda.so.1").cuMemcpyAsync
    except OSError:
        return None
    function.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_void_p
    return function if torch.version.cuda else None


def is_available() -> bool:
    return _driver_copy(False) is not None


def copy(target: int, source: int, nbytes: int, stream: int, may_block: bool) -> None:
    """Call on a thread that has used the stream through torch, which gives it the device's context.

    It takes microseconds unless the stream's queue is full, and that is less than handing the GIL over would.
    """
    if status := _driver_copy(not may_block)(target, source, nbytes, stream):
        raise CheckpointError(
            f"a copy to or from the GPU failed with CUDA error {status}. Call fence() before freeing state"
        )
