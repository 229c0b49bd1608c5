"""The steps between codes and floats. Like those of `steps`, each is a config op and reads no data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from converter.tensor import ops, rescaled
from converter.tensor.base import Array, Tensor, computed
from converter.tensor.dtypes import DTYPES, DType
from converter.tensor.entry import Entry, Step

_FLOAT32 = DTYPES["float32"]


class Scheme(NamedTuple):
    """One scale in all, one for each index along `axis`, or one for each block along it.

    `dtype` is the result's. With `columns`, each row holds that many codes, packed at `bits` each.
    """

    scale: Entry
    zero_point: Entry | None = None
    axis: int = 1
    block_size: int = 0
    dtype: DType | None = None
    bits: int = 8
    columns: int | None = None

    def as_argument(self) -> dict[str, Any]:
        given = self._asdict() | {"dtype": self.dtype and self.dtype.name}
        return {
            key: item for key, item in given.items() if key == "scale" or item != self._field_defaults[key]
        }

    @classmethod
    def from_argument(cls, argument: Mapping[str, Any]) -> Scheme:
        _check_keys(argument, {"scale"}, set(cls._fields))
        for key, item in argument.items():
            wanted = Entry if key in ("scale", "zero_point") else str if key == "dtype" else int
            if not isinstance(item, wanted) or (key == "dtype" and item not in DTYPES):
                raise ValueError(f"{item!r} cannot be its `{key}`")
        return cls(**{**argument, "dtype": DTYPES.get(argument.get("dtype", ""))})


def dequantize(entry: Entry, scheme: Scheme) -> Entry:
    def formula(data: Array, scale: Array, zero_point: Array | None) -> Array:
        if zero_point is not None and data.itemsize >= 4 and data.dtype.kind != "f":
            data, zero_point = data.astype("int64") - zero_point, None
        floats = data.astype("float32")
        if zero_point is not None:
            floats -= zero_point
        floats *= scale
        return floats

    codes, scale_type = entry.tensor, scheme.scale.tensor.dtype
    if scheme.columns is not None:
        codes = _packed_rows(codes, scheme.bits, scheme.columns)
    elif scheme.bits != 8:
        raise ValueError("packed codes need their number of `columns`")
    dtype = scheme.dtype or (scale_type if scale_type.bits >= 16 else _FLOAT32)
    tensor = ops.cast(_rescaled(codes, scheme, formula), dtype)
    return entry.then(tensor, Step("dequantize", scheme.as_argument(), "dequantize"))


def quantize(entry: Entry, scheme: Scheme) -> Entry:
    dtype = scheme.zero_point.tensor.dtype if scheme.zero_point else scheme.dtype or DTYPES["uint8"]
    if not dtype.is_integer or scheme.columns is not None or scheme.bits != 8:
        raise ValueError("quantising to a float type or to packed codes is not understood")
    lowest = -(1 << dtype.bits - 1) if dtype.is_signed else 0

    def formula(data: Array, scale: Array, zero_point: Array | None) -> Array:
        codes: Array = (data / scale).round().astype("float32") + (0 if zero_point is None else zero_point)
        codes = codes.clip(lowest, lowest + (1 << dtype.bits) - 1)
        return codes.astype("float32")

    tensor = ops.cast(_rescaled(entry.tensor, scheme, formula), dtype)
    return entry.then(tensor, Step("quantize", scheme.as_argument(), "quantize"))


def unpack(entry: Entry, bits: int, columns: int) -> Entry:
    """A matrix of bytes whose rows each hold `columns` codes, low bits first, as one code to a byte."""
    packed = _packed_rows(entry.tensor, bits, columns)

    def codes() -> Array:
        from converter.tensor.kernels.bits import unpack

        return unpack(packed.raw(), 1, bits, columns)

    tensor = computed((packed.shape[0], columns), packed.dtype, codes)
    return entry.then(tensor, Step("unpack", {"bits": bits, "columns": columns}, "unpack"))


def decode(entry: Entry, levels: Sequence[float]) -> Entry:
    """Codes that each stand for one of a few numbers, as those numbers."""
    codes = entry.tensor
    if codes.dtype != "uint8" or not all(isinstance(level, int | float) for level in levels):
        raise ValueError("the codes must be uint8, and the levels numbers")

    def looked_up() -> Array:
        import numpy as np

        table = np.full(256, np.nan, "float32")
        table[: len(levels)] = levels[:256]
        floats: Array = table[codes.raw()]
        return floats

    tensor = computed(codes.shape, _FLOAT32, looked_up, codes.name)
    return entry.then(tensor, Step("decode", {"levels": list(levels)}, "decode"))


def quantisation_step(entry: Entry) -> float:
    """The largest distance between neighbouring values of a dequantised tensor; 0 for any other."""
    largest = 0.0
    spacing = 1.0
    for step in entry.history:
        if step.op == "decode":
            levels = sorted(step.argument["levels"])
            spacing = max(high - low for low, high in pairwise(levels))
        elif step.op == "dequantize":
            largest = spacing * _magnitude(step.argument["scale"])
        elif step.op == "scale" and largest:
            largest *= _magnitude(step.argument)
        elif step.op == "concat":
            largest = max(largest, *map(quantisation_step, step.operands()))
    return largest


def _magnitude(factor: Entry | float) -> float:
    return float(abs(ops.values(factor.tensor)).max(initial=0)) if isinstance(factor, Entry) else abs(factor)


def _packed_rows(packed: Tensor, bits: int, columns: int) -> Tensor:
    is_bytes = packed.dtype == "uint8" and packed.ndim == 2
    if not is_bytes or bits not in (2, 4, 8) or not 0 < columns * bits <= packed.shape[1] * 8:
        raise ValueError(
            f"{packed.dtype}{list(packed.shape)} does not hold rows of {columns} {bits}-bit values"
        )
    return ops.take(packed, 1, slice(-(-columns * bits // 8)))


def _rescaled(tensor: Tensor, scheme: Scheme, formula: rescaled.Formula) -> Tensor:
    given = [entry.tensor for entry in (scheme.scale, scheme.zero_point) if entry]
    if not all(part.dtype.is_float or part.dtype.is_integer for part in (tensor, *given)):
        raise ValueError("its codes and scales are not all real numbers")
    if not given[0].dtype.is_float or not isinstance(scheme.block_size, int) or scheme.block_size < 0:
        raise ValueError("its scale is no float, or its block size no length")
    wanted = tensor.shape if scheme.columns is None else (tensor.shape[0], scheme.columns)
    shape, varies = wanted or (1,), given[0].size > 1
    (axis,) = ops.positive_axes([scheme.axis], len(shape)) if varies or scheme.columns else [0]
    if scheme.columns and axis != 1:
        raise ValueError("the scales of packed codes must run along axis 1")
    block = scheme.block_size if varies else 0
    if block:
        spread = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
    else:
        spread = tuple(n if at == axis and varies else 1 for at, n in enumerate(shape))
    factors = [ops.reshape(factor, spread if factor.size > 1 else [1] * len(shape)) for factor in given]
    data = ops.reshape(tensor, tensor.shape or (1,))
    return ops.reshape(
        rescaled.Rescaled(shape, data, factors, formula, axis, block, 8 // scheme.bits), wanted
    )


def _check_keys(argument: Any, needed: set[str], allowed: set[str]) -> None:
    if not isinstance(argument, Mapping) or not needed <= argument.keys() <= allowed:
        optional = f", and may have {', '.join(sorted(allowed - needed))}" if allowed - needed else ""
        raise ValueError(f"it needs {' and '.join(sorted(needed))}{optional}")


def _with_keys(step: Callable[..., Entry], **types: type) -> Callable[[Entry, dict[str, Any]], Entry]:
    def rebuild(entry: Entry, argument: dict[str, Any]) -> Entry:
        _check_keys(argument, set(types), set(types))
        for key, wanted in types.items():
            if not isinstance(argument[key], wanted):
                raise ValueError(f"{argument[key]!r} cannot be its `{key}`")
        return step(entry, **argument)

    return rebuild


# Each step from its argument, in which `scale` and `zero_point` are entries. A wrong one raises ValueError.
STEPS: dict[str, Callable[[Entry, dict[str, Any]], Entry]] = {
    "dequantize": lambda entry, argument: dequantize(entry, Scheme.from_argument(argument)),
    "quantize": lambda entry, argument: quantize(entry, Scheme.from_argument(argument)),
    "unpack": _with_keys(unpack, bits=int, columns=int),
    "decode": _with_keys(decode, levels=list),
}
