"""Tensors that a conversion computes from whole stored ones, when they are first read."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from ckpt_service.format import Region, StoredPiece
from ckpt_service.interop.formats.lazy import Chunk, LazyTensor
from ckpt_service.state.pieces import bits_of, bytes_of

Computation = Callable[[], Mapping[str, Tensor]]

# Reads go tensor by tensor, so only those of the last few conversions are needed at once.
_KEPT = 4


class Computer:
    """Runs one conversion at a time, for the many threads that read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results = functools.lru_cache(_KEPT)(_as_bytes)

    def lazy(self, conversion: Computation, name: str, like: Tensor) -> LazyTensor:
        """Stand for the result `name` of a conversion, which has the dtype and the shape of `like`."""
        region = Region.whole(tuple(like.shape))
        stream = _Result(functools.partial(self._result, conversion, name), like.nbytes)
        return LazyTensor(like.dtype, tuple(like.shape), [Chunk(region, lambda: StoredPiece(region, stream, 0))])

    def _result(self, conversion: Computation, name: str) -> memoryview:
        with self._lock:
            return self._results(conversion)[name]


@dataclass(frozen=True, eq=False)
class _Result:
    data: Callable[[], memoryview]
    size: int
    block_bytes = 4096
    identity = None

    def read_into(self, offset: int, into: memoryview) -> None:
        into[:] = self.data()[offset : offset + len(into)]


def _as_bytes(conversion: Computation) -> dict[str, memoryview]:
    return {name: bytes_of(bits_of(tensor).contiguous()).numpy().data for name, tensor in conversion().items()}
