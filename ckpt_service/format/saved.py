"""What a restore needs from a checkpoint, whatever its format."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ckpt_service.errors import MismatchError, some
from ckpt_service.format.layout import Entry, Name, TensorInfo
from ckpt_service.format.regions import Region, Shape


class Stream(Protocol):
    """Stored bytes that can be read by range, from many threads."""

    @property
    def size(self) -> int: ...

    @property
    def block_bytes(self) -> int: ...

    def read_into(self, offset: int, into: memoryview) -> None:
        """Fill `into` with verified bytes. The range is whole blocks, or ends with the stream."""


class StoredPiece(NamedTuple):
    """A region of a tensor at a byte offset of a stream. A box without `strides` is in row-major order."""

    region: Region
    stream: Stream
    offset: int
    strides: Shape | None = None


class Saved(Protocol):
    """An opened checkpoint, as one rank sees it."""

    @property
    def path(self) -> str: ...

    @property
    def step(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def entries(self) -> Mapping[str, Entry]: ...

    @property
    def offered(self) -> Sequence[str]:
        """The keys to tell a user of. A foreign checkpoint has entries only for those that were matched."""

    @property
    def notes(self) -> Sequence[str]:
        """What was inferred in opening it."""

    @property
    def objects(self) -> Sequence[Any]:
        """What a trusted pickle has built, which values refer to by number."""

    @property
    def tensors(self) -> Mapping[Name, TensorInfo]: ...

    @property
    def values(self) -> Collection[Name]: ...

    @property
    def per_rank(self) -> Collection[Name]:
        """The values that each rank stored its own of."""

    @property
    def diverged(self) -> Collection[Name]:
        """Tensors and values that should have been equal on the saving ranks, and were not."""

    def own_region(self, name: Name) -> Region | None:
        """The region that this very rank stored, in a local save by as many ranks."""

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        """For each wanted region, the stored pieces that may hold some of it."""

    def value(self, name: Name) -> bytes:
        """An encoded value: this rank's own from a local save by as many ranks, else the lowest rank's."""

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        """What each of the saving `ranks` stored under `name`."""


def chosen_keys(saved: Saved, only: Collection[str] | None) -> list[str]:
    """Those of `only`, which it must have, or else all."""
    if unknown := [key for key in only or () if key not in saved.entries]:
        raise MismatchError(f"{saved.path} has no {some(unknown)}; it has {some(saved.entries)}")
    return [key for key in saved.entries if only is None or key in only]
