"""Decodes numbers that do not sit on byte boundaries: packed bits and varints."""

from __future__ import annotations

import numpy as np

from converter.tensor.base import Array


def unpack(packed: Array, axis: int, bits: int, length: int) -> Array:
    """The first `length` codes along one axis of bytes, low bits first, as one byte each."""
    before = (slice(None),) * axis
    words, per_word = packed, 8 // bits
    if bits == 6:
        low, middle, high = (packed[*before, at::3].astype(np.uint32) for at in range(3))
        words, per_word = low | middle << 8 | high << 16, 4
    shape = (*words.shape[:axis], words.shape[axis] * per_word, *words.shape[axis + 1 :])
    codes = np.empty(shape, np.uint8)
    for place in range(per_word):
        codes[*before, place::per_word] = words >> (place * bits) & (1 << bits) - 1
    return codes[*before, :length]


def whole_varints(window: memoryview, keyed: bool) -> tuple[int, int]:
    """How many bytes at the start hold whole values, and how many values. `keyed` ones follow a key each."""
    ends = np.frombuffer(window, np.uint8) < 0x80
    count = int(np.count_nonzero(ends))
    dangling = count % 2 if keyed else 0
    tail = np.flatnonzero(ends[-32:])
    if len(tail) <= dangling:
        return 0, 0
    return max(len(ends) - 32, 0) + int(tail[-1 - dangling]) + 1, count // 2 if keyed else count


def decode_varints(window: memoryview, itemsize: int, keyed: bool) -> Array:
    """The low `itemsize` bytes of each value."""
    data = np.frombuffer(window, np.uint8)
    is_start = np.empty(len(data), bool)
    is_start[0] = True
    np.less(data[:-1], 0x80, out=is_start[1:])
    starts = np.flatnonzero(is_start)[1::2].copy() if keyed else np.flatnonzero(is_start)
    unsigned = np.dtype(f"u{itemsize}")
    byte = data.take(starts)
    numbers: Array = (byte & 0x7F).astype(unsigned)
    continues = byte >> 7
    for place, shift in enumerate(range(7, 8 * itemsize, 7), start=1):
        if not continues.any():
            break
        byte = data[place:].take(starts, mode="clip") * continues
        numbers |= (byte & 0x7F).astype(unsigned) * unsigned.type(1 << shift)
        continues = byte >> 7
    return numbers
