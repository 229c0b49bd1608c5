"""Gemm, MatMul and their fused forms."""

from __future__ import annotations

from collections.abc import Iterator

from converter.graph import ABSENT, Op, Value
from converter.graph.values import TRANSPARENT
from converter.layers.entries import reshaped, transposed
from converter.layers.kinds.found import Found, constant_operand, vector_axis
from converter.tensor import Entry, ops

_BEFORE_BIAS = TRANSPARENT | {"Reshape", "Squeeze", "Unsqueeze"}
# onnxruntime moves a bias into the next operation. By op type: the position that it gets there.
_FUSED_BIAS = {
    "BiasGelu": 1,
    "FastGelu": 1,
    "SkipLayerNormalization": 4,
    "SkipSimplifiedLayerNormalization": 3,
}


def _product(op: Op) -> Iterator[Found]:
    stated = op.attributes
    weight_first = op.input(1).constant is None
    weight, data = (op.input(0), op.input(1)) if weight_first else (op.input(1), op.input(0))
    tensor = weight.weight.tensor
    if tensor.ndim != 2 or not tensor.dtype.is_float:
        return
    found = Found("linear", op, data).take("weight", weight)
    tensors = found.layer.tensors
    has_inputs_first = stated.get("transA") if weight_first else not stated.get("transB")
    if has_inputs_first:
        tensors["weight"] = transposed(tensors["weight"])
    tensors["weight"] = _scaled(tensors["weight"], stated.get("alpha", 1.0), "alpha")
    features, axis = tensors["weight"].tensor.shape[0], -2 if weight_first else -1
    if (bias := op.input(2)).constant:
        size = bias.weight.tensor.size
        if size != 1 and (size != features or vector_axis(op, bias) != axis):
            yield found  # It differs from row to row, so it is no bias, and keeps its own name.
            return
        entry = _scaled(bias.weight, stated.get("beta", 1.0), "beta")
        if size != features:
            spread = ops.calculate(
                lambda zeros, one: zeros + one.reshape(()),
                ops.full((features,), tensor.dtype, 0),
                entry.tensor,
                shape=(features,),
            )
            entry = entry.then(spread, f"broadcast to [{features}]")
        found.take("bias", bias)
        tensors["bias"] = reshaped(entry, [features])
    elif "activation" not in stated:
        _take_later_bias(found, features, axis)
    yield found


def _take_later_bias(found: Found, features: int, axis: int) -> None:
    if added := constant_operand(found.output, "Add", _BEFORE_BIAS):
        add, summand, bias = added
        width = summand.shape[axis] if summand.shape and len(summand.shape) >= -axis else None
        in_place = vector_axis(add, bias) == axis and (width == features or not isinstance(width, int))
        if bias.weight.tensor.size == features and (features == 1 or in_place):
            found.take("bias", bias, [features]).extend(add)
    elif (reader := found.output.sole_reader()) and (bias := _fused_bias(*reader)).shape == (features,):
        found.take("bias", bias)


def _fused_bias(op: Op, value: Value) -> Value:
    if op.type not in _FUSED_BIAS:
        return ABSENT
    # A skip norm adds its two inputs, and the bias is for the one that comes straight from a MatMul.
    rivals = [
        other
        for other in op.inputs[:2]
        if other is not value and other.made_by("MatMul") and other.sole_reader()
    ]
    bias = op.input(_FUSED_BIAS[op.type])
    return bias if bias.constant and not (rivals and op.input(0) is not value) else ABSENT


def _scaled(entry: Entry, factor: float, name: str) -> Entry:
    if factor == 1:
        return entry
    return entry.then(
        ops.calculate(lambda data: data * factor, entry.tensor), f"multiply by {name} = {factor:g}"
    )


def _packed_attention(op: Op) -> Iterator[Found]:
    """onnxruntime's Attention holds the query, key and value projections as one matrix."""
    if op.input(1).weight.tensor.ndim == 2:
        found = Found("linear", op, op.input(0)).take("weight", op.input(1)).take("bias", op.input(2))
        found.layer.tensors["weight"] = transposed(op.input(1).weight)
        yield found


def _einsum(op: Op) -> Iterator[Found]:
    operands, _, result = op.attributes["equation"].replace(" ", "").partition("->")
    data, weight = operands.split(",")
    if len(weight) != 2 or data[-1] not in weight:
        return
    batch, inputs = data[:-1], data[-1]
    outputs = weight.replace(inputs, "")
    if outputs and result == batch + outputs:
        op.attributes = {**op.attributes, "transB": weight[1] == inputs}
        if op.input(1).constant and outputs not in data:
            yield from _product(op)


RECOGNISERS = {
    **dict.fromkeys(["Gemm", "FusedGemm", "MatMul", "FusedMatMul", "GemmFastGelu"], _product),
    "Attention": _packed_attention,
    "Einsum": _einsum,
}
