"""What a restore needs from a checkpoint, whatever its format."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from ckpt_service.errors import CheckpointError, MismatchError, abbreviate
from ckpt_service.format.layout import Entry, Name, TensorInfo
from ckpt_service.format.regions import Region, Shape


class Stream(Protocol):
    """Stored bytes that can be read by range, from many threads."""

    @property
    def size(self) -> int: ...

    @property
    def block_bytes(self) -> int: ...

    @property
    def identity(self) -> str | None:
        """What every rank calls these bytes in storage. None if they lie in this process."""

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

    path: str
    step: int
    world_size: int
    entries: Mapping[str, Entry]
    tensors: Mapping[Name, TensorInfo]
    values: Collection[Name]
    offered: Sequence[str]  # the keys to tell a user of; a foreign one has entries only for those that were matched
    notes: Sequence[str] = ()  # what was inferred in opening it
    objects: Sequence[Any] = ()  # what a trusted pickle has built, which values refer to by number
    has_state_dicts: bool = False  # it has what the objects' own code gave, and not the live tensors
    adapters: Collection[str] = ()  # the keys of models of which it has only an adapter, so that the rest stays
    excused: Collection[Name] = ()  # tensors that it lacks and that their model does without, so that they stay
    per_rank: Collection[Name] = ()  # the values that each rank stored its own of
    unequal: Collection[Name] = ()  # what should have been equal on the saving ranks, and was not
    differing: Collection[Name] = ()  # buffers and extra state that each rank stored, since they differed
    constant: Collection[Name] = ()  # non-persistent buffers that the saving job never changed
    writers: Mapping[Name, Sequence[int]] = MappingProxyType({})  # of values that are the union of what these stored

    def own_region(self, name: Name) -> Region | None:
        """The region that this very rank stored, in a save by as many ranks."""

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        """Find, for each wanted region, the stored pieces that may hold some of it."""

    def value(self, name: Name) -> bytes:
        """Read an encoded value: this rank's own from a save by as many ranks, or else the lowest rank's."""

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        """What each of the saving `ranks` stored under `name`."""


def is_under(key: str, listed: Collection[str]) -> bool:
    """Whether `key` is listed, or is that of a member of a listed list or dict, as "optimizers[0]" is."""
    return key in listed or any(key.startswith(f"{outer}[") for outer in listed)


def refuse_trained(skipped: Mapping[str, Entry]) -> None:
    """Raise if any of the keys of `skip_data` is a module or an optimizer."""
    if trained := [key for key, entry in skipped.items() if entry in (Entry.MODULE, Entry.OPTIMIZER)]:
        raise CheckpointError(f"skip_data is for the place in the data, and cannot list {abbreviate(trained)}")


def chosen_keys(saved: Saved, only: Collection[str] | None) -> list[str]:
    """List the keys of `only`, which the checkpoint must have, or else all its keys."""
    if unknown := [outer for outer in only or () if not any(is_under(key, [outer]) for key in saved.entries)]:
        raise MismatchError(f"{saved.path} has no {abbreviate(unknown)}; it has {abbreviate(saved.entries)}")
    return [key for key in saved.entries if only is None or is_under(key, only)]
