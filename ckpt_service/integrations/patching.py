"""Changing one object of a framework for the length of a block. No class and no module of theirs is changed.

A loader's worker that is no fork is sent all that its dataset refers to, which may be a whole trainer. So a wrapper is
pickled as what it wraps.
"""

import copyreg
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

# Accelerate's loaders hide the usual attribute behind a property.
_set_class = vars(object)["__class__"].__set__
_NEW = vars(copyreg)["__newobj__"]


class _Wrapper(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return same, self.args[-1:]


def same(value: Any) -> Any:
    """Let a `__reduce__` give another object in its own stead."""
    return value


def _new(kind: Any, *args: Any) -> Any:
    """Pickle refuses its own function for this, if the class is not the object's."""
    return kind.__new__(kind, *args)


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object other attributes, even if it refuses an assignment, as a DataLoader does."""
    fields = vars(owner)
    before = {name: fields[name] for name in values if name in fields}
    fields.update(values)
    try:
        yield
    finally:
        for name in values:
            fields.pop(name, None)
        fields.update(before)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send an object's calls of a method to `wrapper`, which is given that method first."""
    return replaced(owner, **{name: _Wrapper(wrapper, getattr(owner, name))})


@contextmanager
def overridden(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Do as `wrapped`, but in a subclass that only this object has."""
    kind = type(owner)

    def method(self: Any) -> Any:
        inherited = functools.partial(getattr(kind, name), self)
        if self is not owner:  # a copy
            return inherited()
        return wrapper(inherited)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        build, args, *rest = cast(Any, kind).__reduce_ex__(self, protocol)
        build, *args = (kind if part is type(self) else part for part in (build, *args))
        if build is _NEW:
            build = _new
        return build, tuple(args), *rest

    _set_class(owner, type(kind.__name__, (kind,), {name: method, "__reduce_ex__": reduce}))
    try:
        yield
    finally:
        _set_class(owner, kind)


def iterated_by(
    owner: Any, wrapper: Callable[[Callable[[], Iterator[Any]]], Iterator[Any]]
) -> AbstractContextManager[None]:
    """Wrap `__iter__`, which Python looks up in the class."""
    return overridden(owner, "__iter__", wrapper)
