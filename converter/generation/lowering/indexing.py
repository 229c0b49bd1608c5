"""Operators that pick or place elements by index, and those that find indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from converter.generation.batching import as_exported, exported_shape, keep_apart
from converter.generation.building import emit
from converter.generation.lowering.call import Call, Numbers, Rule
from converter.generation.lowering.shapes import reshaped
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import lookups, shaping
from converter.generation.program import Type, UnsupportedError, Var, syms
from converter.generation.sizes import least, product, unknown
from converter.tensor import Array

_KEEPING_SIGN = ("reshape", "transpose", "broadcast", "tile", "slice", "select", "cast", "take", "take_along")


def _from_front(indices: Var, length: Any) -> Var:
    """Without negative indices."""
    source = indices
    while source.op in _KEEPING_SIGN:
        source = source["x"]
    is_safe = (
        source.op in ("argsort", "argmax", "argmin", "nonzero")
        or (source.op == "arange" and min(least(source["start"]), least(source["step"])) >= 0)
        or (source.constant and source.constant.tensor.numpy().min(initial=0) >= 0)
    )
    return indices if is_safe else ar.mod(indices, length)


def _gather(call: Call) -> Var:
    x, indices = call.array(), call.input(1)
    (axis,) = ar.axes_of(x, [call.get("axis", 0)])
    if isinstance(indices, Numbers) and indices.values.size == 1:
        picked = (
            shaping.select(x, axis, indices.flat[0]) if not indices.rank else _one(x, axis, indices.flat[0])
        )
        return shaping.unsqueeze(picked, range(axis, axis + indices.rank - 1))
    source = places = call.array(1)
    source = source["x"] if source.op == "reshape" else source
    before = exported_shape(x.shape)
    if source.op == "arange" and (source["start"], source["stop"], source["step"]) == (0, before[axis], 1):
        return reshaped(x, [*before[:axis], *places.shape, *before[axis + 1 :]])
    return lookups.take(x, places, axis)


def _one(x: Var, axis: int, index: Any) -> Var:
    if syms(index):
        return shaping.unsqueeze(shaping.select(x, axis, index), [axis])
    return shaping.part(x, axis, index, index + 1 or None)


def _gather_elements(call: Call) -> Var:
    x, indices = call.array(), call.array(1)
    (axis,) = ar.axes_of(x, [call.get("axis", 0)])
    lengths = exported_shape(indices.shape)
    x = shaping.sliced(x, {at: (None, size, 1) for at, size in enumerate(lengths) if at != axis})
    return lookups.take_along(x, _from_front(indices, x.shape[axis]), axis)


def _columns(indices: Var) -> list[Var]:
    if not isinstance(count := indices.shape[-1], int):
        raise UnsupportedError("its indices have no fixed depth")
    if indices.op == "concat" and indices["axis"] == indices.rank - 1 and isinstance(indices["xs"], tuple):
        return [column for part in indices["xs"] for column in _columns(part)]
    return [shaping.select(indices, -1, at) for at in range(count)]


def _gather_nd(call: Call) -> Var:
    indices = call.array(1)
    leading = [lookups.positions(indices.shape[:-1], axis) for axis in range(call.get("batch_dims", 0))]
    return lookups.gather(call.array(), [*leading, *_columns(indices)])


def _scatter(call: Call, indices: Sequence[Var]) -> Var:
    return lookups.scatter(
        call.array(), indices, call.array(2), adds=call.choice("reduction", "none", "add") == "add"
    )


def _scatter_nd(call: Call) -> Var:
    """PyTorch's `x[a:b] = y` arrives as the index of every element."""
    x, given = call.array(), call.input(1)
    indices = given.values if isinstance(given, Numbers) else given.constant and given.constant.tensor.numpy()
    is_known = indices is not None and indices.size and not (isinstance(given, Numbers) and syms(given.flat))
    if is_known and call.get("reduction", "none") == "none" and (box := _box(indices.astype(int))):
        block = shaping.sliced(x, {axis: (*ends, 1) for axis, ends in enumerate(box)})
        updates = reshaped(call.array(2), exported_shape(block.shape))
        return _with_block(x, box, shaping.broadcast(updates, block.shape), 0)
    return _scatter(call, _columns(call.array(1)))


def _box(indices: Array) -> list[tuple[int, int]]:
    """Each axis's start and stop, if the indices fill that box in order."""
    rows = indices.reshape(-1, indices.shape[-1])
    starts, lengths = rows[0], rows[-1] - rows[0] + 1
    if starts.min() < 0 or lengths.min() < 1 or math.prod(lengths.tolist()) != len(rows):
        return []
    is_full = np.array_equal(np.indices(lengths).reshape(len(starts), -1).T + starts, rows)
    return list(zip(starts.tolist(), (starts + lengths).tolist())) if is_full else []


def _with_block(x: Var, box: Sequence[tuple[int, int]], block: Var, axis: int) -> Var:
    if axis == len(box):
        return block
    start, stop = box[axis]
    inner = _with_block(shaping.part(x, axis, start, stop), box, block, axis + 1)
    if (start, stop) == (0, as_exported(x.shape[axis])):
        return inner
    return shaping.concat([shaping.part(x, axis, 0, start), inner, shaping.part(x, axis, stop, None)], axis)


def _scatter_elements(call: Call) -> Var:
    indices, (axis,) = call.array(1), ar.axes_of(call.array(), [call.get("axis", 0)])
    return _scatter(
        call, [indices if at == axis else lookups.positions(indices.shape, at) for at in range(indices.rank)]
    )


def _one_hot(call: Call) -> Var:
    indices, depth, values = ar.cast(call.array(), "int64"), call.required_number(1), call.input(2)
    depth = depth if syms(depth) else int(depth)
    axis = call.get("axis", -1) % (indices.rank + 1)
    wrapped = shaping.unsqueeze(ar.where(ar.less(indices, 0), ar.add(indices, depth), indices), [axis])
    classes = shaping.reshape(shaping.arange(0, depth), [depth, *[1] * (indices.rank - axis)])
    off, on = call.numbers(2) or (0, 1)
    return ar.where(ar.equal(wrapped, classes), on, off, values.dtype)


def _top_k(call: Call) -> list[Var]:
    x, count = call.array(), call.required_number(1, "k")
    axis = ar.along(x, call.get("axis", -1))
    # A stable sort puts the first of equal values first, as ONNX does.
    keys = x if not call.get("largest", 1) else ar.neg(x) if x.is_float else ar.negation(x)
    indices = shaping.part(ar.scan("argsort", keys, axis, "int64"), axis, None, count)
    return [lookups.take_along(x, indices, axis), indices]


def nonzero(x: Var) -> Var:
    """The positions at which a vector is true."""
    keep_apart(x.shape)
    return emit("nonzero", Type("int64", (unknown("count"),)), x=x)


def _flat(x: Var) -> Var:
    return shaping.reshape(x, [product(x.shape)])


def _non_zero(call: Call) -> Var:
    x = call.array()
    rest, rows = nonzero(_flat(ar.cast(x, "bool"))), []
    for size in x.shape[:0:-1]:
        rows.append(ar.mod(rest, size))
        rest = ar.elementwise("floordiv", x=rest, y=size)
    return shaping.stack([rest, *reversed(rows)], 0)


def _compress(call: Call) -> Var:
    x, axis = call.array(), call.get("axis")
    return lookups.take(_flat(x) if axis is None else x, nonzero(call.array(1)), axis or 0)


def _arg(call: Call) -> Var:
    x, op, keeps = call.array(), call.type.lower(), bool(call.get("keepdims", 1))
    axis = ar.along(x, call.get("axis", 0))
    if not call.get("select_last_index"):
        return ar.reduce(op, x, [axis], keeps, "int64")
    return ar.sub(x.shape[axis] - 1, ar.reduce(op, shaping.flip(x, [axis]), [axis], keeps, "int64"))


def _reverse_sequence(call: Call) -> Var:
    x, time, batch = call.array(), call.get("time_axis", 0), call.get("batch_axis", 1)
    lengths = shaping.reshape(call.array(1), [call.array(1).shape[0], *[1] * (x.rank - 1 - batch)])
    return lookups.reversed_within(x, lengths, time)


RULES: dict[str, Rule] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter_elements,
    "Scatter": _scatter_elements,
    "OneHot": _one_hot,
    "TopK": _top_k,
    "NonZero": _non_zero,
    "Compress": _compress,
    "ArgMax": _arg,
    "ArgMin": _arg,
    "ReverseSequence": _reverse_sequence,
}
