"""Reading a state dict into a model of Transformers by the rules of its `from_pretrained`.

Those rules are Transformers' own: its renamings, its converters, and its lists of names to ignore.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Self

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.interop.formats.lazy import LazyTensor
from ckpt_service.interop.matching.computed import Computer
from ckpt_service.interop.matching.conversions import Conversion, Input
from ckpt_service.state.modules.tree import Tree
from ckpt_service.state.pretrained.models import name_mappings
from ckpt_service.state.pretrained.skeleton import Skeleton, find_model, is_any_library_loaded, is_of


class Rules:
    """The rules of the model at `prefix` in a tree. `note` is told of all that they change."""

    def __init__(self, tree: Tree, prefix: str, path: str, note: Callable[[str], None]) -> None:
        self._tree = tree
        self._prefix = prefix
        self._path = path
        self._note = note

    @classmethod
    def of(cls, trees: list[Tree], path: str, note: Callable[[str], None]) -> Self | None:
        if len(trees) > 1 or trees[0].is_renamed or not is_any_library_loaded():
            return None
        found = find_model(trees[0])
        if found is None or not is_of("transformers", found[1]):
            return None
        return cls(trees[0], found[0], path, note)

    @functools.cached_property
    def _skeleton(self) -> Skeleton:
        return Skeleton(self._tree, self._prefix)

    def converted(self, saved: Mapping[str, Any]) -> dict[str, Any] | None:
        """Give a state dict with the names and shapes of the live model, unless it has those already."""
        members = self._tree.by_name
        known = [name for name in saved if name in members]
        fits = all(getattr(saved[name], "shape", None) == members[name].shard.shape for name in known)
        if (fits and len(known) == len(saved)) or (self._prefix and known):
            return None
        found, groups, outside = self._sorted(saved)
        computer = Computer()
        for conversion in groups.values():
            for new, tensor in conversion.results(computer).items():
                self._put(found, new, tensor)
        if found.keys() == saved.keys() and not groups:
            return None
        self._note("took the names and shapes of save_pretrained back to the model's own")
        if outside:
            self._note(f"left out, since the model here is the base model alone: {abbreviate(outside)}")
        return {self._prefix + name: item for name, item in found.items()}

    def completed(self, items: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Drop what the model is known to have no use for, and add the other names of what its config ties.

        `items` has the module's names. Also returns those that it lacks, and that the model does without.
        """
        prefix = self._prefix
        members = self._tree.by_name
        own = {name.removeprefix(prefix): item for name, item in items.items() if name.startswith(prefix)}
        live = self._skeleton.state_dict
        ties = self._skeleton.model.get_expanded_tied_weights_keys(all_submodels=True)
        items = dict(items)
        for name, source in self._untied(own, ties).items():
            items[prefix + name] = own[source]
            self._note(f"took {name} from {source}, to which the config ties it")

        lacking = {name for name in live if not any(alias in items for alias in members[prefix + name].names)}
        unknown = own.keys() - live.keys()
        left = SimpleNamespace(missing_keys=set(lacking), unexpected_keys=set(unknown))
        self._skeleton.model._adjust_missing_and_unexpected_keys(left)
        if stale := sorted(unknown - left.unexpected_keys):
            self._note(f"left out, as Transformers does: {abbreviate(stale)}")
        for name in stale:
            del items[prefix + name]
        # A head is on that list for its tie. If it is not tied here, it would stay as it was initialised.
        may_be_tied = self._skeleton.model._tied_weights_keys or {}
        excused = lacking - left.missing_keys - ties.keys() - set(may_be_tied)
        return items, [prefix + name for name in sorted(excused)]

    def _untied(self, own: Collection[str], ties: Mapping[str, str]) -> dict[str, str]:
        """Find a stored name for each lacking one whose tie the live model has lost, as `to_empty` makes it."""
        live = self._skeleton.state_dict
        found = {}
        for source in set(ties.values()):
            group = [name for name in (source, *ties) if ties.get(name, name) == source]
            stored = [name for name in group if name in own]
            for name in group:
                if stored and name in live and not any(live[name] is live.get(other) for other in stored):
                    found[name] = stored[0]
        return found

    def _sorted(self, saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Conversion], list[str]]:
        """Sort the entries into those that need only a name, the inputs of each converter, and those of a head."""
        loading = import_module("transformers.core_model_loading")
        model = self._skeleton.model
        live = self._skeleton.state_dict
        renamings, converters = name_mappings(model)
        base = model.base_model_prefix
        found: dict[str, Any] = {}
        groups: dict[str, Conversion] = {}
        unmatched: dict[str, str] = {}
        has_outer_model = False
        for old in sorted(saved, key=loading.dot_natural_key):
            new, pattern = loading.rename_source_key(old, renamings, converters, base, live)
            if new not in live and old in live:
                new = old
                pattern = None
            if new not in live or not isinstance(saved[old], LazyTensor):
                unmatched[old] = new if pattern is None else old
                continue
            if old.startswith(f"{base}.") and model.base_model is model:
                has_outer_model = True
            if pattern is None:
                self._put(found, new, saved[old])
            else:
                converter = next(one for one in converters if pattern in one.source_patterns)
                conversion = groups.setdefault(new, Conversion(new, converter, model, self._path))
                conversion.inputs.append(Input(old, pattern, saved[old]))
        if not (found or groups):
            return dict(saved), {}, []  # its names have some other prefix
        outside = [old for old in unmatched if has_outer_model and not old.startswith(f"{base}.")]
        for old, new in unmatched.items():
            if old not in outside:
                self._put(found, new, saved[old])
        return found, groups, outside

    def _put(self, found: dict[str, Any], name: str, item: Any) -> None:
        if name in found:
            raise MismatchError(f"{self._path} has {name} under two names, and nothing says which of them is right")
        found[name] = item
