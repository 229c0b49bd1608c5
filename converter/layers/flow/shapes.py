"""Shape inference for the common operations. Anything else keeps its declared shape, or has none."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from math import prod
from typing import Any

from converter.layers.flow.constants import slices, split_sizes
from converter.layers.flow.values import MALFORMED, TRANSPARENT, Dim, Dims, Op, Value
from converter.reader.convs import conv_attributes

SAME_SHAPE = TRANSPARENT | frozenset(
    """
    Abs Atan BatchNormalization BiasGelu Ceil Celu Clip Cos CumSum DynamicQuantizeLinear Elu Erf Exp
    FastGelu Floor Gelu GroupNormalization HardSigmoid HardSwish InstanceNormalization LRN
    LayerNormalization LeakyRelu Log LogSoftmax LpNormalization MeanVarianceNormalization Mish Neg Not
    PRelu QLinearLeakyRelu QLinearSigmoid QuickGelu RMSNormalization Reciprocal Relu RotaryEmbedding
    Round Selu Shrink Sigmoid Sign SimplifiedLayerNormalization Sin SkipLayerNormalization
    SkipSimplifiedLayerNormalization Softmax Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Trilu
    """.split()  # noqa: SIM905
)
BROADCASTING = frozenset(["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "Where", "Mod"])
CONVOLUTIONS = frozenset(["Conv", "FusedConv", "ConvTranspose"])
POOLS = frozenset(["MaxPool", "AveragePool", "LpPool", "QLinearAveragePool"])
GLOBAL_POOLS = frozenset(["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "QLinearGlobalAveragePool"])
REDUCTIONS = frozenset(
    f"Reduce{name}" for name in ("Mean", "Sum", "Max", "Min", "L2", "L1", "Prod", "SumSquare")
)

_ARITHMETIC = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Mod": operator.mod,
}
_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "IsNaN", "IsInf")
_MOST_DIMS = 64


def infer_shape(op: Op) -> None:
    with suppress(*MALFORMED):
        op.output.dims = _dims(op)
    try:
        shapes = _split(op) if op.type == "Split" else [_RULES[op.type](op)] if op.type in _RULES else []
    except MALFORMED:
        return
    for value, shape in zip(op.outputs, shapes):
        declared = value.shape if value.shape and len(value.shape) == len(shape) else shape
        if len(shape) <= _MOST_DIMS:
            value.shape = tuple(
                own if isinstance(own, int) else other or own for own, other in zip(shape, declared)
            )


def known(value: Value) -> Dims:
    if value.shape is None:
        raise ValueError("the rank is unknown")
    return value.shape


def product(dims: Sequence[Dim]) -> Dim:
    numbers = [dim for dim in dims if isinstance(dim, int)]
    unknown = [dim for dim in dims if not isinstance(dim, int)]
    return prod(numbers) if not unknown else unknown[0] if len(unknown) == 1 and prod(numbers) == 1 else None


def axes_of(op: Op, rank: int) -> list[int] | None:
    axes = op.setting("axes", 1)
    return None if axes is None else [axis % rank for axis in axes]


def _elements(value: Value) -> Sequence[Dim]:
    if value.dims is None and not value.weight.tensor.dtype.is_integer:
        raise ValueError("it holds no lengths")
    return value.numbers() if value.dims is None else value.dims


def _dims(op: Op) -> Sequence[Dim] | None:
    """The elements of a value that is worked out from shapes."""
    first = op.input(0)
    if op.type == "Shape":
        return known(first)[op.attributes.get("start") : op.attributes.get("end")]
    if op.type in ("Cast", "Identity", "Squeeze", "Unsqueeze", "Reshape"):
        return first.dims
    if op.type == "Gather" and first.dims is not None:
        return [first.dims[index] for index in op.input(1).numbers()]
    if op.type == "Slice" and first.dims is not None:
        return first.dims[slices(op)[0][1]]
    if op.type == "Concat" and any(value.dims is not None or value.constant for value in op.inputs):
        # Of a part that is not understood, at least the length may be known.
        parts = [
            [None] if v.shape == (1,) and v.dims is None and not v.constant else _elements(v)
            for v in op.inputs
        ]
        return [dim for part in parts for dim in part][:_MOST_DIMS]
    if op.type in _ARITHMETIC:
        (left,), (right,) = _elements(first), _elements(op.input(1))
        both = isinstance(left, int) and isinstance(right, int) and max(abs(left), abs(right)) < 1 << 64
        return [_ARITHMETIC[op.type](left, right) if both else None]
    return None


def _stated_shape(value: Value) -> Dims:
    """The shape that a value holds, or as many unknown lengths."""
    if value.dims is None and not value.constant:
        (rank,) = known(value)
        if not isinstance(rank, int) or rank > _MOST_DIMS:
            raise ValueError("the rank is unknown")
        return (None,) * rank
    return tuple(_elements(value))


def _broadcast(*shapes: Dims) -> Dims:
    def merged(dims: tuple[Dim, ...]) -> Dim:
        others = [dim for dim in dims if dim != 1] or [1]
        return next((dim for dim in others if isinstance(dim, int)), others[0])

    return tuple(map(merged, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))[::-1]


def _windows(op: Op) -> Dims:
    weight = op.input(1).weight.tensor.shape if op.type in CONVOLUTIONS and op.input(1).constant else None
    stated = conv_attributes(op.type, op.attributes, weight)
    kernel = stated.kernel_shape or ()
    batch, channels, *sizes = op.input(0).shape or (None,) * (len(kernel) + 2)
    if op.type in CONVOLUTIONS:
        channels = weight and (weight[1] * stated.group if op.type == "ConvTranspose" else weight[0])  # type: ignore[assignment]
    result: list[Dim] = []
    for axis, size in enumerate(sizes):
        stride, reach = stated.strides[axis], (kernel[axis] - 1) * stated.dilations[axis] + 1
        padding = stated.pads[axis] + stated.pads[axis + len(kernel)] if stated.auto_pad == "NOTSET" else 0
        same = stated.auto_pad.startswith("SAME")
        if stated.output_shape:
            result.append(stated.output_shape[axis - len(kernel)])
        elif not isinstance(size, int):
            result.append(None)
        elif stated.output_padding is not None:
            grown = stride * (size - 1) + stated.output_padding[axis] + reach - padding
            result.append(size * stride if same else grown)
        else:
            spare = stride - 1 if op.attributes.get("ceil_mode") else 0
            steps = (size + padding - reach + spare) // stride + 1
            # A last window that would start in the padding is dropped.
            steps -= bool(spare) and (steps - 1) * stride >= size + stated.pads[axis]
            result.append(-(-size // stride) if same else steps)
    return (batch, channels, *result)


def _reshape(op: Op) -> Dims:
    before, target = op.input(0).shape, op.input(1)
    if target and target.dims is None and not target.constant:
        return _stated_shape(target)
    shape = list(op.setting("shape", 1) or ())
    if not op.attributes.get("allowzero"):
        shape = [(before[axis] if before else None) if dim == 0 else dim for axis, dim in enumerate(shape)]
    if -1 in shape:
        at = shape.index(-1)
        rest = shape[:at] + shape[at + 1 :]
        shape[at] = None
        if before is not None and None not in before and None not in rest:
            symbols = [Counter(dim for dim in dims if isinstance(dim, str)) for dims in (before, rest)]
            ratio = prod(d for d in before if isinstance(d, int)) // prod(
                d for d in rest if isinstance(d, int)
            )
            if not symbols[1] - symbols[0]:
                shape[at] = product([ratio, *(symbols[0] - symbols[1]).elements()])
    return tuple(shape)


def _flatten(op: Op) -> Dims:
    shape, axis = op.input(0).shape, op.attributes.get("axis", 1)
    return (None, None) if shape is None else (product(shape[:axis]), product(shape[axis:]))


def _without(shape: Dims, axes: Sequence[int], keep: bool = False) -> Dims:
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape) if keep or axis not in axes)


def _squeeze(op: Op) -> Dims:
    shape = known(op.input(0))
    return _without(shape, axes_of(op, len(shape)) or [axis for axis, dim in enumerate(shape) if dim == 1])


def _unsqueeze(op: Op) -> Dims:
    shape = list(known(op.input(0)))
    for axis in sorted(axes_of(op, len(shape) + len(op.setting("axes", 1) or ())) or ()):
        shape.insert(axis, 1)
    return tuple(shape)


def _reduce(op: Op) -> Dims:
    shape = known(op.input(0))
    return _without(shape, axes_of(op, len(shape)) or range(len(shape)), op.attributes.get("keepdims", 1))


def _changed(shape: Dims, axis: int, dim: Dim) -> Dims:
    axis = range(len(shape))[axis]
    return (*shape[:axis], dim, *shape[axis + 1 :])


def _concat(op: Op) -> Dims:
    axis = op.attributes.get("axis", 0)
    lengths: list[Any] = [value.shape and value.shape[axis] for value in op.inputs]
    shape = known(max(op.inputs, key=lambda value: value.shape is not None))
    return _changed(shape, axis, sum(lengths) if all(isinstance(n, int) for n in lengths) else None)


def _slice(op: Op) -> Dims:
    shape = known(op.input(0))
    if any(value.dims is None and not value.constant for value in op.inputs[1:] if value):
        axes = op.setting("axes", 3) or range(len(shape))
        parts: list[tuple[int, slice]] = [(axis, slice(None)) for axis in axes]
    else:
        parts = slices(op)
    for axis, part in parts:
        length = shape[axis]
        fixed = all(isinstance(bound, int) for bound in (part.start, part.stop, part.step))
        shape = _changed(shape, axis, len(range(length)[part]) if fixed and isinstance(length, int) else None)
    return shape


def _split(op: Op) -> list[Dims]:
    shape, axis = known(op.input(0)), op.attributes.get("axis", 0)
    length = shape[axis]
    sizes = split_sizes(op, length) if isinstance(length, int) else [None] * len(op.outputs)
    return [_changed(shape, axis, size) for size in sizes]


def _gather(op: Op) -> Dims:
    shape = known(op.input(0))
    axis = op.attributes.get("axis", 0) % len(shape)
    return (*shape[:axis], *known(op.input(1)), *shape[axis + 1 :])


def _pad(op: Op) -> Dims:
    shape = known(op.input(0))
    if op.input(3) or (op.input(1) and not op.input(1).constant):
        return _spatial_unknown(op)
    pads = op.setting("pads", 1) or op.attributes["paddings"]
    added = [pads[axis] + pads[axis + len(shape)] for axis in range(len(shape))]
    return tuple(
        dim if not more else dim + more if isinstance(dim, int) else None for dim, more in zip(shape, added)
    )


def _spatial_unknown(op: Op) -> Dims:
    shape = known(op.input(0))
    return (*shape[:2], *[None] * len(shape[2:]))


def _resize(op: Op) -> Dims:
    shape, scales = known(op.input(0)), op.input(2 if len(op.inputs) > 2 else 1)
    if (sizes := op.input(3)).constant and sizes.shape == (len(shape),):
        return sizes.numbers()
    if scales.constant and scales.shape == (len(shape),):
        return tuple(int(n * by) if isinstance(n, int) else None for n, by in zip(shape, scales.numbers()))
    return _spatial_unknown(op)


def _matmul(op: Op) -> Dims:
    left, right = known(op.input(0)), known(op.input(1))
    if op.type == "MatMul":
        return (*_broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[-1:][: len(right) - 1])
    rows = left[1:] if op.attributes.get("transA") else left[:-1]
    return (*rows, right[0 if op.attributes.get("transB") else 1])


def _recurrent(op: Op) -> Dims:
    first, second, _ = op.input(0).shape or (None, None, None)
    directions, _, hidden = known(op.input(2))
    return (
        (first, second, directions, hidden)
        if op.attributes.get("layout")
        else (first, directions, second, hidden)
    )


_RULES: dict[str, Callable[[Op], Dims]] = {
    **dict.fromkeys(SAME_SHAPE, lambda op: known(op.input(0))),
    **dict.fromkeys(BROADCASTING, lambda op: _broadcast(*map(known, op.inputs))),
    **dict.fromkeys(CONVOLUTIONS | POOLS, _windows),
    **dict.fromkeys(GLOBAL_POOLS, lambda op: _without(known(op.input(0)), range(2, _MOST_DIMS), keep=True)),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(["MatMul", "Gemm", "FusedGemm"], _matmul),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _recurrent),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    **dict.fromkeys(_TESTS, lambda op: _broadcast(*map(known, op.inputs))),
    "Concat": _concat,
    "ConstantOfShape": lambda op: _stated_shape(op.input(0)),
    "Expand": lambda op: _broadcast(known(op.input(0)), _stated_shape(op.input(1))),
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Range": lambda op: (None,),
    "Reshape": _reshape,
    "Shape": lambda op: (len(_elements(op.output)),),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": lambda op: tuple(known(op.input(0))[axis] for axis in permutation(op)),
    "Unsqueeze": _unsqueeze,
}


def permutation(op: Op) -> Sequence[int]:
    return op.attributes.get("perm") or range(len(known(op.input(0))))[::-1]
