"""Reading one checkpoint of ours. Every byte is checked against a chain that ends in the manifest."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ckpt_service.errors import DamageError
from ckpt_service.format import Kind, Saved, StoredPiece
from ckpt_service.format.envelope import parsing
from ckpt_service.format.index import INDEX, MAX_INDEX_BYTES, Index
from ckpt_service.format.layout import Name, Role, Table, format_name
from ckpt_service.format.part import MAX_PART_BYTES, Part, data_name, name_hash, part_name
from ckpt_service.format.regions import Region, Shape, touching
from ckpt_service.storage.run.run import read_manifest
from ckpt_service.storage.stores import Folder, in_parallel


@dataclass(frozen=True, eq=False)
class RankStream:
    folder: Folder
    rank: int
    part: Part

    @property
    def size(self) -> int:
        return self.part.stream_bytes

    @property
    def block_bytes(self) -> int:
        return self.part.block_bytes

    def read_into(self, offset: int, into: memoryview) -> None:
        while len(into):
            count = min(len(into), self.part.object_bytes - offset % self.part.object_bytes)
            self.folder.store.reread(functools.partial(self._read_from_object, offset, into[:count]))
            offset, into = offset + count, into[count:]

    def unchecked_view(self, offset: int, count: int) -> memoryview | None:
        """The range in place, if the store has it in memory. Check it with `part.matches`."""
        number, start = divmod(offset, self.part.object_bytes)
        if start + count > self.part.object_bytes:
            return None
        place = self.folder / data_name(self.rank, number)
        return place.store.view(place.path, start, count)

    def _read_from_object(self, offset: int, into: memoryview) -> None:
        number, start = divmod(offset, self.part.object_bytes)
        name = data_name(self.rank, number)
        self.folder.read_into(name, start, into)
        if not self.part.matches(offset, into):
            raise DamageError(
                f"{self.folder.url_of(name)} is damaged: bytes {start} to {start + len(into)} fail their checksum"
            )


class Checkpoint(Saved):
    """Reads a checkpoint for `rank` of `world_size`. It reads the parts of other ranks only as needed."""

    def __init__(self, folder: Folder, rank: int = 0, world_size: int = 1) -> None:
        self.folder = folder
        self.path = folder.url
        self.manifest = read_manifest(folder)
        self.step, self.world_size = self.manifest.step, self.manifest.world_size
        decode = functools.partial(Index.decode, checksum=self.manifest.index_checksum)
        self._index = folder.read(INDEX, decode, MAX_INDEX_BYTES)
        if len(self._index.part_checksums) != self.world_size or self._index.layout.whole_bytes > self.manifest.nbytes:
            raise DamageError(f"{folder.url_of(INDEX)} is malformed: its ranks or its bytes are not the manifest's")
        self._layout = layout = self._index.layout
        self.entries, self.tensors, self.values = layout.entries, layout.tensors, layout.values
        self.per_rank, self.diverged = layout.per_rank, self._index.diverged
        self.offered = list(layout.entries)
        self._is_local = self.manifest.kind is Kind.LOCAL
        self._own_rank = rank if self._is_local and self.world_size == world_size else None
        self._streams: dict[int, RankStream] = {}
        # Tensors that are spread alike ask the same questions.
        self._table = functools.lru_cache(16)(self._decode_table)
        self._holders = functools.lru_cache(1024)(self._find_holders)

    def own_region(self, name: Name) -> Region | None:
        return self._own_region(self._layout.table_of[name]) if name in self.tensors else None

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        holders = [
            self._holders(self._layout.table_of[name], self._shape(name, region), region) for name, region in wanted
        ]
        self._load_parts(rank for found in holders for rank, _ in found)
        located = []
        for (name, _), found in zip(wanted, holders, strict=True):
            hashed, itemsize = name_hash(name), self.tensors[name].itemsize
            pieces = []
            for rank, region in found:
                stream = self._streams[rank]
                offset = stream.part.offset_of(hashed)
                if offset is None or offset + region.numel * itemsize > stream.size:
                    raise DamageError(f"{self.folder.url_of(part_name(rank))} lacks its piece of {format_name(name)}")
                pieces.append(StoredPiece(region, stream, offset))
            located.append(pieces)
        return located

    def value(self, name: Name) -> bytes:
        for rank in (self._own_rank, self.values.get(name)):
            if rank is not None and (data := self.rank_values(name, [rank])[0]) is not None:
                return data
        raise DamageError(f"{self.path} is malformed: it lacks the value {format_name(name)}")

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        self._load_parts(ranks)
        return [self._streams[rank].part.values.get(name) for rank in ranks]

    def stream(self, rank: int) -> RankStream:
        self._load_parts([rank])
        return self._streams[rank]

    def table_of(self, name: Name) -> Table:
        """The pieces of a tensor. For looking at a checkpoint: a restore never needs all of them."""
        return self._table(self._layout.table_of[name])

    def names_by_table(self) -> list[list[Name]]:
        """The tensors, in groups that are spread alike."""
        groups: dict[int, list[Name]] = {}
        for name, number in self._layout.table_of.items():
            groups.setdefault(number, []).append(name)
        return list(groups.values())

    def forget(self, rank: int) -> None:
        self._streams.pop(rank, None)

    def _shape(self, name: Name, region: Region) -> Shape:
        return region.sizes if self.tensors[name].role is Role.BOUND else self.tensors[name].shape

    def _decode_table(self, number: int) -> Table:
        with parsing(self.folder.url_of(INDEX)):
            return self._layout.tables[number].decode(self.world_size)

    def _own_region(self, number: int) -> Region | None:
        if self._own_rank is None:
            return None
        table = self._table(number)
        rows = np.flatnonzero(table.ranks == self._own_rank)
        return table.region(int(rows[0])) if len(rows) else None

    def _find_holders(self, number: int, shape: Shape, region: Region) -> list[tuple[int, Region]]:
        if region.numel == 0:
            return []
        if self._own_rank is not None and self._own_region(number) == region:
            return [(self._own_rank, region)]
        table = self._table(number)
        with parsing(self.folder.url_of(INDEX)):
            table.check_within(shape)
            flat_order = table.order if table.flat else None
            table = table.take(touching(table.starts, table.sizes, flat_order, region, shape))
        if self._is_local:
            table = table.distinct()
        return [(rank, table.region(row)) for row, rank in enumerate(table.ranks.tolist())]

    def _load_parts(self, ranks: Iterable[int]) -> None:
        def load(rank: int) -> None:
            if rank >= self.world_size:
                raise DamageError(f"{self.folder.url_of(INDEX)} is malformed: it names rank {rank}")
            decode = functools.partial(Part.decode, checksum=self._index.part_checksums[rank])
            self._streams[rank] = RankStream(
                self.folder, rank, self.folder.read(part_name(rank), decode, MAX_PART_BYTES)
            )

        in_parallel(load, sorted(set(ranks) - self._streams.keys()))
