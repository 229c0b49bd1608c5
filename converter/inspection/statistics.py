"""The range and the mean of a tensor, read one block at a time."""

from __future__ import annotations

from typing import NamedTuple

from converter.tensor import DTYPES, Tensor, ops
from converter.tensor.base import piece_array


class Statistics(NamedTuple):
    """`min`, `max` and `mean` cover the finite real values, and are None if there are none."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nan_count: int = 0
    inf_count: int = 0


def widened(tensor: Tensor) -> Tensor:
    """The same values in a type that numpy can calculate with."""
    return ops.cast(tensor, DTYPES[tensor.dtype.widened or tensor.dtype.name])


def statistics_of(tensor: Tensor) -> Statistics:
    import numpy as np

    if tensor.dtype.is_string:
        return Statistics()
    tensor = widened(tensor)
    lows, highs, means = [], [], []
    nan_count = inf_count = 0
    for piece in tensor.pieces():
        block = piece_array(piece, tensor.dtype)
        if not (finite := np.isfinite(block)).all():
            nans = int(np.isnan(block).sum())
            nan_count += nans
            inf_count += int((~finite).sum()) - nans
            block = block[finite]
        if block.size and not tensor.dtype.is_complex:
            block = block.view(np.uint8) if tensor.dtype.is_bool else block
            lows.append(block.min().item())
            highs.append(block.max().item())
            # A plain sum of float64 values could overflow.
            huge = tensor.dtype.name == "float64"
            mean = (block / block.size).sum() if huge else block.mean(dtype=np.float64)
            means.append((float(mean), block.size))
    if not means:
        return Statistics(None, None, None, nan_count, inf_count)
    count = tensor.size - nan_count - inf_count
    overall = sum(mean * (size / count) for mean, size in means)
    return Statistics(min(lows), max(highs), overall, nan_count, inf_count)
