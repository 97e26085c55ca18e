"""Reading one checkpoint of ours. Every byte is checked against a chain that ends in the manifest."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckpt_service.errors import DamageError
from ckpt_service.format import Kind, Manifest, Saved, StoredPiece
from ckpt_service.format.envelope import parsing
from ckpt_service.format.index import INDEX, MAX_INDEX_BYTES, Index, encode_index
from ckpt_service.format.layout import Name, Role, Table, TensorInfo, format_name
from ckpt_service.format.part import MAX_PART_BYTES, RankPart, data_name, part_name, piece_key
from ckpt_service.format.regions import Ints, Region, Shape, touching
from ckpt_service.storage.run.run import read_base, read_manifest
from ckpt_service.storage.stores import Folder, in_parallel

_READ_BYTES = 16 << 20


class RankStream:
    """Implements `Stream` with one rank's data objects."""

    def __init__(self, folder: Folder, rank: int, part: RankPart) -> None:
        self.folder = folder
        self.rank = rank
        self.part = part
        self.size = part.stream_bytes
        self.block_bytes = part.block_bytes
        self.identity = folder.url_of(part_name(rank))
        self.was_read = np.zeros(len(part.checksums), np.bool_)

    def read_into(self, offset: int, into: memoryview) -> None:
        while len(into):
            number = self.part.object_at(offset)
            count = min(len(into), self.part.span_of(number)[1] - offset)
            self.folder.store.reread(functools.partial(self._read_from_object, number, offset, into[:count]))
            offset += count
            into = into[count:]

    def read_unchecked(self, span: range, buffer: memoryview, take: Callable[[int, int], None]) -> bool:
        """Do `Store.read_through` within one object, for a caller that checks the bytes against `part.checksums`."""
        number = self.part.object_at(span.start)
        origin, _ = self.part.span_of(number)
        place = self.folder / data_name(self.rank, number)
        within = range(span.start - origin, span.stop - origin)
        return place.store.read_through(place.path, within, buffer, lambda start, count: take(origin + start, count))

    def read(self, start: int, end: int) -> memoryview:
        """Read any range, with the rest of the blocks that it lies in."""
        held = self.part.blocks_in(start, end)
        low, high = self.part.blocks[[held.start, held.stop]].tolist()
        data = np.empty(high - low, np.uint8).data
        self.read_into(low, data)
        return data[start - low : end - low]

    def accept(self, offset: int, data: memoryview) -> bool:
        """Check whole blocks that this job has read from storage, and count them as read if they are sound."""
        is_sound = self.part.matches(offset, data)
        if is_sound:
            self.was_read[self.part.blocks_in(offset, offset + len(data))] = True
        return is_sound

    def check_size(self, number: int) -> None:
        """Check that a data object is there, with the size that it should have."""
        place = self.folder / data_name(self.rank, number)
        expected = self.part.size_of(number)
        if (size := place.store.size(place.path)) != expected:
            raise DamageError(f"{place.url} is damaged: it has {size} bytes, not {expected}")

    def read_rest(self) -> None:
        """Read and check the blocks that nothing has read yet."""

        def read(window: tuple[int, int]) -> None:
            held = self.part.blocks_in(*window)
            left = np.flatnonzero(~self.was_read[held]) + held.start
            if len(left):
                self.read(*self.part.blocks[[left[0], left[-1] + 1]].tolist())

        in_parallel(read, itertools.pairwise(self.part.windows(_READ_BYTES)))

    def unchecked_view(self, offset: int, count: int) -> memoryview | None:
        """The range in place, if the store has it in memory. Check it with `part.matches`."""
        number = self.part.object_at(offset)
        start, end = self.part.span_of(number)
        place = self.folder / data_name(self.rank, number)
        if offset + count <= end:
            return place.store.view(place.path, offset - start, count)
        return None

    def _read_from_object(self, number: int, offset: int, into: memoryview) -> None:
        name = data_name(self.rank, number)
        start = offset - self.part.span_of(number)[0]
        self.folder.read_into(name, start, into)
        if not self.accept(offset, into):
            raise DamageError(
                f"{self.folder.url_of(name)} is damaged: bytes {start} to {start + len(into)} fail their checksum"
            )


class Extent(NamedTuple):
    """Where the bytes of a piece are: in the checkpoint's own stream, or in its base's."""

    name: Name
    key: int
    stream: RankStream
    start: int
    end: int


class _Holder(NamedTuple):
    rank: int
    ordinal: int
    region: Region


class Checkpoint(Saved):
    """Reads a checkpoint for `rank` of `world_size`. It reads other ranks' parts, and its base, only as needed.

    Give the `manifest` if it has been read already, or is yet to be written.
    """

    def __init__(self, folder: Folder, rank: int = 0, world_size: int = 1, manifest: Manifest | None = None) -> None:
        self.folder = folder
        self.path = folder.url
        manifest = manifest or read_manifest(folder)
        self.manifest = manifest
        self.step = self.manifest.step
        self.world_size = self.manifest.world_size
        decode = functools.partial(Index.decode, checksum=self.manifest.index_checksum)
        self._index = folder.read(INDEX, decode, MAX_INDEX_BYTES)
        layout = self._index.layout
        self._layout = layout
        self.entries = layout.entries
        self.tensors = layout.tensors
        self.values = layout.values
        self.per_rank = layout.per_rank
        self.unequal = self._index.unequal
        self.findings = self._index.findings
        if (varying := self.findings.varying) is not None:
            self.constant = {name for name, info in layout.tensors.items() if info.role is Role.TRANSIENT} - {*varying}
        self.differing = layout.differing
        self.writers = layout.writers
        self._table_of = layout.table_of
        least_bytes = sum(info.nbytes for name, info in layout.tensors.items() if self.is_whole(name, info))
        if len(self._index.part_checksums) != self.world_size or least_bytes > manifest.whole_bytes:
            raise DamageError(f"{folder.url_of(INDEX)} is malformed: its ranks or its bytes are not the manifest's")
        self.offered = list(layout.entries)
        self._own_rank = None
        if self.world_size == world_size:
            self._own_rank = rank
        self._streams: dict[int, RankStream] = {}
        self._base: Checkpoint | None = None
        # Tensors that are spread alike ask the same questions.
        self._table = functools.lru_cache(16)(self._decode_table)
        self._holders = functools.lru_cache(1024)(self._find_holders)
        if own := [variant for variant in layout.variants if self._own_holders(variant[2])]:
            self.tensors = layout.tensors | {name: info for name, info, _ in own}
            self._table_of = layout.table_of | {name: table for name, _, table in own}

    # No cached_property: in Python 3.11 its lock would make every checkpoint in the process wait for this one's store.
    @property
    def base(self) -> "Checkpoint":
        """The checkpoint that has the pieces which this one inherits."""
        if (base := self.manifest.base) is None:
            raise DamageError(f"{self.path} is malformed: it inherits pieces, and names no base")
        if self._base is None:
            self._base = Checkpoint(self.folder.parent / base.attempt.name, manifest=read_base(self.folder, base))
        return self._base

    def own_region(self, name: Name) -> Region | None:
        own = []
        if name in self.tensors:
            own = self._own_holders(self._table_of[name])
        if not own:
            return None
        return own[0].region

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        holders = [
            self._holders(self._table_of[name], self._shape(name, region), region, self.has_copies(name))
            for name, region in wanted
        ]
        self._load_parts(holder.rank for found in holders for holder in found)
        keyed = [
            [(rank, piece_key(name, ordinal), region) for rank, ordinal, region in found]
            for (name, _), found in zip(wanted, holders, strict=True)
        ]
        if self.manifest.base:
            ranks = {rank for found in keyed for rank, key, _ in found if self._streams[rank].part.inherits(key)}
            if ranks:
                self.base._load_parts(ranks)
        located = []
        for (name, _), pieces in zip(wanted, keyed, strict=True):
            itemsize = self.tensors[name].itemsize
            extents = ((self.extent(rank, name, key, region.numel * itemsize), region) for rank, key, region in pieces)
            located.append([StoredPiece(region, extent.stream, extent.start) for extent, region in extents])
        return located

    def value(self, name: Name) -> bytes:
        for rank in (self._own_rank, self.values.get(name)):
            if rank is None:
                continue
            data = self.rank_values(name, [rank])[0]
            if data is not None:
                return data
        raise DamageError(f"{self.path} is malformed: it lacks the value {format_name(name)}")

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        self._load_parts(ranks)
        return [self._streams[rank].part.values.get(name) for rank in ranks]

    def stream(self, rank: int) -> RankStream:
        if rank not in self._streams:
            self._load_parts([rank])
        return self._streams[rank]

    def spreads(self) -> Iterator[tuple[Table, list[tuple[Name, TensorInfo]]]]:
        """Yield each table with the tensors that are spread by it. A restore never needs all of them."""
        layout = self._layout
        groups = dict[int, list[tuple[Name, TensorInfo]]]()
        firsts = ((name, info, layout.table_of[name]) for name, info in layout.tensors.items())
        for name, info, number in itertools.chain(firsts, layout.variants):
            groups.setdefault(number, []).append((name, info))
        return ((self._table(number), tensors) for number, tensors in groups.items())

    def has_copies(self, name: Name) -> bool:
        """Whether several ranks may have stored the same region of a tensor."""
        return self.manifest.kind is Kind.LOCAL or name in self.unequal or name in self.differing

    def is_whole(self, name: Name, info: TensorInfo) -> bool:
        """Whether the pieces must make up all of a tensor. In a local save, an optimizer's state need not."""
        return info.role is not Role.BOUND and not (info.role is Role.ELEMENTWISE and name in self.unequal)

    def pieces_of(self, rank: int) -> list[tuple[Name, int, int]]:
        """List a rank's pieces, each with its tensor's name, its key and its bytes."""
        return [
            (name, piece_key(name, ordinal), numel * info.itemsize)
            for tensors, ranks, numels in self._numels
            for ordinal, numel in enumerate(numels[ranks == rank].tolist())
            for name, info in tensors
        ]

    def extent(self, rank: int, name: Name, key: int, nbytes: int) -> Extent:
        stream = self.stream(rank)
        if stream.part.inherits(key):
            holder = self.base.stream(rank)
        else:
            holder = stream
        start = holder.part.offset_of(key)
        if start is None or start + nbytes > holder.size:
            raise DamageError(f"{self.folder.url_of(part_name(rank))} lacks its piece of {format_name(name)}")
        return Extent(name, key, holder, start, start + nbytes)

    def reindexed(self, part_checksums: Sequence[int]) -> bytes:
        """Make the index of a whole checkpoint with the same content, and other parts."""
        return encode_index(self._layout.encode(), part_checksums, sorted(self.unequal), findings=self.findings)

    def forget(self, rank: int) -> None:
        stream = self._streams.pop(rank, None)
        if stream and self._base:
            self._base.forget(rank)

    @functools.cached_property
    def _numels(self) -> list[tuple[list[tuple[Name, TensorInfo]], Ints, Ints]]:
        return [(tensors, table.ranks, table.sizes.prod(axis=1)) for table, tensors in self.spreads()]

    def _shape(self, name: Name, region: Region) -> Shape:
        if self.tensors[name].role is Role.BOUND:
            return region.sizes
        return self.tensors[name].shape

    def _decode_table(self, number: int) -> Table:
        with parsing(self.folder.url_of(INDEX)):
            return self._layout.tables[number].decode(self.world_size)

    def _own_holders(self, number: int) -> list[_Holder]:
        if self._own_rank is None:
            return []
        table = self._table(number)
        rows = np.flatnonzero(table.ranks == self._own_rank).tolist()
        return [_Holder(self._own_rank, ordinal, table.region(row)) for ordinal, row in enumerate(rows)]

    def _find_holders(self, number: int, shape: Shape, region: Region, has_copies: bool) -> list[_Holder]:
        if region.numel == 0:
            return []
        if own := [holder for holder in self._own_holders(number) if holder.region == region]:
            return own[:1]
        table = self._table(number)
        with parsing(self.folder.url_of(INDEX)):
            table.check_within(shape)
            flat_order = table.order if table.flat else None
            rows = np.flatnonzero(touching(table.starts, table.sizes, flat_order, region, shape))
        if has_copies:
            rows = rows[table.take(rows).distinct()]
        found = zip(
            table.ranks[rows].tolist(), table.ordinals[rows].tolist(), map(table.region, rows.tolist()), strict=True
        )
        return list(itertools.starmap(_Holder, found))

    def _load_parts(self, ranks: Iterable[int]) -> None:
        def load(rank: int) -> None:
            if rank >= self.world_size:
                raise DamageError(f"{self.folder.url_of(INDEX)} is malformed: it names rank {rank}")
            decode = functools.partial(RankPart.decode, checksum=self._index.part_checksums[rank])
            self._streams[rank] = RankStream(
                self.folder, rank, self.folder.read(part_name(rank), decode, MAX_PART_BYTES)
            )

        in_parallel(load, sorted(set(ranks) - self._streams.keys()))
