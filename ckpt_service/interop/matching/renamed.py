"""One of our own checkpoints under other state keys or tensor names."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ckpt_service.format import Entry, Name, Region
from ckpt_service.format.envelope import parsing
from ckpt_service.format.saved import Saved, StoredPiece, chosen_keys, is_under
from ckpt_service.interop.matching.naming import new_names
from ckpt_service.interop.matching.state_dicts import DICTS
from ckpt_service.source import Source
from ckpt_service.state.modules.tensors import stored_names
from ckpt_service.state.optimizers.owners import Owners
from ckpt_service.state.parts import is_module
from ckpt_service.state.sharding.dtensor import Locator
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Verbatim


def as_asked(saved: Saved, source: Source, state: Mapping[str, Any] | None) -> Saved:
    """Apply the source's `keys` and `rename`, and resolve a prefix that all of a model's names share."""
    # A dotted path leads into a plain state dict.
    paths = [old for old in (source.keys or {}).values() if saved.entries.get(old.partition(".")[0]) not in DICTS]
    chosen_keys(saved, paths)
    # The members of a container, and the optimizers inside one, move with it.
    moved = {
        key: new + key.removeprefix(old)
        for new, old in (source.keys or {}).items()
        for key, entry in saved.entries.items()
        if is_under(key, [old]) or (entry is Entry.OPTIMIZER and key.startswith(f"{old}."))
    }
    keys = {old: old for old in saved.entries if old not in moved.values()} | moved
    names = {}
    notes = list(saved.notes)
    for old, new in keys.items():
        module = (state or {}).get(new)
        is_wanted = is_module(module) and (source.only is None or is_under(new, source.only))
        if saved.entries[old] is Entry.MODULE and (source.rename or is_wanted):
            stored = list(stored_names(saved, old))
            if not source.rename and isinstance(module, nn.Module) and _starts_alike(module, stored):
                continue
            target = None
            if is_module(module):
                target = Owners({new: module}, Locator()).by_name(new)
            if source.rename or not any(name in (target or ()) for name in stored):
                said: list[str] = []
                names[old] = new_names(stored, source.rename, target, said.append)
                notes += [f"{new}: {text}" for text in said]
    if moved or names:
        return _Renamed(saved, keys, names, notes)
    return saved


def _starts_alike(module: nn.Module, stored: Sequence[str]) -> bool:
    """Look for a quick sign that the names need no change, which spares a walk over the model."""
    first = next((name for name, _ in module.named_parameters()), None)
    return first in stored and "module" not in str(first).split(".")


class _Renamed(Saved):
    """A checkpoint under other keys and names."""

    def __init__(self, saved: Saved, keys: dict[str, str], names: dict[str, dict[str, str]], notes: list[str]) -> None:
        self._saved = saved
        self._keys = keys | {"": ""}
        self._names = names
        self.path = saved.path
        self.step = saved.step
        self.world_size = saved.world_size
        self.notes = notes
        self.objects = saved.objects
        self.entries = {new: saved.entries[old] for old, new in keys.items()}
        self.offered = list(self.entries)
        new_of = {old: self._new(old) for old in (*saved.tensors, *saved.values) if old[0] in self._keys}
        self._old = {new: old for old, new in new_of.items()}
        self.tensors = {new_of[old]: info for old, info in saved.tensors.items() if old in new_of}
        self.values, self.per_rank, self.unequal, self.differing, self.constant = (
            {new_of[old]: None for old in found if old in new_of}
            for found in (saved.values, saved.per_rank, saved.unequal, saved.differing, saved.constant)
        )
        self.writers = {new_of[old]: ranks for old, ranks in saved.writers.items() if old in new_of}

    def own_region(self, name: Name) -> Region | None:
        if name not in self._old:
            return None
        return self._saved.own_region(self._old[name])

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        return self._saved.locate([(self._old[name], region) for name, region in wanted])

    def value(self, name: Name) -> bytes:
        return self._converted(name, self._saved.value(self._old[name]))

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        if name not in self._old:
            return [None] * len(ranks)
        found = self._saved.rank_values(self._old[name], ranks)
        return [data and self._converted(name, data) for data in found]

    def _converted(self, name: Name, data: bytes) -> bytes:
        key = self._old[name][0]
        entry = self.entries.get(name[0])
        if len(name) > 1 or entry not in (Entry.MODULE, Entry.OPTIMIZER):
            return data
        header = codec.decode(data, self.path, classes=Verbatim())
        with parsing(self.path):
            if entry is Entry.MODULE:
                if key in self._names:
                    header.pop("versions", None)
                pairs = header["names"].items()
                header["names"] = {self._member(key, alias)[1]: self._member(key, to)[1] for alias, to in pairs}
            else:
                for part in header.get("parts", [header]):
                    part["parameters"] = [self._members(group) for group in part["parameters"]]
                    if part["frozen"]:
                        part["frozen"] = self._members(part["frozen"])
        return codec.encode(header, name)

    def _new(self, old: Name) -> Name:
        entry = self._saved.entries.get(old[0])
        key = self._keys[old[0]]
        if entry is Entry.MODULE and len(old) >= 2:
            return *self._member(old[0], old[1]), *old[2:]
        if entry is Entry.OPTIMIZER and len(old) >= 4:
            return key, *self._member(old[1], old[2]), *old[3:]
        return key, *old[1:]

    def _member(self, key: str, name: str) -> tuple[str, str]:
        # The optimizer of a model that another has displaced must not be taken for the newcomer's.
        return self._keys.get(key, f"the saved {key}"), self._names.get(key, {}).get(name, name)

    def _members(self, by_turns: list[str]) -> list[str]:
        return [part for pair in zip(by_turns[::2], by_turns[1::2], strict=True) for part in self._member(*pair)]
