"""Lists and dicts that hold live objects. Each member gets a key of its own, such as "optimizers[0]"."""

import itertools
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any

from torch import nn

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.format import Entry, Name, Saved
from ckpt_service.format.envelope import parsing
from ckpt_service.format.saved import is_under
from ckpt_service.format.values import MAX_DEPTH, NATIVE, Path
from ckpt_service.state.data import accessors
from ckpt_service.state.deepspeed.kinds import is_engine, refuse_stray
from ckpt_service.state.deepspeed.members import engine_members, stands_for_engine
from ckpt_service.state.parts import Parts, components_of
from ckpt_service.state.per_rank import PerRank
from ckpt_service.state.pieces import Agreement, Description
from ckpt_service.state.values import codec
from ckpt_service.state.values.lifted import label_of

State = MutableMapping[str, Any]


class Members(Mapping[str, Any]):
    """A state as it is now, with the members of its containers and of its DeepSpeed engines in their place."""

    def __init__(self, state: State) -> None:
        check_keys(state)
        self._state = state
        self._values: dict[str, Any] = {}
        self._places: dict[str, list[tuple[str, Any]]] = {}  # each container's type, and the key in it
        for key, value in state.items():
            self._add(value, [("dict", key)])
        if any(map(stands_for_engine, self._values.values())):
            self._add_engines()
        for key, value in self._values.items():
            _refuse_stray(key, value)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Any:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def assign(self, key: str, value: Any) -> None:
        _assign(self._state, [at for _, at in self._places[key]], value)

    def make_room(self, saved: Saved) -> None:
        """Add the plain data that a dict here lacks and had at the save, as it would get it if it were all plain."""
        present = {repr(place[:-1]) for place in self._places.values() if place[-1][0] == "dict" and len(place) > 1}
        if not present:
            return
        for key, entry in saved.entries.items():
            if entry is Entry.DATA and key not in self._values:
                with parsing(saved.path):
                    place = _place_of(saved, key)
                    if repr(place[:-1]) in present and place[-1][0] == "dict":
                        hash(place[-1][1])  # a key that no dict takes is damage, and must show before any write
                        self._values[key] = None
                        self._places[key] = place

    def listed(self, only: Collection[str] | None) -> list[str]:
        """List the keys that `only` stands for."""
        if unknown := [outer for outer in only or () if not any(is_under(key, [outer]) for key in self)]:
            raise CheckpointError(f"only lists {abbreviate(unknown)}, but the state has {abbreviate(self._state)}")
        return [key for key in self if only is None or is_under(key, only)]

    def is_in_container(self, key: str) -> bool:
        """Whether a key, which the state need not have, is that of a member of one of its keys."""
        return key not in self._state and is_under(key, list(self._state))

    def describe_places(self, description: Description) -> None:
        for key, place in self._places.items():
            if len(place) > 1:
                codec.add_value(description, _place_name(key), place[1:], (key,), Agreement.REQUIRED)

    def _add(self, value: Any, place: list[tuple[str, Any]]) -> None:
        if len(place) <= MAX_DEPTH and _is_container(value) and _holds_live(value, set()):
            kind, items = _opened(value)
            for at, item in items:
                self._add(item, [*place, (kind, at)])
            return
        key = place[0][1] + label_of(tuple(at for _, at in place[1:]))
        if key in self._values:
            raise CheckpointError(f"the state has two things that would be called {key}")
        self._values[key] = value
        self._places[key] = place

    def _add_engines(self) -> None:
        for key, value in engine_members(self._values).items():
            self._values[key] = value
            self._places.setdefault(key, [("dict", key)])


def _refuse_stray(key: str, value: Any) -> None:
    if is_engine(value):
        return
    unmarked = value.value if isinstance(value, PerRank) else value
    for component in components_of(unmarked):
        refuse_stray(key, component.value)


def check_keys(state: object) -> None:
    if not isinstance(state, MutableMapping):
        raise CheckpointError(f"the state must be a dict such as {{'model': model}}, not a {type(state).__name__}")
    if not state:
        raise CheckpointError("the state is empty: list at least a model, as in {'model': model}")
    for key in state:
        if not isinstance(key, str) or not key:
            raise CheckpointError(f"state keys must be strings that are not empty, and {key!r} is not")


def nested(saved: Saved, loaded: dict[str, Any]) -> dict[str, Any]:
    """Put the members that were loaded back into their containers. A list with gaps becomes a dict."""
    root: dict[Any, Any] = {}
    kinds: dict[int, str] = {}
    for key, value in loaded.items():
        with parsing(saved.path):
            place = _place_of(saved, key)
            inner = root
            for (_, at), (kind, _) in itertools.pairwise(place[:MAX_DEPTH]):
                inner = inner.setdefault(at, {})
                kinds[id(inner)] = kind
            inner[place[-1][1]] = value

    def finished(item: Any) -> Any:
        if id(item) not in kinds:
            return item
        members = {at: finished(member) for at, member in item.items()}
        if kinds[id(item)] == "dict" or members.keys() != set(range(len(members))):
            return members
        items = [members[at] for at in range(len(members))]
        if kinds[id(item)] == "list":
            return items
        return tuple(items)

    return {key: finished(item) for key, item in root.items()}


def _place_of(saved: Saved, key: str) -> list[tuple[str, Any]]:
    """Call while `parsing`. A member that was given a key of its own at this restore has no place any more."""
    below = []
    if _place_name(key) in saved.values:
        below = codec.decode(saved.value(_place_name(key)), saved.path)
    label = label_of(tuple(at for _, at in below))
    if key.endswith(label):
        return [("dict", key.removesuffix(label)), *below]
    return [("dict", key)]


def _place_name(key: str) -> Name:
    return key, "", "place"


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | tuple) and not accessors(value)


def _opened(container: Any) -> tuple[str, Iterable[tuple[Any, Any]]]:
    """Give a container's kind, and its items with their keys or indices."""
    if isinstance(container, dict):
        return "dict", container.items()
    if isinstance(container, list):
        return "list", enumerate(container)
    return "tuple", enumerate(container)


def _holds_live(container: Any, seen: set[int]) -> bool:
    """Look for what is restored in place. A container that holds itself is left to the codec, which refuses it."""
    items: Iterable[Any] = container.values() if isinstance(container, dict) else container
    if id(container) in seen or len(seen) > MAX_DEPTH or NATIVE.issuperset(map(type, items)):
        return False
    for item in items:
        if _is_container(item):
            if _holds_live(item, seen | {id(container)}):
                return True
        elif isinstance(item, nn.Module | Parts | PerRank) or accessors(item):
            return True
    return False


def _assign(container: Any, path: Path | list[Any], value: Any) -> Any:
    """Returns the container, which is a new one if it is a tuple."""
    at, *rest = path
    if rest:
        item = _assign(container[at], rest, value)
    else:
        item = value
    if not isinstance(container, tuple):
        container[at] = item
    elif item is not container[at]:
        items = (*container[:at], item, *container[at + 1 :])
        return getattr(container, "_make", tuple)(items)
    return container
