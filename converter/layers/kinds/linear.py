"""Gemm, MatMul and Einsum."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from converter.graph import Op
from converter.graph.dims import vector_axis
from converter.graph.values import TRANSPARENT
from converter.layers.use import LayerUse, constant_operand
from converter.tensor import Entry, steps

_BEFORE_BIAS = TRANSPARENT | {"Reshape", "Squeeze", "Unsqueeze"}


def _product(op: Op, stated: Mapping[str, Any]) -> Iterator[LayerUse]:
    weight_first = op.input(1).constant is None
    weight, data = (op.input(0), op.input(1)) if weight_first else (op.input(1), op.input(0))
    tensor = weight.weight.tensor
    if tensor.ndim != 2 or not tensor.dtype.is_float:
        return
    found = LayerUse("linear", op, data).take("weight", weight)
    tensors = found.layer.tensors
    has_inputs_first = stated.get("transA") if weight_first else not stated.get("transB")
    if has_inputs_first:
        tensors["weight"] = steps.transpose(tensors["weight"])
    tensors["weight"] = _scaled(tensors["weight"], stated.get("alpha", 1.0), "alpha")
    features, axis = tensors["weight"].tensor.shape[0], -2 if weight_first else -1
    if (bias := op.input(2)).constant:
        size = bias.weight.tensor.size
        if size != 1 and (size != features or vector_axis(bias) != axis):
            yield found  # It differs from row to row, so it is no bias, and keeps its own name.
            return
        entry = _scaled(bias.weight, stated.get("beta", 1.0), "beta")
        if size != features:
            entry = steps.broadcast(steps.reshape(entry, []), [features]).labelled(
                f"broadcast to [{features}]", entry
            )
        found.take("bias", bias)
        tensors["bias"] = steps.reshape(entry, [features])
    else:
        _take_later_bias(found, features, axis)
    yield found


def _take_later_bias(found: LayerUse, features: int, axis: int) -> None:
    if added := constant_operand(found.output, "Add", _BEFORE_BIAS):
        add, summand, bias = added
        width = summand.shape[axis] if summand.shape and len(summand.shape) >= -axis else None
        in_place = vector_axis(bias) == axis and (width == features or not isinstance(width, int))
        if bias.weight.tensor.size == features and (features == 1 or in_place):
            found.take("bias", bias, [features]).extend(add)


def _scaled(entry: Entry, factor: float, name: str) -> Entry:
    if factor == 1:
        return entry
    return steps.scale(entry, factor).labelled(f"multiply by {name} = {factor:g}", entry)


def _einsum(op: Op) -> Iterator[LayerUse]:
    operands, _, result = op.attributes["equation"].replace(" ", "").partition("->")
    data, weight = operands.split(",")
    if len(weight) != 2 or data[-1] not in weight:
        return
    batch, inputs = data[:-1], data[-1]
    outputs = weight.replace(inputs, "")
    if outputs and result == batch + outputs and op.input(1).constant and outputs not in data:
        yield from _product(op, {"transB": weight[1] == inputs})


RECOGNISERS = {**dict.fromkeys(["Gemm", "MatMul"], lambda op: _product(op, op.attributes)), "Einsum": _einsum}
