"""What an arena's buffers hold, written behind them in the same file, so that it outlives the keeper with them.

A new text goes where the last is not, and one small write then points to it. So a kill at any moment leaves one whole.
"""

import os
import struct

# Whether the text is in the second place, and its length.
_POINTER = struct.Struct("<?Q")
# The file is sparse, so the room between the two places costs nothing.
MAX_LEDGER_BYTES = 1 << 36
_CHUNK_BYTES = 1 << 30  # Linux moves less than 2 GiB in a call


class Ledger:
    def __init__(self, descriptor: int, arena_bytes: int) -> None:
        self._descriptor = descriptor
        self._start = arena_bytes

    @property
    def is_empty(self) -> bool:
        return self._pointer()[1] == 0

    def read(self) -> bytes:
        is_second, length = self._pointer()
        start = self._place(is_second)
        offsets = range(0, length, _CHUNK_BYTES)
        return b"".join(os.pread(self._descriptor, min(length - at, _CHUNK_BYTES), start + at) for at in offsets)

    def write(self, text: bytes) -> None:
        is_second = not self._pointer()[0]
        written = 0
        while written < len(text):
            written += os.pwrite(self._descriptor, memoryview(text)[written:], self._place(is_second) + written)
        os.pwrite(self._descriptor, _POINTER.pack(is_second, len(text)), self._start)

    def _pointer(self) -> tuple[bool, int]:
        return _POINTER.unpack(os.pread(self._descriptor, _POINTER.size, self._start).ljust(_POINTER.size, b"\0"))

    def _place(self, is_second: bool) -> int:
        first = self._start + _POINTER.size
        if not is_second:
            return first
        return first + MAX_LEDGER_BYTES
