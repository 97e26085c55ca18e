"""Who writes what. Worked out once for each layout, from every rank's inventory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ckpt_service.errors import CheckpointError, name_ranks
from ckpt_service.format import Kind
from ckpt_service.format.envelope import unpack
from ckpt_service.format.layout import Entry, Layout, Name, PackedTable, Role, Table, TensorInfo, format_name
from ckpt_service.format.regions import Ints, Marks, best_of_groups, group_rows
from ckpt_service.protocol.messages import RankInventory

# These are small, or may differ by rank, and so come from the lowest rank that has them.
_FROM_LOWEST = (Role.BUFFER, Role.TRANSIENT, Role.SCALAR)


@dataclass(frozen=True)
class SavePlan:
    layout: bytes
    writes: list[bytes]  # for each rank, as in its ticket
    loads: list[int]  # the bytes that each rank writes
    nbytes: int


class _Cohort(NamedTuple):
    """Ranks with one catalog, so that their regions form a matrix."""

    ranks: Ints
    regions: Ints
    writes: Marks


class _Holder(NamedTuple):
    cohort: _Cohort
    piece: int
    column: int
    info: TensorInfo
    form: tuple[Any, ...]  # flat, order, dimensions


def make_plan(inventory: Sequence[RankInventory], kind: Kind) -> SavePlan:
    """Choose who writes what. Raises CheckpointError unless the ranks' pieces add up to whole tensors."""
    ranks_by_catalog: dict[bytes, list[int]] = {}
    for rank, held in enumerate(inventory):
        ranks_by_catalog.setdefault(held.catalog, []).append(rank)
    entries: dict[str, Entry] = {}
    holders: dict[Name, list[_Holder]] = {}
    values: dict[Name, int] = {}
    per_rank, cohorts = set(), []
    for catalog, ranks in ranks_by_catalog.items():
        held_entries, pieces, held_values = unpack(catalog)
        regions = np.stack([np.frombuffer(inventory[rank].regions, np.int64) for rank in ranks])
        cohort = _Cohort(np.array(ranks), regions, np.zeros((len(ranks), len(pieces) + len(held_values)), np.bool_))
        cohorts.append(cohort)
        for key, entry in held_entries.items():
            if entries.setdefault(key, Entry(entry)) != entry:
                raise CheckpointError(f"state[{key!r}] is {entry} on rank {ranks[0]}, but {entries[key]} on others")
        column = 0
        for index, (name, info, *form) in enumerate(pieces):
            holders.setdefault(name, []).append(_Holder(cohort, index, column, TensorInfo(*info), tuple(form)))
            column += 2 * form[2]
        for index, (name, own) in enumerate(held_values, len(pieces)):
            if own:
                per_rank.add(name)
            lowest = values.setdefault(name, ranks[0])
            cohort.writes[:, index] = (cohort.ranks == lowest) | (own or kind is Kind.LOCAL)

    assigner = _Assigner(len(inventory), kind)
    # Large tensors go first, so that small ones can even out the load.
    table_of = {
        name: assigner.assign(name, holders[name])
        for name in sorted(holders, key=lambda name: -holders[name][0].info.nbytes)
    }
    tensors = {name: found[0].info for name, found in holders.items()}
    layout = Layout(entries, tensors, table_of, assigner.tables, values, frozenset(per_rank))
    writes = {
        int(rank): row.tobytes() for cohort in cohorts for rank, row in zip(cohort.ranks, cohort.writes, strict=True)
    }
    loads = assigner.load.tolist()
    return SavePlan(layout.encode(), [writes[rank] for rank in range(len(inventory))], loads, sum(loads))


class _Assigner:
    def __init__(self, world_size: int, kind: Kind) -> None:
        self.tables: list[PackedTable] = []
        self._kind = kind
        self.load = np.zeros(world_size, np.int64)
        self._numbers: dict[PackedTable, int] = {}
        self._sound: dict[Any, Ints] = {}

    def assign(self, name: Name, holders: list[_Holder]) -> int:
        """Choose the writers of one tensor, and return the number of their table."""
        info = holders[0].info
        if info.role == Role.TRANSIENT:
            holders = holders[:1]
        table = _table(name, holders)
        if info.role != Role.BOUND:
            table = table.take(table.sizes.prod(axis=1) > 0)
            groups = self._replica_groups(name, info, table)
            if self._kind is Kind.SHARDED:
                table = table.take(
                    best_of_groups(groups, table.ranks if info.role in _FROM_LOWEST else self.load[table.ranks])
                )
        self.load[table.ranks] += table.sizes.prod(axis=1) * info.itemsize
        chosen = np.zeros(len(self.load), np.bool_)
        chosen[table.ranks] = True
        for holder in holders:
            holder.cohort.writes[:, holder.piece] = chosen[holder.cohort.ranks]
        packed = table.encode()
        if packed not in self._numbers:
            self._numbers[packed] = len(self.tables)
            self.tables.append(packed)
        return self._numbers[packed]

    def _replica_groups(self, name: Name, info: TensorInfo, table: Table) -> Ints:
        rows = np.hstack([table.starts, table.sizes])
        key = (info.shape, table.flat, rows.shape, rows.tobytes())
        if key not in self._sound:
            groups = group_rows(rows)
            if not table.take(best_of_groups(groups, table.ranks)).tiles(info.shape):
                raise CheckpointError(
                    f"cannot save {format_name(name)}: the pieces on {name_ranks(table.ranks.tolist())} do not make up "
                    f"a tensor of shape {info.shape}. Every rank that holds some of it must list it"
                )
            self._sound[key] = groups
        return self._sound[key]


def _table(name: Name, holders: list[_Holder]) -> Table:
    first = holders[0]
    for other in holders[1:]:
        if other.info[:4] != first.info[:4] or other.form != first.form:
            found = (
                f"{h.info.dtype}{list(h.info.shape)} ({h.info.role}) on rank {h.cohort.ranks[0]}"
                for h in (first, other)
            )
            raise CheckpointError(
                f"cannot save {format_name(name)}: it is {', but '.join(found)}, or is sharded in another way there. "
                "Mark what differs between ranks with PerRank"
            )
    flat, order, dims = first.form
    ranks = np.concatenate([holder.cohort.ranks for holder in holders])
    rows = np.vstack([holder.cohort.regions[:, holder.column : holder.column + 2 * dims] for holder in holders])
    return Table(flat, order, ranks, rows[:, :dims], rows[:, dims:]).take(np.argsort(ranks))
