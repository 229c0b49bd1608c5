"""Layer, RMS, instance and group norms that an exporter wrote out as arithmetic."""

from __future__ import annotations

from collections.abc import Iterator

from converter.graph import Op, Value
from converter.graph.dims import axes_of, vector_axis
from converter.graph.values import TRANSPARENT
from converter.layers.kinds.norms import short_float, take_affine
from converter.layers.use import LayerUse
from converter.tensor import steps

_REARRANGING = TRANSPARENT | {"Reshape", "Expand", "Unsqueeze", "Squeeze"}
_AVERAGES = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_LONGEST_FORMULA = 8


def _from_root(op: Op) -> Iterator[LayerUse]:
    """Every such norm takes the square root of a mean square plus epsilon. Start there."""
    exponent = op.input(1).scalar() if op.type == "Pow" else 0.5
    add = op.input(0).origin(_REARRANGING).made_by("Add")
    if add is None or exponent not in (0.5, -0.5):
        return
    variance, epsilon = sorted(add.inputs, key=lambda value: value.constant is not None)
    moment = _second_moment(variance)
    if moment is None or epsilon.scalar() is None:
        return
    reduction, data, centred = moment
    found = LayerUse(
        "layer_norm" if centred else "rms_norm", op, data, epsilon=short_float(epsilon.numbers()[0])
    )
    if not _follow_division(found, inverted=exponent < 0):
        return
    take_affine(found, TRANSPARENT | {"Reshape"})
    if found.layer.tensors:
        if centred:
            _tell_kind(found, reduction)
        yield found


def _second_moment(value: Value) -> tuple[Op, Value, bool] | None:
    """The reduction behind a variance, the value that it is taken of, and whether the mean is removed."""
    centred = False
    for _ in range(_LONGEST_FORMULA):
        if (op := value.origin(_REARRANGING).producer) is None:
            return None
        variables = [operand for operand in op.inputs if operand and not operand.constant]
        if op.type == "Sub":  # The mean of squares, less the square of the mean.
            value, centred = op.input(0), True
        elif op.type in ("Max", "Relu", "Clip", "Mul", "Div") and len(variables) == 1:
            value = variables[0]
        else:
            break
    assert op is not None
    if op.type not in _AVERAGES:
        return None
    square = op.input(0).made_by("Pow", "Mul")
    if square is None or not square.is_square:
        return None
    difference = square.input(0).made_by("Sub")
    if difference and _is_mean_of(difference.input(1), difference.input(0)):
        return op, difference.input(0).origin(), True
    return op, square.input(0).origin(), centred


def _is_mean_of(mean: Value, data: Value) -> bool:
    op = mean.origin(_REARRANGING | {"Mul", "Div"}).producer
    if op is None or op.type not in _AVERAGES:
        return False
    return op.input(0).origin(_REARRANGING) is data.origin(_REARRANGING)


def _follow_division(found: LayerUse, inverted: bool) -> bool:
    """Move the layer's output on to the normalised data. The weight may be multiplied in on the way."""
    while reader := found.output.sole_reader(_REARRANGING):
        op, value = reader
        other = op.other(value)
        found.extend(op)
        if op.type == "Reciprocal" or (op.type == "Div" and other.scalar() == 1):
            inverted = True
        elif op.type != ("Mul" if inverted else "Div"):
            return False
        elif other.constant and other.weight.tensor.size > 1:
            found.take("weight", other, [-1] if vector_axis(other) else None)
            found.affine_axis = vector_axis(other)
        else:
            return other.constant is None
    return _follow_shifted_product(found)


def _follow_shifted_product(found: LayerUse) -> bool:
    """TensorFlow computes x * scale + (bias - mean * scale)."""
    after = [op.output.sole_reader() for op in found.output.readers() if op.type == "Mul"]
    by_type = {reader[0].type: reader[0] for reader in after if reader}
    if by_type.keys() != {"Add", "Sub"} or "weight" not in found.layer.tensors:
        return False
    found.take("bias", by_type["Sub"].input(0), found.layer.tensors["weight"].tensor.shape)
    found.extend(by_type["Sub"])
    found.extend(by_type["Add"])
    return True


def _tell_kind(found: LayerUse, reduction: Op) -> None:
    """A layer norm averages over its weight's axis, an instance norm does not, and a group norm regroups."""
    data, layer = found.input, found.layer
    if data.rank is None:
        return
    is_pool = reduction.type == "GlobalAveragePool"
    reduced = set(range(2, data.rank) if is_pool else axes_of(reduction, data.rank) or ())
    if not reduced or 0 in reduced:
        return
    if (grouping := data.made_by("Reshape")) and (groups := _groups(found, reduced, grouping.input(0))):
        layer.kind, layer.attributes["groups"] = "group_norm", groups
        layer.tensors = {role: steps.reshape(entry, [-1]) for role, entry in layer.tensors.items()}
        found.input = grouping.input(0)
    elif found.affine_axis is None or _is_regrouped(found):
        return
    elif data.rank + found.affine_axis not in reduced:
        layer.kind = "instance_norm"
    elif data.rank > 2 and data.rank + found.affine_axis == 1 and len(reduced) == data.rank - 1:
        layer.kind, layer.attributes["groups"] = "group_norm", 1


def _groups(found: LayerUse, reduced: set[int], ungrouped: Value) -> int | None:
    shape, channels = found.input.shape or (), found.layer.tensors["weight"].tensor.size
    kept = [axis for axis in range(1, len(shape)) if axis not in reduced]
    if len(kept) != 1 or not isinstance(groups := shape[kept[0]], int) or channels % groups:
        return None
    splits_channels = shape[kept[0] + 1 :][:1] == (channels // groups,) and ungrouped.rank == len(shape) - 1
    weighs_the_map = _is_regrouped(found) and kept == [1] and found.affine_axis == 1 - (ungrouped.rank or 0)
    return groups if (splits_channels and len(shape) > 3) or weighs_the_map else None


def _is_regrouped(found: LayerUse) -> bool:
    """Whether the data is reshaped between the normalisation and the weight."""
    reshape = found.output.origin(TRANSPARENT | {"Add", "Mul"}).made_by("Reshape")
    return reshape is not None and reshape.index > found.ops[0].index


RECOGNISERS = {"Sqrt": _from_root, "Pow": _from_root}
