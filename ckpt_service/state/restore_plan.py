"""A restore on one rank, worked out in full before any live state is written."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Name, Region, Saved, Shape, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.layout import OPTIMIZER_ROLES
from ckpt_service.state import resizing
from ckpt_service.state.casts import narrows
from ckpt_service.state.pieces import Shard, dtype_name, dtype_named
from ckpt_service.state.sharding.dtensor import Locator, is_opaque
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Classes

_OF_ANOTHER_SHAPE = "of another shape"


class Read(NamedTuple):
    """Fill `shard` from the stored tensor `name`."""

    name: Name
    shard: Shard


@dataclass
class RestorePlan:
    saved: Saved
    rank: int
    world_size: int
    strict: bool
    buffers: str | None = None  # as for a Checkpointer
    skipped: Collection[str] = ()  # keys that it leaves alone, whatever the checkpoint has
    resize: bool = False  # as for a Source
    hyperparameters: str | None = None  # likewise
    locator: Locator = field(default_factory=Locator)
    # First `probes` are read, into memory of our own, and `checks` look at them. Only then is live memory written:
    # the modules' `reads` are made, they run their `load_code`, the other reads are made, and `finishers` run.
    probes: list[Read] = field(default_factory=list)
    checks: list[Callable[[], None]] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    module_reads: int = 0  # how many of the reads, from the first, are for modules
    load_code: list[tuple[str, Callable[[], Any]]] = field(default_factory=list)  # each with what it loads
    finishers: list[Callable[[], Any]] = field(default_factory=list)
    undo: list[Callable[[], Any]] = field(default_factory=list)  # what planning has changed, if nothing is written
    live_tensors: Callable[[], Sequence[torch.Tensor]] = list  # the parameters and buffers of the state
    converted: set[tuple[str, str]] = field(default_factory=set)  # tensors that only load code can find a value for
    aliases: dict[tuple[str, str], str] = field(default_factory=dict)  # ties whose other name this rank lacks
    # By key: what the checkpoint has and this rank has no place for, and whether that is a mismatch or only a note.
    leftovers: dict[str, list[tuple[str, str, bool]]] = field(default_factory=dict)
    module_storages: Callable[[], Container[int]] = set  # of every module in the state, restored or not
    # Of the restored modules' parameters and buffers.
    weights_wanted: int = 0
    weights_found: int = 0
    resized: set[tuple[Shape, Shape]] = field(default_factory=set)  # the saved and the live shape of such tensors
    _mismatches: dict[str, list[str]] = field(default_factory=dict)
    _claimed: set[int] = field(default_factory=set)
    _problems: dict[str, list[str]] = field(default_factory=dict)
    _notes: dict[str, list[str]] = field(default_factory=dict)

    def note(self, what: str, item: str) -> None:
        """Tell the user `what` happened to `item`. Items with the same `what` share a note."""
        self._notes.setdefault(what, []).append(item)

    def mismatch(self, what: str, item: str) -> None:
        """Fail a strict restore. Any other notes it, and the caller leaves `item` alone."""
        self._mismatches.setdefault(what, []).append(item)
        if not self.strict:
            self.note(f"not restored, {what}", item)

    def leave(self, key: str, what: str, items: Iterable[str], is_mismatch: bool = True) -> None:
        """Report what this rank does not take. It counts only if no other rank that restores `key` takes it either."""
        found = self.leftovers.setdefault(key, [])
        for item in items:
            if self.world_size > 1:
                found.append((what, item, is_mismatch))
            elif is_mismatch:
                self.mismatch(what, item)
            else:
                self.note(what, item)

    def refuse(self, what: str, item: str) -> None:
        self._problems.setdefault(what, []).append(item)

    def raise_problems(self, wants_tensors: bool = False) -> None:
        """Even a restore that is not strict must restore something: a weight, or else a tensor, if there are any."""
        if self.weights_wanted:
            is_empty = not self.weights_found
        elif self.reads or self.probes:
            is_empty = False
        else:
            is_empty = wants_tensors or not (self.finishers or self.load_code)
        problems = dict(self._problems)
        if self.strict or is_empty:
            problems |= self._mismatches
        if not problems:
            return
        for what, item, is_mismatch in (one for found in self.leftovers.values() for one in found):
            if is_mismatch and (self.strict or is_empty):
                problems.setdefault(what, []).append(item)
        renaming = "If it has them under other names, give Source(path, keys=..., rename=...)"
        if is_empty:
            advice = f"No tensor of the state fits. {renaming}"
        elif self.weights_found < self.weights_wanted:
            advice = f"Some weights do not fit. {renaming}"
        elif self._problems:
            advice = "Pass only=[...] to choose state keys"
        else:
            advice = "Pass only=[...] to choose state keys, or strict=False to leave the rest as it is"
        if _OF_ANOTHER_SHAPE in problems and not self.resize:
            advice += ". To keep the saved values of a tensor that has grown or shrunk, give Source(path, resize=True)"
        lines = "".join(f"\n  {what}: {abbreviate(items, 20)}" for what, items in problems.items())
        raise MismatchError(f"{self.saved.path} does not fit the state:{lines}\n{advice}.")

    @property
    def notes(self) -> list[str]:
        own = [f"{what}: {', '.join(dict.fromkeys(items))}" for what, items in self._notes.items()]
        return [*self.saved.notes, *own]

    def dtype(self, name: Name) -> torch.dtype:
        with parsing(self.saved.path):
            info = self.saved.tensors[name]
            dtype = dtype_named(info.dtype)
            if dtype.itemsize != info.itemsize:
                raise ValueError(f"{format_name(name)} has the wrong item size for {info.dtype}")
        return dtype

    def fill(self, name: Name, shard: Shard) -> bool:
        """Plan to read `name` into `shard`. Returns False after reporting why it cannot be."""
        stored = self.saved.tensors[name]
        live = shard.tensor.dtype
        if stored.shape != shard.shape and not self.may_resize(name, shard.shape):
            self.mismatch(_OF_ANOTHER_SHAPE, f"{format_name(name)} (saved {stored.shape}, here {shard.shape})")
            return False
        if not self.agrees(name, shard.region):
            return False
        if (dtype := self.dtype(name)) != live:
            change = f"from {stored.dtype} to {dtype_name(live)}"
            if not torch.can_cast(dtype, live):
                self.mismatch(f"cannot be cast {change}", format_name(name))
                return False
            self.note(f"cast {change}", format_name(name))
        if name in self.saved.differing and shard.region.numel and self.saved.own_region(name) != shard.region:
            self._note_lowest(name)
        if stored.shape != shard.shape:
            self._note_resized(name, shard.shape)
        self.read(name, shard)
        return True

    def may_resize(self, name: Name, shape: Shape) -> bool:
        return self.resize and len(self.saved.tensors[name].shape) == len(shape)

    def read(self, name: Name, shard: Shard) -> None:
        """Plan to read `name` into a shard that is known to fit."""
        saved = self.dtype(name)
        live = shard.tensor.dtype
        for part in resizing.overlap(shard, self.saved.tensors[name].shape):
            if saved != live and narrows(saved, live):  # a read into no memory, which only finds what would overflow
                self.probes.append(Read(name, part._replace(tensor=torch.empty_like(part.tensor, device="meta"))))
            self.reads.append(Read(name, part))

    def claim(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor outside the modules may be written in place, as it shares memory with nothing else."""
        if is_opaque(tensor):
            return False
        local = self.locator.shard(tensor, ("a tensor of the state",)).tensor
        if not local.numel():
            return True
        shared = local.data_ptr() in self._claimed or local.untyped_storage().data_ptr() in self.module_storages()
        self._claimed.add(local.data_ptr())
        return not shared and 0 not in local.stride() and not local.is_conj()

    def agrees(self, name: Name, region: Region | None = None) -> bool:
        """Report a name that differed between the saving ranks, unless this rank wants just the `region` it saved."""
        if name not in self.saved.unequal:
            return True
        is_own = region is None or not region.numel or self.saved.own_region(name) == region
        if self.saved.world_size != self.world_size or not is_own:
            count = self.saved.world_size
            self.mismatch(
                f"different on each of the {count} ranks that saved, so only the same layout can restore",
                format_name(name),
            )
            return False
        return True

    def is_own(self, name: Name) -> bool:
        """Whether this very rank stored the value `name`, in a save by as many ranks."""
        saved = self.saved
        is_there = saved.world_size == self.world_size and name in saved.values
        return is_there and saved.rank_values(name, [self.rank])[0] is not None

    def value(
        self,
        name: Name,
        lifted: Mapping[str, Callable[..., Any]] | None = None,
        live: Callable[[], Any] = tuple,
        unfit: Any = None,
    ) -> Any:
        """Decode a value, with the classes of what `live` gives. Returns `unfit` if one is not known."""
        saved = self.saved
        classes = Classes(live)
        if name in saved.differing and not self.is_own(name):
            self._note_lowest(name)
        value = codec.decode(saved.value(name), saved.path, lifted, objects=saved.objects, classes=classes)
        if self.knows(classes, format_name(name)):
            return value
        return unfit

    def knows(self, classes: Classes, label: str) -> bool:
        """Report the classes that were missing when `label` was decoded."""
        for name in dict.fromkeys(classes.missing):
            self.mismatch(
                "of a class that the state has no instance of here; allow it with torch.serialization.add_safe_globals",
                f"{label} ({name})",
            )
        return not classes.missing

    def _note_resized(self, name: Name, shape: Shape) -> None:
        stored = self.saved.tensors[name]
        what = resizing.change_of(stored.shape, shape)
        if stored.role in OPTIMIZER_ROLES:
            self.note(f"moments that {what}, with zeros in any new part", format_name(name))
        else:
            self.resized.add((stored.shape, shape))
            self.note(what, f"{format_name(name)} (from {stored.shape} to {shape})")

    def _note_lowest(self, name: Name) -> None:
        self.note("different on each rank that saved, and restored as the lowest rank's", format_name(name))
