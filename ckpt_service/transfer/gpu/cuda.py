"""Pinning host memory, and enqueueing copies and kernels by the CUDA driver.

Through torch or Triton, each takes half a dozen calls, and each of those takes the GIL from the training thread.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt_service.errors import CheckpointError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device of the process
# The driver reads only as many as a kernel has. Triton adds some of its own after ours, which may be null.
_ARGUMENTS = 12


@functools.cache
def _driver(keeps_gil: bool) -> Any:
    try:
        driver = (ctypes.PyDLL if keeps_gil else ctypes.CDLL)("libcuda.so.1")
    except OSError:
        return None
    pointer = ctypes.c_void_p
    driver.cuMemcpyAsync.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, pointer
    driver.cuLaunchKernel.argtypes = pointer, *[ctypes.c_uint] * 7, pointer, pointer, pointer
    return driver if torch.version.cuda else None


def has_driver() -> bool:
    return _driver(False) is not None


class Function(NamedTuple):
    """A kernel that is loaded on one device, and whose arguments are all of 64 bits."""

    handle: int
    threads: int
    shared_bytes: int


class Queue:
    """Enqueues work on a stream, from one thread that has used the stream through torch and so has its context.

    A call takes microseconds, which is less than handing the GIL over would, unless the stream's queue is full. So it
    keeps the GIL for the first `room` calls.
    """

    def __init__(self, stream: torch.cuda.Stream, room: int = 0) -> None:
        self.stream, self._handle, self.room = stream, stream.cuda_stream, room
        self._values = values = (ctypes.c_uint64 * _ARGUMENTS)()
        self._places = (ctypes.c_void_p * _ARGUMENTS)(*(ctypes.addressof(values) + 8 * at for at in range(_ARGUMENTS)))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.room -= 1
        if status := _driver(self.room >= 0).cuMemcpyAsync(target, source, nbytes, self._handle):
            raise CheckpointError(
                f"a copy to or from the GPU failed with CUDA error {status}. Call fence() before freeing state"
            )

    def launch(self, function: Function, programs: int, arguments: Sequence[int]) -> None:
        self.room -= 1
        self._values[:] = [*arguments, *[0] * (_ARGUMENTS - len(arguments))]
        handle, threads, shared_bytes = function
        launch = _driver(self.room >= 0).cuLaunchKernel
        if status := launch(handle, programs, 1, 1, threads, 1, 1, shared_bytes, self._handle, self._places, None):
            raise CheckpointError(f"a kernel could not be launched: CUDA error {status}")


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
