"""Undoing what `save_pretrained` does to the shapes of some models, such as splitting fused experts.

Transformers' own converters run, on stand-ins that only note which stored elements go where. So each rank still reads
just its own ranges. A converter that does more than move boxes of elements about is given whole tensors.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Region, Shape, StoredPiece
from ckpt_service.format.regions import dense_strides, dot, intersect
from ckpt_service.interop.formats.lazy import Chunk, LazyTensor
from ckpt_service.interop.matching.computed import Computer
from ckpt_service.interop.matching.foreign import read_whole

_UNFIT = (TypeError, AttributeError, ValueError, RuntimeError)


class Input(NamedTuple):
    name: str
    pattern: str  # the converter's, which the name matched
    tensor: LazyTensor


@dataclass
class Conversion:
    """One use of a converter, which gives `model` the tensor `name` and perhaps others."""

    name: str
    converter: Any
    model: Any
    path: str
    inputs: list[Input] = field(default_factory=list)

    def results(self, computer: Computer) -> dict[str, LazyTensor]:
        with suppress(*_UNFIT):
            return {name: item.lazy for name, item in self._run(_Traced).items()}
        try:
            forms = self._run(lambda lazy: torch.empty(lazy.shape, dtype=lazy.dtype, device="meta"))
        except _UNFIT as error:
            operations = abbreviate(type(operation).__name__ for operation in self.converter.operations)
            raise MismatchError(
                f"{self.name} in {self.path} needs a conversion ({operations}) that cannot be done while reading: "
                f"{error}. Load this folder with from_pretrained"
            ) from None
        compute = functools.partial(self._run, lambda lazy: read_whole(lazy, self.path))
        return {name: computer.lazy(compute, name, like) for name, like in forms.items()}

    def _run(self, stand_in: Callable[[LazyTensor], Any]) -> dict[str, Any]:
        converter = copy.deepcopy(self.converter)
        for one in self.inputs:
            converter.add_tensor(self.name, one.name, one.pattern, stand_in(one.tensor))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: _unlisted(item) for name, item in results.items()}


class _Traced:
    """Stands for a tensor in the functions that only move boxes of elements about."""

    def __init__(self, lazy: LazyTensor) -> None:
        self.lazy = lazy
        self.shape = torch.Size(lazy.shape)
        self.ndim = len(lazy.shape)

    def contiguous(self) -> "_Traced":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traced: dict[Any, Callable[..., Any]] = {
            torch.cat: _cat,
            torch.stack: _stack,
            torch.split: _split,
            torch.chunk: _chunk,
            torch.transpose: _transpose,
        }
        if function not in traced:
            return NotImplemented
        return traced[function](*args, **kwargs or {})


def _moved(tensor: _Traced, box: Region, arrange: Callable[[Shape, int], Shape], shift: Shape) -> list[Chunk]:
    """Take the elements in a box. `arrange` reorders a value for each dimension, and is told the one for a new one."""

    def move(chunk: Chunk, inner: Region) -> Chunk:
        within = tuple(start - origin for start, origin in zip(inner.starts, box.starts, strict=True))
        starts = tuple(start + by for start, by in zip(arrange(within, 0), shift, strict=True))
        region = Region(starts, arrange(inner.sizes, 1))

        def find() -> StoredPiece:
            piece = chunk.find()
            strides = piece.strides or dense_strides(chunk.region.sizes)
            skipped = (dot(inner.starts, strides) - dot(chunk.region.starts, strides)) * tensor.lazy.dtype.itemsize
            return StoredPiece(region, piece.stream, piece.offset + skipped, arrange(strides, 0))

        return Chunk(region, find)

    if any(chunk.region.flat for chunk in tensor.lazy.chunks):
        raise ValueError("it is stored in flat slices")
    return [move(chunk, inner) for chunk in tensor.lazy.chunks if (inner := intersect(chunk.region, box)) is not None]


def _arranged(tensor: _Traced, box: Region, arrange: Callable[[Shape, int], Shape]) -> _Traced:
    shape = arrange(box.sizes, 1)
    return _Traced(
        replace(tensor.lazy, shape=shape, chunks=_moved(tensor, box, arrange, (0,) * len(shape)), identity=None)
    )


def _unlisted(item: Any) -> Any:
    if isinstance(item, list):
        return item[0]
    return item


def _with(values: Sequence[int], dim: int, value: int) -> Shape:
    changed = list(values)
    if changed:
        changed[dim % len(changed)] = value
    return tuple(changed)


def _cat(tensors: Sequence[_Traced], dim: int = 0) -> _Traced:
    first = tensors[0].lazy
    edges = [0, *accumulate(tensor.shape[dim] for tensor in tensors)]
    if len({(tensor.lazy.dtype, _with(tensor.shape, dim, 0)) for tensor in tensors}) > 1:
        raise ValueError("its parts differ in shape or dtype")
    shifts = (_with([0] * len(first.shape), dim, edge) for edge in edges)
    chunks = []
    for tensor, shift in zip(tensors, shifts, strict=False):
        chunks += _moved(tensor, Region.whole(tensor.lazy.shape), lambda values, _: values, shift)
    return _Traced(LazyTensor(first.dtype, _with(first.shape, dim, edges[-1]), chunks))


def _stack(tensors: Sequence[_Traced], dim: int = 0) -> _Traced:
    at = dim % (tensors[0].ndim + 1)
    wider = [
        _arranged(one, Region.whole(one.lazy.shape), lambda values, new: (*values[:at], new, *values[at:]))
        for one in tensors
    ]
    return _cat(wider, at)


def _split(tensor: _Traced, sizes: int | Sequence[int], dim: int = 0) -> list[_Traced]:
    sizes = [part.shape[dim] for part in torch.empty(tensor.shape, device="meta").split(sizes, dim)]
    boxes = (
        Region(_with([0] * tensor.ndim, dim, end - size), _with(tensor.shape, dim, size))
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    )
    return [_arranged(tensor, box, lambda values, _: values) for box in boxes]


def _chunk(tensor: _Traced, chunks: int, dim: int = 0) -> list[_Traced]:
    return _split(tensor, -(-tensor.shape[dim] // chunks), dim)


def _transpose(tensor: _Traced, dim0: int, dim1: int) -> _Traced:
    def swapped(values: Shape, _: int) -> Shape:
        return _with(_with(values, dim0, values[dim1]), dim1, values[dim0])

    return _arranged(tensor, Region.whole(tensor.lazy.shape), swapped)
