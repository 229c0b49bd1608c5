"""Axes, lengths that may be unknown, and the values that a graph computes from its own shapes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import prod

from converter.graph.constants import slices
from converter.graph.values import Dim, Dims, Op, Value

MOST_DIMS = 64

_ARITHMETIC = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Mod": operator.mod,
}


def known(value: Value) -> Dims:
    if value.shape is None:
        raise ValueError("the rank is unknown")
    return value.shape


def product(dims: Sequence[Dim]) -> Dim:
    numbers = [dim for dim in dims if isinstance(dim, int)]
    unknown = [dim for dim in dims if not isinstance(dim, int)]
    if not unknown:
        return prod(numbers)
    return unknown[0] if len(unknown) == 1 and prod(numbers) == 1 else None


def axes_of(op: Op, rank: int) -> list[int] | None:
    axes = op.setting("axes", 1)
    return None if axes is None else [axis % rank for axis in axes]


def permutation(op: Op) -> Sequence[int]:
    return op.attributes.get("perm") or range(len(known(op.input(0))))[::-1]


def vector_axis(constant: Value) -> int | None:
    """The axis, counted from the end, along which a constant operand varies; None if that is not one axis."""
    shape = constant.constant.tensor.shape if constant.constant else ()
    axes = [axis - len(shape) for axis, length in enumerate(shape) if length > 1]
    if len(axes) != 1 or not constant.weight.tensor.dtype.is_float:
        return None
    return axes[0]


def elements(value: Value) -> Sequence[Dim]:
    if value.dims is None and not value.weight.tensor.dtype.is_integer:
        raise ValueError("it holds no lengths")
    return value.numbers() if value.dims is None else value.dims


def computed_dims(op: Op) -> Sequence[Dim] | None:
    """The elements of a value that is worked out from shapes."""
    first = op.input(0)
    if op.type == "Shape":
        return known(first)[op.attributes.get("start") : op.attributes.get("end")]
    if op.type in ("Cast", "Identity", "Squeeze", "Unsqueeze", "Reshape"):
        return first.dims
    if op.type == "Gather" and first.dims is not None and op.input(1).constant:
        return [first.dims[index] for index in op.setting("indices", 1) or ()]
    if op.type == "Slice" and first.dims is not None:
        part = slices(op)[0][1]
        is_fixed = all(isinstance(bound, int) for bound in (part.start, part.stop, part.step))
        return first.dims[part] if is_fixed else None
    if op.type == "Concat" and any(value.dims is not None or value.constant for value in op.inputs):
        # Of a part that is not understood, at least the length may be known.
        parts = [
            [None] if v.shape == (1,) and v.dims is None and not v.constant else elements(v)
            for v in op.inputs
        ]
        return [dim for part in parts for dim in part][:MOST_DIMS]
    if op.type in _ARITHMETIC:
        (left,), (right,) = elements(first), elements(op.input(1))
        both = isinstance(left, int) and isinstance(right, int) and max(abs(left), abs(right)) < 1 << 64
        return [_ARITHMETIC[op.type](left, right) if both else None]
    return None


def stated_shape(value: Value) -> Dims:
    """The shape that a value holds, or as many unknown lengths."""
    if value.dims is None and not value.constant:
        (rank,) = known(value)
        if not isinstance(rank, int) or rank > MOST_DIMS:
            raise ValueError("the rank is unknown")
        return (None,) * rank
    return tuple(elements(value))
