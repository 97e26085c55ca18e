"""Several checkpoints as one: the mean of their floating weights, and all else from the newest.

A mean is worked out as it is read, a little at a time. So whatever can read a checkpoint can read an average, on any
layout, and with no more memory than a few buffers.
"""

import mmap
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Entry, Name, Region, Role, Saved, StoredPiece, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.regions import slabs
from ckpt_service.format.saved import is_under
from ckpt_service.interop.matching.state_dicts import weights_in_dicts
from ckpt_service.state.modules.tensors import stored_tensors
from ckpt_service.state.pieces import Shard, bits_of, dtype_named
from ckpt_service.state.restore_plan import Read
from ckpt_service.transfer.restore.fetch import run_reads

# A thread has a few tensors of this many elements at a time.
BATCH_ELEMENTS = 512 << 10
_BLOCK_BYTES = 64 << 10


class _Term(NamedTuple):
    """One checkpoint's part in a mean, and what it calls the tensor."""

    saved: Saved
    name: Name


class _Scratch(NamedTuple):
    """The tensors in which one thread works out a mean."""

    newest: Tensor
    total: Tensor
    values: Tensor
    rounded: Tensor
    differs: Tensor
    has_differed: Tensor

    @classmethod
    def of(cls, count: int, dtype: torch.dtype) -> Self:
        """They are mapped, since malloc would keep them for each thread that has had any."""
        wide = torch.float32
        if dtype.itemsize > 4 or dtype.is_complex:
            wide = torch.promote_types(dtype, wide)
        dtypes = wide, wide, wide, dtype, torch.bool, torch.bool
        maps = [mmap.mmap(-1, count * one.itemsize, mmap.MAP_PRIVATE) for one in dtypes]
        return cls(*(torch.frombuffer(memory, dtype=one) for memory, one in zip(maps, dtypes, strict=True)))


class Averaged(Saved):
    """`checkpoints` are in the order saved. Building it checks that each has the weights under the keys of `only`."""

    def __init__(self, checkpoints: Sequence[Saved], only: Collection[str] | None) -> None:
        newest = checkpoints[-1]
        self._checkpoints = checkpoints
        self._newest = newest
        self.path = newest.path
        self.step = newest.step
        self.world_size = newest.world_size
        self.entries = newest.entries
        self.tensors = newest.tensors
        self.values = newest.values
        self.offered = newest.offered
        self.per_rank = newest.per_rank
        self.unequal = newest.unequal
        self.differing = newest.differing
        self.constant = newest.constant
        self.writers = newest.writers
        weights = _weights(newest, only)
        names = [_names_in(saved, newest, weights) for saved in checkpoints]
        self._terms = {
            weight: [_Term(saved, own[weight]) for saved, own in zip(checkpoints, names, strict=True)]
            for weight in weights
        }
        keys = abbreviate(dict.fromkeys(name[0] for name in weights))
        steps = abbreviate((saved.step for saved in checkpoints), 20)
        self.notes = [*newest.notes, f"the weights of {keys} are the average of steps {steps}"]

    def own_region(self, name: Name) -> Region | None:
        return self._newest.own_region(name)

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        found = self._newest.locate(wanted)
        means = [(at, name, region) for at, (name, region) in enumerate(wanted) if name in self._terms and region.numel]
        # This reads their lists of pieces, so that damage there shows before anything is written.
        for number, saved in enumerate(self._checkpoints[:-1]):
            saved.locate([(self._terms[name][number].name, region) for _, name, region in means])
        for at, name, region in means:
            found[at] = [StoredPiece(region, _Mean(self._terms[name], region), 0)]
        return found

    def value(self, name: Name) -> bytes:
        return self._newest.value(name)

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        return self._newest.rank_values(name, ranks)


class _Mean:
    """Implements `Stream` with the mean over a region, in the dtype that the last of the `terms` has."""

    block_bytes = _BLOCK_BYTES

    def __init__(self, terms: list[_Term], region: Region) -> None:
        self._terms = terms
        self._region = region
        saved, name = terms[-1]
        self._shape = saved.tensors[name].shape
        self._dtype = _dtype(terms[-1])
        self.size = region.numel * self._dtype.itemsize
        self.identity: str | None = f"the mean of {len(terms)} up to {saved.path}: {name} {region}"
        if any(term.name in term.saved.differing for term in terms):
            self.identity = None  # each rank reads its own

    def read_into(self, offset: int, into: memoryview) -> None:
        first = offset // self._dtype.itemsize
        whole = torch.frombuffer(into, dtype=self._dtype)
        scratch = _Scratch.of(min(len(whole), BATCH_ELEMENTS), self._dtype)
        for start in range(0, len(whole), BATCH_ELEMENTS):
            mean = whole[start : start + BATCH_ELEMENTS]
            self._fill(first + start, mean, _Scratch(*(tensor[: len(mean)] for tensor in scratch)))

    def _fill(self, start: int, mean: Tensor, scratch: _Scratch) -> None:
        """An element that is the same in all keeps its bits, which a sum and a division might not leave it."""
        newest, total, values, rounded, differs, has_differed = scratch
        self._read(self._terms[-1], start, mean)
        newest.copy_(mean)
        total.zero_()
        has_differed.zero_()
        for term in self._terms[:-1]:
            self._read(term, start, values)
            has_differed |= torch.ne(bits_of(values), bits_of(newest), out=differs)
            total += values
        if not has_differed.any():
            return
        _require_unquantized(self._terms[-1])
        total += newest
        total /= len(self._terms)
        rounded.copy_(total)
        torch.where(has_differed, bits_of(rounded), bits_of(mean), out=bits_of(mean))

    def _read(self, term: _Term, start: int, into: Tensor) -> None:
        run_reads(term.saved, [Read(term.name, shard) for shard in self._shards(start, into)])

    def _shards(self, start: int, into: Tensor) -> Iterator[Shard]:
        """Say which parts of the tensor the region's elements from `start` on are."""
        region = self._region
        if region.flat:
            yield Shard(self._shape, Region.span(region.starts[0] + start, len(into), region.order), into)
            return
        for box, offset, _ in slabs(Region.span(start, len(into)), region.sizes):
            starts = tuple(outer + inner for outer, inner in zip(region.starts, box.starts, strict=True))
            yield Shard(self._shape, Region(starts, box.sizes), into[offset : offset + box.numel].view(box.sizes))


def _weights(saved: Saved, only: Collection[str] | None) -> list[Name]:
    """List the floating parameters and buffers of its modules. With no module, list those of its plain state dicts."""
    modules = [key for key, entry in saved.entries.items() if entry is Entry.MODULE]
    if modules:
        keys = {key for key in modules if only is None or is_under(key, only)}
        roles = Role.PARAMETER, Role.BUFFER
        names = [name for name, info in saved.tensors.items() if name[0] in keys and info.role in roles]
    else:
        names = weights_in_dicts(saved, only)
    dtypes = {name: _dtype(_Term(saved, name)) for name in names}
    if weights := [name for name, dtype in dtypes.items() if dtype.is_floating_point or dtype.is_complex]:
        return weights
    raise MismatchError(
        f"{saved.path} has no model's weights to average under {abbreviate(only or saved.entries)}: leave out average"
    )


def _names_in(saved: Saved, newest: Saved, weights: list[Name]) -> dict[Name, Name]:
    """Find what a checkpoint has stored each weight as. A tied one may be under another of its names."""
    modules = {name[0] for name in weights if saved.entries.get(name[0]) is Entry.MODULE}
    ties = {(key, alias): stored for key in modules for alias, stored in stored_tensors(saved, key).items()}
    names = {weight: ties.get((weight[0], weight[1]), weight) for weight in weights}
    problems = []
    for weight, name in names.items():
        shape = newest.tensors[weight].shape
        if name not in saved.tensors:
            problems.append(f"{format_name(weight)} (missing)")
        elif saved.tensors[name].shape != shape:
            problems.append(f"{format_name(weight)} ({saved.tensors[name].shape}, and {shape} at step {newest.step})")
        elif name in saved.unequal:
            problems.append(f"{format_name(weight)} (different on each rank that saved it)")
    if problems:
        raise MismatchError(f"{saved.path} cannot be part of the average: {abbreviate(problems, 20)}")
    return names


def _dtype(term: _Term) -> torch.dtype:
    with parsing(term.saved.path):
        return dtype_named(term.saved.tensors[term.name].dtype)


def _require_unquantized(term: _Term) -> None:
    """The mean of codes and the mean of their scales do not make the mean of the weights."""
    saved, name = term
    is_inside_subclass = len(name) > 2 and saved.entries[name[0]] is Entry.MODULE
    has_narrow_part = is_inside_subclass and any(
        other[:2] == name[:2] and not info.dtype.startswith(("float16", "float32", "bfloat16"))
        for other, info in saved.tensors.items()
    )
    if has_narrow_part or saved.tensors[name].itemsize == 1:
        raise MismatchError(
            f"{format_name(name)} is quantized and differs between the checkpoints, so it has no average. "
            "Average checkpoints that were saved before the model was quantized"
        )
