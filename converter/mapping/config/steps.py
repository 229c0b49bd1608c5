"""The `ops` of a rule. A new op is one function here, over one in `tensor.ops`."""

from __future__ import annotations

from collections.abc import Callable

from converter.mapping.config import spelling
from converter.mapping.config.document import Item, scalar
from converter.mapping.config.model import Step
from converter.tensor import Entry, Tensor, ops, steps

INTEGER = scalar(spelling.integer)


def integers(item: Item) -> tuple[int, ...]:
    return item.each(INTEGER)


def read_step(item: Item) -> Step:
    if isinstance(item.value, str):
        item = Item({item.value: Item(None, item.where)}, item.where)
    found: list[Step] = list(item.fields(_OPS).values())
    if len(found) != 1:
        raise item.error("each item of `ops` is one op, as in [{transpose: [1, 0]}, {cast: float16}]")
    return found[0]


def _over_axes(name: str, op: Callable[..., Entry], key: str, required: bool) -> Callable[[Item], Step]:
    def read(item: Item) -> Step:
        if isinstance(item.value, dict):
            given = item.fields(dict.fromkeys([key, "axis"], lambda inner: inner))
            if len(given) != 1:
                raise item.error(f"`{name}` takes one list, as in {{{name}: [0]}}")
            (item,) = given.values()
        if item.value is None:
            if required:
                raise item.error(f"`{name}` needs its {key}, as in {{{name}: [0]}}")
            return Step(name, op)
        numbers = integers(item)
        return Step(f"{name} {list(numbers)}", lambda entry: op(entry, numbers))

    return read


def _as_reshape(op: Callable[..., Tensor]) -> Callable[..., Entry]:
    return lambda entry, *axes: steps.reshape(entry, op(entry.tensor, *axes).shape)


def _slice(item: Item) -> Step:
    given = item.fields(dict.fromkeys(["axis", "start", "stop", "step"], INTEGER))
    axis, start, stop, step = given.get("axis", 0), given.get("start"), given.get("stop"), given.get("step")
    if step == 0 or (start, stop, step) == (None, None, None):
        raise item.error(
            "`slice` needs a start, a stop or a non-zero step, as in {slice: {axis: 0, stop: 10}}"
        )

    def apply(entry: Entry) -> Entry:
        length = ops.length_of(entry.tensor, axis)
        if max(abs(start or 0), abs(stop or 0)) > length:
            raise ValueError(f"axis {axis} has only length {length}")
        part = steps.slice_axis(entry, axis, slice(start, stop, step))
        if length and not part.tensor.shape[axis]:
            raise ValueError("nothing would be left")
        return part

    bounds = ":".join("" if bound is None else str(bound) for bound in (start, stop, step)).removesuffix(":")
    return Step(f"slice [{bounds}] on axis {axis}", apply)


def _rearrange(item: Item) -> Step:
    given = dict(item.value) if isinstance(item.value, dict) else {"pattern": item}
    if "pattern" not in given:
        raise item.error('`rearrange` needs a pattern, as in {pattern: "(h d) i -> h d i", h: 8}')
    pattern = given.pop("pattern").text()
    sizes = {axis: INTEGER(size) for axis, size in given.items()}

    def apply(entry: Entry) -> Entry:
        from converter.tensor.rearrange import rearrange

        return rearrange(entry, pattern, sizes)

    return Step(f"rearrange {pattern!r}", apply)


def _cast(item: Item) -> Step:
    dtype = item.parsed(spelling.dtype)
    return Step(f"cast to {dtype}", lambda entry: steps.cast(entry, dtype, fixes_type=True))


_OPS: dict[str, Callable[[Item], Step]] = {
    "transpose": _over_axes("transpose", steps.transpose, "axes", required=False),
    "reshape": _over_axes("reshape", steps.reshape, "shape", required=True),
    "squeeze": _over_axes("squeeze", _as_reshape(ops.squeeze), "axes", required=False),
    "unsqueeze": _over_axes("unsqueeze", _as_reshape(ops.unsqueeze), "axes", required=True),
    "flip": _over_axes("flip", steps.flip, "axes", required=True),
    "slice": _slice,
    "rearrange": _rearrange,
    "cast": _cast,
}
