"""Who writes what. Worked out once for each layout, from every rank's inventory."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ckpt_service.errors import CheckpointError, UnshardableError, name_ranks
from ckpt_service.format import Kind
from ckpt_service.format.envelope import unpack
from ckpt_service.format.layout import (
    OPTIMIZER_ROLES,
    Entry,
    Layout,
    Name,
    PackedTable,
    Role,
    Table,
    TensorInfo,
    format_name,
)
from ckpt_service.format.part import piece_key
from ckpt_service.format.regions import Ints, Mask, best_of_groups, group_rows
from ckpt_service.protocol.messages.saving import RankInventory

# These are small, and so come from the lowest rank that has them.
_FROM_LOWEST = (Role.BUFFER, Role.TRANSIENT, Role.SCALAR)


@dataclass(frozen=True)
class SavePlan:
    layout: bytes
    writes: list[bytes]  # for each rank, as in its ticket
    loads: list[int]  # the bytes that each rank writes
    nbytes: int
    unequal: tuple[Name, ...] = ()  # optimizer state that the shards hold in different forms


class _Cohort(NamedTuple):
    """Ranks with one catalog, so that their regions form a matrix."""

    ranks: Ints
    regions: Ints
    writes: Mask


class _Holder(NamedTuple):
    cohort: _Cohort
    piece: int
    column: int
    info: TensorInfo
    form: tuple[Any, ...]  # flat, order, dimensions


def differing_keys(digests: Iterable[bytes]) -> frozenset[int]:
    """Find the buffers and extra state whose copies differ. A rank gives the key, a place and the digest of each."""
    keys, places, contents = np.frombuffer(b"".join(digests), np.uint64).reshape(-1, 3).T
    order = (keys ^ places).argsort()
    differs = (np.diff((keys ^ places)[order]) == 0) & (np.diff(contents[order]) != 0)
    return frozenset(np.unique(keys[order[1:][differs]]).tolist())


def make_plan(inventory: Sequence[RankInventory], kind: Kind, differing: Collection[int] = ()) -> SavePlan:
    """Choose who writes what. Raises CheckpointError unless the ranks' pieces add up to whole tensors.

    Each rank writes its own copy of the names whose keys are `differing`.
    """
    ranks_by_catalog: dict[bytes, list[int]] = {}
    for rank, held in enumerate(inventory):
        ranks_by_catalog.setdefault(held.catalog, []).append(rank)
    entries: dict[str, Entry] = {}
    holders: dict[Name, list[_Holder]] = {}
    writers: dict[Name, dict[int, int]] = {}  # the lowest rank of each scope
    per_rank = set()
    cohorts = []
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
        for index, (name, is_own, scope) in enumerate(held_values, len(pieces)):
            if is_own:
                per_rank.add(name)
            lowest = writers.setdefault(name, {}).setdefault(scope, ranks[0])
            from_all = is_own or kind is Kind.LOCAL or piece_key(name) in differing
            cohort.writes[:, index] = (cohort.ranks == lowest) | from_all

    assigner = _Assigner(len(inventory), kind, {name for name in (*holders, *writers) if piece_key(name) in differing})
    # Large tensors go first, so that small ones can even out the load.
    forms = {
        name: assigner.assign(name, holders[name])
        for name in sorted(holders, key=lambda name: -holders[name][0].info.nbytes)
    }
    layout = Layout(
        entries,
        {name: forms[name][0][0] for name in holders},
        {name: forms[name][0][1] for name in holders},
        assigner.tables,
        {name: min(scopes.values()) for name, scopes in writers.items()},
        frozenset(per_rank),
        [(name, *form) for name, found in forms.items() for form in found[1:]],
        frozenset(assigner.differing),
        {name: list(scopes.values()) for name, scopes in writers.items() if len(scopes) > 1},
    )
    writes = {
        int(rank): row.tobytes() for cohort in cohorts for rank, row in zip(cohort.ranks, cohort.writes, strict=True)
    }
    loads = assigner.load.tolist()
    in_order = [writes[rank] for rank in range(len(inventory))]
    return SavePlan(layout.encode(), in_order, loads, sum(loads), tuple(sorted(assigner.unequal)))


class _Assigner:
    def __init__(self, world_size: int, kind: Kind, differing: set[Name]) -> None:
        self.tables: list[PackedTable] = []
        self._kind = kind
        self.differing = differing
        self.unequal = set[Name]()
        self.load = np.zeros(world_size, np.int64)
        self._numbers: dict[PackedTable, int] = {}
        self._replicas: dict[Any, tuple[Ints, bool]] = {}

    def assign(self, name: Name, holders: list[_Holder]) -> list[tuple[TensorInfo, int]]:
        """Choose the writers of one tensor. Returns each form that ranks hold it in, with the number of its table."""
        by_form: dict[Any, list[_Holder]] = {}
        if holders[0].info.role == Role.TRANSIENT:
            holders = holders[:1]
        for holder in holders:
            by_form.setdefault((holder.info[:4], holder.form), []).append(holder)
        if len(by_form) > 1:
            self._allow_variants(name, [alike[0] for alike in by_form.values()])
        return [(alike[0].info, self._assign_alike(name, alike)) for alike in by_form.values()]

    def _allow_variants(self, name: Name, variants: list[_Holder]) -> None:
        roles = [holder.info.role for holder in variants]
        is_optimizers = all(role in OPTIMIZER_ROLES for role in roles)
        if all(role == Role.BUFFER for role in roles):
            self.differing.add(name)
        elif is_optimizers and self._kind is Kind.LOCAL:
            self.unequal.add(name)
        else:
            first, second = map(_describe, variants[:2])
            text = f"cannot save {format_name(name)}: it is {first}, but {second}, or is sharded in another way there"
            if is_optimizers:
                raise UnshardableError(f"{text}. Save with kind='local'")
            raise CheckpointError(
                f"{text}. Mark what differs between ranks with PerRank, or give it names of its own with "
                "Parts(rename=...)"
            )

    def _assign_alike(self, name: Name, holders: list[_Holder]) -> int:
        info = holders[0].info
        everything = _table(holders)
        rows = everything.ranks.argsort(kind="stable")
        if info.role != Role.BOUND:
            full = rows[everything.sizes.prod(axis=1)[rows] > 0]
            groups = self._replica_groups(name, info, everything.take(full))
            ranks = everything.ranks[full]
            if self._kind is Kind.SHARDED and name not in self.differing:
                costs = ranks if info.role in _FROM_LOWEST else self.load[ranks]
                rows = full[best_of_groups(groups, costs)]
            elif info.nbytes or name not in self.differing:  # an empty variant needs rows, to say whose it is
                rows = full
        table = everything.take(rows)
        self.load += np.bincount(table.ranks, table.sizes.prod(axis=1) * info.itemsize, len(self.load)).astype(np.int64)
        chosen = np.zeros(len(everything.ranks), np.bool_)
        chosen[rows] = True
        start = 0
        for holder in holders:
            end = start + len(holder.cohort.ranks)
            holder.cohort.writes[:, holder.piece] = chosen[start:end]
            start = end
        packed = table.encode()
        if packed not in self._numbers:
            self._numbers[packed] = len(self.tables)
            self.tables.append(packed)
        return self._numbers[packed]

    def _replica_groups(self, name: Name, info: TensorInfo, table: Table) -> Ints:
        rows = np.hstack([table.starts, table.sizes])
        key = (info.shape, table.flat, rows.shape, rows.tobytes())
        if key not in self._replicas:
            groups = group_rows(rows)
            self._replicas[key] = groups, table.take(best_of_groups(groups, table.ranks)).tiles(info.shape)
        groups, is_whole = self._replicas[key]
        if is_whole:
            return groups
        is_optimizers = info.role == Role.ELEMENTWISE
        if is_optimizers and self._kind is Kind.LOCAL:
            self.unequal.add(name)
            return groups
        text = (
            f"cannot save {format_name(name)}: the pieces on {name_ranks(table.ranks.tolist())} do not make up "
            f"a tensor of shape {info.shape}. Every rank that holds some of it must list it"
        )
        if is_optimizers:
            raise UnshardableError(f"{text}. If they keep different state, save with kind='local'")
        raise CheckpointError(text)


def _describe(holder: _Holder) -> str:
    info = holder.info
    return f"{info.dtype}{list(info.shape)} ({info.role}) on rank {holder.cohort.ranks[0]}"


def _table(holders: list[_Holder]) -> Table:
    """List all the pieces, holder after holder."""
    flat, order, dims = holders[0].form
    ranks = np.concatenate([holder.cohort.ranks for holder in holders])
    rows = np.vstack([holder.cohort.regions[:, holder.column : holder.column + 2 * dims] for holder in holders])
    return Table(flat, order, ranks, rows[:, :dims], rows[:, dims:])
