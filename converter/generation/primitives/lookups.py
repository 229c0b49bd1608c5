"""Operations that pick or place elements by arrays of indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from converter.generation.batching import batch_axis, is_batch, keep_apart
from converter.generation.building import emit
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives.arithmetic import along, broadcast_shape
from converter.generation.primitives.shaping import arange, broadcast, changed, full, reshape
from converter.generation.program import MixedBatchError, Type, Var


def take(x: Var, indices: Var, axis: int) -> Var:
    axis = along(x, axis)
    shape = broadcast_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return emit("take", Type(x.dtype, shape), x=x, indices=indices, axis=axis)


def take_along(x: Var, indices: Var, axis: int) -> Var:
    """The indices are not negative, and as long as `x` on every other axis."""
    axis = along(x, axis)
    if x.op == "full" and batch_axis(x.shape) is None:
        return full(indices.shape, x["value"], x.dtype)
    if (at := batch_axis(x.shape)) is not None:
        indices = broadcast(indices, changed(indices.shape, at, x.shape[at]))
    elif (at := batch_axis(indices.shape)) is not None and at != axis:
        x = broadcast(x, changed(x.shape, at, indices.shape[at]))
    return emit("take_along", Type(x.dtype, indices.shape), x=x, indices=indices, axis=axis)


def gather(x: Var, indices: Sequence[Var]) -> Var:
    """Indexes the first axes together, as numpy does."""
    indices = _for_each_sample(x, indices)
    shape = (*broadcast_shape(*(index.shape for index in indices)), *x.shape[len(indices) :])
    return emit("gather", Type(x.dtype, broadcast_shape(shape)), x=x, indices=indices)


def scatter(x: Var, indices: Sequence[Var], updates: Var, adds: bool = False) -> Var:
    """A copy, in which what `gather` would read is replaced or added to."""
    if batch_axis(x.shape) is None:
        keep_apart(size for each in (updates, *indices) for size in each.shape)
    indices = _for_each_sample(x, indices)
    updates = broadcast(updates, gather(x, indices).shape)
    return emit("scatter_add" if adds else "scatter", x.type, x=x, indices=indices, updates=updates)


def _for_each_sample(x: Var, indices: Sequence[Var]) -> Sequence[Var]:
    """An index into a batch of 1 can only mean "this sample"."""
    axis = batch_axis(x.shape[: len(indices)])
    if axis is None:
        return indices
    shape = broadcast_shape(*(index.shape for index in indices))
    place = batch_axis(shape)
    if place is None and 1 in shape:
        place = axis if shape[axis : axis + 1] == (1,) else shape.index(1)
    if place is None or not is_batch(x.shape[axis]):
        raise MixedBatchError
    samples = reshape(arange(0, x.shape[axis]), changed((1,) * len(shape), place, x.shape[axis]))
    return [*indices[:axis], samples, *indices[axis + 1 :]]


def positions(shape: Sequence[Any], axis: int) -> Var:
    """Counts along one axis of that shape."""
    return reshape(arange(0, shape[axis]), [shape[axis], *[1] * (len(shape) - 1 - axis)])


def reversed_within(x: Var, lengths: Var, axis: int) -> Var:
    """The first `lengths` positions of an axis are reversed, and the others stay."""
    steps, lengths = positions(x.shape, axis), ar.cast(lengths, "int64")
    source = ar.where(ar.less(steps, lengths), ar.sub(ar.sub(lengths, 1), steps), steps)
    return take_along(x, broadcast(source, x.shape), axis)
