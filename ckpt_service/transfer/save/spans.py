"""Ranges of a tensor's bytes in row-major order, whatever its strides."""

import ctypes
from collections.abc import Iterator

from torch import Tensor

from ckpt_service.errors import CheckpointError
from ckpt_service.format.regions import Region, slabs
from ckpt_service.state.pieces import bits_of, bytes_of

# The most that goes through a temporary on the device at once.
SLICE_BYTES = 16 << 20
_ANY_BYTES = ctypes.c_char * (1 << 48)  # one type for all sizes, since making a type is slow


def host_view(tensor: Tensor, start: int, count: int) -> memoryview:
    """View bytes of a contiguous CPU tensor, for as long as that lives. Torch would give the GIL up three times."""
    if (tensor.storage_offset() + tensor.numel()) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise CheckpointError("the storage of a tensor has been freed")
    return memoryview(_ANY_BYTES.from_address(tensor.data_ptr())).cast("B")[start : start + count]


def copy_span(into: Tensor, tensor: Tensor, start: int, non_blocking: bool = False) -> None:
    """Fill `into` with the bytes of `tensor` from `start` on. With strides, the range must hold whole elements."""
    if tensor.is_contiguous():
        into.copy_(bytes_of(tensor)[start : start + len(into)], non_blocking=non_blocking)
        return
    bits = bits_of(tensor)
    size = tensor.itemsize
    for low in range(0, len(into), SLICE_BYTES):
        part = into[low : low + SLICE_BYTES]
        for at, view in _elements(bits, (start + low) // size, len(part) // size):
            target = part[at * size : at * size + view.nbytes]
            if target.storage_offset() % size:
                target.copy_(bytes_of(view.contiguous()), non_blocking=non_blocking)
            else:
                target.view(bits.dtype).view(view.shape).copy_(view, non_blocking=non_blocking)


def _elements(tensor: Tensor, start: int, count: int) -> Iterator[tuple[int, Tensor]]:
    """Views that make up a range of elements, each with its place in the range."""
    for box, offset, _ in slabs(Region.span(start, count), tuple(tensor.shape)):
        yield offset, tensor[tuple(slice(at, at + size) for at, size in zip(box.starts, box.sizes, strict=True))]
