"""Reading a pickle without running any of it: the records of harmless classes become values, with code of ours."""

import collections
import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
import torch

from ckpt_service.errors import CheckpointError, DamageError
from ckpt_service.format.envelope import parsing
from ckpt_service.format.layout import as_shape
from ckpt_service.format.values import stream_at
from ckpt_service.interop.formats.lazy import Unbuilt
from ckpt_service.interop.formats.unpickler import Record, check_keys, unpickle

MAX_DEPTH = 200
# A pickle can refer to one part many times over. This bounds what it comes to with each reference written out.
_FREE_ITEMS = 1 << 21
_ITEMS_PER_BYTE = 4
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset})
_CYCLE = Unbuilt("a reference to itself"), 1, 0

# Builds a value from the arguments and the state that its class was given.
Builder = Callable[[tuple[Any, ...], Any], Any]


def read_pickle(file: IO[bytes], path: str, builders: Mapping[str, Builder] | None = None) -> Any:
    """`builders` are by qualified name; that of ".persistent" gets persistent references."""
    with _collector_paused():
        start = file.tell()
        try:
            raw = unpickle(file)
        except CheckpointError:
            raise
        except Exception as error:
            raise DamageError(f"{path} is truncated or damaged: {type(error).__name__}: {error!s:.300}") from None
        resolver = _Resolver({**_BUILDERS, **(builders or {})}, _FREE_ITEMS + _ITEMS_PER_BYTE * (file.tell() - start))
        with parsing(path):
            value = resolver.value(raw, 0)
            resolver.check_size(0)
    return value


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would go over millions of new objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _PastLimit(ValueError):
    pass


class _Resolver:
    """Trainers and configurations are saved as webs of objects that nobody asks for. Where such an object would pass
    a limit, only its name is kept.
    """

    def __init__(self, builders: Mapping[str, Builder], max_items: int) -> None:
        self._builders = builders
        self._max_items = max_items
        self._done: dict[int, tuple[Any, int, int]] = {}  # with its items and its height
        self._items = 0
        self._deepest = 0

    def value(self, raw: Any, depth: int) -> Any:
        kind = type(raw)
        if kind is str:
            self._items += 1 + (len(raw) >> 4)
            return raw
        if kind is int:
            self._items += 1 + (raw.bit_length() >> 7)
            return raw
        if kind not in _CONTAINERS and not isinstance(raw, Record):
            return self._leaf(raw)
        items_before = self._items
        deepest_before = self._deepest
        self._deepest = depth
        done = self._done.get(id(raw))
        if done is None and depth <= MAX_DEPTH:
            self._done[id(raw)] = _CYCLE
            built = self._build(raw, depth + 1)
            done = built, self._items - items_before + 1, self._deepest - depth
            self._done[id(raw)] = done
        built, items, height = done or _CYCLE
        if type(built) is Unbuilt and (items_before + items > self._max_items // 2 or depth + height > MAX_DEPTH):
            built = Unbuilt(built.name)
            items = 1
            height = 0
        if depth + height > MAX_DEPTH:
            raise _PastLimit(f"it nests deeper than the limit of {MAX_DEPTH} levels")
        self._items = items_before + items
        self._deepest = max(deepest_before, depth + height)
        return built

    def check_size(self, items_before: int) -> None:
        if self._items - items_before > self._max_items:
            raise _PastLimit(f"it repeats its parts past the limit of {self._max_items} items for its size")

    def _leaf(self, raw: Any) -> Any:
        self._items += 1
        if isinstance(raw, bytes | bytearray):
            self._items += len(raw) >> 4
        if not isinstance(raw, type):
            return raw
        name = raw.name  # type: ignore[attr-defined]
        dtype = None
        if name.startswith("torch."):
            dtype = vars(torch).get(name.removeprefix("torch."))
        if isinstance(dtype, torch.dtype):
            return dtype
        return Unbuilt(name)

    def _build(self, raw: Any, depth: int) -> Any:
        kind = type(raw)
        value = self.value
        if kind is dict:
            return _as_dict([(value(key, depth), value(item, depth)) for key, item in raw.items()])
        if kind in _CONTAINERS:
            items = [value(item, depth) for item in raw]
            if kind is list or kind is tuple:
                return kind(items)
            return kind(_as_keys(items))
        items_before = self._items
        builder = self._builders.get(raw.name)
        is_unbuilt = builder is None and not raw.pairs
        try:
            args = tuple([value(item, depth) for item in raw.args])
            state = value(raw.state, depth)
        except _PastLimit:
            if not is_unbuilt:
                raise
            self._items = items_before
            self._deepest = depth
            return Unbuilt(raw.name)
        if is_unbuilt:
            return Unbuilt(raw.name, args, state)
        pairs = raw.pairs and value(raw.pairs, depth)
        items = raw.items and value(raw.items, depth)
        self.check_size(items_before)
        # Subclasses of dict, such as Lightning's AttributeDict, are used for their items.
        built: Any = {}
        if builder:
            built = builder(args, state)
        if pairs:
            for key, item in _as_dict(pairs).items():
                built[key] = item
        if items:
            built.extend(items)
        return built


def _as_keys(keys: list[Any]) -> list[Any]:
    check_keys(keys)
    return keys


def _as_dict(pairs: list[Any]) -> dict[Any, Any]:
    check_keys(key for key, _ in pairs)
    return dict(pairs)


def _numpy_dtype(args: tuple[Any, ...], state: Any) -> Any:
    is_plain = isinstance(args[0], str) and args[0][:1] in "biufcSU" and args[0][1:].isdecimal()
    if is_plain:
        return np.dtype(args[0]).newbyteorder(state[1])
    return Unbuilt(f"numpy.dtype({args[0]!r:.20})")


def _numpy_array(dtype: Any, shape: tuple[int, ...], data: Any, order: Any = "C") -> Any:
    if not isinstance(dtype, np.dtype):
        return Unbuilt("numpy.ndarray of objects or records")
    return np.frombuffer(data, dtype).reshape(as_shape(shape), order=order).copy()


def _numpy_from_state(_: tuple[Any, ...], state: Any) -> Any:
    order = "F" if state[3] else "C"
    return _numpy_array(state[2], state[1], state[4], order)


def _numpy_scalar(args: tuple[Any, ...], _: Any) -> Any:
    if isinstance(args[0], np.dtype) and not args[0].itemsize:
        return args[0].type()  # an empty string
    array = _numpy_array(args[0], (), args[1])
    if not isinstance(array, np.ndarray):
        return array
    return array[()]


def _device(args: tuple[Any, ...], _: Any) -> Any:
    is_known = args[0] in ("cpu", "cuda") and all(type(index) is int and 0 <= index < 128 for index in args[1:])
    if is_known:
        return torch.device(*args)
    return str(args[0])


def _first(args: tuple[Any, ...], kinds: Any, default: Any) -> Any:
    """The first argument, which must not be a number: bytes(n) would allocate what the file asks for."""
    if args and not isinstance(args[0], kinds):
        raise TypeError(f"a {type(args[0]).__name__} is not what this class is built from")
    if not args:
        return default
    return args[0]


_BUILDERS: dict[str, Builder] = {
    "_codecs.encode": lambda args, _: args[0].encode("latin1"),
    "_io.BytesIO": lambda _, state: stream_at(*state[:2]),
    "argparse.Namespace": lambda _, state: dict(state or {}),
    "builtins.bytearray": lambda args, _: bytearray(_first(args, bytes, b"")),
    "builtins.bytes": lambda args, _: _first(args, bytes, b""),
    "builtins.complex": lambda args, _: complex(*args),
    "builtins.frozenset": lambda args, _: frozenset(_as_keys(_first(args, list, ()))),
    "builtins.set": lambda args, _: set(_as_keys(_first(args, list, ()))),
    "collections.Counter": lambda args, _: collections.Counter(_first(args, dict, {})),
    "collections.OrderedDict": lambda args, _: collections.OrderedDict(_as_dict(_first(args, list, ()))),
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda args, _: collections.deque(_first(args, list | tuple, ()), *args[1:]),
    "numpy.core.multiarray._reconstruct": _numpy_from_state,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy.core.numeric._frombuffer": lambda args, _: _numpy_array(args[1], args[2], args[0], args[3]),
    "numpy.dtype": _numpy_dtype,
    "pathlib.PosixPath": lambda args, _: PurePosixPath(*args),
    "pathlib._local.PosixPath": lambda args, _: PurePosixPath(*args),  # as Python 3.13 names it
    "torch.Size": lambda args, _: torch.Size(_first(args, tuple | list, ())),
    "torch.device": _device,
    "types.SimpleNamespace": lambda _, state: dict(state or {}),
}
