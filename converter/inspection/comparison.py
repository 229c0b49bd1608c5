"""Compares the values of two tensors of one shape, a small block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from converter.inspection.statistics import widened
from converter.tensor import DTYPES, Array, Tensor

# Small enough that both blocks and the arithmetic on them stay in the cache.
_STEP_ELEMENTS = 1 << 15
_EXACT_IN_FLOAT64 = 1 << 53


class Deviation(NamedTuple):
    """How many values are outside the tolerance, and the largest errors, which are None for strings."""

    count_outside: int
    absolute: float | None
    relative: float | None


def deviation(a: Tensor, b: Tensor, atol: float, rtol: float) -> Deviation:
    if a.dtype.is_string or b.dtype.is_string:
        return Deviation(int((a.numpy() != b.numpy()).sum()) if a.dtype is b.dtype else a.size, None, None)
    if a.dtype is not b.dtype:
        a, b = widened(a), widened(b)
    count, absolute, relative = 0, 0.0, 0.0
    for left, right in _side_by_side(a, b):
        # Comparing two memoryviews goes element by element; this is one memcmp.
        if a.dtype is b.dtype and left.tobytes().startswith(right):
            continue
        outside, largest, largest_relative = _compare(_numbers(left, a), _numbers(right, b), atol, rtol)
        count += outside
        absolute, relative = max(absolute, largest), max(relative, largest_relative)
    return Deviation(count, absolute, relative)


def _side_by_side(a: Tensor, b: Tensor) -> Iterator[tuple[memoryview, memoryview]]:
    """The bytes of the same elements of both, however each is cut into blocks."""
    left_size, right_size = a.dtype.itemsize, b.dtype.itemsize
    right_blocks, right = b.blocks(), memoryview(b"")
    for left in a.blocks():
        while left.nbytes:
            right = right if right.nbytes else next(right_blocks)
            count = min(left.nbytes // left_size, right.nbytes // right_size, _STEP_ELEMENTS)
            yield left[: count * left_size], right[: count * right_size]
            left, right = left[count * left_size :], right[count * right_size :]


def _numbers(block: memoryview, tensor: Tensor) -> Array:
    import numpy as np

    from converter.tensor.kernels.casts import convert

    dtype = tensor.dtype
    data = np.frombuffer(block, dtype.storage)
    return convert(data, dtype, DTYPES[dtype.widened], tensor.name) if dtype.widened else data


def _compare(a: Array, b: Array, atol: float, rtol: float) -> tuple[int, float, float]:
    import numpy as np

    with np.errstate(all="ignore"):
        (a, a_rest), (b, b_rest) = _split(a), _split(b)
        error = np.abs((a - b) + (a_rest - b_rest))
        scale = np.abs(a)
        if (special := ~np.isfinite(error)).any():
            same = _same(a.real, b.real) & _same(a.imag, b.imag)
            error[special] = np.where(same[special], 0, np.inf)
            scale[special] = 1
        relative = np.divide(error, scale, out=np.zeros_like(error), where=error > 0)
        return int((error > atol + rtol * scale).sum()), float(error.max()), float(relative.max())


def _same(a: Array, b: Array) -> Array:
    same: Array = (a == b) | ((a != a) & (b != b))
    return same


def _split(data: Array) -> tuple[Array, Array | float]:
    """Two float64 terms whose sum is exact: one alone would make neighbouring large integers equal."""
    import numpy as np

    if data.dtype.kind not in "iu" or data.itemsize < 8:
        return data.astype(np.complex128 if data.dtype.kind == "c" else np.float64), 0.0
    rest = np.where(np.abs(data.astype(np.float64)) < _EXACT_IN_FLOAT64, 0, data & 0x7FF)
    return (data - rest).astype(np.float64), rest.astype(np.float64)
