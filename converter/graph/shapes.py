"""Shape inference for the common operations. Anything else keeps its declared shape, or has none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from math import prod
from typing import Any

from converter.graph.constants import slices, split_sizes
from converter.graph.dims import (
    MOST_DIMS,
    axes_of,
    computed_dims,
    elements,
    known,
    permutation,
    product,
    stated_shape,
)
from converter.graph.op_types import (
    BROADCASTING,
    CONVOLUTIONS,
    GLOBAL_POOLS,
    POOLS,
    RECURRENT_OPS,
    REDUCTIONS,
    SAME_SHAPE,
)
from converter.graph.values import MALFORMED, Dim, Dims, Op
from converter.reader.convs import conv_attributes

_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "IsNaN", "IsInf")


def infer_shape(op: Op) -> None:
    with suppress(*MALFORMED):
        op.output.dims = computed_dims(op)
    if op.type != "Split" and op.type not in _RULES:
        return
    try:
        shapes = _split(op) if op.type == "Split" else [_RULES[op.type](op)]
    except MALFORMED:
        return
    for value, shape in zip(op.outputs, shapes):
        declared = value.shape if value.shape and len(value.shape) == len(shape) else shape
        if len(shape) <= MOST_DIMS:
            value.shape = tuple(
                own if isinstance(own, int) else other or own for own, other in zip(shape, declared)
            )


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
    if weight:
        channels = weight[1] * stated.group if op.type == "ConvTranspose" else weight[0]
    elif op.type in CONVOLUTIONS:
        channels = None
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
            if spare and (steps - 1) * stride >= size + stated.pads[axis]:
                steps -= 1
            result.append(-(-size // stride) if same else steps)
    return (batch, channels, *result)


def _reshape(op: Op) -> Dims:
    before, target = op.input(0).shape, op.input(1)
    if target and target.dims is None and not target.constant:
        return stated_shape(target)
    shape = list(op.setting("shape", 1) or ())
    if not op.attributes.get("allowzero"):
        shape = [(before[axis] if before else None) if dim == 0 else dim for axis, dim in enumerate(shape)]
    if -1 in shape:
        at = shape.index(-1)
        shape[at] = None if before is None else _quotient(before, shape[:at] + shape[at + 1 :])
    return tuple(shape)


def _quotient(whole: Sequence[Dim], part: Sequence[Dim]) -> Dim:
    """The length that makes up `part` to the size of `whole`. Equal symbols cancel."""
    if None in whole or None in part:
        return None
    above, below = (Counter(dim for dim in dims if isinstance(dim, str)) for dims in (whole, part))
    dividend, divisor = (prod(dim for dim in dims if isinstance(dim, int)) for dims in (whole, part))
    ratio = dividend // divisor
    return None if below - above else product([ratio, *(above - below).elements()])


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
    padded = list(shape)
    for axis, dim in enumerate(shape):
        if added := pads[axis] + pads[axis + len(shape)]:
            padded[axis] = dim + added if isinstance(dim, int) else None
    return tuple(padded)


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
    if op.attributes.get("layout"):
        return first, second, directions, hidden
    return first, directions, second, hidden


_RULES: dict[str, Callable[[Op], Dims]] = {
    **dict.fromkeys(SAME_SHAPE, lambda op: known(op.input(0))),
    **dict.fromkeys([*BROADCASTING, *_TESTS], lambda op: _broadcast(*map(known, op.inputs))),
    **dict.fromkeys(CONVOLUTIONS | POOLS, _windows),
    **dict.fromkeys(GLOBAL_POOLS, lambda op: _without(known(op.input(0)), range(2, MOST_DIMS), keep=True)),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(["MatMul", "Gemm"], _matmul),
    **dict.fromkeys(RECURRENT_OPS, _recurrent),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    "Concat": _concat,
    "ConstantOfShape": lambda op: stated_shape(op.input(0)),
    "Expand": lambda op: _broadcast(known(op.input(0)), stated_shape(op.input(1))),
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Range": lambda op: (None,),
    "Reshape": _reshape,
    "Shape": lambda op: (len(elements(op.output)),),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": lambda op: tuple(known(op.input(0))[axis] for axis in permutation(op)),
    "Unsqueeze": _unsqueeze,
}
