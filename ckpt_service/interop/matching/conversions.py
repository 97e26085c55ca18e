"""Undoing what `save_pretrained` does to the names and shapes of some models, such as splitting fused experts.

Transformers' own converters run, on stand-ins that only note which stored elements go where. So each rank still reads
just its own ranges.
"""

import copy
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Region, Shape, StoredPiece
from ckpt_service.format.regions import dense_strides, dot, intersect
from ckpt_service.interop.formats.lazy import Chunk, LazyTensor


def converted(saved: Mapping[str, Any], module: Any, live: Collection[str], path: str) -> dict[str, Any] | None:
    """Give a saved state dict in the form that `module` has, if that is a model of Transformers with another form."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or all(name in live for name in saved):
        return None
    model = next((inner for inner in module.modules() if isinstance(inner, base)), None)
    if model is None or not any(name in live for name, _ in model.named_parameters()):
        return None
    loading = import_module("transformers.core_model_loading")
    transforms = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    found, groups = dict[str, Any](), dict[str, Any]()
    for old in sorted(saved, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(old, renamings, converters)
        if new not in live or (pattern is None and old in live) or not isinstance(saved[old], LazyTensor):
            found[old] = saved[old]
        elif pattern is None:
            found[new] = saved[old]
        else:
            if new not in groups:
                groups[new] = copy.deepcopy(next(one for one in converters if pattern in one.source_patterns))
            groups[new].add_tensor(new, old, pattern, _Traced(saved[old]))
    for name, converter in groups.items():
        try:
            results = converter.convert(name, model=model, config=model.config)
            found |= {new: (item[0] if isinstance(item, list) else item).lazy for new, item in results.items()}
        except (TypeError, AttributeError, ValueError, RuntimeError) as error:
            operations = abbreviate(type(operation).__name__ for operation in converter.operations)
            raise MismatchError(
                f"{name} in {path} needs a conversion ({operations}) that cannot be done while reading: {error}. "
                "Load this folder with from_pretrained"
            ) from None
    return found if groups or found.keys() != saved.keys() else None


class _Traced:
    """Stands for a tensor in the functions that only move boxes of elements about."""

    def __init__(self, lazy: LazyTensor) -> None:
        self.lazy, self.shape, self.ndim = lazy, torch.Size(lazy.shape), len(lazy.shape)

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
        return traced[function](*args, **kwargs or {}) if function in traced else NotImplemented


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


def _with(values: Sequence[int], dim: int, value: int) -> Shape:
    return tuple(value if at == dim % len(values) else other for at, other in enumerate(values))


def _cat(tensors: Sequence[_Traced], dim: int = 0) -> _Traced:
    first, edges = tensors[0].lazy, [0, *accumulate(tensor.shape[dim] for tensor in tensors)]
    if len({(tensor.lazy.dtype, _with(tensor.shape, dim, 0)) for tensor in tensors}) > 1:
        raise ValueError("its parts differ in shape or dtype")
    shifts, chunks = (_with([0] * len(first.shape), dim, edge) for edge in edges), []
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
