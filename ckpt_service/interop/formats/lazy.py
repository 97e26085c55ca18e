"""What every reader gives: a tree of plain data whose tensors have not been read yet."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ckpt_service.format import Region, Shape, StoredPiece
from ckpt_service.format.layout import as_shape
from ckpt_service.state.pieces import bits_of, bytes_of


class Chunk(NamedTuple):
    region: Region
    find: Callable[[], StoredPiece]  # may have to read a header


@dataclass(frozen=True, eq=False)
class LazyTensor:
    dtype: torch.dtype
    shape: Shape
    chunks: list[Chunk]
    identity: object = None  # equal for the names of one tied tensor, where the format shows ties

    def __post_init__(self) -> None:
        """Check the shape. Raises ValueError, for `parsing`."""
        as_shape(self.shape)
        if not isinstance(self.dtype, torch.dtype):
            raise ValueError("a tensor has no dtype")

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """Wrap a tensor that is in memory already."""
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        shape = tuple(tensor.shape)
        region = Region.whole(shape)
        stream = MemoryStream(bytes_of(bits_of(tensor).contiguous()).numpy().data)
        identity = None
        if tensor.numel():
            identity = (tensor.data_ptr(), shape, tensor.stride(), tensor.dtype)
        return cls(tensor.dtype, shape, [Chunk(region, lambda: StoredPiece(region, stream, 0))], identity)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def number(self) -> Any:
        """Read a tensor of one element."""
        piece = self.chunks[0].find()
        data = bytearray(self.dtype.itemsize)
        piece.stream.read_into(piece.offset, memoryview(data))
        return torch.frombuffer(data, dtype=self.dtype).item()


@dataclass(frozen=True, eq=False)
class RankShard:
    """What one rank's file holds of a DTensor of `shape`, and that rank's place on the mesh."""

    shape: Shape
    local: LazyTensor
    coordinate: Shape
    placements: tuple[Any, ...]

    @classmethod
    def of(cls, shape: Any, local: LazyTensor, coordinate: Any, placements: Any) -> "Self | LazyTensor":
        """Give the local tensor itself if that is the whole. Call it while `parsing`."""
        if as_shape(shape) == local.shape and not any(placement.is_partial() for placement in placements):
            return local
        return cls(as_shape(shape), local, as_shape(coordinate), tuple(placements))


@dataclass(frozen=True, eq=False)
class MemoryStream:
    data: memoryview
    block_bytes = 4096
    identity = None

    @property
    def size(self) -> int:
        return len(self.data)

    def read_into(self, offset: int, into: memoryview) -> None:
        into[:] = self.data[offset : offset + len(into)]


@dataclass(eq=False)
class Unbuilt:
    """An object of a class that we do not know, as the pickle describes it. None of its code has run."""

    name: str
    args: tuple[Any, ...] = field(default=(), repr=False)
    state: Any = field(default=None, repr=False)


@dataclass
class Contents:
    tree: Any
    format: str
    keeps_order: bool = False  # whether a state dict's names are in the order of the model's
    has_string_keys: bool = False  # the format has turned every key of a dict into a string


def leaves(tree: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield all that is no list, tuple or dict. A container that is there twice is entered once."""
    if seen is None:
        seen = set()
    if not isinstance(tree, dict | list | tuple):
        yield tree
    elif id(tree) not in seen:
        seen.add(id(tree))
        items = tree.values() if isinstance(tree, dict) else tree
        for item in items:
            yield from leaves(item, seen)
