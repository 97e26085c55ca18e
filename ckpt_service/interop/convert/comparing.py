"""Finding what differs between two checkpoints of any formats and layouts, in bounded memory."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Entry, Name, Region, Role, Saved, values
from ckpt_service.format.envelope import parsing
from ckpt_service.format.saved import is_under
from ckpt_service.interop.matching.finding import STEPS
from ckpt_service.progress import OnProgress, Tally
from ckpt_service.state.merged import places, union_of
from ckpt_service.state.modules.tensors import stored_names
from ckpt_service.state.optimizers.stored import StoredOptimizer
from ckpt_service.state.pieces import Shard, bytes_of, dtype_name, dtype_named
from ckpt_service.state.restore_plan import Read
from ckpt_service.state.union import headers
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Verbatim
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.transfer.restore.fetch import run_reads

# Of each checkpoint, this many elements are in memory at a time.
BATCH_ELEMENTS = 4 << 20


@dataclass
class Difference:
    """For tensors of one shape, it counts the `elements` that differ, and has the `largest` absolute difference."""

    name: str
    how: str
    elements: int = 0
    largest: float = 0.0


@dataclass
class Comparison:
    compared: int = 0
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Stored(NamedTuple):
    """Stands for a tensor that has not been read."""

    name: Name


def compare(a: Saved, b: Saved, only: Collection[str] | None, on_progress: OnProgress | None = None) -> Comparison:
    """Compare all but the step, the metrics and the random states."""
    result = Comparison()
    sides = (a, b)
    if unknown := [key for key in only or () if not any(is_under(one, [key]) for one in (*a.entries, *b.entries))]:
        raise MismatchError(f"neither checkpoint has {abbreviate(unknown)}; the first has {abbreviate(a.entries)}")
    keys = [key for key in dict.fromkeys([*a.entries, *b.entries]) if only is None or is_under(key, only)]
    keys = [key for key in keys if key not in STEPS or (key in a.entries and key in b.entries)]
    if a.world_size != b.world_size:
        per_rank = [key for key in keys if a.entries.get(key) is b.entries.get(key) is Entry.PER_RANK]
        keys = [key for key in keys if key not in per_rank]
        result.notes += [f"{key} is not compared, since it is of other ranks in each" for key in per_rank]
    first, second = (_leaves(saved, keys) for saved in sides)
    pairs: dict[str, tuple[Name, Name]] = {}
    for name in dict.fromkeys([*first, *second]):
        if name not in second:
            result.differences += _only_in("first", name, first, second)
            continue
        if name not in first:
            result.differences += _only_in("second", name, second, first)
            continue
        result.compared += 1
        one = first[name]
        two = second[name]
        if not (isinstance(one, _Stored) and isinstance(two, _Stored)):
            if (found := _compare_values(name, _value(a, one), _value(b, two))) is not None:
                result.differences.append(found)
        elif _is_each_ranks(a, one.name) or _is_each_ranks(b, two.name):
            if not (isinstance(a, Checkpoint) and isinstance(b, Checkpoint) and a.world_size == b.world_size):
                result.differences.append(Difference(name, "has a value for each rank, so it cannot be compared"))
            elif _ranks_bytes(a, one.name) != _ranks_bytes(b, two.name):
                result.differences.append(Difference(name, "differs on some rank"))
        elif a.tensors[one.name].shape != b.tensors[two.name].shape:
            shapes = f"{list(a.tensors[one.name].shape)} and {list(b.tensors[two.name].shape)}"
            result.differences.append(Difference(name, f"has the shapes {shapes}"))
        else:
            pairs[name] = one.name, two.name
    result.differences += _compare_stored(a, b, pairs, on_progress)
    return result


def _leaves(saved: Saved, keys: list[str]) -> dict[str, Any]:
    """List tensors and values under dotted names, which do not depend on the layout or on the tool."""

    def decode(data: bytes, name: Name) -> Any:
        lifted = {"piece": lambda label, *_: _Stored((*name, label)), "local": lambda local: local}
        return codec.decode(data, saved.path, lifted, cpu=True, objects=saved.objects, classes=Verbatim())

    def item(name: Name) -> Any:
        if name in saved.tensors:
            return _Stored(name)
        return decode(saved.value(name), name)

    tree: dict[str, Any] = {}
    for key in (key for key in keys if key in saved.entries):
        if (entry := saved.entries[key]) is Entry.MODULE:
            tree[key] = {name: item((key, stored)) for name, stored in stored_names(saved, key).items()}
        elif entry is Entry.OPTIMIZER:
            stored = StoredOptimizer.read(saved, key, Verbatim(), cpu=True)
            tree[key] = _optimizer(
                stored, {name: {f: item((key, *name, f)) for f in fs} for name, fs in stored.fields.items()}
            )
            tree[key] |= union_of([{}, *(item(part.extras) for part in stored.parts if part.extras)])
        elif entry is Entry.PER_RANK:
            tree[key] = [data and decode(data, (key,)) for data in saved.rank_values((key,), range(saved.world_size))]
        else:
            tree[key] = union_of(decode(data, (key,)) for data in headers(saved, key))
    with parsing(saved.path):
        found = places(tree, _Stored | Tensor)
        return {_dotted(name): container[key] for name, (container, key, is_leaf) in found if is_leaf}


def _only_in(which: str, name: str, held: Mapping[str, Any], other: Mapping[str, Any]) -> list[Difference]:
    """Report a name that one side lacks, unless it has the tensor: safetensors has only one name of a tied pair."""
    if isinstance(held[name], _Stored) and any(held[name] == held[one] for one in held if one in other):
        return []
    return [Difference(name, f"only in the {which}")]


def _optimizer(stored: StoredOptimizer, states: Mapping[tuple[str, str], Any]) -> dict[Any, Any]:
    """Give the state by parameter. A setting is there once if all groups share it, and otherwise by parameter too."""
    has_several = len({module for group in stored.groups for module, _ in group.parameters}) > 1
    label = {name: name[1] for group in stored.groups for name in group.parameters}
    if has_several:
        label = {name: ".".join(name) for name in label}
    settings: dict[str, dict[str, Any]] = {}
    for group in stored.groups:
        for setting, value in group.settings.items():
            settings.setdefault(setting, {}).update(dict.fromkeys(map(label.get, group.parameters), value))  # type: ignore[arg-type]
    shared: dict[str, Any] = dict(settings)
    for setting, found in settings.items():
        if len(set(map(repr, found.values()))) == 1:
            shared[setting] = next(iter(found.values()))
    other = union_of([{}, *(part.other for part in stored.parts)])
    return {"state": {label.get(name, name[1]): state for name, state in states.items()} | other, "settings": shared}


def _dotted(name: str) -> str:
    return re.sub(r"\['?([^\]']*)'?\]", r".\1", name)


def _is_each_ranks(saved: Saved, name: Name) -> bool:
    return saved.tensors[name].role is Role.BOUND or name in saved.unequal or name in saved.differing


def _ranks_bytes(checkpoint: Checkpoint, name: Name) -> list[int]:
    """Hash what each rank has stored of a tensor."""
    found = []
    for rank in range(checkpoint.world_size):
        for extent in (checkpoint.extent(rank, *piece) for piece in checkpoint.pieces_of(rank) if piece[0] == name):
            digest = xxh3_64(seed=rank)
            for start in range(extent.start, extent.end, BATCH_ELEMENTS):
                digest.update(extent.stream.read(start, min(start + BATCH_ELEMENTS, extent.end)))
            found.append(digest.intdigest())
    return found


def _read(saved: Saved, spans: list[tuple[Name, int, int]]) -> list[Tensor]:
    infos = [saved.tensors[name] for name, _, _ in spans]
    tensors = [
        torch.empty(count, dtype=dtype_named(info.dtype)) for (_, _, count), info in zip(spans, infos, strict=True)
    ]
    reads = [
        Read(name, Shard(info.shape, Region.span(start, count), tensor))
        for (name, start, count), info, tensor in zip(spans, infos, tensors, strict=True)
    ]
    run_reads(saved, reads)
    return tensors


def _value(saved: Saved, item: Any) -> Any:
    """Read the tensors in a value that has few of them."""
    if isinstance(item, _Stored):
        shape = saved.tensors[item.name].shape
        return _read(saved, [(item.name, 0, math.prod(shape))])[0].view(shape)
    if isinstance(item, values.Tagged):
        return values.Tagged(item[0], _value(saved, item[1]))
    if isinstance(item, dict):
        return {key: _value(saved, inner) for key, inner in item.items()}
    if type(item) not in (list, tuple):
        return item
    return [_value(saved, inner) for inner in item]


def _compare_values(name: str, one: Any, two: Any) -> Difference | None:
    if isinstance(one, Tensor) and isinstance(two, Tensor) and one.shape == two.shape:
        return _conclude(_count(Difference(name, ""), one.flatten(), two.flatten()), one.numel(), one.dtype, two.dtype)

    def encoded(value: Any) -> bytes:
        return values.encode(value, (name,), codec.torch_object, canonical=True)

    if one is two or encoded(one) == encoded(two):
        return None
    return Difference(name, f"is {one!r:.60} and {two!r:.60}")


def _compare_stored(
    a: Saved, b: Saved, pairs: Mapping[str, tuple[Name, Name]], on_progress: OnProgress | None
) -> Iterator[Difference]:
    counts = {name: math.prod(a.tensors[stored].shape) for name, (stored, _) in pairs.items()}
    found = {name: Difference(name, "") for name in pairs}
    tally = Tally(sum(a.tensors[stored].nbytes for stored, _ in pairs.values()), on_progress)
    spans = [
        (name, start, min(BATCH_ELEMENTS, count - start))
        for name, count in counts.items()
        for start in range(0, count, BATCH_ELEMENTS)
    ]
    ends = itertools.accumulate(count for _, _, count in spans)
    for _, batch in itertools.groupby(zip(spans, ends, strict=True), lambda item: (item[1] - 1) // BATCH_ELEMENTS):
        names, starts, sizes = zip(*(span for span, _ in batch), strict=True)
        firsts, seconds = (
            _read(saved, list(zip([pairs[name][side] for name in names], starts, sizes, strict=True)))
            for side, saved in enumerate((a, b))
        )
        for name, one, two in zip(names, firsts, seconds, strict=True):
            _count(found[name], one, two)
            tally.add(one.nbytes)
    for name, (first, second) in pairs.items():
        dtypes = dtype_named(a.tensors[first].dtype), dtype_named(b.tensors[second].dtype)
        yield from filter(None, [_conclude(found[name], counts[name], *dtypes)])


def _count(difference: Difference, one: Tensor, two: Tensor) -> Difference:
    """Add the elements that differ: in any bit if the dtypes are equal, and otherwise in value."""
    if one.is_complex() or two.is_complex():
        wide = torch.complex128
    else:
        wide = torch.float64
    if one.dtype == two.dtype:
        first = bytes_of(one.contiguous())
        second = bytes_of(two.contiguous())
        if torch.equal(first, second):
            return difference
        differs = (first != second).view(-1, one.itemsize).any(dim=1)
    else:
        differs = ~torch.isclose(one.to(wide), two.to(wide), 0, 0, equal_nan=True)
    if count := int(differs.sum()):
        gaps = (one.to(wide)[differs] - two.to(wide)[differs]).abs().nan_to_num(math.inf, math.inf)
        difference.elements += count
        difference.largest = max(difference.largest, gaps.max().item())
    return difference


def _conclude(difference: Difference, numel: int, first: torch.dtype, second: torch.dtype) -> Difference | None:
    clauses = []
    if first != second:
        clauses.append(f"has the dtypes {dtype_name(first)} and {dtype_name(second)}")
    if difference.elements:
        clauses.append(f"differs in {difference.elements:,} of {numel:,} elements, by up to {difference.largest:.3g}")
    difference.how = ", and ".join(clauses)
    if not clauses:
        return None
    return difference
