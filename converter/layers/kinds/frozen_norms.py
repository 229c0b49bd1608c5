"""Batch norms that are written out as arithmetic with fixed statistics."""

from __future__ import annotations

from collections.abc import Iterator

from converter.graph import Op, Value
from converter.graph.dims import vector_axis
from converter.graph.values import PARAMETER_PATH, TRANSPARENT
from converter.layers.entries import filled
from converter.layers.names import own_name
from converter.layers.use import LayerUse, channel_axis, constant_operand
from converter.tensor import steps

_ASSUMED_EPSILON = 1e-5


def _frozen_batch_norm(op: Op) -> Iterator[LayerUse]:
    """(x - mean) / deviation * weight + bias on a feature map, or what is left of it after folding."""
    data, constant = sorted(op.inputs, key=lambda value: value.constant is not None)
    # On rows of features, a scale that kept a plain name is the model's own parameter.
    is_flat = channel_axis(data) is None and data.rank == 2 and not PARAMETER_PATH.fullmatch(constant.alias)
    axis = -1 if is_flat else channel_axis(data)
    if axis is None or vector_axis(constant) != axis or (op.type == "Sub" and data is not op.input(0)):
        return
    found = LayerUse("batch_norm", op, data, epsilon=_ASSUMED_EPSILON, momentum=0.9)
    found.is_late = is_flat
    constants = {op.type: constant}
    for op_type in ("Div", "Mul", "Add") if op.type == "Sub" else ("Add",):
        step = constant_operand(found.output, op_type, TRANSPARENT)
        if step is None:
            continue
        next_op, _, operand = step
        if vector_axis(operand) == axis and (op_type != "Div" or next_op.input(1) is operand):
            constants[op_type] = operand
            found.extend(next_op)
    # A scale and a shift that have kept their own names are the model's own parameters.
    unfolded = len(constants) > 2 or not any(own_name(value.alias) for value in constants.values())
    if len({value.weight.tensor.size for value in constants.values()}) > 1:
        return
    if "Mul" not in constants or "Add" not in constants or not unfolded:
        return
    _take_parameters(found, constants)
    yield found


def _take_parameters(found: LayerUse, constants: dict[str, Value]) -> None:
    """`constants` holds the constant of each operation, by op type."""
    tensors = found.take("weight", constants["Mul"], [-1]).take("bias", constants["Add"], [-1]).layer.tensors
    found.take("mean", constants.get("Sub", Value("", filled(tensors["weight"], 0))), [-1])
    deviation = (
        steps.reshape(constants["Div"].weight, [-1]) if "Div" in constants else filled(tensors["weight"], 1)
    )
    variance = steps.subtract(steps.power(deviation, 2), _ASSUMED_EPSILON)
    tensors["variance"] = variance.labelled("square, less epsilon", deviation)
    if "Div" in constants:
        weight, sign = tensors["weight"], steps.function(deviation, "sign").labelled("", deviation)
        tensors["weight"] = steps.scale(weight, sign).labelled("take the divisor's sign", weight)


RECOGNISERS = dict.fromkeys(["Sub", "Mul"], _frozen_batch_norm)
