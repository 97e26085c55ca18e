"""The keys of `skip_data` as a head holds them: each rank's bytes, and all ranks' bytes as a `Saved`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ckpt_service.errors import CheckpointError, DamageError, abbreviate
from ckpt_service.format import Entry, Name, Region, Role, Saved, StoredPiece, TensorInfo, format_name
from ckpt_service.format.envelope import natural, pack, parsing, unpack
from ckpt_service.format.layout import as_order, as_shape
from ckpt_service.format.saved import is_under, refuse_trained
from ckpt_service.interop.formats.lazy import MemoryStream
from ckpt_service.state.containers import Members, State
from ckpt_service.state.describer import describe_data
from ckpt_service.state.entries import entry_of
from ckpt_service.state.pieces import bits_of, bytes_of
from ckpt_service.storage.run.heads import require_room


def require_data(state: State, keys: Collection[str]) -> list[str]:
    """List the members that `keys` stand for. Raises unless the state has them all, and none is trained."""
    members = Members(state)
    if unknown := [key for key in keys if not any(is_under(member, [key]) for member in members)]:
        raise CheckpointError(f"skip_data lists {abbreviate(unknown)}, but the state has {abbreviate(state)}")
    listed = members.listed(keys)
    refuse_trained({key: entry_of(members[key]) for key in listed})
    return listed


def require_recordable(state: State, keys: Collection[str], world_size: int) -> None:
    """Raise now if a rollback could not record these keys, and not when the job needs one."""
    nbytes = len(encode_skipped(state, keys, world_size))
    members = Members(state)
    if any(entry_of(members[key]) is Entry.PER_RANK for key in members.listed(keys)):
        nbytes *= world_size
    require_room(nbytes)


def encode_skipped(state: State, keys: Collection[str], world_size: int) -> bytes:
    """Capture these keys as they are now on this rank."""
    description = describe_data(state, require_data(state, keys), world_size)
    tensors = []
    for piece, tensor in zip(description.pieces, description.tensors, strict=True):
        if piece.region != Region.whole(piece.info.shape):
            raise CheckpointError(f"skip_data cannot list a sharded tensor, and {format_name(piece.name)} is one")
        raw = bytes_of(bits_of(tensor).cpu().contiguous()).numpy().tobytes()
        tensors.append((piece.name, piece.info, raw))
    values = [(name, value.data) for name, value in description.values.items()]
    return pack((description.entries, values, tensors))


class _RankData(NamedTuple):
    entries: dict[str, Entry]
    values: dict[Name, bytes]
    infos: dict[Name, TensorInfo]
    tensors: dict[Name, bytes]


class SkippedData(Saved):
    """Reads what `encode_skipped` gave on each rank. On another number of ranks all get rank 0's, but of a PerRank."""

    def __init__(self, path: str, by_rank: Sequence[bytes], rank: int, world_size: int) -> None:
        self.path = path
        self.step = 0
        self.world_size = len(by_rank)
        self._by_rank = by_rank
        own_rank = rank if world_size == self.world_size else 0
        self._own = self._decode(own_rank)
        self.entries = self._own.entries
        self.tensors = self._own.infos
        self.values = self._own.values
        self.offered = list(self.entries)

    def own_region(self, name: Name) -> Region | None:
        return Region.whole(self.tensors[name].shape)

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        return [[self._piece(name)] for name, _ in wanted]

    def value(self, name: Name) -> bytes:
        if name not in self._own.values:
            raise DamageError(f"{self.path} is malformed: it lacks the value {format_name(name)}")
        return self._own.values[name]

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        return [self._decode(rank).values.get(name) for rank in ranks]

    def _piece(self, name: Name) -> StoredPiece:
        stream = MemoryStream(memoryview(self._own.tensors[name]))
        return StoredPiece(Region.whole(self.tensors[name].shape), stream, 0)

    def _decode(self, rank: int) -> _RankData:
        with parsing(self.path):
            entries, values, tensors = unpack(self._by_rank[rank])
            data = _RankData({key: Entry(entry) for key, entry in entries.items()}, dict(values), {}, {})
            for name, (dtype, itemsize, shape, role, device, order), raw in tensors:
                info = TensorInfo(dtype, natural(itemsize), as_shape(shape), Role(role), device, as_order(order, shape))
                if info.nbytes != len(raw):
                    raise ValueError("a tensor's bytes do not fit its shape")
                data.infos[name] = info
                data.tensors[name] = raw
            return data
