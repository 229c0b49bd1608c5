"""Tensor operations that also write themselves into a tensor's history."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from converter.layers.flow.rescaled import transpose
from converter.tensor import Entry, ops
from converter.tensor.dtypes import STRUCT_CODES


def reshaped(entry: Entry, shape: Sequence[int]) -> Entry:
    tensor = ops.reshape(entry.tensor, shape)
    return entry if tensor is entry.tensor else entry.then(tensor, f"reshape {list(tensor.shape)}")


def transposed(entry: Entry, order: Sequence[int] = (1, 0)) -> Entry:
    if list(order) == sorted(order):
        return entry
    step = f"transpose {list(order)}"
    tensor = transpose(entry.tensor, order)
    undoes = len(order) == 2 and entry.steps[-1:] == (step,)
    return Entry(tensor, entry.sources, entry.steps[:-1]) if undoes else entry.then(tensor, step)


def is_only_transposed(entry: Entry) -> bool:
    """Whether it is a matrix that the file holds the other way round, and otherwise as it is."""
    return entry.steps == ("transpose [1, 0]",)


def filled(like: Entry, value: float, shape: Sequence[int] | None = None) -> Entry:
    """A new tensor with the type of `like`, and with its shape unless one is given."""
    tensor = ops.full(like.tensor.shape if shape is None else tuple(shape), like.tensor.dtype, value)
    return Entry(tensor, (), (f"fill with {value:.9g}",))


def is_filled_with(entry: Entry, value: float) -> bool:
    """This reads the data, so it is for vectors."""
    tensor = entry.tensor
    if code := STRUCT_CODES.get(tensor.dtype.name):
        numbers = (number for block in tensor.blocks() for (number,) in struct.iter_unpack(f"<{code}", block))
        return all(number == value for number in numbers)
    return bool((ops.values(tensor) == value).all())
