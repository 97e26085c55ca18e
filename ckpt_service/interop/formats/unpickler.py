"""Unpickling with no real class or function, only inert stand-ins that record how they were called.

It is Python's own unpickler, in the form that is written in Python. The one in C allocates whatever size of memo a
file names, and cannot be kept from hashing a key that overflows the stack or takes years.
"""

import functools
import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any

from ckpt_service.interop.formats.files import MAX_METADATA_BYTES

_MAX_KEY_PARTS = 256


class Record:
    """An object as the pickle builds it. A DCP index has millions, so what is not given takes no room."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    pairs: Any = ()
    items: Any = ()

    def __new__(cls, *args: Any, **_: Any) -> "Record":
        record = object.__new__(cls)
        record.args = args
        return record

    def __call__(self, *args: Any) -> "Record":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("pairs", []).append((key, value))

    def append(self, item: Any) -> None:
        vars(self).setdefault("items", []).append(item)

    add = append


class _Getattr(Record):
    """This is how protocol 2 names a class inside another."""

    def __new__(cls, *args: Any, **_: Any) -> Any:
        is_class = len(args) == 2 and isinstance(args[0], type) and isinstance(args[1], str)
        if is_class:
            return _stand_in(args[0].name[:200], args[1][:200])
        return super().__new__(cls, *args)


def unpickle(file: IO[bytes]) -> Any:
    """Run an unpickler, and report whatever it raises as damage."""
    return _Unpickler(_Bounded(file)).load()


def check_keys(keys: Iterable[Any]) -> None:
    """Refuse keys that are past the limits, before they are hashed."""
    for key in keys:
        if type(key) is str:
            continue
        parts = [key]
        count = 0
        while parts:
            part = parts.pop()
            has_parts = isinstance(part, tuple | frozenset)
            if has_parts:
                count += len(part)
            if count > _MAX_KEY_PARTS or (isinstance(part, int) and part.bit_length() > 64):
                raise ValueError(f"a key is past the limit of {_MAX_KEY_PARTS} parts or 64 bits")
            if has_parts:
                parts += part


class _Bounded:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._left = MAX_METADATA_BYTES

    def read(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise ValueError("it is past the limit of 1 GiB outside its tensors")
        return self._file.read(count)

    def readline(self) -> bytes:
        return self._file.readline(1 << 20)


def _checking(load: Callable[[Any], None], keys: slice) -> Callable[[Any], None]:
    def checked(unpickler: Any) -> None:
        check_keys(unpickler.stack[keys])
        load(unpickler)

    return checked


def _load_bytearray(unpickler: Any) -> None:
    unpickler.append(bytearray(unpickler.read(int.from_bytes(unpickler.read(8), "little"))))


def _stand_in(module: str, name: str) -> type:
    if module == "__builtin__":
        module = "builtins"
    else:
        module = module.replace("numpy._core", "numpy.core")
    if (module, name) == ("builtins", "getattr"):
        base = _Getattr
    else:
        base = Record
    return type("StandIn", (base,), {"name": f"{module}.{name}"})


# Where on the stack each instruction that hashes has its keys.
_KEYS = {
    pickle.SETITEM: slice(-2, -1),
    pickle.SETITEMS: slice(0, None, 2),
    pickle.DICT: slice(0, None, 2),
    pickle.ADDITEMS: slice(None),
    pickle.FROZENSET: slice(None),
}
_Base: Any = pickle._Unpickler


class _Unpickler(_Base):
    dispatch = (
        _Base.dispatch
        | {code[0]: _checking(_Base.dispatch[code[0]], keys) for code, keys in _KEYS.items()}
        | {pickle.BYTEARRAY8[0]: _load_bytearray}
    )

    def __init__(self, file: _Bounded) -> None:
        super().__init__(file, encoding="utf-8")
        self.find_class = functools.cache(_stand_in)

    def persistent_load(self, reference: Any) -> Record:
        return self.find_class("", "persistent")(reference)

    def get_extension(self, code: int) -> None:
        raise ValueError("it uses an extension code")  # Python's cache of those may hold real classes
