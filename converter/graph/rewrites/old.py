"""Forms that ONNX has dropped, or never had: their meaning differs from that of today's operations."""

from __future__ import annotations

from converter.graph.dims import known
from converter.graph.values import Op, Value
from converter.graph.writing import END, OpWriter, Results, Rewrite, floats

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
_TYPE_CODES = {
    "FLOAT": 1,
    "UINT8": 2,
    "INT8": 3,
    "INT32": 6,
    "INT64": 7,
    "BOOL": 9,
    "FLOAT16": 10,
    "DOUBLE": 11,
}


def _aligned(write: OpWriter, operand: Value, axis: int, rank: int) -> Value:
    """An operand whose first axis is to meet `axis` of data with this rank."""
    own = len(known(operand))
    missing = rank - range(rank)[axis] - own
    return write("Unsqueeze", operand, axes=tuple(range(own, own + missing))) if own and missing else operand


def _broadcast(write: OpWriter, op: Op) -> Results:
    """Until opset 7, `axis` said where the second operand starts."""
    if op.opset >= 7 or "axis" not in op.attributes:
        return None
    data, operand = op.inputs
    if op.attributes.get("broadcast") and operand.scalar() is None:
        operand = _aligned(write, operand, op.attributes["axis"], len(known(data)))
    return write(op.type, data, operand)


def _prelu(write: OpWriter, op: Op) -> Results:
    """Until opset 7, a vector meant the channels. MXNet's exports go on meaning that."""
    data, slope = op.input(0), op.input(1)
    shape = data.shape or ()
    fits_only_channels = slope.shape == shape[1:2] and slope.shape != shape[-1:]
    if slope.rank != 1 or slope.shape == (1,) or len(shape) < 3 or not (op.opset < 7 or fits_only_channels):
        return None
    return write("PRelu", data, _aligned(write, slope, 1, len(shape)))


def _batch_norm(write: OpWriter, op: Op) -> Results:
    """With `spatial=0` each position may have statistics of its own. Further outputs once meant training."""
    stated = dict(op.attributes)
    has_more_outputs = op.opset < 14 and len(op.outputs) > 1 and "training_mode" not in stated
    if stated.pop("spatial", 1) and not has_more_outputs:
        return None
    data, *statistics = op.inputs
    if has_more_outputs and op.opset >= 7 and any(value.name for value in op.outputs[1:]):
        return write.several(3, op.type, *op.inputs, **stated, training_mode=1)
    if statistics[0].rank in (1, None):
        return write(op.type, *op.inputs, **stated)
    is_per_channel = set(known(statistics[0])[1:]) == {1}
    vectors = [write("Reshape", value, [-1]) for value in statistics]
    if is_per_channel:
        return write(op.type, data, *vectors, **stated)
    return write("Reshape", write(op.type, write("Flatten", data), *vectors, **stated), write("Shape", data))


def _cast(write: OpWriter, op: Op) -> Results:
    to = op.attributes.get("to")
    return write("Cast", op.input(0), to=_TYPE_CODES[to]) if isinstance(to, str) else None


def _concat(write: OpWriter, op: Op) -> Results:
    return None if op.opset >= 4 or "axis" in op.attributes else write("Concat", *op.inputs, axis=1)


def _scaled(write: OpWriter, op: Op) -> Value:
    return write("Mul", op.input(0), float(op.attributes.get("scale", 1)))


def _image_scaler(write: OpWriter, op: Op) -> Results:
    bias = op.attributes.get("bias") or [0.0]
    return write("Add", _scaled(write, op), write("Reshape", floats(bias), [-1, 1, 1]))


def _affine(write: OpWriter, op: Op) -> Results:
    alpha, beta = op.attributes.get("alpha", 1.0), op.attributes.get("beta", 0.0)
    return write("Add", write("Mul", op.input(0), float(alpha)), float(beta))


def _stretched(op_type: str) -> Rewrite:
    def rewrite(write: OpWriter, op: Op) -> Results:
        inner = write(op_type, write("Mul", op.input(0), float(op.attributes["beta"])))
        return write("Mul", inner, float(op.attributes["alpha"]))

    return rewrite


def _crop(write: OpWriter, op: Op) -> Results:
    left, top, right, bottom = op.attributes["border"]
    if size := op.attributes.get("scale"):
        ends = [top + size[0], left + size[1]]
    else:
        ends = [-border or END for border in (bottom, right)]
    return write("Slice", op.input(0), [top, left], ends, [2, 3])


def _rms_norm(write: OpWriter, op: Op) -> Results:
    stated = {name: op.attributes[name] for name in ("axis", "epsilon") if name in op.attributes}
    return write("RMSNormalization", *op.inputs, **stated)


REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys(_BROADCASTING, _broadcast),
    "PRelu": _prelu,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Concat": _concat,
    "ImageScaler": _image_scaler,
    "Affine": _affine,
    "Scale": _scaled,
    "ScaledTanh": _stretched("Tanh"),
    "ParametricSoftplus": _stretched("Softplus"),
    "Crop": _crop,
    "DynamicSlice": lambda write, op: write("Slice", *op.inputs),
    "SimplifiedLayerNormalization": _rms_norm,
}
