"""Digests by which ranks find out whether their copies of a tensor are equal, without sending it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from ckpt_service.state.pieces import bits_of, bytes_of
from ckpt_service.transfer.save.packing import SLICE_BYTES, elements

_ROW_BYTES = 4096


def fingerprints(tensors: Sequence[Tensor]) -> list[int]:
    """Hash the sums along the rows and the columns of each one's bits, so that little leaves the device.

    It finds what replicas drift by, and is not meant to resist values chosen to collide.
    """
    sums = [[part.to("cpu", non_blocking=True) for part in _sums(tensor)] for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return [xxh3_64_intdigest(b"".join(part.numpy().tobytes() for part in parts)) for parts in sums]


def _sums(tensor: Tensor) -> Iterator[Tensor]:
    bits, step = bits_of(tensor), SLICE_BYTES // tensor.itemsize
    for start in range(0, tensor.numel(), step):
        views = [view.reshape(-1) for _, view in elements(bits, start, min(step, tensor.numel() - start))]
        data = bytes_of(views[0].contiguous() if len(views) == 1 else torch.cat(views))
        whole = len(data) // _ROW_BYTES * _ROW_BYTES
        parts = [data[whole:]]
        if whole:
            aligned = data[:whole] if data.storage_offset() % 4 == 0 else data[:whole].clone()
            words = aligned.view(torch.int32).view(-1, _ROW_BYTES // 4)
            parts += [bytes_of(words.sum(dim, dtype=torch.int64)) for dim in (0, 1)]
        yield torch.cat(parts)
