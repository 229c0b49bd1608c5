"""Operations on constants, as typed steps. The results stay lazy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from converter.graph import quantisation
from converter.graph.values import ABSENT, MALFORMED, PARAMETER_PATH, FloatGraph, Op, Value
from converter.reader.tensors import ONNX_DTYPES
from converter.tensor import Entry, ops, quantised, steps

# A constant is recomputed on each read, so the work behind one is bounded.
_MOST_COST = 200
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum")
_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceMean", "ReduceSumSquare")
# Their further inputs are settings, not weights.
_ONE_WEIGHT = (
    *("Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Expand", "Tile", "CastLike"),
    *_REDUCTIONS,
)
_REARRANGING = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split")
_SCALING = ("DequantizeLinear", "Mul", "Div")
# What version 0.1 folded.
_FIRST_FOLDED = (
    *_REARRANGING,
    *("Cast", "CastLike", "Expand", "Gather", "Concat", "Sqrt", "Reciprocal", "Add", "Sub", "Mul", "Div"),
    *("DequantizeLinear", "QuantizeLinear"),
)


def folded(op: Op, operands: Sequence[Entry | None]) -> list[Entry] | None:
    """The operation's results if its inputs were these constants; None if it is not understood."""
    inputs = [Value("", entry) if entry else ABSENT for entry in operands]
    try:
        return _results(op.like(op.type, inputs, op.attributes, op.outputs))
    except MALFORMED:
        return None


def fold(op: Op, graph: FloatGraph) -> bool:
    """Make the outputs constant, if the inputs are and the operation is understood."""
    if op.type not in _RULES or not op.input(0) or any(value and not value.constant for value in op.inputs):
        return False
    weights = [value for value in op.inputs[: 1 if op.type in _ONE_WEIGHT else None] if value]
    cost, main = 1 + sum(value.cost for value in weights), _main(op)
    # A lookup of several rows is an embedding.
    if cost > _MOST_COST or (op.type == "Gather" and op.input(1).shape != ()):
        return False
    if op.type == "BatchNormalization":
        # With stored statistics it has always counted as a layer. Its input is read four times.
        if not op.input(3).is_late:
            return False
        cost += 3 * (main.cost + 1)
    try:
        entries = _results(op)
    except MALFORMED as error:
        if op.type == "DequantizeLinear":
            quantisation.refuse(graph, op, main, error)
        return False
    if op.type != "Concat" and entries[0].tensor.size > main.weight.tensor.size:
        return False
    for value, entry in zip(op.outputs, entries):
        value.constant, value.shape, value.cost = entry, entry.tensor.shape, cost
        if _restores_name(op, value):
            value.alias, value.is_renamed = value.name, True
        else:
            value.alias, value.is_renamed = main.alias, main.is_renamed
        value.stored = main.stored if op.type in _REARRANGING else None
        value.producer, value.folded_from = None, op
        value.holds_codes = op.type == "QuantizeLinear" or (main.holds_codes and op.type not in _SCALING)
        has_grown = op.type in _ARITHMETIC and value.shape != main.shape
        value.is_late |= (
            has_grown or op.type not in _FIRST_FOLDED or any(weight.is_late for weight in weights)
        )
    if op.type == "DequantizeLinear":
        main.scale = op.input(1)
        quantisation.record(graph, main, op.output.weight, quantisation.scheme_of(op))
    return True


def _results(op: Op) -> list[Entry]:
    main = _main(op).weight
    results = _RULES[op.type](op, main)
    entries = [results] if isinstance(results, Entry) else results
    if len(entries) != len(op.outputs):
        raise ValueError("it has another number of outputs")
    if op.type == "DequantizeLinear" or op.type != op.node.op_type:
        return entries
    is_part = op.type in ("Slice", "Split", "Gather")
    return [
        entry.labelled(f"ONNX {op.type} {value.name!r}" if is_part else f"ONNX {op.type}", main)
        for entry, value in zip(entries, op.outputs)
    ]


def _main(op: Op) -> Value:
    """The input whose history the result continues."""
    if op.type not in _ARITHMETIC:
        return op.input(0)
    return max(filter(None, op.inputs), key=lambda value: value.weight.tensor.size)


def _restores_name(op: Op, output: Value) -> bool:
    """Exporters merge equal parameters, and give each its name back with an Identity."""
    if op.type != "Identity" or not PARAMETER_PATH.fullmatch(output.name):
        return False
    return "." in output.name or op.name.startswith("Identity_")


def slices(op: Op) -> list[tuple[int, slice]]:
    """A Slice operation's ranges, by axis."""
    starts, ends = op.setting("starts", 1) or (), op.setting("ends", 2) or ()
    axes, strides = op.setting("axes", 3) or range(len(starts)), op.setting("steps", 4) or [1] * len(starts)
    return [(axis, slice(*bounds)) for axis, *bounds in zip(axes, starts, ends, strides)]


def split_sizes(op: Op, length: int) -> Sequence[int]:
    size = -(-length // len(op.outputs))
    return op.setting("split", 1) or [min(size, length - size * part) for part in range(len(op.outputs))]


def _reshape(op: Op, entry: Entry) -> Entry:
    copies, before = not op.attributes.get("allowzero"), entry.tensor.shape
    shape = op.setting("shape", 1) or ()
    return steps.reshape(entry, [before[axis] if n == 0 and copies else n for axis, n in enumerate(shape)])


def _flatten(op: Op, entry: Entry) -> Entry:
    return steps.reshape(entry, [prod(entry.tensor.shape[: op.attributes.get("axis", 1)]), -1])


def _squeeze(op: Op, entry: Entry) -> Entry:
    return steps.reshape(entry, ops.squeeze(entry.tensor, op.setting("axes", 1)).shape)


def _unsqueeze(op: Op, entry: Entry) -> Entry:
    return steps.reshape(entry, ops.unsqueeze(entry.tensor, op.setting("axes", 1) or ()).shape)


def _slice(op: Op, entry: Entry) -> Entry:
    for axis, part in slices(op):
        entry = steps.slice_axis(entry, axis, part)
    return entry


def _split(op: Op, entry: Entry) -> list[Entry]:
    axis = op.attributes.get("axis", 0)
    return steps.split(entry, axis, split_sizes(op, entry.tensor.shape[axis]))


def _gather(op: Op, entry: Entry) -> Entry:
    shape, indices = entry.tensor.shape, op.input(1).weight.tensor
    axis = range(len(shape))[op.attributes.get("axis", 0)]
    if not indices.dtype.is_integer:
        raise ValueError("its indices are not integers")
    if indices.size == 1:
        index = range(shape[axis])[op.input(1).numbers()[0]]
        picked = steps.slice_axis(entry, axis, slice(index, index + 1))
    else:
        picked = steps.take(entry, axis, indices.numpy().ravel().tolist())
    return steps.reshape(picked, [*shape[:axis], *indices.shape, *shape[axis + 1 :]])


def _expand(op: Op, entry: Entry) -> Entry:
    return steps.broadcast(
        entry, ops.broadcast_shape(entry.tensor.shape, tuple(op.setting("shape", 1) or ()))
    )


def _tile(op: Op, entry: Entry) -> Entry:
    pairs = list(zip(op.setting("repeats", 1) or (), entry.tensor.shape, strict=True))
    spaced = steps.reshape(entry, [n for _, length in pairs for n in (1, length)])
    return steps.reshape(steps.broadcast(spaced, [n for pair in pairs for n in pair]), list(map(prod, pairs)))


def _cast(op: Op, entry: Entry) -> Entry:
    to = op.input(1).weight.tensor.dtype if op.type == "CastLike" else ONNX_DTYPES[op.attributes["to"]]
    if not (to.is_float and to.bits >= 16) and not (entry.tensor.dtype.is_integer and to.is_integer):
        raise ValueError("the cast truncates or saturates")
    return steps.cast(entry, to)


def _commutative(step: Callable[[Entry, Entry], Entry]) -> Callable[[Op, Entry], Entry]:
    def apply(op: Op, entry: Entry) -> Entry:
        others = list(op.inputs)
        others.remove(_main(op))
        for other in others:
            entry = step(entry, other.weight)
        return entry

    return apply


def _subtract(op: Op, entry: Entry) -> Entry:
    left, right = (value.weight for value in op.inputs)
    return steps.subtract(left, right) if entry is left else steps.add(steps.scale(right, -1), left)


def _divide(op: Op, entry: Entry) -> Entry:
    left, right = (value.weight for value in op.inputs)
    return (
        steps.divide(left, right) if entry is left else steps.scale(steps.function(right, "reciprocal"), left)
    )


def _clip(op: Op, entry: Entry) -> Entry:
    for position, name, step in ((1, "min", steps.maximum), (2, "max", steps.minimum)):
        if (bound := op.input(position).constant or op.attributes.get(name)) is not None:
            entry = step(entry, bound)
    return entry


def _sigmoid(op: Op, entry: Entry) -> Entry:
    return steps.function(steps.add(steps.function(steps.scale(entry, -1), "exp"), 1), "reciprocal")


def _reduce(op: Op, entry: Entry) -> Entry:
    tensor, stated = entry.tensor, op.setting("axes", 1)
    if not stated and op.attributes.get("noop_with_empty_axes"):
        raise ValueError("it reduces nothing")
    axes = stated or range(tensor.ndim)
    if op.type in ("ReduceL1", "ReduceSumSquare"):
        entry = steps.function(entry, "abs") if op.type == "ReduceL1" else steps.power(entry, 2)
    entry = steps.norm(entry, axes) if op.type == "ReduceL2" else steps.total(entry, axes)
    if op.type == "ReduceMean":
        entry = steps.divide(entry, tensor.size // entry.tensor.size)
    return (
        entry
        if op.attributes.get("keepdims", 1)
        else steps.reshape(entry, ops.squeeze(entry.tensor, axes).shape)
    )


def _standardise(op: Op, entry: Entry) -> list[Entry]:
    """A batch norm in training mode, which is how PyTorch code standardises a weight."""
    if not op.attributes.get("training_mode"):
        raise ValueError("it is a layer")
    shape, momentum = entry.tensor.shape, op.attributes.get("momentum", 0.9)
    axes, count = [0, *range(2, len(shape))], entry.tensor.size // shape[1]
    scale, bias = (steps.reshape(value.weight, [-1, *[1] * len(shape[2:])]) for value in op.inputs[1:3])
    mean = steps.divide(steps.total(entry, axes), count)
    centred = steps.subtract(entry, mean)
    variance = steps.divide(steps.total(steps.power(centred, 2), axes), count)
    deviation = steps.function(steps.add(variance, op.attributes.get("epsilon", 1e-5)), "sqrt")
    running = [
        steps.add(steps.scale(old.weight, momentum), steps.scale(steps.reshape(new, [-1]), 1 - momentum))
        for old, new in zip(op.inputs[3:], (mean, variance))
    ]
    return [steps.add(steps.scale(steps.divide(centred, deviation), scale), bias), *running][
        : len(op.outputs)
    ]


def _function(name: str) -> Callable[[Op, Entry], Entry]:
    return lambda op, entry: steps.function(entry, name)


_RULES: dict[str, Callable[[Op, Entry], Entry | list[Entry]]] = {
    "Identity": lambda op, entry: entry,
    "Cast": _cast,
    "CastLike": _cast,
    "Transpose": lambda op, entry: steps.transpose(entry, op.attributes.get("perm")),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Expand": _expand,
    "Tile": _tile,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Concat": lambda op, entry: steps.concat([v.weight for v in op.inputs], op.attributes.get("axis", 0)),
    "Add": _commutative(steps.add),
    "Sum": _commutative(steps.add),
    "Mul": _commutative(steps.scale),
    "Min": _commutative(steps.minimum),
    "Max": _commutative(steps.maximum),
    "Sub": _subtract,
    "Div": _divide,
    "Pow": lambda op, entry: steps.power(entry, op.input(1).weight),
    "Neg": lambda op, entry: steps.scale(entry, -1),
    "Relu": lambda op, entry: steps.maximum(entry, 0),
    "Clip": _clip,
    "BatchNormalization": _standardise,
    "Sigmoid": _sigmoid,
    **{name: _function(name.lower()) for name in ("Abs", "Exp", "Log", "Reciprocal", "Sign", "Sqrt", "Tanh")},
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "DequantizeLinear": lambda op, entry: quantised.dequantize(entry, quantisation.scheme_of(op)),
    "QuantizeLinear": lambda op, entry: quantised.quantize(entry, quantisation.scheme_of(op)),
}
