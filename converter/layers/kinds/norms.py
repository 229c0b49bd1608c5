"""Norms that are one operation, or one operation and the scale and shift after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod

from converter.graph import Op
from converter.graph.dims import vector_axis
from converter.graph.values import TRANSPARENT
from converter.layers.entries import is_filled_with
from converter.layers.use import LayerUse, constant_operand
from converter.tensor import Shape, steps
from converter.tensor.base import MAX_RANK


def short_float(number: float) -> float:
    """A float32 as the decimal that was typed: 1e-05, and not 9.999999747378752e-06."""
    return float(f"{number:.7g}")


def _epsilon(op: Op) -> float:
    return short_float(op.attributes.get("epsilon", 1e-5))


def _batch_norm(op: Op) -> Iterator[LayerUse]:
    momentum = short_float(op.attributes.get("momentum", 0.9))
    found = LayerUse("batch_norm", op, op.input(0), epsilon=_epsilon(op), momentum=momentum)
    for position, role in enumerate(("weight", "bias", "mean", "variance"), start=1):
        found.take(role, op.input(position), [op.input(1).weight.tensor.size])
    if op.attributes.get("training_mode"):
        found.layer.attributes["training_mode"] = True
    if len(found.layer.tensors) == 4:
        yield found


def _plain(kind: str, op: Op) -> LayerUse:
    return (
        LayerUse(kind, op, op.input(0), epsilon=_epsilon(op))
        .take("weight", op.input(1))
        .take("bias", op.input(2))
    )


def _over_last_axes(kind: str) -> Callable[[Op], Iterator[LayerUse]]:
    """A framework tells the axes to normalise over by the weight's shape, and ONNX by `axis`."""

    def recognise(op: Op) -> Iterator[LayerUse]:
        found, axis, shape = _plain(kind, op), op.attributes.get("axis", -1), op.input(0).shape
        tensors = found.layer.tensors
        if shape is not None and axis >= 0:
            axis -= len(shape)
        if axis != -1:
            found.layer.attributes["axis"] = axis
        for role, entry in tensors.items() if -MAX_RANK <= axis < 0 else ():
            own = entry.tensor.shape
            padded = ((1,) * -axis + own)[axis:]
            lengths = (shape or (None,) * -axis)[axis:]
            wanted = [n if isinstance(n, int) else mine for n, mine in zip(lengths, padded, strict=True)]
            is_open = any(not isinstance(n, int) for n in lengths[: -len(own) or None])
            if prod(wanted) == entry.tensor.size and not is_open:
                tensors[role] = steps.reshape(entry, wanted)
            elif prod(padded) == entry.tensor.size and not is_open:
                tensors[role] = steps.broadcast(steps.reshape(entry, padded), wanted)
            else:
                found.problem = (
                    f"its {role} {list(own)} does not span the axes from {axis} on, which it normalises"
                )
        yield found

    return recognise


def _instance_norm(op: Op) -> Iterator[LayerUse]:
    """PyTorch's GroupNorm is an instance norm over a map reshaped into groups, then a scale and a shift."""
    grouping, after = op.input(0).made_by("Reshape"), op.output.sole_reader()
    if not (grouping and after and after[0].type == "Reshape" and _is_neutral(op)):
        yield _plain("instance_norm", op)
        return
    found = LayerUse(
        "group_norm", op, grouping.input(0), epsilon=_epsilon(op), groups=op.input(1).weight.tensor.size
    )
    found.extend(after[0])
    found.neutral = [name for value in op.inputs[1:] if value.constant for name in value.weight.sources]
    take_affine(found)
    yield found


def _is_neutral(op: Op) -> bool:
    scale, bias = (value.origin(TRANSPARENT | {"Expand"}).weight for value in (op.input(1), op.input(2)))
    return is_filled_with(scale, 1) and is_filled_with(bias, 0)


def take_affine(found: LayerUse, passing: frozenset[str] = TRANSPARENT) -> None:
    """Take the Mul and the Add that follow a normalisation as its weight and its bias."""
    tensors = found.layer.tensors
    for op_type, role in (("Mul", "weight"), ("Add", "bias")):
        if role in tensors or not (step := constant_operand(found.output, op_type, passing)):
            continue
        op, _, constant = step
        shape = [-1] if vector_axis(constant) else _without_leading_ones(constant.weight.tensor.shape)
        entry = steps.reshape(constant.weight, shape)
        if role == "weight" or ("weight" in tensors and entry.tensor.shape == tensors["weight"].tensor.shape):
            found.take(role, constant, shape).extend(op)
            found.affine_axis = vector_axis(constant)


def _without_leading_ones(shape: Shape) -> Shape:
    """The last axis stays, whatever its length."""
    start = next((axis for axis, length in enumerate(shape) if length > 1), -1)
    return shape[start:]


def _group_norm(op: Op) -> Iterator[LayerUse]:
    groups = op.attributes["num_groups"]
    found = LayerUse("group_norm", op, op.input(0), epsilon=_epsilon(op), groups=groups)
    found.take("weight", op.input(1)).take("bias", op.input(2))
    shape = op.input(0).shape
    channels = shape[1] if shape else None
    if op.node.op_type == op.type and op.opset < 21 and op.input(1).shape == (groups,):
        # Until opset 21, the scale and the bias are per group.
        if not isinstance(channels, int) or channels % groups or op.input(2).shape != (groups,):
            raise ValueError("the number of channels is unknown")
        for role, entry in found.layer.tensors.items():
            spread = steps.broadcast(steps.reshape(entry, [-1, 1]), [groups, channels // groups])
            repeated = steps.reshape(spread, [-1])
            found.layer.tensors[role] = repeated.labelled("repeat for each channel of the group", entry)
    yield found


RECOGNISERS = {
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _over_last_axes("layer_norm"),
    "RMSNormalization": _over_last_axes("rms_norm"),
    "GroupNormalization": _group_norm,
}
