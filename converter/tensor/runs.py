"""Long lists of numbers in the short forms that a config reads."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from converter.tensor import ops
from converter.tensor.base import Tensor

_SHORTEST_RUN = 4


def index_runs(indices: Sequence[int]) -> list[int | str]:
    """Evenly spaced indices become `start:stop:step`, as for Python's `range`."""
    runs: list[int | str] = []
    at = 0
    while at < len(indices):
        end, step = at + 1, indices[min(at + 1, len(indices) - 1)] - indices[at]
        while step and end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        if end - at < _SHORTEST_RUN:
            runs.append(indices[at])
            at += 1
        else:
            runs.append(f"{indices[at]}:{indices[end - 1] + step}{'' if step == 1 else f':{step}'}")
            at = end
    return runs


def value_runs(tensor: Tensor) -> list[Any]:
    """The elements in C order, in few digits. Equal neighbours become `count*value`."""
    import numpy as np

    flat = np.ascontiguousarray(ops.values(tensor).ravel())
    if not flat.size:
        return []
    # By their bits, for the sake of NaN and of zero's sign.
    bits = flat.view("uint8").reshape(flat.size, -1)
    starts = np.flatnonzero(np.append(True, (bits[1:] != bits[:-1]).any(1)))
    distinct = flat[starts]
    if distinct.dtype.kind == "f":
        with np.errstate(all="ignore"):
            short = distinct.astype(str).astype("float64")
            distinct = np.where(short.astype(flat.dtype) == distinct, short, distinct)
    runs: list[Any] = []
    for value, (start, end) in zip(distinct.tolist(), pairwise([*starts.tolist(), flat.size])):
        runs += [value] * (end - start) if end - start < _SHORTEST_RUN else [f"{end - start}*{value}"]
    return runs
