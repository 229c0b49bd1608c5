"""Norms that are one operation, or one operation and the scale and shift after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from converter.graph import Op, Value
from converter.graph.values import TRANSPARENT
from converter.layers.entries import reshaped
from converter.layers.kinds.found import Found, constant_operand, vector_axis
from converter.tensor import Shape, ops


def short_float(number: float) -> float:
    """A float32 as the decimal that was typed: 1e-05, and not 9.999999747378752e-06."""
    return float(f"{number:.7g}")


def _epsilon(op: Op, default: float = 1e-5) -> float:
    return short_float(op.attributes.get("epsilon", default))


def _batch_norm(op: Op) -> Iterator[Found]:
    momentum = short_float(op.attributes.get("momentum", 0.9))
    found = Found("batch_norm", op, op.input(0), epsilon=_epsilon(op), momentum=momentum)
    for position, role in enumerate(("weight", "bias", "mean", "variance"), start=1):
        found.take(role, op.input(position), [op.input(1).weight.tensor.size])
    if len(found.layer.tensors) == 4:
        yield found


def _plain(
    kind: str, weight: int, bias: int | None, epsilon: float = 1e-5
) -> Callable[[Op], Iterator[Found]]:
    def recognise(op: Op) -> Iterator[Found]:
        found = Found(kind, op, op.input(0), epsilon=_epsilon(op, epsilon)).take("weight", op.input(weight))
        if bias is not None:
            found.take("bias", op.input(bias))
        if found.layer.tensors:
            yield found

    return recognise


def _instance_norm(op: Op) -> Iterator[Found]:
    """PyTorch's GroupNorm is an instance norm over a map reshaped into groups, then a scale and a shift."""
    grouping, after = op.input(0).made_by("Reshape"), op.output.sole_reader()
    if not (grouping and after and after[0].type == "Reshape" and _is_neutral(op)):
        yield from _plain("instance_norm", 1, 2)(op)
        return
    found = Found(
        "group_norm", op, grouping.input(0), epsilon=_epsilon(op), groups=op.input(1).weight.tensor.size
    )
    found.extend(after[0])
    found.neutral = [name for value in op.inputs[1:] if value.constant for name in value.weight.sources]
    take_affine(found)
    yield found


def _is_neutral(op: Op) -> bool:
    return all(_filled_with(op.input(position), fill) for position, fill in ((1, 1), (2, 0)))


def _filled_with(value: Value, fill: float) -> bool:
    if (maker := value.made_by("Expand")) is not None:
        value = maker.input(0)
    return set(value.numbers()) == {fill}


def take_affine(found: Found, passing: frozenset[str] = TRANSPARENT) -> None:
    """Take the Mul and the Add that follow a normalisation as its weight and its bias."""
    tensors = found.layer.tensors
    for op_type, role in (("Mul", "weight"), ("Add", "bias")):
        if role in tensors or not (step := constant_operand(found.output, op_type, passing)):
            continue
        op, _, constant = step
        shape = [-1] if vector_axis(op, constant) else _without_leading_ones(constant.weight.tensor.shape)
        entry = reshaped(constant.weight, shape)
        if role == "weight" or ("weight" in tensors and entry.tensor.shape == tensors["weight"].tensor.shape):
            found.take(role, constant, shape).extend(op)
            found.affine_axis = vector_axis(op, constant)


def _without_leading_ones(shape: Shape) -> Shape:
    """The last axis stays, whatever its length."""
    start = next((axis for axis, length in enumerate(shape) if length > 1), -1)
    return shape[start:]


def _group_norm(op: Op) -> Iterator[Found]:
    groups = op.attributes.get("num_groups") or op.attributes["groups"]
    found = Found("group_norm", op, op.input(0), epsilon=_epsilon(op), groups=groups)
    found.take("weight", op.input(1)).take("bias", op.input(2))
    shape = op.input(0).shape
    channels = shape[1] if shape and op.type == "GroupNormalization" else None
    if op.type == "GroupNormalization" and op.opset < 21 and op.input(1).shape == (groups,):
        # Until opset 21, the scale and the bias are per group.
        if not isinstance(channels, int) or channels % groups or op.input(2).shape != (groups,):
            raise ValueError("the number of channels is unknown")
        for role, entry in found.layer.tensors.items():
            zeros = ops.full((channels,), entry.tensor.dtype, 0)
            repeated = ops.calculate(
                lambda _, data: data.repeat(channels // groups), zeros, entry.tensor, shape=(channels,)
            )
            found.layer.tensors[role] = entry.then(repeated, "repeat for each channel of the group")
    yield found


RECOGNISERS = {
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _plain("layer_norm", 1, 2),
    "SkipLayerNormalization": _plain("layer_norm", 2, 3, epsilon=1e-12),
    "RMSNormalization": _plain("rms_norm", 1, None),
    "SimplifiedLayerNormalization": _plain("rms_norm", 1, None),
    "SkipSimplifiedLayerNormalization": _plain("rms_norm", 2, None, epsilon=1e-12),
    **dict.fromkeys(["GroupNormalization", "GroupNorm", "SkipGroupNorm"], _group_norm),
}
