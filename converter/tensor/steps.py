"""The typed steps of a port. Each function is the config op of its name, and records itself in the entry.

None reads data, and an impossible one raises ValueError at once. Arithmetic in a row is done in float64,
and rounded once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

from converter.tensor import ops, rescaled
from converter.tensor.base import Array, Tensor, computed
from converter.tensor.dtypes import DTYPES, DType
from converter.tensor.entry import Entry, Step
from converter.tensor.runs import index_runs, value_runs

# These start a history: they need no stored tensor.
MAKERS = ("fill", "values")
# Each is numpy's function of that name.
FUNCTIONS = ("abs", "arctanh", "exp", "expm1", "log", "log1p", "reciprocal", "sign", "sqrt", "tanh")


def stored(tensor: Tensor) -> Entry:
    return Entry(tensor, (tensor.name,))


def fill(value: float, shape: Sequence[int], dtype: DType = DTYPES["float32"]) -> Entry:
    value = value if dtype.is_complex else float(value) if dtype.is_float else int(value)
    argument = {"value": value, "shape": list(shape), "dtype": dtype.name}
    return Entry(
        ops.full(tuple(shape), dtype, value), (), (Step("fill", argument, f"fill with {value:.9g}"),)
    )


def values(tensor: Tensor) -> Entry:
    """A tensor that the ONNX file does not store. A config spells out its numbers."""
    tensor = computed(tensor.shape, tensor.dtype, tensor.raw, tensor.name)
    return Entry(tensor, (), (Step("values", tensor, "given values"),))


def from_array(array: Array) -> Entry:
    return values(computed(array.shape, DTYPES[array.dtype.name], lambda: array))


def transpose(entry: Entry, axes: Sequence[int] | None = None) -> Entry:
    """Two in a row that cancel leave no trace."""
    order = list(range(entry.tensor.ndim))[::-1] if axes is None else list(axes)
    tensor = rescaled.transpose(entry.tensor, order)
    order = [axis % len(order) for axis in order]
    if order == sorted(order):
        return entry
    last = entry.history[-1] if entry.history else None
    if last and last.op == "transpose" and [last.argument[axis] for axis in order] == sorted(order):
        return Entry(tensor, entry.sources, entry.history[:-1])
    return entry.then(tensor, Step("transpose", order, f"transpose {order}"))


def reshape(entry: Entry, shape: Sequence[int]) -> Entry:
    tensor = ops.reshape(entry.tensor, shape)
    if tensor is entry.tensor:
        return entry
    return entry.then(tensor, Step("reshape", list(tensor.shape), f"reshape {list(tensor.shape)}"))


def noted(entry: Entry, label: str) -> Entry:
    """Words for the report about something that changed no value."""
    return entry.then(entry.tensor, Step("reshape", list(entry.tensor.shape), label))


def worded(result: Entry, label: str, since: Entry) -> Entry:
    """`result`, for whose steps after `since` the report says only `label`, even if they came to nothing."""
    if len(result.history) <= len(since.history):
        return noted(result, label)
    return result.labelled(label, since, alone=True)


def flip(entry: Entry, axes: Sequence[int]) -> Entry:
    return entry.then(ops.flip(entry.tensor, axes), Step("flip", list(axes), f"flip {list(axes)}"))


def slice_axis(entry: Entry, axis: int, part: slice) -> Entry:
    """The config's `slice`. The bounds follow Python's rules."""
    length = ops.length_of(entry.tensor, axis)
    kept = range(length)[part] or range(0)
    if kept == range(length):
        return entry
    bounds = {"start": kept.start, "stop": kept.stop if kept.stop >= 0 else None, "step": kept.step}
    argument = {
        key: bound for key, bound in bounds.items() if bound is not None and (key, bound) != ("step", 1)
    }
    text = ":".join("" if bound is None else str(bound) for bound in (part.start, part.stop, part.step))
    label = f"slice [{text.removesuffix(':')}] on axis {axis}"
    return entry.then(ops.take(entry.tensor, axis, part), Step("slice", {"axis": axis, **argument}, label))


def split(entry: Entry, axis: int, parts: int | Sequence[int]) -> list[Entry]:
    """Cut into a number of equal parts, or into the given sizes."""
    lengths = [part.shape[axis] for part in ops.split(entry.tensor, axis, parts)]
    cut, start = [], 0
    for number, length in enumerate(lengths, start=1):
        part = slice_axis(entry, axis, slice(start, start + length))
        cut.append(part.labelled(f"split on axis {axis}, part {number} of {len(lengths)}", entry))
        start += length
    return cut


def take(entry: Entry, axis: int, indices: Sequence[int]) -> Entry:
    """Pick along one axis, in any order and with repeats."""
    source, picked = entry.tensor, list(map(int, indices))
    length = ops.length_of(source, axis)
    if picked and not -length <= min(picked) <= max(picked) < length:
        raise ValueError(f"axis {axis} has only length {length}")
    axis %= source.ndim
    shape = (*source.shape[:axis], len(picked), *source.shape[axis + 1 :])
    tensor = computed(shape, source.dtype, lambda: source.raw().take(picked, axis), source.name)
    label = f"take {len(picked):,} on axis {axis}"
    return entry.then(tensor, Step("take", {"axis": axis, "indices": picked}, label))


def broadcast(entry: Entry, shape: Sequence[int]) -> Entry:
    wanted = tuple(shape)
    if ops.broadcast_shape(entry.tensor.shape, wanted) != wanted:
        raise ValueError(f"{list(entry.tensor.shape)} does not broadcast to {list(wanted)}")
    if prod(wanted) == entry.tensor.size:
        return reshape(entry, wanted)
    label = f"broadcast to {list(wanted)}"
    return entry.then(ops.broadcast(entry.tensor, wanted), Step("broadcast", list(wanted), label))


def concat(entries: Sequence[Entry], axis: int) -> Entry:
    first, *others = entries
    if not others:
        return first
    tensor = ops.concat([entry.tensor for entry in entries], axis)
    return first.then(tensor, Step("concat", {"axis": axis, "with": others}, f"concat on axis {axis}"))


def cast(entry: Entry, dtype: DType, fixes_type: bool = False) -> Entry:
    if dtype is entry.tensor.dtype and not fixes_type:
        return entry
    return entry.then(ops.cast(entry.tensor, dtype), Step("cast", dtype.name, f"cast to {dtype}", fixes_type))


def _binary(
    op: str, words: str, formula: Callable[[Any, Any], Array]
) -> Callable[[Entry, Entry | float], Entry]:
    def step(entry: Entry, operand: Entry | float) -> Entry:
        if isinstance(operand, Entry):
            tensor = ops.calculate(formula, _floats(entry), operand.tensor)
            shown = repr(operand.sources[0]) if operand.sources else "a constant"
        else:
            operand = float(operand)
            tensor = ops.calculate(lambda data: formula(data, operand), _floats(entry))
            shown = f"{operand:.9g}"
        return entry.then(tensor, Step(op, operand, f"{words} {shown}"))

    return step


# The operand is a number, or a tensor. The two sides broadcast, and the result has the entry's type.
add = _binary("add", "add", operator.add)
subtract = _binary("subtract", "subtract", operator.sub)
scale = _binary("scale", "multiply by", operator.mul)
divide = _binary("divide", "divide by", operator.truediv)
power = _binary("power", "raise to the power", operator.pow)
maximum = _binary("maximum", "raise to at least", lambda data, bound: data.clip(bound, None))
minimum = _binary("minimum", "lower to at most", lambda data, bound: data.clip(None, bound))
BINARY = {
    "add": add,
    "subtract": subtract,
    "scale": scale,
    "divide": divide,
    "power": power,
    "maximum": maximum,
    "minimum": minimum,
}


def function(entry: Entry, name: str) -> Entry:
    """`name` is one of FUNCTIONS, and is the op's name too."""

    def formula(data: Array) -> Array:
        import numpy as np

        result: Array = getattr(np, name)(data)
        return result

    return entry.then(ops.calculate(formula, _floats(entry)), Step(name, None, name))


def _reduction(
    op: str, reduce: Callable[[Tensor, Sequence[int]], Tensor]
) -> Callable[[Entry, Sequence[int]], Entry]:
    def step(entry: Entry, axes: Sequence[int]) -> Entry:
        over = tuple(ops.positive_axes(axes, entry.tensor.ndim))
        tensor = reduce(_floats(entry), over)
        return entry.then(tensor, Step(op, list(over), f"{op} over axes {list(over)}"))

    return step


# The axes stay, with length 1. `norm` is the Euclidean one.
norm = _reduction("norm", ops.norm)
total = _reduction("sum", ops.total)
REDUCTIONS = {"norm": norm, "sum": total}

# Each runs a recorded step again, from its argument. All that `SELECTIONS` do is choose among the elements,
# so they can be undone without an inverse of their own.
SELECTIONS: dict[str, Callable[[Entry, Any], Entry]] = {
    "flip": flip,
    "broadcast": broadcast,
    "slice": lambda entry, a: slice_axis(entry, a["axis"], slice(*map(a.get, ("start", "stop", "step")))),
    "take": lambda entry, a: take(entry, a["axis"], a["indices"]),
}
STEPS: dict[str, Callable[[Entry, Any], Entry]] = {
    "transpose": transpose,
    "reshape": reshape,
    "cast": lambda entry, name: cast(entry, DTYPES[name]),
    **{name: partial(lambda entry, _, name: function(entry, name), name=name) for name in FUNCTIONS},
    **SELECTIONS,
    **BINARY,
    **REDUCTIONS,
}


def as_data(entry: Entry) -> dict[str, Any]:
    """The entry as a config's `tensors` describe one. Entries with equal data hold equal values."""
    history = entry.history
    data: dict[str, Any]
    if not history or history[0].op not in MAKERS:
        data = {"from": entry.sources[0]}
    else:
        first, history = history[0], history[1:]
        made = _spelled_out(first.argument) if first.op == "values" else first.argument
        data = {first.op: made["value"], "shape": made["shape"], "dtype": made["dtype"]}
    if history:
        data["ops"] = list(map(_as_op, history))
    return data


def _as_op(step: Step) -> str | dict[str, Any]:
    if step.op == "take":
        return {step.op: step.argument | {"indices": index_runs(step.argument["indices"])}}
    return step.op if step.argument is None else {step.op: _plain(step.argument)}


def _spelled_out(tensor: Tensor) -> dict[str, Any]:
    return {"value": value_runs(tensor), "shape": list(tensor.shape), "dtype": tensor.dtype.name}


def _plain(argument: Any) -> Any:
    if isinstance(argument, Entry):
        return as_data(argument)
    if isinstance(argument, Mapping):
        return {key: _plain(item) for key, item in argument.items()}
    return [_plain(item) for item in argument] if type(argument) is list else argument


def _floats(entry: Entry) -> Tensor:
    if not entry.tensor.dtype.is_float:
        raise ValueError(f"arithmetic needs floats, and this is {entry.tensor.dtype}; cast it first")
    return entry.tensor
