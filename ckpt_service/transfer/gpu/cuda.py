"""The CUDA driver: using a GPU from our own threads, pinning host memory, and enqueueing copies and kernels.

Through torch or Triton, each copy or kernel takes half a dozen calls, and each of those takes the GIL from the training
thread.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt_service.errors import CheckpointError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device of the process
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
# Beyond any device's highest priority, which it then gets. Our short kernels cost training a little less with it.
_URGENT = -100
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_MEMORY_ERRORS = (2, 304)  # cudaErrorMemoryAllocation and cudaErrorOperatingSystem
# The driver reads only as many as a kernel has. Triton adds some of its own after ours, which may be null.
_ARGUMENTS = 12

_side_streams: dict[torch.device, torch.cuda.Stream] = {}


@functools.cache
def _driver(keeps_gil: bool) -> Any:
    load = ctypes.PyDLL if keeps_gil else ctypes.CDLL
    try:
        driver = load("libcuda.so.1")
    except OSError:
        return None
    if not torch.version.cuda:
        return None
    return driver


def has_driver() -> bool:
    return _driver(False) is not None


def call(function: str, *arguments: Any, keeps_gil: bool = False) -> None:
    """Call the driver. A call that takes microseconds `keeps_gil`, since handing that over would take longer."""
    if status := getattr(_driver(keeps_gil), function)(*arguments):
        raise CheckpointError(f"{function} failed with CUDA error {status}")


@functools.cache
def context_of(device: torch.device) -> c_void_p:
    """Give the context that torch uses on a device."""
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), device.index)
    return context


@contextmanager
def using(device: torch.device | None) -> Iterator[None]:
    """Use a GPU beside the training thread. A thread that saves or pins does so before it touches CUDA.

    A new thread would otherwise make a context on GPU 0. And while the program captures a CUDA graph, much of what
    another thread does would fail and invalidate the capture, unless that thread's capture mode is the relaxed one.
    """
    with torch.cuda.device(device or -1):
        if device is None or not has_driver():
            yield
            return
        # These fail only once the GPU is lost. What follows then says so, unless it is cleaning up.
        driver = _driver(True)
        mode = ctypes.c_int(_RELAXED)
        driver.cuCtxSetCurrent(context_of(device))
        driver.cuThreadExchangeStreamCaptureMode(byref(mode))
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(byref(mode))


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Give the stream on which saves copy. Torch lends its 32 in turn, so the program may train or capture on those."""
    if device not in _side_streams:
        _side_streams.setdefault(device, _new_stream(device))
    return _side_streams[device]


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    if not has_driver():
        return torch.cuda.Stream(device)
    handle = c_void_p()
    with using(device):
        call("cuStreamCreateWithPriority", byref(handle), _NON_BLOCKING, _URGENT)
    return torch.cuda.ExternalStream(handle.value, device)


class Function(NamedTuple):
    """A kernel that is loaded on one device, and whose arguments are all of 64 bits."""

    handle: int
    threads: int
    shared_bytes: int


class Arguments:
    """Those of a kernel, as the driver takes them. It has copied them when its call returns."""

    def __init__(self, values: Sequence[int]) -> None:
        self._values = (c_uint64 * _ARGUMENTS)(*values)
        first = ctypes.addressof(self._values)
        self.places = (c_void_p * _ARGUMENTS)(*range(first, first + 8 * _ARGUMENTS, 8))


class Queue:
    """Enqueues work on a stream, from a thread that has the stream's context."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self._handle = c_void_p(stream.cuda_stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(nbytes), self._handle)

    def launch(self, function: Function, programs: int, arguments: Sequence[int]) -> None:
        packed = Arguments(arguments)
        sizes = programs, 1, 1, function.threads, 1, 1, function.shared_bytes
        call("cuLaunchKernel", c_void_p(function.handle), *sizes, self._handle, packed.places, None)


def pin(memory: Tensor, device: torch.device) -> None:
    """Pin memory. That holds up every kernel launch, and takes eight times as long on untouched pages."""
    with using(device):
        status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)
    if int(status):
        failure = f"cannot pin {memory.nbytes} more bytes of host memory: {torch.cuda.CudaError(int(status))}"
        if int(status) in _MEMORY_ERRORS:
            failure += ". Raise the limit on locked memory, or set Staging(host_bytes=...) lower"
        raise CheckpointError(failure)


def unpin(memory: Tensor, device: torch.device) -> None:
    with using(device):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
