"""Products and lookups on codes, whose scale is multiplied in afterwards. It moves to the codes."""

from __future__ import annotations

from collections.abc import Callable

from converter.graph.dims import vector_axis
from converter.graph.editing import Editor
from converter.graph.op_types import MOVED_INPUTS
from converter.graph.rewrites.quantised import floats_of
from converter.graph.values import ABSENT, Op, Value
from converter.graph.writing import FLOAT, OpWriter, Results
from converter.tensor import steps

_MOST_USES = 64


def _integer(write: OpWriter, op: Op, editor: Editor) -> Results:
    """The sum of products is cast, and multiplied by the product of both operands' scales."""
    is_conv = op.type == "ConvInteger"
    found, add = op.output.sole_reader({"Cast"}), None
    if is_conv and found and found[0].type == "Add" and found[1] is op.output:
        add, found = found[0], found[0].output.sole_reader({"Cast"})
    if not found or found[0].type != "Mul":
        raise ValueError("no multiplication by its scale follows it")
    rescale, scaled = found
    left, right = _scales(op, rescale.other(scaled))
    bias = [_float_bias(op, add.other(op.output), (left, right))] if add else []
    if (
        is_conv
        and right.constant
        and right.weight.tensor.size > 1
        and vector_axis(right) != 1 - (op.input(1).rank or 0)
    ):
        raise ValueError("its scale does not run along the channels")
    data = floats_of(write, op.input(0), left, op.input(2), -2)
    weight = floats_of(write, op.input(1), right, op.input(3), 0 if is_conv else -1)
    cast = scaled.producer
    editor.bypass(rescale, scaled)
    if cast and cast.type == "Cast" and cast.attributes.get("to") == FLOAT and cast not in editor.gone:
        editor.bypass(cast, cast.input(0))
    if add:
        editor.bypass(add, op.output)
    return write("Conv" if is_conv else "MatMul", data, weight, *bias, **op.attributes)


def _float_bias(conv: Op, summand: Value, scales: tuple[Value, Value]) -> Value:
    """Early quantisers divide a float bias by the scale as the model runs, and add it to the integer sums."""
    kernel = conv.input(1).weight.tensor.shape
    spread, rounded = summand.producer, summand.origin({"Reshape", "Cast"}).producer
    if spread and spread.type == "Reshape" and rounded and rounded.type in ("Floor", "Round"):
        division = rounded.input(0).producer
        is_along_channels = spread.input(1).numbers() == (1, -1, *[1] * (len(kernel) - 2))
        if is_along_channels and division and division.type == "Div":
            bias, divisor = division.inputs
            if (
                bias.constant
                and bias.shape == kernel[:1]
                and all(map(_is_same, _scales(conv, divisor), scales))
            ):
                return bias
    raise ValueError("what is added to its sums is not a bias in the units of its scale")


def _scales(op: Op, both: Value) -> tuple[Value, Value]:
    """Each operand's share of a scale."""
    known = [_scale_of(operand) for operand in op.inputs[:2]]
    product = both.made_by("Mul") or both.folded_from
    if product is not None and product.type == "Mul":
        first, second = product.inputs
        # Where nothing else tells, they are in the operands' order, as quantisers write them.
        is_swapped = _is_same(second, known[0]) or _is_same(first, known[1])
        is_in_order = _is_same(first, known[0]) or _is_same(second, known[1])
        return (second, first) if is_swapped and not is_in_order else (first, second)
    for side, own in enumerate(known):
        if both.constant and own.scalar() is not None:
            rest = steps.divide(both.weight, own.weight).labelled("divide by the input's scale", both.weight)
            return (Value(both.name, rest), own) if side else (own, Value(both.name, rest))
    raise ValueError("its scale cannot be told from the input's")


def _scale_of(codes: Value) -> Value:
    """The scale with which the codes were made, or with which they are dequantised elsewhere."""
    root = codes.origin(MOVED_INPUTS.keys() - {"Where"})
    if root.producer and root.producer.type == "DynamicQuantizeLinear":
        return root.producer.outputs[1]
    if root.producer and root.producer.type == "QuantizeLinear":
        return root.producer.input(1)
    for reader, _ in zip(codes.consumers, range(_MOST_USES)):
        if reader.type == "DequantizeLinear" and reader.input(0) is codes:
            return reader.input(1)
    return root.scale or ABSENT


def _is_same(scale: Value, other: Value) -> bool:
    return scale is other or (scale.scalar() is not None and scale.scalar() == other.scalar())


def _spelled_out(write: OpWriter, op: Op, editor: Editor) -> Results:
    """A lookup or a product of codes that are merely cast, with a Mul behind it, and for a lookup a Sub."""
    at = 0 if op.type == "Gather" else 1
    codes = op.input(at)
    if not codes.holds_codes or codes.rank != 2 or op.attributes.get("axis", 0) or op.input(2):
        return None
    later: list[tuple[Op, Value]] = []
    found, zero_point = op.output.sole_reader({"Cast"}), ABSENT
    if found and found[0].type == "DequantizeLinear" and op.type == "Gather":
        return _by_column(write, op, found[0], editor)
    if found and found[0].type == "Sub" and op.type == "Gather" and found[0].input(1).scalar() is not None:
        later.append(found)
        zero_point = found[0].input(1)
        found = found[0].output.sole_reader(())
    if not found or found[0].type != "Mul":
        return None
    scale = found[0].other(found[1])
    if (rows := scale.made_by("Gather")) and op.type == "Gather" and rows.input(1) is op.input(1):
        scale, axis = rows.input(0), 0
        fits = scale.constant is not None and scale.shape == (codes.weight.tensor.shape[0], 1)
    else:
        axis = 0 if op.attributes.get("transB") else 1
        fits = scale.constant is not None and (scale.scalar() is not None or vector_axis(scale) == -1)
        fits = fits and (scale.rank or 0) < 2
    if not fits or not scale.weight.tensor.dtype.is_float:
        return None
    inputs = list(op.inputs)
    inputs[at] = floats_of(write, codes, scale, zero_point, axis)
    inputs[at].is_late = not codes.weight.tensor.dtype.is_float
    for step, source in reversed([*later, found]):
        editor.bypass(step, source)
    return write(op.type, *inputs, **op.attributes)


def _by_column(write: OpWriter, lookup: Op, meaning: Op, editor: Editor) -> Results:
    """Rows that are dequantised with a scale for each column. One scale in all is `activations`' to move."""
    last_axes = (-1, rank) if (rank := lookup.input(1).rank) is not None else (-1,)
    scale, stated = meaning.input(1), meaning.attributes
    is_vector = scale.constant and scale.shape == lookup.input(0).weight.tensor.shape[1:]
    if not is_vector or stated.get("axis", 1) not in last_axes or meaning.input(0) is not lookup.output:
        return None
    table = floats_of(write, lookup.input(0), scale, meaning.input(2), 1)
    table.is_late = scale.scalar() is None
    editor.bypass(meaning, lookup.output)
    return write("Gather", table, lookup.input(1))


INTEGER_PRODUCTS = (("", "MatMulInteger"), ("", "ConvInteger"))
LATE_SCALES: dict[tuple[str, str], Callable[[OpWriter, Op, Editor], Results]] = {
    **dict.fromkeys(INTEGER_PRODUCTS, _integer),
    **{("", op_type): _spelled_out for op_type in ("Gather", "MatMul", "Gemm")},
}
