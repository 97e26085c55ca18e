"""Pinning host memory, and copies between two addresses by the CUDA driver.

Through torch, a slice takes half a dozen views and calls, and each of those takes the GIL from the training thread.
"""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from ckpt_service.errors import CheckpointError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device of the process


@functools.cache
def _driver_copy(keeps_gil: bool) -> Any:
    try:
        function = (ctypes.PyDLL if keeps_gil else ctypes.CDLL)("libcuda.so.1").cuMemcpyAsync
    except OSError:
        return None
    function.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_void_p
    return function if torch.version.cuda else None


def has_driver() -> bool:
    return _driver_copy(False) is not None


def copy(target: int, source: int, nbytes: int, stream: int, may_block: bool) -> None:
    """Enqueue a copy, on a thread that has used the stream through torch and so has the device's context.

    It takes microseconds unless the stream's queue is full, and that is less than handing the GIL over would.
    """
    if status := _driver_copy(not may_block)(target, source, nbytes, stream):
        raise CheckpointError(
            f"a copy to or from the GPU failed with CUDA error {status}. Call fence() before freeing state"
        )


def pin(memory: Tensor, device: torch.device) -> None:
    """Pin memory. That holds up every kernel launch, and takes eight times as long on untouched pages."""
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)
    if int(status):
        raise CheckpointError(
            f"cannot pin {memory.nbytes} more bytes of host memory: {status}. Raise the limit on locked memory, "
            "or set Staging(host_bytes=...) lower"
        )


def unpin(memory: Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
