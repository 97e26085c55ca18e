"""Plain data to bytes and back, with its types and without pickle.

None, booleans, numbers, strings and bytes are themselves in msgpack. Everything else is an array that
starts with a tag. Types are matched exactly: a subclass would come back as something else.
"""

import datetime
import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ckpt_service.errors import CheckpointError
from ckpt_service.format.envelope import parsing, unpack
from ckpt_service.format.layout import as_shape

MAX_DEPTH = 100

Path = tuple[Any, ...]


class Tagged(NamedTuple):
    """An extension's answer whose fields are yet to be encoded. Their names count only as steps of a path."""

    tag: str
    fields: dict[str, Any]


# Turns a value that this module does not know into a tagged array, or returns None.
Extension = Callable[[Any, Path], list[Any] | Tagged | None]

NATIVE = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_TAGS: dict[type, str] = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, set, dict)}


def stream_at(data: bytes, position: int) -> io.BytesIO:
    stream = io.BytesIO(memoryview(data))
    stream.seek(position)
    return stream


# Types whose constructor takes back a few native fields.
_RECORDS: dict[str, tuple[type, Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    "bytearray": (bytearray, lambda v: (bytes(v),), lambda data: bytearray(memoryview(data))),
    "BytesIO": (io.BytesIO, lambda v: (v.getvalue(), v.tell()), stream_at),
    "complex": (complex, lambda v: (v.real, v.imag), complex),
    "range": (range, lambda v: (v.start, v.stop, v.step), range),
    "Decimal": (Decimal, lambda v: (str(v),), Decimal),
    "Fraction": (
        Fraction,
        lambda v: (v.numerator, v.denominator),
        lambda a, b: Fraction(int.__index__(a), int.__index__(b)),
    ),
    "Path": (PosixPath, lambda v: (str(v),), PosixPath),
    "PurePath": (PurePosixPath, lambda v: (str(v),), PurePosixPath),
    "date": (datetime.date, lambda v: (v.isoformat(),), datetime.date.fromisoformat),
    "datetime": (datetime.datetime, lambda v: (v.isoformat(),), datetime.datetime.fromisoformat),
    "timedelta": (datetime.timedelta, lambda v: (v.days, v.seconds, v.microseconds), datetime.timedelta),
}
_RECORD_TAGS = {kind: tag for tag, (kind, _, _) in _RECORDS.items()}


def format_path(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def refusal(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"cannot save {format_path(path)}: {reason}")


def encode(value: Any, path: Path, extension: Extension | None = None, *, canonical: bool = False) -> bytes:
    """Encode `value`, which errors call `path`. With `canonical`, the order of dict keys makes no difference."""
    return _pack(_Encoder(extension, canonical, len(path)).tree(value, path))


def decode(data: bytes, path: str, extensions: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """Decode a value read from `path`. `extensions` build values from the fields after their tags."""
    with parsing(path):
        return _build(unpack(data), extensions or {}, 0)


def _pack(tree: Any) -> bytes:
    # msgpack hands over the integers that do not fit in 64 bits.
    def big(number: int) -> list[Any]:
        return ["int", number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)]

    return msgpack.packb(tree, default=big, unicode_errors="surrogatepass")


class _Encoder:
    def __init__(self, extension: Extension | None, canonical: bool, root_depth: int) -> None:
        self._extension = extension
        self._canonical = canonical
        self._root_depth = root_depth

    def tree(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in NATIVE:
            return value
        if len(path) - self._root_depth > MAX_DEPTH:
            raise refusal(path[: self._root_depth + 3], f"it contains itself or nests deeper than {MAX_DEPTH} levels")
        if kind in (list, tuple):
            return [_TAGS[kind], *self._items(value, path)]
        if kind in (set, frozenset):
            return [_TAGS[kind], *sorted(self._items(value, path), key=_pack)]
        if kind is deque:
            return ["deque", value.maxlen, *self._items(value, path)]
        if kind in _TAGS:
            return [_TAGS[kind], *self._pairs(value, path)]
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            return ["defaultdict", getattr(value.default_factory, "__name__", None), *self._pairs(value, path)]
        if kind is io.BytesIO and value.closed:
            raise refusal(path, "this BytesIO is closed, so its bytes are gone")
        if kind in _RECORD_TAGS:
            return [_RECORD_TAGS[kind], *_RECORDS[_RECORD_TAGS[kind]][1](value)]
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._numpy(value, path)
        tree = None
        if self._extension:
            tree = self._extension(value, path)
        if tree is None:
            raise refusal(
                path,
                f"a {kind.__module__}.{kind.__qualname__} cannot be stored without pickle. Convert it to plain "
                "data (numbers, strings, lists, dicts, dataclasses, arrays, tensors), give it state_dict and "
                "load_state_dict methods, or allow its class with torch.serialization.add_safe_globals",
            )
        if isinstance(tree, Tagged):
            return [tree.tag, *(self.tree(field, (*path, name)) for name, field in tree.fields.items())]
        return tree

    def _items(self, items: Any, path: Path) -> Any:
        if NATIVE.issuperset(map(type, items)):
            return items
        return [self.tree(item, (*path, at)) for at, item in enumerate(items)]

    def _pairs(self, mapping: Any, path: Path) -> list[Any]:
        pairs = [(self.tree(key, (*path, key)), self.tree(item, (*path, key))) for key, item in mapping.items()]
        if self._canonical:
            pairs.sort(key=lambda pair: _pack(pair[0]))
        return [half for pair in pairs for half in pair]

    def _numpy(self, value: Any, path: Path) -> list[Any]:
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise refusal(path, "a NumPy array of objects cannot be stored without pickle. Convert it with tolist()")
        if isinstance(value, np.ndarray):
            tag = "ndarray"
        else:
            tag = "numpy-scalar"
        return [tag, self.tree(dtype_to_descr(array.dtype), path), ["tuple", *array.shape], array.tobytes()]


def _build(tree: Any, extensions: Mapping[str, Callable[..., Any]], depth: int) -> Any:
    if type(tree) in NATIVE:
        return tree
    if type(tree) is not tuple or depth > 2 * MAX_DEPTH:
        raise ValueError("a value is of no known type, or nests too deep")
    tag, *fields = tree
    if not NATIVE.issuperset(map(type, fields)):
        fields = [_build(field, extensions, depth + 1) for field in fields]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](fields)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](_paired(fields))
    if tag in _RECORDS:
        return _RECORDS[tag][2](*fields)
    if tag == "int":
        return int.from_bytes(memoryview(fields[0]), "little", signed=True)
    if tag == "deque":
        return deque(fields[1:], fields[0])
    if tag == "defaultdict":
        factory = _FACTORIES[fields[0]] if fields[0] else None
        return defaultdict(factory, _paired(fields[1:]))
    if tag in ("ndarray", "numpy-scalar"):
        array = _array(*fields)
        if tag == "ndarray":
            return array
        return array[()]
    return extensions[tag](*fields)


def _paired(fields: list[Any]) -> dict[Any, Any]:
    return dict(zip(fields[::2], fields[1::2], strict=True))


def _array(descr: Any, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    # frombuffer refuses dtypes that hold objects, so stored bytes never become pointers.
    return np.frombuffer(data, descr_to_dtype(descr)).reshape(as_shape(shape)).copy()
