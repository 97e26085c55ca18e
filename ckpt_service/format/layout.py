"""The layout: which tensors and values a checkpoint has, and which rank stored which region.

Each tensor points to a table with one row a piece. Tensors that are spread alike share a table, and
tables are delta-coded and compressed, so thousands of ranks cost little and a reader searches them
as arrays.
"""

import math
import zlib
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

import numpy as np

from ckpt_service.format.envelope import natural, pack, unpack
from ckpt_service.format.regions import Ints, Region, Shape, best_of_groups, group_rows, tile_exactly

# The state key, then the place inside that value.
Name = tuple[str, ...]

MAX_DIMS = 32
MAX_ELEMENTS = 1 << 48
MAX_RANKS = 1 << 18
MAX_PIECES = MAX_RANKS  # of one tensor
# State keys are never empty, so this name is ours.
RANDOM_STATES: Name = ("", "random")


def format_name(name: Name) -> str:
    """Write a name for people."""
    return "".join(part if part.startswith("[") else f".{part}" for part in name if part).removeprefix(".")


class Entry(StrEnum):
    """What a state key holds."""

    MODULE = "module"
    OPTIMIZER = "optimizer"
    STATEFUL = "stateful"
    DATA = "data"
    PER_RANK = "per-rank"


class Role(StrEnum):
    """What a tensor is to its owner, which decides who writes it and how it can be resharded."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    TRANSIENT = "transient"  # a non-persistent buffer: compared at a restore, and written back only on request
    DATA = "data"
    ELEMENTWISE = "elementwise"  # optimizer state with one element for each of its parameter's
    SCALAR = "scalar"  # optimizer state with one number for the parameter
    DERIVED = "derived"  # optimizer state of another shape, about the whole parameter
    BOUND = "bound"  # optimizer state that has a meaning only for one rank's shard


OPTIMIZER_ROLES = Role.ELEMENTWISE, Role.SCALAR, Role.DERIVED, Role.BOUND


class TensorInfo(NamedTuple):
    dtype: str
    itemsize: int
    shape: Shape
    role: Role
    device: str  # the type of device that it lived on
    order: Shape | None = None  # of its dimensions in memory, from the outermost. Empty for row-major, None if unknown.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Table(NamedTuple):
    """The pieces of one tensor, in rank order."""

    flat: bool
    order: Shape
    ranks: Ints
    starts: Ints
    sizes: Ints

    def region(self, row: int) -> Region:
        return Region(tuple(self.starts[row].tolist()), tuple(self.sizes[row].tolist()), self.flat, self.order)

    @property
    def ordinals(self) -> Ints:
        """For each piece, how many its rank has before it."""
        return np.arange(len(self.ranks)) - self.ranks.searchsorted(self.ranks)

    def check_within(self, shape: Shape) -> None:
        """Check that the pieces lie inside a tensor of `shape`. Call it while `parsing`."""
        if self.flat:
            bounds = np.array([math.prod(shape)], np.int64)
        else:
            bounds = np.array(shape, np.int64)
        if self.starts.shape[1] != len(bounds) or (self.sizes > bounds - self.starts).any():
            raise ValueError("a piece lies outside its tensor")
        as_order(self.order, shape)

    def distinct(self) -> Ints:
        """Pick the row of the lowest of the ranks that hold each region."""
        return best_of_groups(group_rows(np.hstack([self.starts, self.sizes])), self.ranks)

    def tiles(self, shape: Shape) -> bool:
        """Whether the pieces hold each element once."""
        if self.flat:
            whole = Region.span(0, math.prod(shape))
        else:
            whole = Region.whole(shape)
        return tile_exactly(self.starts, self.sizes, whole)

    def take(self, rows: Any) -> "Table":
        return Table(self.flat, self.order, self.ranks[rows], self.starts[rows], self.sizes[rows])

    def encode(self) -> "PackedTable":
        columns = np.column_stack([self.ranks, self.starts, self.sizes]).T
        deltas = np.diff(columns, axis=1, prepend=0).astype("<i8")
        data = zlib.compress(deltas.tobytes(), 1)
        return PackedTable(self.flat, self.order, len(self.ranks), self.starts.shape[1], data)


class PackedTable(NamedTuple):
    flat: bool
    order: Shape
    rows: int
    dims: int
    data: bytes

    def decode(self, world_size: int) -> Table:
        """Raises ValueError if malformed."""
        if natural(self.rows) > MAX_PIECES or natural(self.dims) > MAX_DIMS:
            raise ValueError(f"a table is past the limit of {MAX_PIECES} pieces, or of {MAX_DIMS} dimensions")
        width = 1 + 2 * self.dims
        try:
            raw = zlib.decompressobj().decompress(self.data, self.rows * width * 8 + 1)
        except zlib.error as error:
            raise ValueError(str(error)) from error
        columns = np.frombuffer(raw, "<i8").reshape(width, self.rows).cumsum(axis=1)
        if (columns < 0).any() or (np.diff(columns[0], append=world_size - 1) < 0).any():
            raise ValueError("a table has negative numbers, ranks out of order or one that there is not")
        starts = columns[1 : 1 + self.dims].T
        sizes = columns[1 + self.dims :].T
        if (np.log2(sizes.clip(1)).sum(axis=1) > math.log2(MAX_ELEMENTS)).any():
            raise ValueError("a piece is past the limit of 2**48 elements")
        return Table(bool(self.flat), tuple(map(natural, self.order)), columns[0], starts, sizes)


@dataclass(frozen=True)
class Layout:
    entries: dict[str, Entry]
    tensors: dict[Name, TensorInfo]
    table_of: dict[Name, int]
    tables: list[PackedTable]
    values: dict[Name, int]  # the lowest rank that stored each
    per_rank: frozenset[Name]  # the values that each rank stored its own of
    # Tensors that other ranks hold in another dtype or shape than the lowest one does, each with its table.
    variants: list[tuple[Name, TensorInfo, int]] = field(default_factory=list)
    differing: frozenset[Name] = frozenset()  # buffers and extra state that each rank stored, since they differed
    writers: dict[Name, list[int]] = field(default_factory=dict)  # of values that are the union of what these stored

    def encode(self) -> bytes:
        def row(name: Name, info: TensorInfo, table: int) -> tuple[Any, ...]:
            return name, *info[:-1], table, info.order

        return pack(
            {
                "entries": self.entries,
                "tensors": [row(name, info, self.table_of[name]) for name, info in self.tensors.items()],
                "tables": self.tables,
                "values": [(name, rank, name in self.per_rank) for name, rank in self.values.items()],
                "variants": [row(*variant) for variant in self.variants],
                "differing": sorted(self.differing),
                "writers": list(self.writers.items()),
            }
        )

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Call while `parsing`."""
        body = unpack(data)
        tables = [PackedTable(*table) for table in body["tables"]]

        def row(
            name: Any, dtype: Any, itemsize: Any, shape: Any, role: Any, device: Any, table: Any, order: Any = None
        ) -> tuple[Name, TensorInfo, int]:
            shape = as_shape(shape)
            if order is not None:
                order = as_order(order, shape)
            if not 0 < natural(itemsize) <= 16 or natural(table) >= len(tables):
                raise ValueError(f"tensor {format_name(name)} has an impossible item size, or no table")
            return as_name(name), TensorInfo(str(dtype), itemsize, shape, Role(role), str(device), order), table

        rows = [row(*fields) for fields in body["tensors"]]
        tensors = {name: info for name, info, _ in rows}
        variants = [row(*item) for item in body.get("variants", ())]
        if any(name not in tensors for name, _, _ in variants):
            raise ValueError("it has a variant of a tensor that it does not have")
        return cls(
            entries={str(key): Entry(entry) for key, entry in body["entries"].items()},
            tensors=tensors,
            table_of={name: table for name, _, table in rows},
            tables=tables,
            values={as_name(name): natural(rank) for name, rank, _ in body["values"]},
            per_rank=frozenset(name for name, _, own in body["values"] if own),
            variants=variants,
            differing=frozenset(map(as_name, body.get("differing", ()))),
            writers={as_name(name): list(map(natural, ranks)) for name, ranks in body.get("writers", ())},
        )


def as_order(dims: Any, shape: Shape) -> Shape:
    """Check a stored order of dimensions while `parsing`."""
    order = as_shape(dims)
    if order and sorted(order) != list(range(len(shape))):
        raise ValueError("an order does not list its tensor's dimensions")
    return order


def as_shape(sizes: Any) -> Shape:
    """Check a stored shape while `parsing`."""
    if not isinstance(sizes, tuple | list) or len(sizes) > MAX_DIMS:
        raise ValueError(f"a shape is not a list of up to {MAX_DIMS} sizes")
    shape = tuple(map(natural, sizes))
    # The strides of an empty tensor must fit in 64 bits too.
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"the shape {shape} is past the limit of 2**48 elements")
    return shape


def as_name(name: Any) -> Name:
    if type(name) is not tuple or not name or any(type(part) is not str for part in name):
        raise ValueError(f"{name!r:.80} is not a name")
    return name
