"""The tensors that a config makes from nothing, and its long lists of numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod

from converter.mapping.config import spelling
from converter.mapping.config.document import Item, scalar
from converter.mapping.config.scope import Scope
from converter.tensor import DTYPES, Entry, ops, steps

INTEGER = scalar(spelling.integer)
# A listed number is held as an object, which takes the room of many elements.
_COST_OF_LISTING = 16


def integers(item: Item) -> tuple[int, ...]:
    return item.each(INTEGER)


def read_indices(item: Item) -> Callable[[Scope], list[int]]:
    runs = item.each(scalar(spelling.index_run))

    def indices(scope: Scope) -> list[int]:
        scope.spend(_COST_OF_LISTING * sum(map(len, runs)))
        return [index for run in runs for index in run]

    return indices


def read_maker(given: Mapping[str, Item], whole: Item) -> Callable[[Scope], Entry]:
    """`given` has `fill` or `values`, and perhaps `shape` and `dtype`."""
    dtype = given["dtype"].parsed(spelling.dtype) if "dtype" in given else DTYPES["float32"]
    if "fill" in given:
        if "shape" not in given:
            raise whole.error("`fill` needs a shape, as in {fill: 1, shape: [64]}")
        value, shape = (
            given["fill"].parsed(lambda text: spelling.element(text, dtype)),
            _shape(given["shape"]),
        )

        def fill(scope: Scope) -> Entry:
            scope.spend(prod(shape))
            return steps.fill(value, shape, dtype)

        return fill
    runs = given["values"].each(scalar(lambda text: spelling.element_run(text, dtype)))
    count = sum(repeats for repeats, _ in runs)
    shape = _shape(given["shape"]) if "shape" in given else (count,)
    if count != prod(shape):
        raise whole.error(f"{count:,} values do not fit the shape {list(shape)}")

    def values(scope: Scope) -> Entry:
        scope.spend(count)
        return steps.values(ops.repeated(runs, shape, dtype))

    return values


def _shape(item: Item) -> tuple[int, ...]:
    shape = integers(item)
    try:
        return ops.checked_shape(shape)
    except ValueError as error:
        raise item.error(str(error)) from error
