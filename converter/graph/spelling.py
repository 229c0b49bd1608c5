"""Spells an operation as one opset wants it, whichever opset it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from converter.graph.op_types import REDUCTIONS
from converter.graph.values import ABSENT, Op, Value
from converter.graph.writing import OpWriter, floats, integers

# The oldest opset that has every operation which the rewrites use.
OLDEST_OPSET = 14
_DROPPED = ("consumed_inputs", "is_test", "broadcast", "spatial")
# By op type: the opset from which these attributes are inputs, in this order.
_MOVED: dict[str, tuple[int, Sequence[str]]] = {
    **dict.fromkeys(REDUCTIONS | {"ReduceLogSum", "ReduceLogSumExp"}, (18, ["axes"])),
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, ["axes"])),
    "Split": (13, ["split"]),
    "Reshape": (5, ["shape"]),
    "Slice": (10, ["starts", "ends", "axes", "steps"]),
    "TopK": (10, ["k"]),
    "Pad": (11, ["pads", "value"]),
    "Clip": (11, ["min", "max"]),
}


def spelled(op: Op, opset: int) -> Iterator[Op]:
    """Operations that do the same in `opset`, which is at least the operation's own and OLDEST_OPSET."""
    if op.domain:
        yield op
        return
    if op.opset < 9 or (op.type == "BatchNormalization" and "spatial" in op.attributes):
        stated = {name: value for name, value in op.attributes.items() if name not in _DROPPED}
        op = op.like(op.type, op.inputs, stated, op.outputs)
    until, rewrite = _REWRITES.get(op.type, (0, None))
    parts = [op]
    if rewrite and op.opset < until:
        writer = OpWriter(op)
        parts = writer.finish(rewrite(writer, op))
    yield from (_with_inputs(part, opset) for part in parts)


def _with_inputs(op: Op, opset: int) -> Op:
    since, names = _MOVED.get(op.type, (0, ()))
    stated = dict(op.attributes)
    if op.type == "Split" and opset >= 18 and not op.input(1) and "split" not in stated:
        return op.like(op.type, op.inputs, {**stated, "num_outputs": len(op.outputs)}, op.outputs)
    if opset < since or stated.keys().isdisjoint(names):
        return op
    if op.type == "Pad" and not stated.get("value"):
        stated.pop("value", None)
    settings = [_constant(stated.pop(name)) if name in stated else ABSENT for name in names]
    return op.like(op.type, [op.input(0), *settings], stated, op.outputs)


def _constant(setting: Any) -> Value:
    if isinstance(setting, float):
        return floats(setting)
    return integers([setting] if isinstance(setting, int) else setting)


def _softmax(write: OpWriter, op: Op) -> Value:
    """Until opset 13, it ran over all the axes from `axis` on."""
    data, axis = op.input(0), op.attributes.get("axis", 1)
    if axis == -1:
        return write(op.type, data, axis=-1)
    return write("Reshape", write(op.type, write("Flatten", data, axis=axis), axis=-1), write("Shape", data))


def _resize(write: OpWriter, op: Op) -> Value:
    stated = op.attributes
    older = [1.0, 1.0, stated.get("height_scale", 1.0), stated.get("width_scale", 1.0)]
    scales = op.input(1) or floats(stated.get("scales", older))
    shrinks = scales.constant is not None and min(scales.numbers()) < 1
    return write(
        "Resize",
        *(op.input(0), ABSENT, scales),
        mode="nearest" if stated.get("mode", "nearest").lower() == "nearest" else "linear",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil" if shrinks else "floor",
    )


def _dropout(write: OpWriter, op: Op) -> Sequence[Value]:
    return write.several(len(op.outputs), "Dropout", op.input(0))


def _pad(write: OpWriter, op: Op) -> Value:
    stated = dict(op.attributes)
    pads = stated.pop("paddings", None) or stated.pop("pads")
    return write("Pad", op.input(0), pads=pads, **stated)


def _gelu(write: OpWriter, op: Op) -> Value:
    data = op.input(0)
    if op.attributes.get("approximate") == "tanh":
        cubic = write("Mul", write("Mul", write("Mul", data, data), data), 0.044715)
        gate = write("Tanh", write("Mul", write("Add", data, cubic), 0.7978845608028654))
    else:
        gate = write("Erf", write("Mul", data, 0.5**0.5))
    return write("Mul", write("Mul", data, 0.5), write("Add", gate, 1.0))


def _group_norm(write: OpWriter, op: Op) -> Value:
    """Right for a scale for each group, as opset 18 has it, and for one for each channel."""
    data, groups = op.input(0), op.attributes["num_groups"]
    neutral = floats([1.0] * groups), floats([0.0] * groups)
    grouped = write("Reshape", data, [0, groups, -1])
    result = write("InstanceNormalization", grouped, *neutral, epsilon=op.attributes.get("epsilon", 1e-5))
    result = write("Reshape", result, write("Concat", [0], write("Shape", op.input(1)), [-1], axis=0))
    for op_type, operand in (("Mul", op.input(1)), ("Add", op.input(2))):
        result = write(op_type, result, write("Reshape", operand, [-1, 1]))
    return write("Reshape", result, write("Shape", data))


def _renamed(op_type: str) -> Callable[[OpWriter, Op], Value]:
    return lambda write, op: write(op_type, *op.inputs, **op.attributes)


# By op type: the opset from which it needs no rewrite, and the rewrite.
_REWRITES: dict[str, tuple[int, Callable[[OpWriter, Op], Value | Sequence[Value]] | None]] = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], (13, _softmax)),
    **dict.fromkeys(["Upsample", "Resize"], (11, _resize)),
    "Dropout": (12, _dropout),
    "Pad": (2, _pad),
    "Scatter": (11, _renamed("ScatterElements")),
    "Gelu": (20, _gelu),
    "GroupNormalization": (21, _group_norm),
    # onnxruntime has had it under this name for longer.
    "RMSNormalization": (23, _renamed("SimplifiedLayerNormalization")),
}
