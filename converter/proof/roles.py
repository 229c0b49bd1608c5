"""Reads from the float graph what each input is for, and so which values and sizes it accepts."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from converter.graph import MALFORMED, FloatGraph, Op, Value
from converter.graph.feature_maps import input_channels

_VALUE_KEEPING_OPS = {
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Expand"),
    *("Concat", "Split", "Tile", "Pad", "Where", "Gather"),
}
_SIGN_KEEPING_OPS = {*_VALUE_KEEPING_OPS, "Add", "Mul", "Div"}
_CACHE = re.compile(r"past|(^|[._])cache")
_STATE = re.compile(r"(^|[._])(state|h|c|hx|cx|hn|cn)_?\d*(_in)?$")


class InputRole(NamedTuple):
    """What an input is for.

    Attributes:
        kind: data, index, mask, position, length, setting, state, cache or switch (between using a cache
            and not).
        rows: for an index, the length of the shortest table that it reads.
        compared: the integers that the graph tests it against.
        channel_axis: 1 or -1, if it becomes a feature map.
        widths: by axis, the sizes that the first layer's weight demands.
        is_positive: whether its root or its logarithm is taken.
    """

    kind: str
    rows: int | None = None
    compared: tuple[int, ...] = ()
    channel_axis: int | None = None
    widths: tuple[tuple[int, int], ...] = ()
    is_positive: bool = False


def roles_of(graph: FloatGraph) -> dict[str, InputRole]:
    return {value.name: _role(value) for value in graph.inputs}


def _role(value: Value) -> InputRole:
    rows: list[int] = []
    compared: list[int] = []
    for op, read in _readers(value, _VALUE_KEEPING_OPS):
        with suppress(*MALFORMED):
            if op.type == "Gather" and op.input(1) is read:
                length = (op.input(0).shape or ())[op.attributes.get("axis", 0)]
                rows += [length] if isinstance(length, int) else []
            elif op.type == "Equal" and isinstance(number := op.other(read).scalar(), int):
                compared.append(number)
            elif op.type == "OneHot" and op.input(0) is read:
                rows.append(int(op.input(1).numbers()[0]))
            # A one-hot vector, spelled out.
            elif op.type == "Equal" and (row := op.other(read).origin(_VALUE_KEEPING_OPS).numbers()):
                rows += [len(row)] if len(row) > 1 and row == tuple(range(len(row))) else []
    is_positive = any(op.type in ("Log", "Sqrt") for op, _ in _readers(value, _SIGN_KEEPING_OPS))
    axis, widths = _channels(value)
    shortest = min(rows, default=None)
    return InputRole(_kind(value, shortest), shortest, (*dict.fromkeys(compared),), axis, widths, is_positive)


def _kind(value: Value, rows: int | None) -> str:
    assert value.declared
    name, dtype, dims = value.name.lower(), value.declared.dtype, value.declared.shape or ()
    is_integer = bool(dtype and dtype.is_integer)
    if dtype == "bool" and "cache" in name and len(dims) < 2:
        return "switch"
    if is_integer and dims and re.search(r"position|(^|_)pos(_|$)", name):
        return "position"
    if "mask" in name and not (rows and rows > 2):
        return "mask"
    if rows:
        return "index"
    if dtype == "bool":
        return "mask" if len(dims) > 1 else "setting"
    if is_integer:
        return "length" if "len" in name else "setting" if len(dims) < 2 or dims[-1] == 1 else "data"
    if _CACHE.search(name) and len(dims) > 2 and not all(map(is_fixed, dims[2:] if dims[3:] else dims[1:])):
        return "cache"
    return "state" if _STATE.search(name) else "data"


def is_fixed(dim: int | str | None) -> bool:
    return isinstance(dim, int) and dim >= 0


def _channels(value: Value) -> tuple[int | None, tuple[tuple[int, int], ...]]:
    if found := input_channels(value):
        axis, op = found
        return axis, _width(op, axis)
    direct = (op for op, read in _readers(value, {"Identity", "Cast"}) if op.input(0) is read)
    return None, next((_width(op, -1) for op in direct if op.type in ("MatMul", "Gemm")), ())


def _width(op: Op, axis: int) -> tuple[tuple[int, int], ...]:
    shape = op.input(1).weight.tensor.shape if op.input(1).constant else ()
    if op.type == "Conv" and len(shape) > 2:
        return ((axis, shape[1] * op.attributes.get("group", 1)),)
    if op.type in ("MatMul", "Gemm") and len(shape) == 2:
        return ((axis, shape[bool(op.attributes.get("transB"))]),)
    return ((axis, shape[0]),) if shape else ()


def _readers(start: Value, through: Collection[str]) -> Iterator[tuple[Op, Value]]:
    """Each operation that reads the value, directly or after those in `through`, with what it reads."""
    waiting, seen = [start], {start}
    for value in waiting:
        for op in value.consumers:
            yield op, value
            if op.type in through and (op.type != "Gather" or op.input(0) is value):
                waiting += [output for output in op.outputs if output not in seen]
                seen.update(op.outputs)
