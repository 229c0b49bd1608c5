"""Quantised tensors to floats."""

from __future__ import annotations

from typing import NamedTuple

from converter.graph.values import Flow, Op, Value
from converter.reader.tensors import ONNX_DTYPES
from converter.tensor import DTYPES, Array, DType, Entry, Tensor, computed, ops
from converter.tensor.rescaled import Formula, Rescaled, unpack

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


def record(flow: Flow, codes: Value, result: Entry, scheme: Scheme | None = None) -> None:
    """Note the float form of the stored tensor behind `codes`."""
    sources, steps, stored = codes.weight.sources, set(codes.weight.steps), codes.stored
    if sources and steps <= {"ONNX QuantizeLinear"}:
        flow.dequantized.setdefault(sources[0], result)
    elif sources and stored and scheme and scheme.scale.size == 1:
        floats = Entry(stored.tensor, result.sources).then(dequantize(stored.tensor, scheme), "dequantize")
        flow.dequantized.setdefault(sources[0], floats)
    elif "ONNX QuantizeLinear" not in steps:
        flow.rearranged += sources[:1]


def refuse(flow: Flow, op: Op, weight: Value, cause: Exception) -> None:
    flow.problems.append(f"node {op.name!r} ({op.type}): {weight.alias!r} cannot be dequantised: {cause}")


def dequantize(tensor: Tensor, scheme: Scheme, bits: int = 8, columns: int | None = None) -> Tensor:
    """With `columns`, the tensor holds that many codes in each row, packed at `bits` each."""

    def formula(data: Array, scale: Array, zero_point: Array | None) -> Array:
        if zero_point is not None and data.itemsize >= 4:
            data, zero_point = data.astype("int64") - zero_point, None
        floats = data.astype("float32")
        if zero_point is not None:
            floats -= zero_point
        floats *= scale
        return floats

    own_type = scheme.scale.dtype if scheme.scale.dtype.bits >= 16 else _FLOAT32
    return ops.cast(_rescaled(tensor, scheme, formula, bits, columns), scheme.output or own_type)


def quantize(tensor: Tensor, scheme: Scheme) -> Tensor:
    dtype = scheme.zero_point.dtype if scheme.zero_point else scheme.output or DTYPES["uint8"]
    if not dtype.is_integer:
        raise ValueError("quantising to a float type is not understood")
    lowest = -(1 << dtype.bits - 1) if dtype.is_signed else 0

    def formula(data: Array, scale: Array, zero_point: Array | None) -> Array:
        steps: Array = (data / scale).round().astype("float32") + (0 if zero_point is None else zero_point)
        steps = steps.clip(lowest, lowest + (1 << dtype.bits) - 1)
        return steps.astype("float32")

    return ops.cast(_rescaled(tensor, scheme, formula), dtype)


def packed_rows(packed: Tensor, rows: int, bits: int, columns: int) -> Tensor:
    """Rows of low-bits-first codes, each padded to whole bytes, as a matrix of bytes."""
    packed = ops.reshape(packed, [rows, -1])
    if packed.dtype != "uint8" or bits not in (2, 4, 8) or not 0 < columns * bits <= packed.shape[1] * 8:
        raise ValueError(
            f"{packed.dtype}{list(packed.shape)} does not hold rows of {columns} {bits}-bit values"
        )
    return ops.take(packed, 1, slice(-(-columns * bits // 8)))


def unpack_rows(packed: Tensor, rows: int, bits: int, columns: int) -> Tensor:
    matrix = packed_rows(packed, rows, bits, columns)
    return computed((rows, columns), packed.dtype, lambda: unpack(matrix.raw(), 1, bits, columns))


def _rescaled(
    tensor: Tensor, scheme: Scheme, formula: Formula, bits: int = 8, columns: int | None = None
) -> Tensor:
    given = [scheme.scale, *filter(None, [scheme.zero_point])]
    if not all(part.dtype.is_float or part.dtype.is_integer for part in (tensor, *given)):
        raise ValueError("its codes and scales are not all real numbers")
    if not scheme.scale.dtype.is_float or not isinstance(scheme.block_size, int) or scheme.block_size < 0:
        raise ValueError("its scale is no float, or its block size no length")
    wanted = tensor.shape if columns is None else (tensor.shape[0], columns)
    shape, varies = wanted or (1,), scheme.scale.size > 1
    axis = range(len(shape))[scheme.axis] if varies or columns else 0
    block = scheme.block_size if varies else 0
    if block:
        spread = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
    else:
        spread = tuple(n if at == axis and varies else 1 for at, n in enumerate(shape))
    factors = [ops.reshape(factor, spread if factor.size > 1 else [1] * len(shape)) for factor in given]
    data = ops.reshape(tensor, tensor.shape or (1,))
    return ops.reshape(Rescaled(shape, data, factors, formula, axis, block, 8 // bits), wanted)
