"""A restore on one rank, worked out in full before any live state is written."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Name, Region, Saved, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.state import codec
from ckpt_service.state.pieces import Shard, dtype_name, dtype_named
from ckpt_service.state.sharding.dtensor import Locator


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
    locator: Locator = field(default_factory=Locator)
    # First `probes` are read, into memory of our own, and `checks` look at them. Only then are `reads`
    # made, into live memory, and `finishers` run.
    probes: list[Read] = field(default_factory=list)
    checks: list[Callable[[], None]] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    finishers: list[Callable[[], Any]] = field(default_factory=list)
    module_storages: Callable[[], Container[int]] = set  # of every module in the state, restored or not
    # Of the restored modules' parameters and buffers.
    weights_wanted: int = 0
    weights_found: int = 0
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

    def refuse(self, what: str, item: str) -> None:
        self._problems.setdefault(what, []).append(item)

    def raise_problems(self, wants_tensors: bool = False) -> None:
        """Even a restore that is not strict must restore something: a weight, or else a tensor, if there are any."""
        is_empty = not (self.weights_found if self.weights_wanted else self.reads or self.probes)
        is_empty &= bool(self.weights_wanted or wants_tensors or not self.finishers)
        problems = self._problems | (self._mismatches if self.strict or is_empty else {})
        if not problems:
            return
        if is_empty or self.weights_found < self.weights_wanted:
            advice = "If it has them under other names, give Source(path, keys=..., rename=...)"
            advice = f"{'No tensor of the state fits' if is_empty else 'Some weights do not fit'}. {advice}"
        else:
            skipping = "" if self._problems else ", or strict=False to leave the rest as it is"
            advice = f"Pass only=[...] to choose state keys{skipping}"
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
        """RestorePlan to read `name` into `shard`. Returns False after reporting why it cannot be."""
        stored, live = self.saved.tensors[name], shard.tensor.dtype
        if stored.shape != shard.shape:
            self.mismatch("of another shape", f"{format_name(name)} (saved {stored.shape}, here {shard.shape})")
            return False
        if not self.agrees(name, shard.region):
            return False
        if (dtype := self.dtype(name)) != live:
            change = f"from {stored.dtype} to {dtype_name(live)}"
            if not torch.can_cast(dtype, live):
                self.mismatch(f"cannot be cast {change}", format_name(name))
                return False
            self.note(f"cast {change}", format_name(name))
        self.reads.append(Read(name, shard))
        return True

    def claim(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor outside the modules may be written in place, as it shares memory with nothing else."""
        local = self.locator.shard(tensor, ("a tensor of the state",)).tensor
        if not local.numel():
            return True
        shared = local.data_ptr() in self._claimed or local.untyped_storage().data_ptr() in self.module_storages()
        self._claimed.add(local.data_ptr())
        return not shared and 0 not in local.stride() and not local.is_conj()

    def agrees(self, name: Name, region: Region | None = None) -> bool:
        """Report a name that differed between the saving ranks, unless this rank wants just the `region` it saved."""
        if name not in self.saved.diverged:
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

    def value(self, name: Name, piece: Callable[..., torch.Tensor] | None = None) -> Any:
        return codec.decode(self.saved.value(name), self.saved.path, piece, objects=self.saved.objects)

    @contextmanager
    def fields_of(self, name: Name, *fields: str) -> Iterator[list[Any]]:
        """Give fields of the stored dict `name`, inside a block that treats a wrong structure as damage."""
        header = self.value(name)
        with parsing(self.saved.path):
            yield [header[key] for key in fields]
