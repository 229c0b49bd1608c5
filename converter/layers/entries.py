"""Tensor operations that also write themselves into a tensor's history."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from converter.tensor import Entry, ops, steps
from converter.tensor.dtypes import STRUCT_CODES


def reshaped(entry: Entry, shape: Sequence[int]) -> Entry:
    return steps.reshape(entry, shape)


def transposed(entry: Entry, order: Sequence[int] = (1, 0)) -> Entry:
    return steps.transpose(entry, order)


def is_only_transposed(entry: Entry) -> bool:
    """Whether it is a matrix that the file holds the other way round, and otherwise as it is."""
    return entry.steps == ("transpose [1, 0]",)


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
