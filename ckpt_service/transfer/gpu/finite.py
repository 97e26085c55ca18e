"""Telling NaN and infinities by their bits, in every floating dtype."""

from typing import NamedTuple

import numpy as np
import torch


class Pattern(NamedTuple):
    """A number of `lane_bytes` is not finite if its bits under `mask` are `value`."""

    lane_bytes: int
    mask: int
    value: int

    @property
    def sign(self) -> int:
        return 1 << (8 * self.lane_bytes - 1)

    def is_in(self, data: memoryview) -> bool:
        """Look for it in host memory."""
        lanes = np.frombuffer(data, f"u{self.lane_bytes}")
        if self.mask & self.sign:
            return bool((lanes == self.value).any())
        # Such numbers have the highest bits of their sign, and two reductions need no temporary.
        return bool(lanes.view(f"i{self.lane_bytes}").max() >= self.value or lanes.max() >= self.sign | self.value)

    def words(self) -> list[int]:
        """Give the words with which a kernel tests all lanes of a word at once: see `triton_kernels._matches`."""
        below_sign = self.mask & ~self.sign
        flips = self.mask ^ self.value
        carry = below_sign & -below_sign
        ignored = self.sign & ~self.mask
        every_lane = (2**64 - 1) // (2 * self.sign - 1)
        return [lane * every_lane for lane in (flips, below_sign, carry, ignored, self.sign)]


_HALF = Pattern(2, 0x7C00, 0x7C00)
_SINGLE = Pattern(4, 0x7F80_0000, 0x7F80_0000)
_DOUBLE = Pattern(8, 0x7FF << 52, 0x7FF << 52)
_NEGATIVE_ZERO = Pattern(1, 0xFF, 0x80)
# The 4-bit floats have neither NaN nor an infinity.
PATTERNS = {
    torch.float16: _HALF,
    torch.bfloat16: Pattern(2, 0x7F80, 0x7F80),
    torch.float32: _SINGLE,
    torch.float64: _DOUBLE,
    torch.complex32: _HALF,
    torch.complex64: _SINGLE,
    torch.complex128: _DOUBLE,
    torch.float8_e5m2: Pattern(1, 0x7C, 0x7C),
    torch.float8_e4m3fn: Pattern(1, 0x7F, 0x7F),
    torch.float8_e5m2fnuz: _NEGATIVE_ZERO,
    torch.float8_e4m3fnuz: _NEGATIVE_ZERO,
    torch.float8_e8m0fnu: Pattern(1, 0xFF, 0xFF),
}
# A block's *kind* is the number of its pattern here. Kind 0 is for the other dtypes, and matches nothing.
KINDS = [None, *dict.fromkeys(PATTERNS.values())]


def kind_of(dtype: torch.dtype) -> int:
    return KINDS.index(PATTERNS.get(dtype))


def kernel_words() -> bytes:
    """Give the words of each kind, one after another."""
    words = np.zeros((len(KINDS), 5), "<u8")
    for kind, pattern in enumerate(KINDS):
        if pattern:
            words[kind] = pattern.words()
    return words.tobytes()
