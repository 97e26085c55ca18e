"""Kernels that hash and copy blocks at any address and of any size. Importing it needs Triton.

A row of a table names a block: the number of an address among the `origins`, an offset from there, and a size.

XXH3 takes its input 1,024 bytes at a time, as 16 stripes of 8 words. It adds each stripe into 8 accumulators, in any
order, and then scrambles them. So one warp hashes a block, and each of its threads takes a few words of each round.
While it has those words it can also store them elsewhere, or look for NaN and infinities, with no second pass.
"""

import numpy as np
import triton
import triton.language as tl

from ckpt_service.transfer.gpu import finite

# The default secret of XXH3's specification.
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_FIRST_ACCUMULATORS = (
    *(0xC2B2AE3D, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1),
)
# Where the constants lie in their tensor, in words.
_KEYS, _LAST_KEYS, _SCRAMBLE, _MERGE, _START, _PRIMES, _PATTERNS = map(tl.constexpr, (0, 128, 256, 264, 272, 280, 282))
# The rounds whose loads a warp issues together. A stage has only a few blocks for each multiprocessor, and with fewer
# bytes on their way the kernel would wait for the memory's latency.
_AHEAD = tl.constexpr(8)


def constants() -> bytes:
    def keys(*offsets: int) -> bytes:
        return b"".join(_SECRET[offset : offset + 64] for offset in offsets)

    numbers = np.array([*_FIRST_ACCUMULATORS, 0x9E3779B185EBCA87, 0x165667919E3779F9], "<u8").tobytes()
    return keys(*range(0, 128, 8)) + keys(*range(0, 120, 8), 121) + keys(128, 11) + numbers + finite.kernel_words()


@triton.jit(do_not_specialize=["sources", "source_origins", "targets", "target_origins", "found", "constants"])
def gather_block(
    sources: tl.int64,
    source_origins: tl.int64,
    targets: tl.int64,
    target_origins: tl.int64,
    found: tl.int64,
    constants: tl.int64,
):
    """Copy a block, and hash the very bytes that were stored. One whose source has the origin 0 is in place already."""
    origin, source, size = _block(sources, source_origins)
    _, target, _ = _block(targets, target_origins)
    _hash(tl.where(origin == 0, target, source), target, size, found, constants, 0, 0, True, False)


@triton.jit(do_not_specialize=["table", "origins", "found", "constants"])
def hash_block(table: tl.int64, origins: tl.int64, found: tl.int64, constants: tl.int64):
    _, address, size = _block(table, origins)
    _hash(address, address, size, found, constants, 0, 0, False, False)


@triton.jit(do_not_specialize=["table", "origins", "found", "constants", "kinds", "flags"])
def scan_block(
    table: tl.int64, origins: tl.int64, found: tl.int64, constants: tl.int64, kinds: tl.int64, flags: tl.int64
):
    """Hash a block, and set its flag if it holds a number that is not finite. `kinds` has a word for each block."""
    _, address, size = _block(table, origins)
    _hash(address, address, size, found, constants, kinds, flags, False, True)


@triton.jit
def _hash(source, address, size, found, constants, kinds, flags, copies: tl.constexpr, scans: tl.constexpr):
    """Hash the block at `address`. If it `copies`, it brings the block there from `source`."""
    rounds = (size + 1023) // 1024
    constants = constants.to(tl.pointer_type(tl.uint64))
    # XXH3 pairs each even word with the odd one after it, so the two are kept apart throughout.
    pairs = 2 * tl.arange(0, 4)
    places = 8 * tl.arange(0, 16)[:, None] + pairs[None, :]

    even_sum, odd_sum = _pair(constants + _START + pairs)
    even_key, odd_key = _pair(constants + _KEYS + places)
    even_mask, odd_mask = _pair(constants + _SCRAMBLE + pairs)
    matches = tl.zeros((16, 4), tl.uint64)
    if scans:
        pattern = constants + _PATTERNS + 5 * tl.load(kinds.to(tl.pointer_type(tl.int64)) + tl.program_id(0))
        flips, mask = _pair(pattern)
        carry, ignored = _pair(pattern + 2)

    # Most of an aligned block is read 16 bytes at a time.
    quick = tl.where((source | address) % 16 == 0, (rounds - 1) // _AHEAD * _AHEAD, 0).to(tl.int32)
    sources = tl.multiple_of(source.to(tl.pointer_type(tl.uint64)), 16) + tl.arange(0, 128)
    targets = tl.multiple_of(address.to(tl.pointer_type(tl.uint64)), 16) + tl.arange(0, 128)
    for first in range(0, quick, _AHEAD):
        loaded = ()
        for ahead in tl.static_range(_AHEAD):
            next_round = tl.load(sources + 128 * (first + ahead), eviction_policy="evict_first")
            loaded += (next_round,)  # type: ignore[assignment]
        for ahead in tl.static_range(_AHEAD):
            if copies:
                tl.store(targets + 128 * (first + ahead), loaded[ahead], eviction_policy="evict_first")
            even, odd = tl.split(tl.reshape(loaded[ahead], (16, 4, 2)))
            even_sum = _scrambled(even_sum + _stripes(even, even_key, odd), even_mask)
            odd_sum = _scrambled(odd_sum + _stripes(odd, odd_key, even), odd_mask)
            if scans:
                matches |= _matches(even, flips, mask, carry, ignored) | _matches(odd, flips, mask, carry, ignored)

    # The rest is copied first, and then read back from wherever it lies.
    if copies:
        _copy(source + 1024 * quick, address + 1024 * quick, size - 1024 * quick)
        tl.debug_barrier()
    skipped = address % 8
    words = (address - skipped).to(tl.pointer_type(tl.uint64))
    shift = (8 * skipped).to(tl.uint64)
    for number in tl.range(quick, rounds - 1, loop_unroll_factor=4):
        at = words + 128 * number + places
        first_word = tl.load(at)
        second = tl.load(at + 1)
        third = tl.load(at + 2, mask=shift != 0, other=0)
        even = _shifted(first_word, second, shift)
        odd = _shifted(second, third, shift)
        even_sum = _scrambled(even_sum + _stripes(even, even_key, odd), even_mask)
        odd_sum = _scrambled(odd_sum + _stripes(odd, odd_key, even), odd_mask)
        if scans:
            matches |= _matches(even, flips, mask, carry, ignored) | _matches(odd, flips, mask, carry, ignored)

    # The last round reads no word that lies wholly past the end, and takes the bytes past it for zeros.
    last = words + 128 * (rounds - 1) + places
    left = size - 1024 * (rounds - 1) - 8 * places
    first_word = tl.load(last, mask=left + skipped > 0, other=0)
    second = tl.load(last + 1, mask=left + skipped > 8, other=0)
    third = tl.load(last + 2, mask=left + skipped > 16, other=0)
    even = _low_bytes(_shifted(first_word, second, shift), left)
    odd = _low_bytes(_shifted(second, third, shift), left - 8)
    if scans:
        matches |= _matches(even, flips, mask, carry, ignored) | _matches(odd, flips, mask, carry, ignored)
        is_match = (matches & tl.load(pattern + 4)) != 0
        tl.store(flags.to(tl.pointer_type(tl.int64)) + tl.program_id(0), tl.max(is_match.to(tl.int32)).to(tl.int64))
    even_key, odd_key = _pair(constants + _LAST_KEYS + places)
    even_mask, odd_mask = _pair(constants + _MERGE + pairs)
    even_sum = (even_sum + _stripes(even, even_key, odd)) ^ even_mask
    odd_sum = (odd_sum + _stripes(odd, odd_key, even)) ^ odd_mask

    length_prime, avalanche_prime = _pair(constants + _PRIMES)
    merged = tl.sum((even_sum * odd_sum) ^ tl.umulhi(even_sum, odd_sum)) + (1024 * rounds).to(tl.uint64) * length_prime
    merged = (merged ^ (merged >> 37)) * avalanche_prime
    tl.store(found.to(tl.pointer_type(tl.uint64)) + tl.program_id(0), merged ^ (merged >> 32))


@triton.jit
def _block(table, origins):
    row = table.to(tl.pointer_type(tl.int64)) + 3 * tl.program_id(0)
    origin = tl.load(origins.to(tl.pointer_type(tl.int64)) + tl.load(row))
    return origin, origin + tl.load(row + 1), tl.load(row + 2)


@triton.jit
def _copy(source, target, size):
    low_bits = source | target | size
    if low_bits % 4 == 0:
        _move(source, target, size // 4, tl.int32)
    elif low_bits % 2 == 0:
        _move(source, target, size // 2, tl.int16)
    else:
        _move(source, target, size, tl.int8)


@triton.jit
def _move(source, target, count, kind: tl.constexpr):
    sources = source.to(tl.pointer_type(kind))
    targets = target.to(tl.pointer_type(kind))
    at = tl.arange(0, 512)
    for first in range(0, count.to(tl.int32), 512):
        is_inside = at < count.to(tl.int32) - first
        tl.store(targets + first + at, tl.load(sources + first + at, mask=is_inside), mask=is_inside)


@triton.jit
def _pair(at):
    return tl.load(at), tl.load(at + 1)


@triton.jit
def _shifted(low, high, shift):
    """The word that starts `shift` bits into `low`. A shift by all 64 bits is not defined, so it takes two."""
    return (low >> shift) | ((high << 1) << (63 - shift))


@triton.jit
def _low_bytes(word, count):
    unwanted = (8 * (8 - tl.minimum(tl.maximum(count, 1), 8))).to(tl.uint64)
    return tl.where(count > 0, (word << unwanted) >> unwanted, 0)


@triton.jit
def _matches(word, flips, mask, carry, ignored):
    """Set the top bit of each lane that has a pattern, whose bits `flips` turns all into ones.

    Adding the lowest of the bits below the top one then carries into that. No lane carries into the next.
    """
    flipped = word ^ flips
    return ((flipped & mask) + carry) & (flipped | ignored)


@triton.jit
def _stripes(own, key, neighbour):
    keyed = own ^ key
    return tl.sum((keyed & 0xFFFFFFFF) * (keyed >> 32) + neighbour, axis=0)


@triton.jit
def _scrambled(accumulator, mask):
    return (accumulator ^ (accumulator >> 47) ^ mask) * 0x9E3779B1
