"""Instances of the program's own classes as plain data and back, with no pickle.

A checkpoint names a class, and that name is only ever looked up among the classes of a live value and those that the
program gave to `torch.serialization.add_safe_globals`. Nothing is imported.
"""

import copyreg
import dataclasses
import functools
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ckpt_service.errors import MismatchError
from ckpt_service.format.values import MAX_DEPTH, NATIVE, Path, Tagged, refusal
from ckpt_service.state.sharding.dtensor import is_wrapper

_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_SEQUENCES = (list, tuple, deque, set, frozenset)
_STANDARD = (Namespace, SimpleNamespace)
_NEW: Any = vars(copyreg)["__newobj__"]


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def registered() -> list[type]:
    """List the classes that the program has allowed. Torch adds its meshes by itself, which make process groups."""
    found = (item[0] if isinstance(item, tuple) else item for item in torch.serialization.get_safe_globals())
    return [item for item in found if isinstance(item, type) and not item.__module__.startswith("torch.distributed.")]


def is_storable(kind: type) -> bool:
    """Whether its instances are data: a dataclass, an enum, a named tuple and the like, or a registered class."""
    return (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, Enum | Namespace | SimpleNamespace | str)
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
        or (issubclass(kind, Tensor) and hasattr(kind, "__tensor_unflatten__"))
        or kind in registered()
    )


def take_apart(value: Any) -> Tagged | None:
    """Give the fields that stand for an instance, or None if it cannot be stored."""
    kind = type(value)
    if kind is Tagged:
        return value
    if isinstance(value, Tensor):
        if not is_wrapper(value):
            return None
        return _flatten(value)
    if not is_storable(kind):
        return None
    if isinstance(value, Enum):
        return _instance(kind, "call", "first", (value.value,))
    if dataclasses.is_dataclass(kind) and not hasattr(value, "__dict__"):
        return _instance(kind, "slots", "state", (), {f.name: getattr(value, f.name) for f in dataclasses.fields(kind)})
    try:
        reduced: Any = (*value.__reduce_ex__(2), None, None, None)
        build, args, state, items, pairs = reduced[:5]
    except (TypeError, ValueError):
        return None
    if build is not kind and not (build is _NEW and args[0] is kind):
        return None
    if hasattr(kind, "_fields"):
        plain = "args"
    elif pairs:
        plain = "pairs"
    elif items:
        plain = "items"
    elif isinstance(value, str | bytes | int | float | tuple):
        plain = "first"
    else:
        plain = "state"
    if build is kind:
        how = "call"
    else:
        how = "new"
        args = args[1:]
    return _instance(kind, how, plain, args, state, list(items or ()), dict(pairs or ()))


def _instance(
    kind: type, how: str, plain: str, args: Any, state: Any = None, items: Any = (), pairs: Any = ()
) -> Tagged:
    fields = {"class": name_of(kind), "how": how, "plain": plain, "args": args, "state": state}
    return Tagged("instance", fields | {"items": list(items), "pairs": dict(pairs)})


def _flatten(tensor: Any) -> Tagged:
    names, context = tensor.__tensor_flatten__()
    fields = {"class": name_of(type(tensor)), "inner": {name: getattr(tensor, name) for name in names}}
    return Tagged("subclass", fields | {"context": context, "shape": tuple(tensor.shape), "strides": tensor.stride()})


def walk(value: Any, path: Path = (), inside: frozenset[int] = frozenset()) -> Iterator[tuple[Path, Any]]:
    """Yield all in a value but numbers, strings and plain containers, each with the path that encoding gives it."""
    kind = type(value)
    children: Iterable[tuple[Any, Any]] = ()
    if kind in _MAPPINGS:
        yield from (((*path, key), key) for key in value if type(key) not in NATIVE)
        children = value.items()
    elif kind in _SEQUENCES:
        if not NATIVE.issuperset(map(type, value)):
            children = enumerate(value)
    elif kind not in NATIVE:
        yield path, value
        if tagged := take_apart(value):
            children = tagged.fields.items()
    if len(path) >= MAX_DEPTH:
        return
    for at, item in children:
        if type(item) not in NATIVE and id(item) not in inside:
            yield from walk(item, (*path, at), inside | {id(value)})


def require_registered(value: Any, path: Path) -> None:
    """Refuse the instances in a value that will have no live one to take their classes from."""
    for at, item in walk(value, path):
        if take_apart(item) and type(item) not in (*_STANDARD, *registered()):
            raise refusal(
                at,
                f"a {name_of(type(item))} cannot be restored into a new optimizer unless its class is allowed with "
                "torch.serialization.add_safe_globals",
            )


class Classes:
    """Builds instances as they are decoded. One whose class is not known becomes plain data, and is `missing`.

    `live` gives a value whose classes may be used. It is called only if a class is needed.
    """

    def __init__(self, live: Callable[[], Any] | None = None) -> None:
        self._live = live
        self.missing: list[str] = []

    def instance(self, name: str, how: str, plain: str, args: Any, state: Any, items: Any, pairs: Any) -> Any:
        if (kind := self._find(name)) is None or issubclass(kind, Tensor):
            first = args[0] if args else None
            forms = {"first": first, "args": args, "items": items, "pairs": pairs}
            if plain in forms:
                return forms[plain]
            if state is None:
                return {}
            return state
        return _built(name, functools.partial(_put_together, kind, how, args, state, items, pairs))

    def subclass(self, name: str, inner: Any, context: Any, shape: Any, strides: Any) -> Any:
        if (kind := self._find(name)) is None:
            return inner
        return _built(name, lambda: kind.__tensor_unflatten__(inner, context, torch.Size(shape), strides))

    def _find(self, name: str) -> Any:
        # A script's classes are in __main__ or in another module, by how it was started.
        alike = [kind for kind in self._known if name.endswith(f".{kind.__qualname__}")]
        if exact := [kind for kind in alike if name_of(kind) == name]:
            return exact[0]
        if len(alike) == 1:
            return alike[0]
        self.missing.append(name)
        return None

    @functools.cached_property
    def _known(self) -> list[type]:
        live = []
        if self._live:
            live = [*(type(item) for _, item in walk(self._live())), *_STANDARD]
        return list(dict.fromkeys([*filter(is_storable, dict.fromkeys(live)), *registered()]))


def _built(name: str, build: Callable[[], Any]) -> Any:
    try:
        return build()
    except Exception as error:
        raise MismatchError(f"a saved {name} does not fit that class here: {type(error).__name__}: {error}") from error


def _put_together(kind: Any, how: str, args: Any, state: Any, items: Any, pairs: Any) -> Any:
    if how == "call":
        value = kind(*args)
    else:
        value = kind.__new__(kind, *args)
    if how != "slots" and state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        if how == "slots":
            fields = None
            slots = state
        elif isinstance(state, tuple):
            fields, slots = state
        else:
            fields = state
            slots = {}
        if fields:
            vars(value).update(fields)
        for name, item in slots.items():
            object.__setattr__(value, name, item)
    for item in items:
        value.append(item)
    for key, item in pairs.items():
        value[key] = item
    return value


class Verbatim(Classes):
    """Builds nothing, and leaves each instance so that encoding gives it back as it was."""

    def instance(self, *fields: Any) -> Any:
        return Tagged("instance", {str(at): field for at, field in enumerate(fields)})

    def subclass(self, *fields: Any) -> Any:
        return Tagged("subclass", {str(at): field for at, field in enumerate(fields)})
