"""The frame around every metadata object: magic, checksum, version, then msgpack."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack
from xxhash import xxh3_64_intdigest

from ckpt_service.errors import CheckpointError, DamageError

VERSION = 3
MAGIC = b"CKPTSVC\n"
_HEADER = struct.Struct("<8sQI")
_CHECKED_FROM = 16
# For every object but the index and the parts.
MAX_RECORD_BYTES = 16 << 20


def pack(body: Any) -> bytes:
    # Python strings may hold lone surrogates (file names do), and must come back as they were.
    return msgpack.packb(body, unicode_errors="surrogatepass")


def unpack(data: bytes | memoryview) -> Any:
    """Parse msgpack. Arrays become tuples, so that names can be dict keys."""
    if len(data) > 1024:
        # msgpack allocates each array at the length that it claims. Skipping allocates nothing, and finds a false one.
        walker = msgpack.Unpacker(max_buffer_size=len(data))
        walker.feed(data)
        walker.skip()
        del walker
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")


def seal(body: Any, what: str, max_bytes: int = MAX_RECORD_BYTES) -> bytes:
    """Refuses to make what a reader would refuse."""
    checked = struct.pack("<I", VERSION) + pack(body)
    if _CHECKED_FROM + len(checked) > max_bytes:
        raise CheckpointError(f"{what} would be past the limit of {max_bytes >> 20} MiB")
    return MAGIC + struct.pack("<Q", xxh3_64_intdigest(checked)) + checked


def checksum_of(sealed: bytes) -> int:
    """The checksum by which a parent object refers to a sealed one."""
    return _HEADER.unpack_from(sealed)[1]


def version_of(sealed: bytes) -> int:
    return _HEADER.unpack_from(sealed)[2]


def unseal(data: bytes, path: str, expected: int | None = None) -> Any:
    """Verify and parse the object read from `path`. `expected` is its parent's checksum of it."""
    if len(data) < _HEADER.size or not data.startswith(MAGIC):
        raise DamageError(f"{path} is damaged: it does not start as ckpt-service metadata does")
    _, checksum, version = _HEADER.unpack_from(data)
    # The checksum comes first, so that a flipped bit is not taken for a newer version.
    if xxh3_64_intdigest(memoryview(data)[_CHECKED_FROM:]) != checksum:
        raise DamageError(f"{path} is damaged: its checksum does not match")
    if expected is not None and checksum != expected:
        raise DamageError(f"{path} is damaged: it belongs to another checkpoint or rank")
    if version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads up to {VERSION}: upgrade ckpt-service"
        )
    with parsing(path):
        return unpack(memoryview(data)[_HEADER.size :])


@contextmanager
def parsing(path: str) -> Iterator[None]:
    """Report metadata of the wrong structure as damage to `path`."""
    try:
        yield
    except (RecursionError, msgpack.StackError):
        raise DamageError(f"{path} is malformed: it nests too deep") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, msgpack.UnpackException) as error:
        raise DamageError(f"{path} is malformed: {type(error).__name__}: {error!s:.300}") from error


def seconds(value: Any) -> float:
    """Check a Unix time or a duration while `parsing`. Any that passes can be shown as a date."""
    if not 0 <= value < 1e11:
        raise ValueError(f"{value!r:.40} is not a time")
    return float(value)


def natural(value: Any) -> int:
    """Check a size, count or offset while `parsing`."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r:.40} is not a size")
    return value
