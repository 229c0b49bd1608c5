"""Casts flat arrays: one rounding, to nearest even, and never a silent overflow."""

from __future__ import annotations

from functools import cache

import numpy as np

from converter.errors import ConversionError
from converter.tensor.base import Array
from converter.tensor.dtypes import DTYPES, DType

_FLOAT32 = DTYPES["float32"]
# Elements per step: small enough that input and output stay in the cache for the overflow check.
_CHUNK = 1 << 19
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def convert(data: Array, source: DType, target: DType, name: str) -> Array:
    """Both `data` and the result are in their type's storage form."""
    needs_no_scratch = not source.widened and not target.widened and target.bits >= 32
    if len(data) <= _CHUNK or needs_no_scratch or (source is _FLOAT32 and target.name in _INFINITY_BITS):
        return _convert(data, source, target, name)
    result = np.empty(len(data), target.storage)
    for start in range(0, len(data), _CHUNK):
        result[start : start + _CHUNK] = _convert(data[start : start + _CHUNK], source, target, name)
    return result


def _convert(data: Array, source: DType, target: DType, name: str) -> Array:
    original = data = _widen(data, source)
    with np.errstate(all="ignore"):
        if target.is_float and target.bits < 32 and data.dtype != np.float32:
            data = _to_float32_rounding_to_odd(data)
        if target.name in _INFINITY_BITS:
            result, suspect = _to_half(data, target)
            lost = _lost(data, _widen(result, target), target) if suspect else None
        else:
            cast = data.astype(target.numpy(), copy=False)
            result = cast.view(target.storage)
            exact = not target.widened and np.can_cast(data.dtype, cast.dtype)
            lost = None if exact else _lost(data, _widen(result, target), target)
    if lost is not None and lost.any():
        outcome = "would overflow" if target.is_float or target.is_complex else "cannot be held exactly by"
        raise ConversionError(f"tensor {name!r}: the value {original[lost][0]:g} {outcome} {target}")
    return result


def _lost(before: Array, after: Array, target: DType) -> Array:
    lost: Array
    if not (target.is_float or target.is_complex):
        lost = before != after
        if before.dtype.kind == "f" and target.bits >= 32:
            # Some processors saturate, and the largest integer compares equal to the float above it.
            lost |= before >= np.float64(2 ** (target.bits - target.is_signed))
    elif target.bits < 8:
        # These types have neither infinity nor NaN, and saturate.
        lost = ~(np.abs(before) <= _all_values(target).max())
    elif (is_finite := np.isfinite(after)).all():
        lost = ~is_finite
    else:
        # Some 8-bit types have no infinity, and turn it into NaN.
        lost = (np.isfinite(before) & ~is_finite) | (np.isnan(after) & ~np.isnan(before))
    return lost


def _widen(data: Array, dtype: DType) -> Array:
    if not dtype.widened:
        return data
    if dtype.name == "bfloat16":
        wide: Array = np.left_shift(data, 16, dtype=np.uint32)
        return wide.view(np.float32)
    if dtype.kind == "uint":
        return data
    if dtype.kind == "int":
        spare = 8 - dtype.bits
        return (data * np.uint8(1 << spare)).view(np.int8) >> spare
    return _all_values(dtype).take(data)


@cache
def _all_values(dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy()).astype(np.float32)


def _to_float32_rounding_to_odd(data: Array) -> Array:
    """A float32 that rounds to any narrower type just as `data` itself would."""
    if data.dtype == np.float16:
        return _vector_cast(data, np.empty(len(data), np.float32), "float32")
    if data.dtype.kind in "iu" and data.itemsize == 8:
        data = _to_float64_rounding_to_odd(data)
    near = data.astype(np.float32)
    if data.itemsize < 4:
        return near
    bits = near.view(np.uint32)
    inexact = (near != data) & ~np.isnan(data)
    bits -= inexact & (np.abs(near) > np.abs(data.astype(np.float64)))
    bits |= inexact
    return near


def _to_float64_rounding_to_odd(integers: Array) -> Array:
    """Past 2^53, the bits that a float64 would round away are folded into one that it keeps."""
    sticky = np.where(integers & 0x7FF, integers >> 11 << 11 | 0x800, integers)
    return np.where(np.abs(integers.astype(np.float64)) >= 2.0**53, sticky, integers).astype(np.float64)


def _to_half(data: Array, target: DType) -> tuple[Array, bool]:
    """float32 to a 16-bit float, and whether the result holds an infinity or a NaN."""
    out = np.empty(len(data), target.storage)
    infinity, suspect = _INFINITY_BITS[target.name], False
    for start in range(0, len(data), _CHUNK):
        part = _vector_cast(data[start : start + _CHUNK], out[start : start + _CHUNK], target.name)
        suspect |= part.view(np.int16).max() >= infinity or part.view(np.uint16).max() >= 0x8000 | infinity
    return out, bool(suspect)


def _vector_cast(data: Array, out: Array, name: str) -> Array:
    import numkong

    if not len(data):
        return out
    # Payloads in an ONNX file are unaligned. numkong's loads do not mind, but it rejects such an array.
    source = data.view(np.uint8).data.cast("f") if data.itemsize == 4 else np.require(data, requirements="A")
    numkong.astype(source, name, out=numkong.from_pointer(out.ctypes.data, len(out), name, owner=out))
    # numkong rounds a NaN's payload as if it were a number, which can give infinity or zero.
    if name == "bfloat16" and np.isnan(data.max()):
        nans = np.isnan(data)
        out[nans] = np.where(np.signbit(data[nans]), 0xFFC0, 0x7FC0)
    return out
