"""Rewrites quantised operations as their float equivalents, so that the rest knows only those."""

from __future__ import annotations

from collections.abc import Callable

from converter.graph.quantisation import record, refuse
from converter.graph.values import ABSENT, MALFORMED, FloatGraph, Op, Value
from converter.tensor import DTYPES, Entry, steps
from converter.tensor.quantised import Scheme, dequantize, unpack

_DEFAULT_BITS = 4
_DEFAULT_BLOCK_SIZE = 128


def lower_quantised(flow: FloatGraph) -> None:
    for op in flow.ops:
        if op.type not in _RULES:
            continue
        position, rule = _RULES[op.type]
        if not op.input(position).constant:
            continue
        try:
            rule(op, flow)
        except MALFORMED as error:
            refuse(flow, op, op.input(position), error)
    for body in (flow.main, *(body for op in flow.ops for body in op.bodies.values())):
        body.ops = [op for op in body.ops if op.type != "Absorbed"]
    flow.ops = list(flow.main.all_ops())


def _floats(flow: FloatGraph, stored: Value, scale: Value, zero_point: Value, axis: int) -> Value:
    scheme = Scheme(scale.weight, zero_point.weight if zero_point else None, axis)
    return _replacing(flow, stored, dequantize(stored.weight, scheme), scheme)


def _replacing(flow: FloatGraph, stored: Value, entry: Entry, scheme: Scheme | None = None) -> Value:
    record(flow, stored, entry, scheme)
    return Value(stored.name, entry, stored.alias)


def _bias(flow: FloatGraph, bias: Value, input_scale: Value, weight_scale: Value) -> Value:
    """An integer bias is in units of the two scales' product."""
    if not bias:
        return ABSENT
    scale = steps.scale(weight_scale.weight, input_scale.weight).labelled("", weight_scale.weight)
    return _replacing(flow, bias, dequantize(bias.weight, Scheme(scale, axis=-1)))


def _qlinear_conv(op: Op, flow: FloatGraph) -> None:
    weight = _floats(flow, op.input(3), op.input(4), op.input(5), axis=0)
    op.rewire("Conv", [op.input(0), weight, _bias(flow, op.input(8), op.input(1), op.input(4))])


def _qlinear_matmul(op: Op, flow: FloatGraph) -> None:
    op.rewire("MatMul", [op.input(0), _floats(flow, op.input(3), op.input(4), op.input(5), axis=-1)])


def _qgemm(op: Op, flow: FloatGraph) -> None:
    weight = _floats(
        flow, op.input(3), op.input(4), op.input(5), axis=0 if op.attributes.get("transB") else 1
    )
    op.attributes = {**op.attributes, "beta": op.attributes.get("alpha", 1.0)}
    op.rewire("Gemm", [op.input(0), weight, _bias(flow, op.input(6), op.input(1), op.input(4))])


def _qlinear_elementwise(op: Op, flow: FloatGraph) -> None:
    operands = [op.input(at) for at in (0, 3)]
    for side, at in enumerate((0, 3)):
        if operands[side].constant:
            operands[side] = _floats(flow, op.input(at), op.input(at + 1), op.input(at + 2), axis=0)
    op.rewire(op.type.removeprefix("QLinear"), operands)


def _integer(op: Op, flow: FloatGraph) -> None:
    """The weight's scale is applied after the operation, multiplied by the input's."""
    found = op.output.sole_reader({"Cast"})
    if not found or found[0].type != "Mul":
        raise ValueError("no multiplication by its scale follows it")
    rescale, scaled = found
    scale = rescale.other(scaled)
    product = scale.made_by("Mul")
    if product is not None and len(fixed := [value for value in product.inputs if value.constant]) == 1:
        scale = fixed[0]
    elif scale.constant and (source := op.input(0).producer) and source.type == "QuantizeLinear":
        # Both scales are fixed, so the exporter may have multiplied them already.
        own = steps.divide(scale.weight, source.input(1).weight)
        scale = Value(scale.name, own.labelled("divide by the input's scale", scale.weight))
    else:
        raise ValueError("its scale cannot be told from the input's")
    is_conv = op.type == "ConvInteger"
    weight = _floats(flow, op.input(1), scale, op.input(3), axis=0 if is_conv else -1)
    op.rewire("Conv" if is_conv else "MatMul", [op.input(0), weight])
    rescale.rewire("Identity", [scaled])
    if product is not None:
        product.rewire("Absorbed", [])


def _fused_matmul(scale: int, zero_point: int, bias: int) -> Callable[[Op, FloatGraph], None]:
    def lower(op: Op, flow: FloatGraph) -> None:
        weight = _floats(flow, op.input(1), op.input(scale), op.input(zero_point), axis=-1)
        op.rewire("Gemm", [op.input(0), weight, op.input(bias)])

    return lower


def _attention(op: Op, flow: FloatGraph) -> None:
    op.rewire(
        "Attention", [op.input(0), _floats(flow, op.input(1), op.input(4), op.input(7), -1), op.input(2)]
    )


def _lstm(op: Op, flow: FloatGraph) -> None:
    def matrix(stored: Value, scale: Value, zero_point: Value) -> Value:
        # It is stored as [directions, in, gates * hidden], with scales for each direction.
        shape = stored.weight.tensor.shape
        wanted = [shape[0], 1, 1 if scale.weight.tensor.size == shape[0] else shape[2]]
        scales, zeros = (
            steps.broadcast(steps.reshape(v.weight, wanted), [shape[0], 1, shape[2]]).labelled("", v.weight)
            for v in (scale, zero_point)
        )
        entry = _replacing(flow, stored, dequantize(stored.weight, Scheme(scales, zeros, 1, shape[1]))).weight
        return Value(
            stored.name, steps.transpose(entry, [0, 2, 1]).labelled("transpose", entry), stored.alias
        )

    weights = [matrix(op.input(at), op.input(scale), op.input(scale + 1)) for at, scale in ((1, 8), (2, 10))]
    op.rewire("LSTM", [op.input(0), *weights, *op.inputs[3:8]])


def _blocks(op: Op, flow: FloatGraph, scale: Value, zero_point: Value, rows: int, columns: int) -> Value:
    """Rows of packed codes, with a scale for each block along the row."""
    stored = op.input(1 if op.type == "MatMulNBits" else 0)
    bits = op.attributes.get("bits", _DEFAULT_BITS)
    block_size = op.attributes.get("block_size", _DEFAULT_BLOCK_SIZE)
    blocks = -(-columns // block_size)
    zeros = zero_point.weight if zero_point else steps.fill(1 << bits - 1, (), DTYPES["uint8"])
    if zero_point and zeros.tensor.dtype == "uint8":
        zeros = unpack(steps.reshape(zeros, [rows, -1]), bits, blocks).labelled("", zeros)
    codes = steps.reshape(stored.weight, [rows, -1]).labelled("", stored.weight)
    return _replacing(
        flow, stored, dequantize(codes, Scheme(scale.weight, zeros, 1, block_size, None, bits, columns))
    )


def _nbits(op: Op, flow: FloatGraph) -> None:
    if op.input(4) or op.attributes.get("weight_prepacked"):
        raise ValueError("its blocks are reordered (g_idx) or prepacked")
    weight = _blocks(op, flow, op.input(2), op.input(3), op.attributes["N"], op.attributes["K"])
    op.attributes = {"transB": 1}
    op.rewire("Gemm", [op.input(0), weight, op.input(5)])


def _block_gather(op: Op, flow: FloatGraph) -> None:
    stored, scale, zero_point = op.input(0).weight.tensor, op.input(2), op.input(3)
    stated = op.attributes
    if stored.dtype == "uint8":
        rows, width = stored.shape
        table = _blocks(op, flow, scale, zero_point, rows, width * 8 // stated.get("bits", _DEFAULT_BITS))
    else:
        zeros = zero_point.weight if zero_point else None
        block_size = stated.get("block_size", _DEFAULT_BLOCK_SIZE)
        scheme = Scheme(scale.weight, zeros, stated.get("quantize_axis", 1), block_size)
        table = _replacing(flow, op.input(0), dequantize(op.input(0).weight, scheme))
    op.attributes = {"axis": stated.get("gather_axis", 0)}
    op.rewire("Gather", [table, op.input(1)])


def _gather(op: Op, flow: FloatGraph) -> None:
    """A quantised table is dequantised after the lookup."""
    found = op.output.sole_reader(())
    if found and found[0].type == "DequantizeLinear" and found[0].input(1).scalar() is not None:
        after = found[0]
        op.rewire("Gather", [_floats(flow, op.input(0), after.input(1), after.input(2), axis=0), op.input(1)])
        after.rewire("Identity", [op.output])


def _embed_layer_norm(op: Op, flow: FloatGraph) -> None:
    weights = [
        op.input(at) and _floats(flow, op.input(at), op.input(at + 6), op.input(at + 11), 0)
        for at in range(2, 7)
    ]
    op.rewire("EmbedLayerNormalization", [*op.inputs[:2], *weights])


def _unsupported(op: Op, flow: FloatGraph) -> None:
    raise ValueError("this kind of quantisation is not supported")


# By op type: the position of the quantised weight, and the rewrite.
_RULES: dict[str, tuple[int, Callable[[Op, FloatGraph], None]]] = {
    "QLinearConv": (3, _qlinear_conv),
    "QLinearMatMul": (3, _qlinear_matmul),
    "QGemm": (3, _qgemm),
    "QLinearAdd": (1, _qlinear_elementwise),
    "QLinearMul": (1, _qlinear_elementwise),
    "ConvInteger": (1, _integer),
    "MatMulInteger": (1, _integer),
    "DynamicQuantizeMatMul": (1, _fused_matmul(scale=2, zero_point=3, bias=4)),
    "MatMulIntegerToFloat": (1, _fused_matmul(scale=3, zero_point=5, bias=6)),
    "QAttention": (1, _attention),
    "DynamicQuantizeLSTM": (1, _lstm),
    "QEmbedLayerNormalization": (2, _embed_layer_norm),
    "MatMulNBits": (1, _nbits),
    "GatherBlockQuantized": (0, _block_gather),
    "Gather": (0, _gather),
    "QLinearConvTranspose": (3, _unsupported),
    "QOrderedMatMul": (2, _unsupported),
    "QMoE": (2, _unsupported),
    "MatMulBnb4": (1, _unsupported),
    "MatMulFpQ4": (1, _unsupported),
}
