"""Reading a pickle without running any of it.

The unpickler is given no real class or function, only inert stand-ins that record how they were called.
A second pass turns the records of harmless classes into values, with code of ours.
"""

import collections
import pickle
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
import torch

from ckpt_service.errors import CheckpointError, DamageError
from ckpt_service.format.envelope import natural, parsing
from ckpt_service.interop.lazy import Unbuilt

MAX_DEPTH = 200

# Builds a value from the arguments and the state that its class was given.
Builder = Callable[[tuple[Any, ...], Any], Any]


class _Record:
    name: str
    recorded: dict[str, Any]

    def __new__(cls, *args: Any, **_: Any) -> "_Record":
        record = super().__new__(cls)
        record.recorded = {"args": args, "state": None, "pairs": [], "items": []}
        return record

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "_Record":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.recorded["state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.recorded["pairs"].append((key, value))

    def append(self, item: Any) -> None:
        self.recorded["items"].append(item)

    add = append


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        module = "builtins" if module == "__builtin__" else module.replace("numpy._core", "numpy.core")
        return type("StandIn", (_Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> _Record:
        return self.find_class("", "persistent")(reference)


def read_pickle(file: IO[bytes], path: str, builders: Mapping[str, Builder] | None = None) -> Any:
    """`builders` are by qualified name; that of ".persistent" gets persistent references."""
    try:
        raw = _Unpickler(file, encoding="utf-8").load()
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise DamageError(f"{path} is truncated or damaged: {type(error).__name__}: {error}") from None
    with parsing(path):
        return _Resolver({**_BUILDERS, **(builders or {})}).value(raw, 0)


class _Resolver:
    def __init__(self, builders: Mapping[str, Builder]) -> None:
        self._builders = builders
        self._done: dict[int, Any] = {}

    def value(self, raw: Any, depth: int) -> Any:
        if isinstance(raw, type):
            name = raw.name  # type: ignore[attr-defined]
            dtype = vars(torch).get(name.removeprefix("torch.")) if name.startswith("torch.") else None
            return dtype if isinstance(dtype, torch.dtype) else Unbuilt(name)
        if not isinstance(raw, _Record | dict | list | tuple | set | frozenset):
            return raw
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
        if id(raw) not in self._done:
            self._done[id(raw)] = Unbuilt("a reference to itself")
            self._done[id(raw)] = self._build(raw, depth + 1)
        return self._done[id(raw)]

    def _build(self, raw: Any, depth: int) -> Any:
        if isinstance(raw, dict):
            return {self.value(key, depth): self.value(item, depth) for key, item in raw.items()}
        if not isinstance(raw, _Record):
            return type(raw)([self.value(item, depth) for item in raw])
        args, state, pairs, items = (
            self.value(raw.recorded[key], depth) for key in ("args", "state", "pairs", "items")
        )
        builder = self._builders.get(raw.name)
        if builder is None:
            # Subclasses of dict, such as Lightning's AttributeDict, are used for their items.
            return dict(pairs) if pairs else Unbuilt(raw.name, args, state)
        built = builder(args, state)
        for key, item in pairs:
            built[key] = item
        if items:
            built.extend(items)
        return built


def _numpy_dtype(args: tuple[Any, ...], state: Any) -> Any:
    is_plain = isinstance(args[0], str) and args[0][:1] in "biufcSU" and args[0][1:].isdecimal()
    return np.dtype(args[0]).newbyteorder(state[1]) if is_plain else Unbuilt(f"numpy.dtype({args[0]!r:.20})")


def _numpy_array(dtype: Any, shape: tuple[int, ...], data: Any, order: Any = "C") -> Any:
    if not isinstance(dtype, np.dtype):
        return Unbuilt("numpy.ndarray of objects or records")
    return np.frombuffer(data, dtype).reshape(tuple(map(natural, shape)), order=order).copy()


def _numpy_scalar(args: tuple[Any, ...], _: Any) -> Any:
    array = _numpy_array(args[0], (), args[1])
    return array[()] if isinstance(array, np.ndarray) else array


def _device(args: tuple[Any, ...], _: Any) -> Any:
    return torch.device(*args) if args[0] in ("cpu", "cuda") else str(args[0])


def _first(args: tuple[Any, ...], kinds: Any, default: Any) -> Any:
    """The first argument, which must not be a number: bytes(n) would allocate what the file asks for."""
    if args and not isinstance(args[0], kinds):
        raise TypeError(f"a {type(args[0]).__name__} is not what this class is built from")
    return args[0] if args else default


_BUILDERS: dict[str, Builder] = {
    "_codecs.encode": lambda args, _: args[0].encode("latin1"),
    "argparse.Namespace": lambda _, state: dict(state or {}),
    "builtins.bytearray": lambda args, _: bytearray(_first(args, bytes, b"")),
    "builtins.bytes": lambda args, _: _first(args, bytes, b""),
    "builtins.complex": lambda args, _: complex(*args),
    "builtins.frozenset": lambda args, _: frozenset(_first(args, list, ())),
    "builtins.set": lambda args, _: set(_first(args, list, ())),
    "collections.Counter": lambda args, _: collections.Counter(_first(args, dict, {})),
    "collections.OrderedDict": lambda args, _: collections.OrderedDict(_first(args, list, ())),
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda args, _: collections.deque(_first(args, list | tuple, ()), *args[1:]),
    "numpy.core.multiarray._reconstruct": lambda _, s: _numpy_array(s[2], s[1], s[4], "F" if s[3] else "C"),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy.core.numeric._frombuffer": lambda args, _: _numpy_array(args[1], args[2], args[0], args[3]),
    "numpy.dtype": _numpy_dtype,
    "pathlib.PosixPath": lambda args, _: PurePosixPath(*args),
    "torch.Size": lambda args, _: torch.Size(_first(args, tuple | list, ())),
    "torch.device": _device,
    "types.SimpleNamespace": lambda _, state: dict(state or {}),
}
