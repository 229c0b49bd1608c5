"""Sees through the operations that only rework constants. The results stay lazy."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod

from converter.graph import quantisation
from converter.graph.values import MALFORMED, PARAMETER_PATH, Flow, Op, Value
from converter.reader.tensors import ONNX_DTYPES
from converter.tensor import Tensor, ops
from converter.tensor.rescaled import transpose

# A constant is recomputed on each read, so the work behind one is bounded.
_MOST_COST = 200
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
# Their further inputs are settings, not weights.
_ONE_WEIGHT = ("Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Expand", "CastLike")
_REARRANGING = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split")


def fold(op: Op, flow: Flow) -> bool:
    """Make the outputs constant, if the inputs are and the operation is understood."""
    rule = _RULES.get(op.type)
    if rule is None or not op.input(0) or any(value and not value.constant for value in op.inputs):
        return False
    weights = [value for value in op.inputs[: 1 if op.type in _ONE_WEIGHT else None] if value]
    cost = 1 + sum(value.cost for value in weights)
    main = max(weights, key=lambda value: value.weight.tensor.size) if op.type in _ARITHMETIC else weights[0]
    try:
        results = rule(op, main.weight.tensor) if cost <= _MOST_COST else []
    except MALFORMED as error:
        if op.type == "DequantizeLinear":
            quantisation.refuse(flow, op, main, error)
        return False
    tensors = [results] if isinstance(results, Tensor) else results
    if len(tensors) != len(op.outputs):
        return False
    for value, tensor in zip(op.outputs, tensors):
        step = "dequantize" if op.type == "DequantizeLinear" else f"ONNX {op.type}"
        if op.type in ("Slice", "Split", "Gather"):
            step += f" {value.name!r}"  # Different parts of one tensor must not look alike.
        others = [other.weight for other in weights if other is not main]
        value.constant = main.weight if op.type == "Identity" else main.weight.merged(tensor, step, *others)
        value.shape, value.cost = tensor.shape, cost
        if _restores_name(op, value):
            value.alias, value.is_renamed = value.name, True
        else:
            value.alias, value.is_renamed = main.alias, main.is_renamed
        value.stored = main.stored if op.type in _REARRANGING else None
    if op.type == "DequantizeLinear":
        quantisation.record(flow, main, op.output.weight, quantisation.scheme_of(op))
    return True


def _restores_name(op: Op, output: Value) -> bool:
    """Exporters merge equal parameters, and give each its name back with an Identity."""
    if op.type != "Identity" or not PARAMETER_PATH.fullmatch(output.name):
        return False
    return "." in output.name or op.name.startswith("Identity_")


def slices(op: Op) -> list[tuple[int, slice]]:
    """A Slice operation's ranges, by axis."""
    starts, ends = op.setting("starts", 1) or (), op.setting("ends", 2) or ()
    axes, steps = op.setting("axes", 3) or range(len(starts)), op.setting("steps", 4) or [1] * len(starts)
    return [(axis, slice(*bounds)) for axis, *bounds in zip(axes, starts, ends, steps)]


def split_sizes(op: Op, length: int) -> Sequence[int]:
    size = -(-length // len(op.outputs))
    return op.setting("split", 1) or [min(size, length - size * part) for part in range(len(op.outputs))]


def _reshape(op: Op, tensor: Tensor) -> Tensor:
    copies = not op.attributes.get("allowzero")
    shape = op.setting("shape", 1) or ()
    return ops.reshape(
        tensor, [tensor.shape[axis] if n == 0 and copies else n for axis, n in enumerate(shape)]
    )


def _flatten(op: Op, tensor: Tensor) -> Tensor:
    return ops.reshape(tensor, [prod(tensor.shape[: op.attributes.get("axis", 1)]), -1])


def _slice(op: Op, tensor: Tensor) -> Tensor:
    for axis, part in slices(op):
        tensor = ops.take(tensor, axis, part)
    return tensor


def _split(op: Op, tensor: Tensor) -> list[Tensor]:
    axis = op.attributes.get("axis", 0)
    return ops.split(tensor, axis, split_sizes(op, tensor.shape[axis]))


def _gather(op: Op, tensor: Tensor) -> Tensor:
    if op.input(1).shape != ():
        raise ValueError("a lookup of several rows is an embedding")
    axis = op.attributes.get("axis", 0)
    index = op.input(1).numbers()[0] % tensor.shape[axis]
    return ops.squeeze(ops.take(tensor, axis, slice(index, index + 1)), [axis])


def _expand(op: Op, tensor: Tensor) -> Tensor:
    wanted = op.input(1).numbers()
    rank = max(len(wanted), tensor.ndim)
    padded = ((1,) * (rank - len(shape)) + shape for shape in (tensor.shape, wanted))
    return ops.reshape(tensor, [max(pair) for pair in zip(*padded)])


def _cast(op: Op, tensor: Tensor) -> Tensor:
    to = op.input(1).weight.tensor.dtype if op.type == "CastLike" else ONNX_DTYPES[op.attributes["to"]]
    if not (to.is_float and to.bits >= 16) and not (tensor.dtype.is_integer and to.is_integer):
        raise ValueError("the cast truncates or saturates")
    return ops.cast(tensor, to)


def _arithmetic(op: Op, largest: Tensor) -> Tensor:
    left, right = _operands(op)
    small = right if largest is left else left
    fits = small.ndim <= largest.ndim and all(
        a in (1, b) for a, b in zip(small.shape[::-1], largest.shape[::-1])
    )
    if not largest.dtype.is_float or not fits:
        raise ValueError("the result is no weight")
    apply = _ARITHMETIC[op.type]
    return ops.calculate(apply if largest is left else lambda big, other: apply(other, big), largest, small)


def _operands(op: Op) -> list[Tensor]:
    return [value.weight.tensor for value in op.inputs]


def _quantisation(convert: Callable[[Tensor, quantisation.Scheme], Tensor]) -> Callable[[Op, Tensor], Tensor]:
    return lambda op, tensor: convert(tensor, quantisation.scheme_of(op))


_RULES: dict[str, Callable[[Op, Tensor], Tensor | list[Tensor]]] = {
    "Identity": lambda op, tensor: tensor,
    "Cast": _cast,
    "CastLike": _cast,
    "Transpose": lambda op, tensor: transpose(tensor, op.attributes.get("perm")),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": lambda op, tensor: ops.squeeze(tensor, op.setting("axes", 1)),
    "Unsqueeze": lambda op, tensor: ops.unsqueeze(tensor, op.setting("axes", 1) or ()),
    "Expand": _expand,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Concat": lambda op, tensor: ops.concat(_operands(op), op.attributes.get("axis", 0)),
    "Sqrt": lambda op, tensor: ops.calculate(lambda data: data**0.5, tensor),
    "Reciprocal": lambda op, tensor: ops.calculate(lambda data: 1 / data, tensor),
    "DequantizeLinear": _quantisation(quantisation.dequantize),
    "QuantizeLinear": _quantisation(quantisation.quantize),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
}
