"""Pairs a port's outputs with the ONNX model's, and measures the error."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from converter.proof.result import OutputCheck
from converter.tensor import Array

# A mask's "minus infinity" is often a huge finite number, which must not set the scale.
_LARGEST_SIGNAL = 1e8


def check_outputs(
    expected: Mapping[str, Array], actual: Mapping[str, Array], atol: float, rtol: float, may_move: bool
) -> list[OutputCheck]:
    """Outputs pair by name, and the rest in order. With `may_move`, their channels may lie elsewhere."""
    unnamed = (array for place, array in actual.items() if place not in expected)
    checks = []
    for name, wanted in expected.items():
        got = actual[name] if name in actual else next(unnamed, None)
        checks.append(_check(name, wanted, got, atol, rtol, may_move))
    return checks


def axis_orders(array: Array) -> list[Array]:
    """The array as it is, and with its channels moved to the other end."""
    return [array, np.moveaxis(array, -1, 1), np.moveaxis(array, 1, -1)] if array.ndim > 2 else [array]


def scale_of(array: Array) -> float:
    magnitudes = np.abs(array.astype(np.float64))
    return float(np.max(magnitudes, initial=0, where=magnitudes < _LARGEST_SIGNAL))


def largest_error(expected: Array, actual: Array) -> float:
    """Equal infinities agree. A NaN agrees with nothing."""
    a, b = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        error = float(np.max(np.abs(a - b), initial=0, where=a != b))
    return math.inf if math.isnan(error) else error


def _check(
    name: str, wanted: Array, got: Array | None, atol: float, rtol: float, may_move: bool
) -> OutputCheck:
    scale = scale_of(wanted)
    allowed = 0.0 if wanted.dtype.kind in "biu" else atol + rtol * scale
    failed = OutputCheck(name, wanted.shape, math.inf, scale, allowed)
    if got is None:
        return failed._replace(problem="your model returns nothing for it")
    fitting = [array for array in (axis_orders(got) if may_move else [got]) if array.shape == wanted.shape]
    if not fitting:
        return failed._replace(problem=f"your model returns the shape {list(got.shape)}")
    if np.isnan(wanted).any():
        return failed._replace(problem="the ONNX model itself gives NaN on these inputs; supply others")
    return failed._replace(error=min(largest_error(wanted, array) for array in fitting))
