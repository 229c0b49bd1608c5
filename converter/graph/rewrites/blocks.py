"""Weights that are packed into bytes, with a scale for each block of them."""

from __future__ import annotations

from converter.graph.rewrites.fused import silu
from converter.graph.values import ABSENT, Op, Value
from converter.graph.writing import OpWriter, Results, Rewrite
from converter.tensor import DTYPES, Entry, steps
from converter.tensor.quantised import Scheme, decode, dequantize, unpack

_DEFAULT_BITS = 4
_DEFAULT_BLOCK_SIZE = 128
# From this accuracy level on, the kernel may round its input.
_ROUGH = 2


def _signed(magnitudes: list[float]) -> list[float]:
    return [*magnitudes, *(-magnitude for magnitude in magnitudes)]


_E2M1 = _signed([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
_E4M3 = _signed([(8 + code % 8) * 2.0 ** (code // 8 - 10) if code > 7 else code / 512 for code in range(128)])
# By `quant_type`: bitsandbytes' FP4 and NF4.
_BNB_LEVELS = {
    0: _signed([twelfths / 12 for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3)]),
    1: [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
        *(0.7229568362236023, 1.0),
    ],
}


def _rows(op: Op, codes: Value, scale: Value, zero_point: Value, rows: int, columns: int) -> Entry:
    """Rows of packed codes, with a scale for each block along the row."""
    bits = op.attributes.get("bits", _DEFAULT_BITS)
    block_size = op.attributes.get("block_size", _DEFAULT_BLOCK_SIZE)
    if bits not in (2, 4, 8):
        raise ValueError(f"it has {bits} bits")
    zeros = zero_point.weight if zero_point else steps.fill(1 << bits - 1, (), DTYPES["uint8"])
    if zero_point and zeros.tensor.dtype == "uint8":
        zeros = unpack(steps.reshape(zeros, [rows, -1]), bits, -(-columns // block_size)).labelled("", zeros)
    matrix = steps.reshape(codes.weight, [rows, -1]).labelled("", codes.weight)
    return dequantize(matrix, Scheme(scale.weight, zeros, 1, block_size, None, bits, columns))


def _linear(write: OpWriter, data: Value, codes: Value, weight: Entry, bias: Value) -> Value:
    """`weight` is [out, in]."""
    return write.plus(
        write("MatMul", data, write("Transpose", write.float_form(codes, weight), perm=(1, 0))), bias
    )


def _nbits(write: OpWriter, op: Op) -> Results:
    stated = op.attributes
    if op.input(4) or stated.get("weight_prepacked"):
        raise ValueError("its blocks are reordered (g_idx) or prepacked")
    write.rounds = stated.get("accuracy_level", 0) >= _ROUGH
    weight = _rows(op, op.input(1), op.input(2), op.input(3), stated["N"], stated["K"])
    return _linear(write, op.input(0), op.input(1), weight, op.input(5))


def _projections(write: OpWriter, op: Op, sizes: list[int], epsilon: float) -> tuple[list[Value], Value]:
    """Several products of one input, perhaps with a residual sum and a norm before them; and that sum."""
    data = total = write.plus(op.input(0), op.input(1))
    if op.input(2):
        data = write("RMSNormalization", total, op.input(2), epsilon=op.attributes.get("epsilon", epsilon))
    results = []
    for at, rows in zip(range(3, len(op.inputs), 3), sizes, strict=True):
        weight = _rows(op, op.input(at), op.input(at + 1), ABSENT, rows, op.attributes["K"])
        results.append(_linear(write, data, op.input(at), weight, op.input(at + 2)))
    return results, total


def _qkv(write: OpWriter, op: Op) -> Results:
    results, total = _projections(write, op, [op.attributes[size] for size in ("Nq", "Nkv", "Nkv")], 1e-6)
    return *results, total


def _mlp(write: OpWriter, op: Op) -> Results:
    if op.attributes["activation"].lower() != "silu":
        raise ValueError(f"its activation is {op.attributes['activation']!r}")
    (gate, up), total = _projections(write, op, [op.attributes["N"]] * 2, 1e-5)
    return write("Mul", silu(write, gate), up), total


def _bnb4(write: OpWriter, op: Op) -> Results:
    """The blocks run on from row to row, and each byte has its first code in the high bits."""
    stated, codes, largest = op.attributes, op.input(1).weight, op.input(2).weight
    rows, columns = stated["N"], stated["K"]
    pairs = steps.flip(unpack(steps.reshape(codes, [-1, 1]), 4, 2), [1])
    flat = steps.slice_axis(steps.reshape(pairs, [-1]), 0, slice(rows * columns))
    size = stated["block_size"]
    is_even = not flat.tensor.size % size
    levels = decode(
        steps.reshape(flat, [-1, size] if is_even else [1, -1]), _BNB_LEVELS[stated["quant_type"]]
    )
    weight = steps.reshape(dequantize(levels, Scheme(largest, None, 1, size)), [rows, columns])
    weight = weight.labelled("dequantize", codes)
    if stated.get("transB", 1):
        return _linear(write, op.input(0), op.input(1), weight, ABSENT)
    return write("MatMul", op.input(0), write.float_form(op.input(1), weight))


def _fp4(write: OpWriter, op: Op) -> Results:
    codes, scales = op.input(1).weight, op.input(2).weight
    levels = decode(unpack(codes, 4, 2 * codes.tensor.shape[1]), _E2M1)
    scale = steps.scale(decode(scales, _E4M3), op.input(3).weight).labelled("", scales)
    weight = dequantize(levels, Scheme(scale, None, 1, op.attributes.get("block_size", 16)))
    return _linear(write, op.input(0), op.input(1), weight.labelled("dequantize", codes), op.input(5))


def _fp8(write: OpWriter, op: Op) -> Results:
    write.rounds = bool(op.input(3))
    scheme = Scheme(op.input(2).weight, None, 1, op.attributes.get("block_size", _DEFAULT_BLOCK_SIZE))
    return _linear(write, op.input(0), op.input(1), dequantize(op.input(1).weight, scheme), op.input(4))


def _gather(write: OpWriter, op: Op) -> Results:
    codes, scale, zero_point, stated = op.input(0), op.input(2), op.input(3), op.attributes
    if codes.weight.tensor.dtype == "uint8":
        rows, width = codes.weight.tensor.shape
        table = _rows(op, codes, scale, zero_point, rows, width * 8 // stated.get("bits", _DEFAULT_BITS))
    else:
        blocks = stated.get("quantize_axis", 1), stated.get("block_size", _DEFAULT_BLOCK_SIZE)
        table = dequantize(codes.weight, Scheme(scale.weight, zero_point.constant, *blocks))
    return write("Gather", write.float_form(codes, table), op.input(1), axis=stated.get("gather_axis", 0))


REWRITES: dict[str, Rewrite] = {
    "MatMulNBits": _nbits,
    "MatMulNBitsQkv": _qkv,
    "MatMulNBitsMlp": _mlp,
    "MatMulBnb4": _bnb4,
    "MatMulBlockQuantizedFp4Weight": _fp4,
    "MatMulBlockQuantizedFp8Weight": _fp8,
    "GatherBlockQuantized": _gather,
}
