"""Makers, and operations that move elements without changing them. Those that cancel leave no node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from converter.generation.batching import batch_axis, batch_in, is_batch, keep_apart, with_batch
from converter.generation.building import emit, emit_several
from converter.generation.primitives.arithmetic import along, axes_of, broadcast_shape, merged
from converter.generation.program import InvalidError, Shape, Type, Var, syms
from converter.generation.sizes import (
    Size,
    Sym,
    is_at_most,
    is_whole,
    larger,
    least,
    product,
    smaller,
    unknown,
)

# A slice's start, stop and step, as Python has them. The step is positive.
Range: TypeAlias = tuple[Any, Any, int]
ALL: Range = (None, None, 1)


def full(shape: Iterable[Size], value: Any, dtype: str) -> Var:
    sizes = tuple(shape)
    return emit("full", Type(dtype, sizes), shape=sizes, value=value, dtype=dtype)


def array(values: Any, shape: Shape, dtype: str) -> Var:
    """From nested numbers."""
    return emit("array", Type(dtype, shape), values=values, dtype=dtype)


def arange(start: Any, stop: Any, step: Any = 1, dtype: str = "int64") -> Var:
    is_plain = all(map(is_whole, (start, stop))) and not isinstance(step, Sym) and is_whole(step)
    if not is_plain:
        length: Any = unknown()
    elif step == 1:
        length = larger(stop - start, 0)
    else:
        length = larger(-((start - stop) // int(step)), 0)
    length = length if isinstance(length, Sym) else int(length)
    return emit("arange", Type(dtype, (length,)), start=start, stop=stop, step=step, dtype=dtype)


def reshape(x: Var, shape: Iterable[Size]) -> Var:
    sizes = tuple(shape)
    while x.op == "reshape" or (x.op == "transpose" and _moves_only_ones(x["x"].shape, x["order"])):
        x = x["x"]
    if sizes == x.shape:
        return x
    if x.op == "full":
        return full(sizes, x["value"], x.dtype)
    if x.op in ("sum", "mean", "max", "min") and sizes in (forms := _reduced_shapes(x)):
        return emit(x.op, Type(x.dtype, sizes), x=x["x"], axes=x["axes"], keepdims=sizes == forms[0])
    return emit("reshape", Type(x.dtype, sizes), x=x, shape=sizes)


def _reduced_shapes(x: Var) -> tuple[Shape, Shape]:
    before = list(enumerate(x["x"].shape))
    kept = tuple(1 if axis in x["axes"] else size for axis, size in before)
    return kept, tuple(size for axis, size in before if axis not in x["axes"])


def _moves_only_ones(shape: Shape, order: Sequence[int]) -> bool:
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def unsqueeze(x: Var, axes: Sequence[int]) -> Var:
    sizes, rank = list(x.shape), x.rank + len(axes)
    if not all(-rank <= axis < rank for axis in axes):
        raise InvalidError(f"axes {list(axes)} do not fit {rank} dimensions")
    for axis in sorted(axis % rank for axis in axes):
        sizes.insert(axis, 1)
    return reshape(x, sizes)


def with_rank(x: Var, rank: int) -> Var:
    return unsqueeze(x, range(rank - x.rank))


def squeeze(x: Var, axes: Iterable[int]) -> Var:
    """A batch that loses its own axis joins another."""
    gone = axes_of(x, axes)
    if any(isinstance(x.shape[axis], int) and x.shape[axis] != 1 for axis in gone):
        raise InvalidError("a squeezed axis is longer than 1")
    sizes = tuple(size for axis, size in enumerate(x.shape) if axis not in gone)
    if batch_axis(x.shape) in gone:
        sizes = with_batch(x.shape, sizes)
    return reshape(x, sizes)


def transpose(x: Var, order: Iterable[int]) -> Var:
    axes = axes_of(x, order)
    if sorted(axes) != list(range(x.rank)):
        raise InvalidError(f"the order {list(axes)} does not fit {x.rank} dimensions")
    if x.op == "transpose":
        x, axes = x["x"], tuple(x["order"][axis] for axis in axes)
    if list(axes) == sorted(axes):
        return x
    if x.op in ("reshape", "full") and _moves_only_ones(x.shape, axes):
        return reshape(x, [x.shape[axis] for axis in axes])
    return emit("transpose", Type(x.dtype, tuple(x.shape[axis] for axis in axes)), x=x, order=axes)


def move_axis(x: Var, source: int, destination: int) -> Var:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def swap_last(x: Var) -> Var:
    return move_axis(x, -1, -2)


def broadcast(x: Var, shape: Shape) -> Var:
    sizes = broadcast_shape(x.shape, shape)
    if sizes == (1,) * (len(sizes) - x.rank) + x.shape:
        return reshape(x, sizes)
    if x.op == "full":
        return full(sizes, x["value"], x.dtype)
    x = x["x"] if x.op == "broadcast" else x
    return emit("broadcast", Type(x.dtype, sizes), x=x, shape=sizes)


def tile(x: Var, repeats: Sequence[Size]) -> Var:
    pairs = list(zip(x.shape, repeats, strict=True))
    keep_apart(size for size, times in pairs if times != 1)
    shape = tuple(size * times for size, times in pairs)
    if all(size == 1 or times == 1 for size, times in pairs):
        return broadcast(x, shape)
    return emit("tile", Type(x.dtype, shape), x=x, repeats=repeats)


def repeat(x: Var, times: int, axis: int) -> Var:
    """Each element in its place."""
    shape = changed(x.shape, along(x, axis), x.shape[axis] * times)
    return x if times == 1 else emit("repeat", Type(x.dtype, shape), x=x, times=times, axis=axis)


def changed(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def concat(parts: Sequence[Var], axis: int) -> Var:
    xs = [x for x in parts if x.shape != (0,) and x.shape[axes_of(x, [axis])[0]] != 0] or [parts[0]]
    if len(xs) == 1:
        return xs[0]
    if len({x.rank for x in xs}) > 1:
        raise InvalidError("the parts differ in rank")
    (axis,) = {along(x, axis) for x in xs}
    shape: list[Size] = []
    for at, sizes in enumerate(zip(*(x.shape for x in xs))):
        # Only the batch may be missing from a part, so every part has the true length.
        telling = next(filter(batch_in, sizes), None) or next(
            (n for n in sizes if isinstance(n, int)), sizes[0]
        )
        if at != axis and batch_in(telling):
            for size in sizes:
                merged(telling, size)
            xs = [broadcast(x, changed(x.shape, at, telling)) for x in xs]
        shape.append(sum(sizes) if at == axis else telling)
    type = Type(xs[0].dtype, broadcast_shape(tuple(shape)))
    if all(x.op == "reshape" and x.shape[axis] == 1 and x["x"].shape == _without(x.shape, axis) for x in xs):
        return emit("stack", type, xs=[x["x"] for x in xs], new_axis=axis)
    return emit("concat", type, xs=xs, axis=axis)


def stack(xs: Sequence[Var], axis: int) -> Var:
    return concat([unsqueeze(x, [axis]) for x in xs], axis)


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def split(x: Var, sizes: Sequence[Size], axis: int) -> Sequence[Var]:
    if len(sizes) == 1:
        return [x]
    axis = along(x, axis)
    if len(set(sizes)) > 1 or not isinstance(x.shape[axis], int) or not sizes[0]:
        starts = [sum(sizes[:at]) for at in range(len(sizes) + 1)]
        return [part(x, axis, start, stop) for start, stop in pairwise(starts)]
    types = [Type(x.dtype, changed(x.shape, axis, sizes[0]))] * len(sizes)
    return emit_several("split", types, {"x": x, "count": len(sizes), "axis": axis})


def part(x: Var, axis: int, start: Any, stop: Any, step: int = 1) -> Var:
    return sliced(x, {axis: (start, stop, step)})


def sliced(x: Var, ranges: Mapping[int, Range]) -> Var:
    index, shape = [ALL] * x.rank, list(x.shape)
    for axis, (start, stop, step) in zip(axes_of(x, ranges), ranges.values()):
        size = 1 if is_batch(x.shape[axis]) else x.shape[axis]
        start = (
            None if start == 0 or (start is not None and is_at_most(start, -size) and least(size)) else start
        )
        stop = None if stop is not None and is_at_most(size, stop) else stop
        if (start, stop, step) != ALL and (size != 1 or _length(size, start, stop, step) != 1):
            keep_apart([x.shape[axis]])
            index[axis], shape[axis] = (start, stop, step), _length(size, start, stop, step)
    if all(each == ALL for each in index):
        return x
    if x.op == "full":
        return full(shape, x["value"], x.dtype)
    if x.op == "concat" and (whole := _whole_parts(x, index[x["axis"]])):
        return sliced(
            concat(whole, x["axis"]), {at: each for at, each in enumerate(index) if at != x["axis"]}
        )
    source = x["x"] if x.op == "reshape" else x
    if source.op == "arange" and (source["start"], source["step"]) == (0, 1) and source.shape[0] in x.shape:
        start, _, step = index[axis := x.shape.index(source.shape[0])]
        if (start, step) == (None, 1) and product(shape) == shape[axis]:
            return reshape(arange(0, shape[axis], 1, x.dtype), shape)
    if x.op == "slice" and all(ALL in pair for pair in zip(index, x["index"])):
        x, index = x["x"], [own if own != ALL else earlier for own, earlier in zip(index, x["index"])]
    return emit("slice", Type(x.dtype, tuple(shape)), x=x, index=index)


def _whole_parts(joined: Var, bounds: Range) -> Sequence[Var]:
    """The parts of a concatenation that a slice along its axis takes, if it cuts none."""
    parts = joined["xs"] if isinstance(joined["xs"], tuple) else ()
    if bounds == ALL or bounds[2] != 1 or not parts or syms([bounds, joined.shape[joined["axis"]]]):
        return ()
    edges = list(accumulate((x.shape[joined["axis"]] for x in parts), initial=0))
    kept = range(edges[-1])[bounds[0] : bounds[1]]
    is_whole = kept and kept.start in edges and kept.stop in edges
    return parts[edges.index(kept.start) : edges.index(kept.stop)] if is_whole else ()


def _length(size: Any, start: Any, stop: Any, step: int) -> Any:
    if not any(isinstance(each, Sym) for each in (size, start, stop)):
        return len(range(size)[start:stop:step])
    ends = []
    for bound, default in ((start, 0), (stop, size)):
        if bound is None:
            ends.append(default)
        elif least(bound) >= 0:
            ends.append(bound if not ends else smaller(bound, size))
        elif is_at_most(bound, -1):
            ends.append(larger(size + bound, 0))
        else:
            return unknown()
    return (larger(ends[1] - ends[0], 0) + step - 1) // step


def select(x: Var, axis: int, index: Any) -> Var:
    """One position of an axis, without the axis."""
    (axis,) = axes_of(x, [axis])
    if x.shape[axis] == 1 or is_batch(x.shape[axis]):
        return squeeze(x, [axis])
    keep_apart([x.shape[axis]])
    if x.op == "stack" and x["new_axis"] == axis and isinstance(index, int):
        picked: Var = x["xs"][index]
        return picked
    return emit("select", Type(x.dtype, _without(x.shape, axis)), x=x, axis=axis, position=index)


def flip(x: Var, axes: Iterable[int]) -> Var:
    over = tuple(along(x, axis) for axis in axes if x.shape[axis] != 1)
    return emit("flip", x.type, x=x, axes=over) if over else x


def pad(x: Var, pads: Sequence[tuple[Any, Any]], mode: str = "constant", value: Any = 0) -> Var:
    """`pads` has a pair for each axis. A negative one cuts."""
    cuts = [[larger(-each, 0) for each in pair] for pair in pads]
    if any(pair != [0, 0] for pair in cuts):
        added = [(larger(before, 0), larger(after, 0)) for before, after in pads]
        # What is mirrored or repeated is what the cut leaves.
        return (
            _cut(pad(x, added, mode, value), cuts) if mode == "constant" else pad(_cut(x, cuts), added, mode)
        )
    keep_apart(size for size, pair in zip(x.shape, pads, strict=True) if pair != (0, 0))
    if all(pair == (0, 0) for pair in pads):
        return x
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, pads))
    return emit("pad", Type(x.dtype, shape), x=x, pads=pads, mode=mode, value=value)


def _cut(x: Var, cuts: Sequence[Sequence[Any]]) -> Var:
    ends = (
        size - after if isinstance(after, Sym) else -after or None for size, (_, after) in zip(x.shape, cuts)
    )
    return sliced(x, {axis: (pair[0], end, 1) for axis, (pair, end) in enumerate(zip(cuts, ends))})
