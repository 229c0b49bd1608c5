"""Finds a tied weight that the file stores twice, as exporters and quantisers do."""

from __future__ import annotations

from converter.graph.values import FloatGraph, Value
from converter.tensor import Array, Entry, ops, steps
from converter.tensor.quantised import quantisation_step

_BAND_ELEMENTS = 1 << 22
_SLACK = 1.01


def tied_copies(graph: FloatGraph, exact_too: bool = False) -> list[tuple[Value, Entry]]:
    """Each later copy, with the earlier copy in the later one's shape. This reads the data.

    A tied matrix is looked up as well as multiplied, so one of the two is a table. Copies that were
    quantised apart are always looked for, and with `exact_too` also those that are equal.
    """
    if not (graph.dequantized or exact_too):
        return []
    matrices: dict[Value, bool] = {}
    for op in graph.ops:
        for value in op.inputs[:2] if op.type in ("Gather", "MatMul", "Gemm") else ():
            tensor = value.constant.tensor if value.constant and value.constant.sources else None
            if tensor and tensor.ndim == 2 and tensor.dtype.is_float and min(tensor.shape) > 1:
                matrices[value] = matrices.get(value, False) or op.type == "Gather"
    ties = []
    tables: dict[frozenset[int], list[Value]] = {}
    everything: dict[frozenset[int], list[Value]] = {}
    for value, is_table in matrices.items():
        size = frozenset(value.weight.tensor.shape)
        earlier = (everything if is_table else tables).get(size, [])
        if copy := next(
            filter(None, (_as_copy(first.weight, value.weight, exact_too) for first in earlier)), None
        ):
            ties.append((value, copy))
            continue
        everything.setdefault(size, []).append(value)
        if is_table:
            tables.setdefault(size, []).append(value)
    return ties


def _as_copy(first: Entry, second: Entry, exact_too: bool) -> Entry | None:
    if first.sources[0] == second.sources[0]:
        return None
    # Each is within half a step of the true weight, or within a whole one at the end of its range.
    tolerance = (quantisation_step(first) + quantisation_step(second)) * _SLACK
    for candidate in (first, steps.transpose(first)) if tolerance or exact_too else ():
        if candidate.tensor.shape == second.tensor.shape and _agree(candidate, second, tolerance):
            return candidate
    return None


def _agree(first: Entry, second: Entry, tolerance: float) -> bool:
    left, right = (ops.values(entry.tensor).ravel() for entry in (first, second))
    apart = size = 0.0
    for start in range(0, left.size, _BAND_ELEMENTS):
        band: Array = left[start : start + _BAND_ELEMENTS].astype("float32")
        difference = abs(band - right[start : start + _BAND_ELEMENTS])
        if not difference.max() <= tolerance:
            return False
        apart, size = apart + float(difference.sum()), size + float(abs(band).sum())
    # With coarse codes, the tolerance alone would let unrelated matrices pass.
    return apart <= size / 2
