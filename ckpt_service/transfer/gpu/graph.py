"""A CUDA graph of copies and kernels, which enqueues hundreds of them with one call outside the GIL.

It is built node by node. While a stream is being captured, a `torch.cuda.synchronize()` of the program's would fail.
"""

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch

from ckpt_service.errors import CheckpointError
from ckpt_service.transfer.gpu import cuda

_UNIFIED = 4  # CU_MEMORYTYPE_UNIFIED: the driver tells from an address where it lies


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


class _End(ctypes.Structure):
    """The fields of CUDA_MEMCPY3D for the source, and again for the target."""

    _fields_ = (
        ("position", c_size_t * 4),
        ("memory_type", c_uint),
        ("host", c_void_p),
        ("address", c_uint64),
        ("array", c_void_p),
        ("reserved", c_void_p),
        ("pitch", c_size_t),
        ("height", c_size_t),
    )


class _CopyNode(ctypes.Structure):
    _fields_ = (("source", _End), ("target", _End), ("width", c_size_t), ("height", c_size_t), ("depth", c_size_t))


class Graph:
    """Takes work as a `Queue` does, and enqueues it in that order at each `replay`. Use it while `using` its device.

    It must not be replayed once any memory that it copies has been unpinned, or given back to the driver.
    """

    def __init__(self, device: torch.device) -> None:
        self._context = cuda.context_of(device)
        self._graph = c_void_p()
        self._last_node = c_void_p()
        self._executable = c_void_p()
        cuda.call("cuGraphCreate", byref(self._graph), 0, keeps_gil=True)
        weakref.finalize(self, _destroy, device, self._graph, self._executable).atexit = False

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ends = (_End(memory_type=_UNIFIED, address=address, pitch=nbytes, height=1) for address in (source, target))
        self._add("cuGraphAddMemcpyNode", byref(_CopyNode(*ends, nbytes, 1, 1)), self._context)

    def launch(self, function: cuda.Function, programs: int, arguments: Sequence[int]) -> None:
        packed = cuda.Arguments(arguments)
        sizes = (programs, 1, 1), (function.threads, 1, 1), function.shared_bytes
        self._add("cuGraphAddKernelNode", byref(_KernelNode(function.handle, *sizes, ctypes.addressof(packed.places))))

    def replay(self, stream: torch.cuda.Stream) -> None:
        if not self._last_node:
            return
        if not self._executable:
            cuda.call("cuGraphInstantiateWithFlags", byref(self._executable), self._graph, c_uint64(0))
        cuda.call("cuGraphLaunch", self._executable, c_void_p(stream.cuda_stream))

    def _add(self, function: str, *arguments: Any) -> None:
        node = c_void_p()
        cuda.call(function, byref(node), self._graph, *self._dependencies(), *arguments, keeps_gil=True)
        self._last_node = node

    def _dependencies(self) -> tuple[Any, c_size_t]:
        """Give the nodes that the next one waits for, and their count."""
        if not self._last_node:
            return None, c_size_t(0)
        return byref(self._last_node), c_size_t(1)


def _destroy(device: torch.device, graph: c_void_p, executable: c_void_p) -> None:
    """The driver lets a replay that is under way finish. It fails only if the GPU is lost."""
    with suppress(CheckpointError), cuda.using(device):
        if executable:
            cuda.call("cuGraphExecDestroy", executable)
        cuda.call("cuGraphDestroy", graph)
