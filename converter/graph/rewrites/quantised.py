"""Operators on 8-bit codes, each as: dequantise, the float operation, quantise.

Constants then fold, and `activations` removes the pairs that remain.
"""

from __future__ import annotations

from collections.abc import Callable

from converter.graph.dims import known
from converter.graph.rewrites.attention import projected_attention
from converter.graph.rewrites.fused import channels_last, embed_and_norm, without
from converter.graph.values import ABSENT, Op, Value
from converter.graph.writing import OpWriter, Results, Rewrite
from converter.tensor import Entry, steps
from converter.tensor.quantised import Scheme, dequantize


def floats_of(write: OpWriter, codes: Value, scale: Value, zero_point: Value, axis: int = 0) -> Value:
    """`axis` is the one along which the scale may vary."""
    return codes and write("DequantizeLinear", codes, scale, zero_point, axis=axis)


def _read(write: OpWriter, op: Op, at: int, axis: int = 0) -> Value:
    """An input that its scale and its zero point follow."""
    return floats_of(write, op.input(at), op.input(at + 1), op.input(at + 2), axis)


def _written(write: OpWriter, op: Op, at: int, result: Value) -> Value:
    """The result as codes, by the scale at this position and the zero point after it."""
    if not op.input(at):
        return result
    # Without a zero point, the codes have the type of the input's.
    known_zero = next((v for v in op.inputs[2:] if v.constant and v.weight.tensor.dtype.bits == 8), None)
    dtype = known_zero.weight.tensor.dtype if known_zero else None
    zero = op.input(at + 1) or (Value("", steps.fill(0, (), dtype)) if dtype else ABSENT)
    return write("QuantizeLinear", result, op.input(at), zero)


def _bias(write: OpWriter, bias: Value, input_scale: Value, weight_scale: Value) -> Value:
    """An integer bias is in units of the two scales' product."""
    if not bias:
        return ABSENT
    if not (input_scale.constant and weight_scale.constant):
        return floats_of(write, bias, write("Mul", weight_scale, input_scale), ABSENT, -1)
    scale = steps.scale(weight_scale.weight, input_scale.weight).labelled("", weight_scale.weight)
    return floats_of(write, bias, Value("", scale), ABSENT, -1)


def _on_map(write: OpWriter, op: Op, rank: Callable[[], int], inner: Callable[[Value], Value]) -> Value:
    data = _read(write, op, 0)
    return channels_last(write, data, rank(), inner) if op.attributes.get("channels_last") else inner(data)


def _conv(write: OpWriter, op: Op) -> Results:
    weights = _read(write, op, 3), _bias(write, op.input(8), op.input(1), op.input(4))
    stated = without(op, "channels_last")
    result = _on_map(
        write, op, lambda: len(known(op.input(3))), lambda x: write("Conv", x, *weights, **stated)
    )
    return _written(write, op, 6, result)


def _pool(write: OpWriter, op: Op) -> Results:
    stated = without(op, "channels_last")

    def rank() -> int:
        return len(stated["kernel_shape"]) + 2 if "kernel_shape" in stated else len(known(op.input(0)))

    result = _on_map(write, op, rank, lambda data: write(op.type.removeprefix("QLinear"), data, **stated))
    return _written(write, op, 3, result)


def _matmul(write: OpWriter, op: Op) -> Results:
    return _written(write, op, 6, write("MatMul", _read(write, op, 0, -2), _read(write, op, 3, -1)))


def _gemm(write: OpWriter, op: Op) -> Results:
    stated = {**op.attributes, "beta": op.attributes.get("alpha", 1.0)}
    operands = _read(write, op, 0), _read(write, op, 3, 0 if stated.get("transB") else 1)
    bias = _bias(write, op.input(6), op.input(1), op.input(4))
    return _written(write, op, 7, write("Gemm", *operands, bias, **stated))


def _unary(write: OpWriter, op: Op) -> Results:
    return _written(
        write, op, 3, write(op.type.removeprefix("QLinear"), _read(write, op, 0), **op.attributes)
    )


def _softmax(write: OpWriter, op: Op) -> Results:
    data, axis = _read(write, op, 0), op.attributes.get("axis", -1)
    if axis == -1:
        return _written(write, op, 3, write("Softmax", data, axis=-1))
    if op.attributes["opset"] < 13:
        rows = write("Softmax", write("Flatten", data, axis=axis), axis=-1)
        return _written(write, op, 3, write("Reshape", rows, write("Shape", data)))
    result = write("Softmax", data, axis=axis)
    write.ops[-1].opset = max(op.opset, 13)
    return _written(write, op, 3, result)


def _binary(write: OpWriter, op: Op) -> Results:
    return _written(
        write, op, 6, write(op.type.removeprefix("QLinear"), _read(write, op, 0), _read(write, op, 3))
    )


def _concat(write: OpWriter, op: Op) -> Results:
    parts = [_read(write, op, at) for at in range(2, len(op.inputs), 3)]
    return _written(write, op, 0, write("Concat", *parts, **op.attributes))


def _where(write: OpWriter, op: Op) -> Results:
    return _written(write, op, 7, write("Where", op.input(0), _read(write, op, 1), _read(write, op, 4)))


def _dynamic_matmul(write: OpWriter, op: Op) -> Results:
    write.rounds = True
    return write.plus(write("MatMul", op.input(0), _read(write, op, 1, -1)), op.input(4))


def _matmul_to_float(write: OpWriter, op: Op) -> Results:
    left = floats_of(write, op.input(0), op.input(2), op.input(4), -2)
    right = floats_of(write, op.input(1), op.input(3), op.input(5), -1)
    return write.plus(write("MatMul", left, right), op.input(6))


def _attention(write: OpWriter, op: Op) -> Results:
    data = floats_of(write, op.input(0), op.input(3), op.input(6))
    weight = floats_of(write, op.input(1), op.input(4), op.input(7), -1)
    return projected_attention(write, op, [data, weight, op.input(2), op.input(5), op.input(8)])


def _lstm(write: OpWriter, op: Op) -> Results:
    def matrix(codes: Value, scale: Value, zero_point: Value) -> Value:
        # It is stored as [directions, in, gates * hidden], with scales for each direction.
        directions, rows, columns = codes.weight.tensor.shape

        def by_column(entry: Entry) -> Entry:
            spread = steps.broadcast(steps.reshape(entry, [directions, 1, -1]), [directions, 1, columns])
            return spread.labelled("", entry)

        # A scale that was spread over the columns could not be chosen again for new weights.
        scheme = (
            Scheme(scale.weight, zero_point.weight, 0)
            if scale.shape == zero_point.shape == (directions,)
            else Scheme(by_column(scale.weight), by_column(zero_point.weight), 1, rows)
        )
        stored = write.float_form(codes, dequantize(codes.weight, scheme))
        return write("Transpose", stored, perm=(0, 2, 1))

    write.rounds = True
    weights = [matrix(op.input(at), op.input(scale), op.input(scale + 1)) for at, scale in ((1, 8), (2, 10))]
    return write.several(len(op.outputs), "LSTM", op.input(0), *weights, *op.inputs[3:8], **op.attributes)


def _embed_layer_norm(write: OpWriter, op: Op) -> Results:
    weights = [floats_of(write, op.input(at), op.input(at + 6), op.input(at + 11)) for at in range(2, 7)]
    return embed_and_norm(write, op, weights, ABSENT)


STANDARD: dict[str, Rewrite] = {"QLinearConv": _conv, "QLinearMatMul": _matmul}
REWRITES: dict[str, Rewrite] = {
    "QLinearConv": _conv,
    "QGemm": _gemm,
    **dict.fromkeys(["QLinearAveragePool", "QLinearGlobalAveragePool"], _pool),
    **dict.fromkeys(["QLinearLeakyRelu", "QLinearSigmoid", "QLinearReduceMean"], _unary),
    **dict.fromkeys(["QLinearAdd", "QLinearMul"], _binary),
    "QLinearSoftmax": _softmax,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QAttention": _attention,
    "DynamicQuantizeLSTM": _lstm,
    "QEmbedLayerNormalization": _embed_layer_norm,
}
