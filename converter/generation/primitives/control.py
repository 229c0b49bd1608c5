"""Branches, loops, and the numbers and lists that they work with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from converter.generation.batching import batch_in, keep_apart
from converter.generation.building import emit, emit_several, new_body, parameter
from converter.generation.primitives.shaping import broadcast, changed
from converter.generation.program import Body, MixedBatchError, Type, UnsupportedError, Var
from converter.generation.sizes import Sym, unknown

# A loop's shapes settle in a pass or two, and this bounds the time of nested ones.
_MOST_PASSES = 6


def item(x: Var) -> Sym:
    """The one element of an array, as a Python number."""
    keep_apart(x.shape)
    value = unknown("count" if "int" in x.dtype else "value", None, not x.is_float)
    number: Sym = emit("item", Type(x.dtype, (value,), "number"), x=x).shape[0]  # type: ignore[assignment]
    return number


def common_type(first: Type, second: Type) -> Type:
    """A type that both have."""
    if first.kind == "list" and not (first.dtype and second.dtype):
        return first if first.dtype else second
    if len(first.shape) != len(second.shape) or first.kind != second.kind:
        raise UnsupportedError("a value's rank depends on the path taken")
    shape = []
    for one, other in zip(first.shape, second.shape):
        if one != other and (batch_in(one) or batch_in(other)) and 1 not in (one, other):
            raise MixedBatchError
        shape.append(one if one == other or batch_in(one) else other if batch_in(other) else unknown())
    return first._replace(shape=tuple(shape))


def branch(condition: Sym, bodies: Sequence[Body], types: Sequence[Type]) -> Sequence[Var]:
    return emit_several("if", types, {"condition": condition}, bodies)


def fail_if(condition: Sym) -> None:
    """The model raises an error there."""
    emit("check", Type("bool", (), "number"), condition=condition)


class Step(NamedTuple):
    """What a loop's body gives: whether to go on (None for always), the next state, and what it collects."""

    goes_on: Any
    state: Sequence[Var]
    collected: Sequence[Var]


def loop(
    count: Any, starts: Any, state: Sequence[Var], step: Callable[[Sym, Sequence[Var]], Step]
) -> tuple[Sequence[Var], Sequence[Var]]:
    """Gives the last state, and what was collected, stacked. `count` is None for no limit."""
    types, is_open = [var.type for var in state], set[tuple[int, int]]()
    for _ in range(_MOST_PASSES):
        with new_body() as body:
            index = unknown("step")
            parameter(Type("int64", (index,), "number"), "step")
            result = step(index, [parameter(type, var.name) for type, var in zip(types, state)])
            ends = [_with_batch(var, type) for var, type in zip(result.state, types, strict=True)]
            body.results = [result.goes_on, *ends, *result.collected]
        settled = [_widened(type, end.type, at, is_open) for at, (type, end) in enumerate(zip(types, ends))]
        if settled == types:
            break
        types = settled
    else:
        raise UnsupportedError("the shapes in its body do not settle")
    inside = {size for var in body.inputs for size in var.shape} - {
        size for var in state for size in var.shape
    }
    known = {size for var in (*state, *body.captured()) for size in var.shape} - inside

    def outside(type: Type) -> Type:
        sizes = (n if isinstance(n, int) or n in known or batch_in(n) else unknown() for n in type.shape)
        return type._replace(shape=tuple(sizes))

    lists = [outside(var.type)._replace(kind="list") for var in result.collected]
    args = {"count": count, "starts": starts, "state": [_with_batch(v, t) for v, t in zip(state, types)]}
    outputs = emit_several("loop", [*map(outside, types), *lists], args, [body])
    length = count if result.goes_on is None and starts is None else unknown("length")
    return outputs[: len(state)], [joined(each, 0, length, stacks=True) for each in outputs[len(state) :]]


def _widened(type: Type, end: Type, position: int, is_open: set[tuple[int, int]]) -> Type:
    common = common_type(type, end)
    shape = common.shape
    for axis, size in enumerate(type.shape):
        if (position, axis) in is_open:
            shape = changed(shape, axis, size)
        elif shape[axis] != size:
            is_open.add((position, axis))
    return common._replace(shape=shape)


def _with_batch(var: Var, type: Type) -> Var:
    if var.kind != "array" or var.rank != len(type.shape):
        return var
    return broadcast(var, tuple(size if batch_in(size) else 1 for size in type.shape))


def listed(xs: Sequence[Var]) -> Var:
    type = xs[0].type if xs else Type("", ())
    for x in xs[1:]:
        type = common_type(type, x.type)
    return emit("list", type._replace(kind="list"), xs=xs)


def appended(items: Var, x: Var) -> Var:
    return emit("append", common_type(items.type, x.type._replace(kind="list")), items=items, x=x)


def joined(items: Var, axis: int, length: Any, stacks: bool) -> Var:
    """`length` is that of the result, along the axis."""
    axis %= items.rank + stacks
    if stacks:
        shape = (*items.shape[:axis], length, *items.shape[axis:])
        return emit("stack", Type(items.dtype, shape), xs=items, new_axis=axis)
    keep_apart([items.shape[axis]])
    return emit("concat", Type(items.dtype, changed(items.shape, axis, length)), xs=items, axis=axis)
