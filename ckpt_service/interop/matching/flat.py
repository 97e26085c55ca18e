"""Filling a nested dict in place from any checkpoint, by dotted names, as DCP's `load` does."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import MANIFEST, Entry, Name, Saved
from ckpt_service.format.envelope import parsing
from ckpt_service.interop.formats.detect import read_foreign
from ckpt_service.interop.formats.lazy import LazyTensor
from ckpt_service.interop.matching.foreign import Foreign
from ckpt_service.interop.matching.state_dicts import DICTS
from ckpt_service.state.merged import places
from ckpt_service.state.modules.tensors import stored_tensors
from ckpt_service.state.pieces import Shard, device_of_type
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.state.sharding.dtensor import is_wrapper
from ckpt_service.state.union import headers
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Classes, walk
from ckpt_service.storage.run import Candidate
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.transfer.restore.fetch import run_fetches, run_reads
from ckpt_service.transfer.restore.plan import plan_fetches


class StateDictFiller:
    """Building it checks names, shapes and coverage, and writes nothing. With `is_partial`, names may be missing."""

    @torch.no_grad()
    def __init__(
        self, candidate: Candidate, tree: dict[Any, Any], rank: int, world_size: int, is_partial: bool
    ) -> None:
        self._tree = tree
        everywhere = dict(places(tree))
        self._places = {name: place for name, place in everywhere.items() if place.is_leaf}
        saved = _open(candidate, everywhere.keys(), self._places.keys(), rank, world_size)
        plan = RestorePlan(saved, rank, world_size, strict=True)
        self._plan = plan
        self.path = saved.path
        self._values = dict[str, Any]()
        found = self._find(frozenset())
        missing = [name for name in self._places if name not in found]
        if missing and not is_partial:
            raise MismatchError(
                f"Missing key in checkpoint {saved.path}: {abbreviate(missing, 20)}. It has {abbreviate(saved.offered)}"
            )
        for name, (container, key, is_leaf) in everywhere.items():
            if not (is_leaf or container[key]) and isinstance(found.get(name), dict) and found[name]:
                plan.note("empty here, so that nothing of what the checkpoint has there was loaded", name)
        whole = [name for name in self._places if name in found and not self._fill(name, found[name])]
        if inside := {self._stored.get(id(item)) for name in whole for _, item in walk(found[name])} - {None}:
            found = self._find(inside)
        self._values |= {name: found[name] for name in whole}
        plan.raise_problems(wants_tensors=False)
        run_reads(saved, plan.probes)
        self._fetches = plan_fetches(saved, plan.reads)

    @property
    def notes(self) -> list[str]:
        return self._plan.notes

    @torch.no_grad()
    def write(self) -> None:
        run_fetches(self._fetches)
        for name, value in self._values.items():
            container, key, _ = self._places[name]
            if is_wrapper(container[key]):
                container[key].copy_(value)
            else:
                container[key] = value

    def _fill(self, name: str, saved: Any) -> bool:
        """Plan to read a stored tensor into the live one. Returns False if the leaf is to be replaced instead."""
        container, key, _ = self._places[name]
        live = container[key]
        plan = self._plan
        if not isinstance(live, Tensor) or (is_wrapper(live) and is_wrapper(saved)):
            return False
        if (stored := self._stored.get(id(saved))) is None:
            plan.mismatch("a tensor here, but not in the checkpoint", name)
            return True
        if live.is_meta:
            live = torch.empty_like(live, device=device_of_type("cuda"))
            self._values[name] = live
        for shard in plan.locator.shards(live, (name,)):
            plan.fill(stored, shard)
        return True

    def _find(self, built: Collection[Name | None]) -> dict[str, Any]:
        """Decode what may be wanted, by dotted names. A tensor has no memory unless it is among those to be `built`."""
        plan = self._plan
        saved = self._plan.saved
        self._stored: dict[int, Name] = {}
        self._tensors: dict[Name, Tensor] = {}
        found: dict[str, Any] = {}
        wanted = {str(key).partition(".")[0]: set[str]() for key in self._tree}
        for name in self._places:
            wanted[name.partition(".")[0]].add(name)
        for key, entry in saved.entries.items():
            if (head := key.partition(".")[0]) not in wanted:
                continue
            if entry is Entry.MODULE:
                names = stored_tensors(saved, key)
                found |= {f"{key}.{name}": self._tensor(stored, "", built) for name, stored in names.items()}
            elif entry in DICTS:
                is_own = plan.is_own((key,))
                parts = []
                if is_own:
                    parts.append(self._decode(key, saved.value((key,)), built))
                if not is_own or ((key,) in saved.writers and not wanted[head] <= parts[0].keys()):
                    parts += [self._decode(key, data, built) for data in headers(saved, key)]
                if (key,) in saved.differing and not is_own:
                    plan.note("different on each rank that saved, and restored as the lowest rank's", key)
                # The rank that held the most of these names has played this one's part.
                for part in reversed(sorted(parts, key=lambda part: -len(wanted[head] & part.keys()))):
                    found |= part
        return found

    def _decode(self, key: str, data: bytes, built: Collection[Name | None]) -> dict[str, Any]:
        saved = self._plan.saved
        classes = Classes(lambda: self._tree)
        lifted = {"piece": lambda label, form, _: self._tensor((key, label), form, built)}
        value = codec.decode(data, saved.path, lifted, objects=saved.objects, classes=classes)
        self._plan.knows(classes, key)
        return _by_name({key: value}, Tensor)

    def _tensor(self, name: Name, form: str, built: Collection[Name | None]) -> Tensor:
        if name not in self._tensors:
            dtype = self._plan.dtype(name)
            info = self._plan.saved.tensors[name]
            if name in built:
                tensor = torch.empty(info.shape, dtype=dtype, device=device_of_type(info.device))
                self._plan.fill(name, Shard.whole(tensor.detach()))
            else:
                tensor = torch.empty(info.shape, dtype=dtype, device="meta")
            self._tensors[name] = codec.in_form(tensor, form)
            self._stored[id(self._tensors[name])] = name
        return self._tensors[name]


def _open(candidate: Candidate, names: Collection[str], leaves: Collection[str], rank: int, world_size: int) -> Saved:
    """Open our own checkpoint, or else another tool's with one key for each of the `leaves` that it has."""
    folder = candidate.location.open(is_known=True)
    source = candidate.source
    if candidate.is_ours or MANIFEST in folder.names():
        return Checkpoint(folder, rank, world_size)
    contents = read_foreign(folder, source.trust_pickle)
    saved = Foreign(folder.url, 0, [], source.trust_pickle)
    tree: Mapping[Any, Any] = {}
    if isinstance(contents.tree, Mapping):
        tree = contents.tree
    with parsing(folder.url):
        found = _by_name(tree, LazyTensor)
        if contents.format == "Hugging Face":  # DCP's reader of such a folder gives the weights no prefix
            found |= tree["model"]
        for name in found.keys() & leaves:
            saved.add_data(name, found[name])
    for name in (found.keys() & names) - saved.entries.keys():
        if isinstance(found[name], dict) and found[name] and not any(one.startswith(f"{name}.") for one in leaves):
            saved.notes.append(f"empty here, so that nothing of what the checkpoint has there was loaded: {name}")
    saved.offered = list(map(str, tree))
    return saved


def _by_name(tree: Mapping[Any, Any], tensor: type) -> dict[str, Any]:
    return {name: container[key] for name, (container, key, _) in places(tree, tensor)}
