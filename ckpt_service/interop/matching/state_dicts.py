"""Our own checkpoint of plain state dicts, such as `get_state_dict` gives, as the model and optimizer that they are of.

They are matched just as those in another tool's checkpoint are.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from ckpt_service.format import Entry, Name, Region, Saved, StoredPiece
from ckpt_service.format.envelope import parsing
from ckpt_service.format.saved import chosen_keys, is_under
from ckpt_service.interop.formats.lazy import Chunk, Contents, LazyTensor
from ckpt_service.interop.matching.binding import bind
from ckpt_service.interop.matching.finding import Finder
from ckpt_service.interop.matching.foreign import Foreign
from ckpt_service.source import Source
from ckpt_service.state.entries import entry_of
from ckpt_service.state.merged import union_of
from ckpt_service.state.pieces import dtype_named
from ckpt_service.state.union import headers
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Verbatim

_LIVE = (Entry.MODULE, Entry.OPTIMIZER)
DICTS = (Entry.DATA, Entry.STATEFUL)


def for_state(saved: Saved, source: Source, state: Mapping[str, Any]) -> Saved:
    """Find state dicts for the modules and optimizers that the checkpoint does not have as such."""
    kinds = {key: entry_of(value) for key, value in state.items()}
    has_live = any(entry in _LIVE for entry in saved.entries.values())

    def is_wanted(key: str) -> bool:
        stored = saved.entries.get(key)
        is_dict = stored is Entry.DATA or (stored is Entry.STATEFUL and kinds[key] is Entry.MODULE)
        is_listed = source.only is None or is_under(key, source.only)
        return kinds[key] in _LIVE and is_listed and (is_dict or (stored is None and not has_live))

    if not (wanted := list(filter(is_wanted, state))):
        return saved
    contents = _contents(saved, [key for key in saved.entries if kinds.get(key, Entry.MODULE) in _LIVE])
    if contents is None:
        return saved
    # Keys that it has under other names have been moved already.
    keys = {key: path for key, path in (source.keys or {}).items() if key in wanted and key not in saved.entries}
    with parsing(saved.path):
        bound = bind(contents, saved.path, replace(source, only=wanted, keys=keys or None), state, True)
    return _Overlaid(saved, bound, wanted)


def with_models(saved: Saved, only: Collection[str] | None) -> Saved:
    """With no state to go by, find the models among the keys of `only`, unless one was saved as such."""
    keys = chosen_keys(saved, only)
    if any(saved.entries[key] is Entry.MODULE for key in keys):
        return saved
    contents = _contents(saved, keys)
    if contents is None:
        return saved
    with parsing(saved.path):
        bound = bind(contents, saved.path, Source(saved.path), None, False)
    overlaid = _Overlaid(saved, bound, [key for key, entry in bound.entries.items() if entry is Entry.MODULE])
    overlaid.entries = {
        key: entry for key, entry in overlaid.entries.items() if entry is not Entry.MODULE or key in bound.entries
    }
    return overlaid


def weights_in_dicts(saved: Saved, only: Collection[str] | None) -> list[Name]:
    """List the tensors of the models that it has as plain state dicts. If `only` names none of its keys, all count."""
    keys = [key for key in saved.entries if is_under(key, only or ())] or list(saved.entries)
    if (contents := _contents(saved, keys)) is None:
        return []
    items = (item for model in Finder(contents.tree, saved.path).models.values() for item in model.values())
    return list(dict.fromkeys(cast(Name, item.identity) for item in items if isinstance(item, LazyTensor)))


def _contents(saved: Saved, keys: list[str]) -> Contents | None:
    keys = [key for key in keys if saved.entries[key] in DICTS]
    names = [name for name in saved.tensors if name[0] in keys and name not in saved.unequal]
    located = saved.locate([(name, Region.whole(saved.tensors[name].shape)) for name in names])
    tensors: dict[Name, LazyTensor] = {}
    with parsing(saved.path):
        for name, pieces in zip(names, located, strict=True):
            chunks = [Chunk(piece.region, lambda piece=piece: piece) for piece in pieces]  # type: ignore[misc]
            tensors[name] = LazyTensor(dtype_named(saved.tensors[name].dtype), saved.tensors[name].shape, chunks, name)

    def decode(key: str) -> Any:
        lifted = {"piece": lambda label, *_: tensors[key, label]}
        return union_of(
            codec.decode(data, saved.path, lifted, cpu=True, classes=Verbatim()) for data in headers(saved, key)
        )

    tree = {key: decode(key) for key in keys} | {"global_step": saved.step}
    finder = Finder(tree, saved.path)
    if finder.models or finder.optimizers:
        return Contents(tree, "plain state dicts", keeps_order=True)
    return None


class _Overlaid(Saved):
    """A checkpoint, with some keys taken from `bound` instead."""

    has_state_dicts = True

    def __init__(self, saved: Saved, bound: Foreign, keys: list[str]) -> None:
        self._saved = saved
        self._bound = bound
        self._keys = {key for key in keys if key in bound.entries}
        self.path = saved.path
        self.step = saved.step
        self.world_size = saved.world_size
        self.notes = [*saved.notes, "read as plain state dicts", *bound.notes[1:]]
        self.entries = {**saved.entries, **{key: bound.entries[key] for key in self._keys}}
        self.offered = saved.offered
        self.per_rank = saved.per_rank
        self.writers = saved.writers
        self.unequal = saved.unequal
        self.differing = saved.differing
        self.adapters = bound.adapters
        self.constant = saved.constant
        self.excused = bound.excused
        self.tensors = {
            name: info for one in (saved, bound) for name, info in one.tensors.items() if self._of(name) is one
        }
        self.values = {name: None for one in (saved, bound) for name in one.values if self._of(name) is one}

    def own_region(self, name: Name) -> Region | None:
        return self._of(name).own_region(name)

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        found = {
            id(one): iter(one.locate([item for item in wanted if self._of(item[0]) is one]))
            for one in (self._saved, self._bound)
        }
        return [next(found[id(self._of(name))]) for name, _ in wanted]

    def value(self, name: Name) -> bytes:
        return self._of(name).value(name)

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        return self._of(name).rank_values(name, ranks)

    def _of(self, name: Name) -> Saved:
        if name[0] in self._keys:
            return self._bound
        return self._saved
