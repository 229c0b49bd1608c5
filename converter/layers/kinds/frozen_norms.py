"""Batch norms that are written out as arithmetic with fixed statistics."""

from __future__ import annotations

from collections.abc import Iterator

from converter.graph import Op, Value
from converter.graph.values import TRANSPARENT
from converter.layers.entries import filled, reshaped
from converter.layers.kinds.found import Found, channel_axis, constant_operand, vector_axis
from converter.layers.names import own_name
from converter.tensor import ops

_ASSUMED_EPSILON = 1e-5


def _frozen_batch_norm(op: Op) -> Iterator[Found]:
    """(x - mean) / deviation * weight + bias on a feature map, or what is left of it after folding."""
    data, constant = sorted(op.inputs, key=lambda value: value.constant is not None)
    axis = channel_axis(data)
    if axis is None or vector_axis(op, constant) != axis or (op.type == "Sub" and data is not op.input(0)):
        return
    found = Found("batch_norm", op, data, epsilon=_ASSUMED_EPSILON, momentum=0.9)
    steps = {op.type: constant}
    for op_type in ("Div", "Mul", "Add") if op.type == "Sub" else ("Add",):
        step = constant_operand(found.output, op_type, TRANSPARENT)
        if step is None:
            continue
        next_op, _, operand = step
        if vector_axis(next_op, operand) == axis and (op_type != "Div" or next_op.input(1) is operand):
            steps[op_type] = operand
            found.extend(next_op)
    # A scale and a shift that have kept their own names are the model's own parameters.
    unfolded = len(steps) > 2 or not any(own_name(value.alias) for value in steps.values())
    if len({value.weight.tensor.size for value in steps.values()}) > 1:
        return
    if "Mul" not in steps or "Add" not in steps or not unfolded:
        return
    _take_parameters(found, steps)
    yield found


def _take_parameters(found: Found, steps: dict[str, Value]) -> None:
    """`steps` holds the constant of each operation, by op type."""
    tensors = found.take("weight", steps["Mul"], [-1]).take("bias", steps["Add"], [-1]).layer.tensors
    found.take("mean", steps.get("Sub", Value("", filled(tensors["weight"], 0))), [-1])
    deviation = reshaped(steps["Div"].weight, [-1]) if "Div" in steps else filled(tensors["weight"], 1)
    variance = ops.calculate(lambda root: root * root - _ASSUMED_EPSILON, deviation.tensor)
    tensors["variance"] = deviation.then(variance, "square, less epsilon")
    if "Div" in steps:
        weight = tensors["weight"]
        signed = ops.calculate(
            lambda gain, root: gain * (1 - 2 * (root < 0)), weight.tensor, deviation.tensor
        )
        tensors["weight"] = weight.then(signed, "take the divisor's sign")


RECOGNISERS = dict.fromkeys(["Sub", "Mul"], _frozen_batch_norm)
