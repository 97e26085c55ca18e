"""The one vocabulary that every kind of live state is reduced to: pieces of tensors, and values."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt_service.format import Entry, Name, Region, Role, Shape, TensorInfo
from ckpt_service.format.layout import OPTIMIZER_ROLES
from ckpt_service.format.regions import Slab, dense_strides, memory_order


class Agreement(Enum):
    """How the copies of one tensor or value on several ranks relate."""

    TRUSTED = auto()  # there is only one, or any one will do
    EXPECTED = auto()  # a sharded save fails if they differ, and a local one records it
    REQUIRED = auto()  # any save fails if they differ
    FREE = auto()  # each rank stores its own if they differ
    OWN = auto()  # each rank stores its own


class Changes(Enum):
    """When a piece is expected to change. That decides only when it is copied: every copy is checked."""

    IN_STEP = auto()  # of a listed optimizer
    IN_FORWARD = auto()
    UNKNOWN = auto()


class Finite(Enum):
    """When NaN or an infinity in a piece means that training has diverged."""

    ALWAYS = auto()  # it is trained, or is an optimizer's
    IF_IT_WAS = auto()  # in the last good checkpoint, as a mask is not
    NEVER = auto()


class Shard(NamedTuple):
    """The part of a tensor that this rank holds. `tensor` is a plain view of the live memory."""

    shape: Shape
    region: Region
    tensor: Tensor
    replicas: int | None = None  # how many ranks may hold this part; None if the tensor is not sharded
    source: Tensor | None = None  # the live object that `tensor` is a view of

    @classmethod
    def whole(cls, tensor: Tensor) -> "Shard":
        shape = tuple(tensor.shape)
        return cls(shape, Region.whole(shape), tensor)

    def view_of(self, slab: Slab, box: Region) -> Tensor:
        """Give the memory of a box that lies in one of the slabs of its region."""
        if not self.region.flat:
            slab = slab._replace(strides=self.tensor.stride())
        return self.tensor.as_strided(box.sizes, slab.strides, int(self.tensor.storage_offset()) + slab.offset_of(box))

    @property
    def agreement(self) -> Agreement:
        """Copies are compared whatever wraps them: subgroups, hooks and unequal seeds all let replicas differ."""
        if self.replicas == 1:
            return Agreement.TRUSTED
        return Agreement.EXPECTED


class Piece(NamedTuple):
    name: Name
    info: TensorInfo
    region: Region
    agreement: Agreement
    replicas: int | None
    changes: Changes
    finite: Finite


class Value(NamedTuple):
    data: bytes
    agreement: Agreement
    digest: int = 0
    scope: int = 0  # it is compared only with those of the same scope, and the checkpoint has one of each


@dataclass
class Description:
    """One rank's state at one step. Values are captured; pieces still point at live memory."""

    world_size: int
    entries: dict[str, Entry] = field(default_factory=dict)
    values: dict[Name, Value] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    # For each piece: its memory, and the live object that this is a view of.
    tensors: list[Tensor] = field(default_factory=list)
    sources: list[Tensor | None] = field(default_factory=list)
    # For the optimizers under each key: the names that each lists, and the scope that those make.
    optimizers: dict[str, list[tuple[dict[str, Any], int]]] = field(default_factory=dict)
    bound: list[Name] = field(default_factory=list)  # state that only a local save can hold
    has_live_values: bool = False  # a module or a parameter's state has values that can change at any step
    has_repeats: bool = False  # it has several pieces of one tensor
    devices: set[torch.device] = field(default_factory=set)  # of the pieces
    # In all descriptions with one `recipe`, the first `recalled` pieces differ only in their values and addresses.
    recipe: object = None
    recalled: int = 0

    def add(
        self,
        name: Name,
        role: Role,
        shard: Shard,
        agreement: Agreement,
        changes: Changes = Changes.UNKNOWN,
        finite: Finite | None = None,
    ) -> None:
        tensor = shard.tensor
        if shard.region.flat or role is Role.BOUND:
            order = None
        else:
            order = order_of(shard)
        info = TensorInfo(dtype_name(tensor.dtype), tensor.itemsize, shard.shape, role, tensor.device.type, order)
        finite = finite or _finite_by_default(role, shard.source)
        self.pieces.append(Piece(name, info, shard.region, agreement, shard.replicas, changes, finite))
        self.tensors.append(tensor)
        self.devices.add(tensor.device)
        self.sources.append(shard.source)


def _finite_by_default(role: Role, source: Tensor | None) -> Finite:
    if role in OPTIMIZER_ROLES or (source is not None and source.is_leaf and source.requires_grad):
        return Finite.ALWAYS
    return Finite.IF_IT_WAS


_DTYPES = {str(kind).removeprefix("torch."): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
_DTYPE_NAMES = {kind: name for name, kind in _DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES[dtype]


def dtype_named(name: str) -> torch.dtype:
    """Look a dtype up. Raises ValueError, so that it can be called while `parsing`."""
    if name not in _DTYPES or name.startswith(("qint", "quint")):
        raise ValueError(f"torch {torch.__version__} has no plain dtype {name}")
    return _DTYPES[name]


def device_of_type(kind: str) -> torch.device:
    """Where a tensor that was saved from a device of this type goes, if nothing else decides."""
    if kind == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def order_of(shard: Shard) -> Shape:
    """Give the order of a tensor's dimensions in memory. A shard that is one row thick would not show it."""
    source = shard.source
    if source is not None and source.shape == shard.shape:
        tensor = source
    else:
        tensor = shard.tensor
    if tensor.is_contiguous():
        return ()
    return memory_order(tuple(tensor.shape), tensor.stride())


def empty_in_order(shape: Shape, order: Shape | None, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return torch.empty_strided(shape, dense_strides(shape, order or ()), dtype=dtype, device=device)


def is_like(live: Any, value: Any) -> bool:
    """Whether both are tensors, and `value` can be copied into `live` as it is."""
    are_tensors = isinstance(live, Tensor) and isinstance(value, Tensor)
    return are_tensors and (live.shape, live.dtype) == (value.shape, value.dtype)


def bytes_of(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def bits_of(tensor: Tensor) -> Tensor:
    """View any tensor as a dtype that has copy kernels everywhere, and whose copies keep every bit."""
    return tensor.view(_BITS[tensor.itemsize])


_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
