"""ONNX's sequences. One of known length is a tuple of arrays here, and leaves no trace in the source."""

from __future__ import annotations

from typing import Any

from converter.generation.lowering.call import Call, Rule, numbers_of, type_named
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import control, shaping
from converter.generation.program import UnsupportedError, Var
from converter.generation.sizes import unknown


def _items(call: Call) -> tuple[Var, ...]:
    items = call.input(0)
    if type(items) is not tuple:
        raise UnsupportedError("the length of its sequence is known only as the model runs")
    return items


def _empty(call: Call) -> list[Any]:
    type_named(call.get("dtype", 1))
    return [()]


def _insert(call: Call) -> list[Any]:
    if isinstance(call.input(0), Var) and call.input(2) is None:
        return [control.appended(call.input(0), call.array(1))]
    items = list(_items(call))
    items.insert((call.fixed(2, "positions") or [len(items)])[0], call.array(1))
    return [tuple(items)]


def _erase(call: Call) -> list[Any]:
    items = list(_items(call))
    del items[(call.fixed(1, "positions") or [-1])[0]]
    return [tuple(items)]


def _at(call: Call) -> Var:
    items, position = _items(call), call.number(1)
    if isinstance(position, int):
        return items[position]
    if len({x.shape for x in items}) > 1:
        raise UnsupportedError("it picks from arrays of different shapes as the model runs")
    return shaping.select(shaping.stack(items, 0), 0, position)


def _split(call: Call) -> list[Any]:
    x, lengths = call.array(), call.numbers(1)
    (axis,) = ar.axes_of(x, [call.get("axis", 0)])
    if lengths is None or not call.input(1).rank:
        each, total = (lengths or [1])[0], x.shape[axis]
        if not isinstance(total, int) or not isinstance(each, int):
            raise UnsupportedError("the length of its sequence is known only as the model runs")
        lengths = [min(each, total - start) for start in range(0, total, each)]
    if not call.get("keepdims", 1) and call.input(1) is None:
        return [tuple(shaping.select(x, axis, at) for at in range(len(lengths)))]
    return [tuple(shaping.split(x, lengths, axis))]


def _concat(call: Call) -> Var:
    items, axis, stacks = call.input(0), call.get("axis"), bool(call.get("new_axis"))
    if isinstance(items, Var):
        return control.joined(items, axis, unknown("length"), stacks)
    return (shaping.stack if stacks else shaping.concat)(_items(call), axis)


RULES: dict[str, Rule] = {
    "SequenceEmpty": _empty,
    "SequenceConstruct": lambda call: [tuple(call.arrays())],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": _at,
    "SequenceLength": lambda call: numbers_of(len(_items(call)), "int64"),
    "SplitToSequence": _split,
    "ConcatFromSequence": _concat,
}
