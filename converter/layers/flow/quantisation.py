"""Quantised tensors to floats, lazily and a band of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from converter.layers.flow.values import Flow, Op, Value
from converter.reader.tensors import ONNX_DTYPES
from converter.tensor import BLOCK_BYTES, DTYPES, Array, DType, Entry, Piece, Streamed, Tensor, computed, ops

_FLOAT32 = DTYPES["float32"]


class Scheme(NamedTuple):
    """One scale in all, one for each index along `axis`, or one for each block along it."""

    scale: Tensor
    zero_point: Tensor | None = None
    axis: int = 1
    block_size: int = 0
    output: DType | None = None


def scheme_of(op: Op) -> Scheme:
    """The scheme of a QuantizeLinear or a DequantizeLinear."""
    stated = op.attributes
    return Scheme(
        op.input(1).weight.tensor,
        op.input(2).weight.tensor if op.input(2) else None,
        stated.get("axis", 1),
        stated.get("block_size", 0),
        ONNX_DTYPES.get(stated.get("output_dtype", 0)),
    )


def record(flow: Flow, stored: Value, result: Entry) -> None:
    sources = stored.weight.sources
    if sources and set(stored.weight.steps) <= {"ONNX QuantizeLinear"}:
        flow.dequantized.setdefault(sources[0], result)


def dequantize(tensor: Tensor, scheme: Scheme) -> Tensor:
    def formula(data: Array, scale: Array, zero_point: Array | None) -> Array:
        if zero_point is not None and data.itemsize >= 4:
            data, zero_point = data.astype("int64") - zero_point, None
        floats = data.astype("float32")
        if zero_point is not None:
            floats -= zero_point
        floats *= scale
        return floats

    own_type = scheme.scale.dtype if scheme.scale.dtype.bits >= 16 else _FLOAT32
    return ops.cast(_by_rows(tensor, scheme, formula), scheme.output or own_type)


def quantize(tensor: Tensor, scheme: Scheme) -> Tensor:
    dtype = scheme.zero_point.dtype if scheme.zero_point else scheme.output or DTYPES["uint8"]
    if not dtype.is_integer:
        raise ValueError("quantising to a float type is not understood")
    lowest = -(1 << dtype.bits - 1) if dtype.is_signed else 0

    def formula(data: Array, scale: Array, zero_point: Array | None) -> Array:
        steps: Array = (data / scale).round().astype("float32") + (0 if zero_point is None else zero_point)
        steps = steps.clip(lowest, lowest + (1 << dtype.bits) - 1)
        return steps.astype("float32")

    return ops.cast(_by_rows(tensor, scheme, formula), dtype)


def unpack_rows(packed: Tensor, rows: int, bits: int, columns: int) -> Tensor:
    """Rows of low-bits-first codes, each padded to whole bytes, as a [rows, columns] matrix."""
    packed = ops.reshape(packed, [rows, -1])
    if packed.dtype != "uint8" or bits not in (2, 4, 8) or packed.shape[1] * 8 < columns * bits:
        raise ValueError(
            f"{packed.dtype}{list(packed.shape)} does not hold rows of {columns} {bits}-bit values"
        )

    def whole() -> Array:
        from converter.tensor.kernels.bits import unpack

        return unpack(packed.raw().ravel().data, bits, packed.size * 8 // bits).reshape(rows, -1)[:, :columns]

    return computed((rows, columns), packed.dtype, whole, packed.name)


def _by_rows(
    tensor: Tensor, scheme: Scheme, formula: Callable[[Array, Array, Array | None], Array]
) -> Tensor:
    shape = tensor.shape or (1,)
    axis = scheme.axis % len(shape) if scheme.scale.size > 1 else 0
    block = scheme.block_size if scheme.scale.size > 1 else 0
    if block:
        spread = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
    else:
        spread = tuple(n if at == axis and scheme.scale.size > 1 else 1 for at, n in enumerate(shape))
    factors = [
        None if factor is None else ops.reshape(factor, spread if factor.size > 1 else [1] * len(shape))
        for factor in (scheme.scale, scheme.zero_point)
    ]

    def pieces() -> Iterator[Piece]:
        data = ops.values(tensor).reshape(shape)
        scale, zero_point = (None if factor is None else ops.values(factor) for factor in factors)
        assert scale is not None

        def part(factor: Array, rows: range) -> Array:
            if block and axis == 0 and len(factor) > 1:
                return factor[[row // block for row in rows]]
            factor = factor[rows.start : rows.stop] if len(factor) > 1 else factor
            if block and factor.shape[axis] > 1:
                factor = factor.repeat(block, axis)[(slice(None),) * axis + (slice(shape[axis]),)]
            return factor

        def band(rows: range) -> Array:
            zero = None if zero_point is None else part(zero_point, rows)
            return formula(data[rows.start : rows.stop], part(scale, rows), zero)

        step = max(BLOCK_BYTES // 4 * shape[0] // tensor.size, 1)
        return (partial(band, range(shape[0])[at : at + step]) for at in range(0, shape[0], step))

    return Streamed(tensor.shape, _FLOAT32, pieces if tensor.size else tuple, tensor.name)
