"""The `ops` of a rule, and the descriptions of tensors. Each op is a function of `tensor.steps`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from converter.mapping.config import spelling
from converter.mapping.config.document import Item, scalar
from converter.mapping.config.makers import INTEGER, integers, read_indices, read_maker
from converter.mapping.config.model import MAX_STEPS, ConfigOp, Description, depth_of
from converter.mapping.config.scope import Scope
from converter.tensor import Entry, Tensor, ops, quantised, steps

_STARTS = ("from", *steps.MAKERS)


def read_description(item: Item) -> Description:
    """As `steps.as_data` writes it. A bare name is short for `{from: name}`."""
    given = _parts(item, *_STARTS, "shape", "dtype", "ops", "expect") if _is_mapping(item) else {"from": item}
    if len(given.keys() & _STARTS) != 1:
        raise item.error("a tensor needs exactly one of `from`, `fill` and `values`")
    if "from" in given and given.keys() & {"shape", "dtype"}:
        raise item.error("`shape` and `dtype` go with `fill` and `values`; use `expect`, `reshape` or `cast`")
    start = partial(Scope.stored, name=given["from"].text()) if "from" in given else read_maker(given, item)
    chain = given["ops"].each(read_step) if "ops" in given else ()
    expected = integers(given["expect"]) if "expect" in given else None
    if depth_of(chain) > MAX_STEPS:
        raise item.error(f"the tensor is past the limit of {MAX_STEPS} ops in a row")

    def build(scope: Scope) -> Entry:
        entry = first = start(scope)
        try:
            for step in chain:
                entry = step.applied(entry, scope)
            if expected not in (None, entry.tensor.shape):
                raise ValueError(
                    f"this config is for another model: it expects {list(expected or ())}, "
                    f"but gets {list(entry.tensor.shape)}"
                )
        except ValueError as error:
            origin = f"{first.sources[0]!r} {list(first.tensor.shape)}: " if first.sources else ""
            raise ValueError(f"{origin}{error}") from error
        return entry

    return Description(item.where, build, depth_of(chain))


def _is_mapping(item: Item) -> bool:
    return isinstance(item.value, dict)


def _parts(item: Item, *keys: str) -> dict[str, Item]:
    return item.fields(dict.fromkeys(keys, lambda inner: inner))


def read_step(item: Item) -> ConfigOp:
    if isinstance(item.value, str):
        item = Item({item.value: Item(None, item.where)}, item.where)
    found: list[ConfigOp] = list(item.fields(_OPS).values())
    if len(found) != 1:
        raise item.error("each item of `ops` is one op, as in [{transpose: [1, 0]}, {cast: float16}]")
    return found[0]


def _over_axes(name: str, op: Callable[..., Entry], key: str, required: bool) -> Callable[[Item], ConfigOp]:
    def read(item: Item) -> ConfigOp:
        if isinstance(item.value, dict):
            given = _parts(item, key, "axis")
            if len(given) != 1:
                raise item.error(f"`{name}` takes one list, as in {{{name}: [0]}}")
            (item,) = given.values()
        if item.value is None:
            if required:
                raise item.error(f"`{name}` needs its {key}, as in {{{name}: [0]}}")
            return ConfigOp(name, lambda entry, _: op(entry))
        numbers = integers(item)
        return ConfigOp(f"{name} {list(numbers)}", lambda entry, _: op(entry, numbers))

    return read


def _as_reshape(op: Callable[..., Tensor]) -> Callable[..., Entry]:
    return lambda entry, *axes: steps.reshape(entry, op(entry.tensor, *axes).shape)


def _slice(item: Item) -> ConfigOp:
    given = item.fields(dict.fromkeys(["axis", "start", "stop", "step"], INTEGER))
    axis, start, stop, step = given.get("axis", 0), given.get("start"), given.get("stop"), given.get("step")
    if step == 0 or (start, stop, step) == (None, None, None):
        raise item.error(
            "`slice` needs a start, a stop or a non-zero step, as in {slice: {axis: 0, stop: 10}}"
        )

    def apply(entry: Entry, scope: Scope) -> Entry:
        length = ops.length_of(entry.tensor, axis)
        if max(abs(start or 0), abs(stop or 0)) > length:
            raise ValueError(f"axis {axis} has only length {length}")
        part = steps.slice_axis(entry, axis, slice(start, stop, step))
        if length and not part.tensor.shape[axis] and (start != stop or scope.captures is not None):
            raise ValueError("nothing would be left")
        return part

    bounds = ":".join("" if bound is None else str(bound) for bound in (start, stop, step)).removesuffix(":")
    return ConfigOp(f"slice [{bounds}] on axis {axis}", apply)


def _rearrange(item: Item) -> ConfigOp:
    given = dict(item.value) if isinstance(item.value, dict) else {"pattern": item}
    if "pattern" not in given:
        raise item.error('`rearrange` needs a pattern, as in {pattern: "(h d) i -> h d i", h: 8}')
    pattern = given.pop("pattern").text()
    sizes = {axis: INTEGER(size) for axis, size in given.items()}

    def apply(entry: Entry, scope: Scope) -> Entry:
        from converter.tensor.rearrange import rearrange

        return rearrange(entry, pattern, sizes)

    return ConfigOp(f"rearrange {pattern!r}", apply)


def _cast(item: Item) -> ConfigOp:
    dtype = item.parsed(spelling.dtype)

    def apply(entry: Entry, scope: Scope) -> Entry:
        return steps.cast(entry, dtype, fixes_type=scope.captures is not None)

    return ConfigOp(f"cast to {dtype}", apply)


def _take(item: Item) -> ConfigOp:
    given = item.fields({"axis": INTEGER, "indices": read_indices})
    if "indices" not in given:
        raise item.error("`take` needs its indices, as in {take: {axis: 0, indices: [2, 0, 1]}}")
    return ConfigOp(
        "take",
        lambda entry, scope: steps.take(entry, given.get("axis", 0), given["indices"](scope)),
        words_itself=True,
    )


def _concat(item: Item) -> ConfigOp:
    given = item.fields({"axis": INTEGER, "with": lambda inner: inner.each(read_description)})
    if not (others := given.get("with")):
        raise item.error("`concat` needs the other tensors, as in {concat: {axis: 0, with: [b, c]}}")

    def apply(entry: Entry, scope: Scope) -> Entry:
        return steps.concat([entry, *(other.build(scope) for other in others)], given.get("axis", 0))

    return ConfigOp("concat", apply, max(other.depth for other in others), words_itself=True)


def _binary(name: str, item: Item) -> ConfigOp:
    if _is_mapping(item):
        operand = read_description(item)
        return ConfigOp(
            name,
            lambda entry, scope: steps.BINARY[name](entry, operand.build(scope)),
            operand.depth,
            words_itself=True,
        )
    try:
        number = spelling.number(item.text())
    except ValueError as error:
        raise item.error(f"{error}; a tensor is given as {{{name}: {{from: NAME}}}}") from error
    return ConfigOp(name, lambda entry, _: steps.BINARY[name](entry, number), words_itself=True)


def _function(name: str, item: Item) -> ConfigOp:
    if item.value is not None:
        raise item.error(f"`{name}` takes nothing: write it as in ops: [{name}]")
    return ConfigOp(name, lambda entry, _: steps.function(entry, name))


def _quantisation(name: str, item: Item) -> ConfigOp:
    given = item.fields(_QUANTISATION_KEYS)
    operands = {key: value for key, value in given.items() if isinstance(value, Description)}

    def apply(entry: Entry, scope: Scope) -> Entry:
        return quantised.STEPS[name](
            entry, given | {key: each.build(scope) for key, each in operands.items()}
        )

    return ConfigOp(name, apply, max((operand.depth for operand in operands.values()), default=0))


_QUANTISATION_KEYS: dict[str, Callable[[Item], Any]] = {
    **dict.fromkeys(["scale", "zero_point"], read_description),
    **dict.fromkeys(["axis", "block_size", "bits", "columns"], INTEGER),
    "dtype": lambda item: item.parsed(spelling.dtype).name,
    "levels": lambda item: list(item.each(scalar(spelling.number))),
}
_OPS: dict[str, Callable[[Item], ConfigOp]] = {
    "transpose": _over_axes("transpose", steps.transpose, "axes", required=False),
    "reshape": _over_axes("reshape", steps.reshape, "shape", required=True),
    "squeeze": _over_axes("squeeze", _as_reshape(ops.squeeze), "axes", required=False),
    "unsqueeze": _over_axes("unsqueeze", _as_reshape(ops.unsqueeze), "axes", required=True),
    "flip": _over_axes("flip", steps.flip, "axes", required=True),
    "slice": _slice,
    "rearrange": _rearrange,
    "cast": _cast,
    "take": _take,
    "concat": _concat,
    "broadcast": _over_axes("broadcast", steps.broadcast, "shape", required=True),
    **{name: _over_axes(name, op, "axes", required=True) for name, op in steps.REDUCTIONS.items()},
    **{name: partial(_binary, name) for name in steps.BINARY},
    **{name: partial(_function, name) for name in steps.FUNCTIONS},
    **{name: partial(_quantisation, name) for name in quantised.STEPS},
}
