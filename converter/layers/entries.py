"""Small questions about entries, and one that is made to match another."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from converter.tensor import Entry, Tensor, ops, steps
from converter.tensor.dtypes import STRUCT_CODES

_ARITHMETIC = {*steps.BINARY, *steps.FUNCTIONS, *steps.REDUCTIONS}


def is_only_transposed(entry: Entry) -> bool:
    """Whether it is a matrix that the file holds the other way round, and otherwise as it is."""
    return [(step.op, step.argument) for step in entry.history] == [("transpose", [1, 0])]


def has_arithmetic(entry: Entry) -> bool:
    """Whether its numbers are worked out from the stored ones, and not only moved, cast or dequantised."""
    return any(step.op in _ARITHMETIC for step in entry.history)


def filled(like: Entry, value: float, shape: Sequence[int] | None = None) -> Entry:
    """A new tensor with the type of `like`, and with its shape unless one is given."""
    return steps.fill(value, like.tensor.shape if shape is None else shape, like.tensor.dtype)


def is_filled_with(entry: Entry, value: float) -> bool:
    """This reads the data, so it is for vectors."""
    tensor = entry.tensor
    if code := STRUCT_CODES.get(tensor.dtype.name):
        numbers = (number for block in tensor.blocks() for (number,) in struct.iter_unpack(f"<{code}", block))
        return all(number == value for number in numbers)
    return bool((ops.values(tensor) == value).all())


def recipe(item: Any) -> Any:
    """Something that can be hashed, and is equal for entries that are made alike."""
    if isinstance(item, Entry):
        if not item.history:
            return item.sources
        return item.sources, *((step.op, recipe(step.argument)) for step in item.history)
    if isinstance(item, dict):
        return tuple((key, recipe(part)) for key, part in item.items())
    if isinstance(item, Tensor):
        return item.shape, item.dtype, b"".join(item.blocks())
    return tuple(map(recipe, item)) if isinstance(item, list) else item
