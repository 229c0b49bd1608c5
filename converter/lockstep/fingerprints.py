"""Recognises a value whatever the order of its elements. That finds candidates, and proves nothing."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from math import inf, isfinite
from typing import NamedTuple

import numpy as np

from converter.lockstep.tape import Var
from converter.tensor import Array

# Masks stand for minus infinity with any huge number.
_LARGEST_SIGNAL = 1e15


class Fingerprint(NamedTuple):
    """The norms of two large tensors are alike by chance, but their extremes are not."""

    rms: float
    mean: float
    magnitude: float
    highest: float
    lowest: float

    def distance(self, other: Fingerprint) -> float:
        """The largest relative difference."""
        peak = max(self.highest, -self.lowest, other.highest, -other.lowest)
        if not (rms := max(self.rms, other.rms)):
            return 0.0
        gaps = [
            abs(ours - theirs) / size for ours, theirs, size in zip(self, other, (rms,) * 3 + (peak,) * 2)
        ]
        return max(gaps) if isfinite(sum(gaps)) else inf


def fingerprint(array: Array) -> Fingerprint:
    flat = np.asarray(array, np.float32).ravel("K")
    if not flat.size:
        return Fingerprint(0, 0, 0, 0, 0)
    highest, lowest = float(flat.max()), float(flat.min())
    if (peak := max(highest, -lowest)) > _LARGEST_SIGNAL:
        return fingerprint(np.where(np.abs(flat) > _LARGEST_SIGNAL, 0, flat))
    # Squares of very small numbers would underflow.
    unit = peak if 0 < peak < 1e-10 else 1.0
    flat = flat / unit if unit != 1 else flat
    scratch = np.abs(flat)
    magnitude = float(scratch.sum()) / flat.size
    rms = (float(np.square(scratch, out=scratch).sum()) / flat.size) ** 0.5
    return Fingerprint(rms * unit, float(flat.sum()) / flat.size * unit, magnitude * unit, highest, lowest)


def crops(array: Array, size: int) -> Iterator[Fingerprint]:
    """Those of the array, and of its start and its end along each axis on which these have that size."""
    yield fingerprint(array)
    for axis, length in enumerate(array.shape):
        kept, rest = divmod(size * length, array.size)
        for start in (0, length - kept) if kept and not rest else ():
            yield fingerprint(array[(slice(None),) * axis + (slice(start, start + kept),)])


class Index:
    """The ONNX model's values. Those of one size are fingerprinted when that size is first asked for."""

    def __init__(self, values: Iterable[Var], array: Callable[[Var], Array]) -> None:
        self._array = array
        self._by_size: dict[int, list[Var]] = {}
        self._sorted: dict[int, tuple[list[float], list[Var]]] = {}
        self._prints: dict[Var, Fingerprint] = {}
        for var in values:
            self._by_size.setdefault(var.size, []).append(var)

    def holds_size(self, size: int) -> bool:
        return size in self._by_size

    def of(self, var: Var) -> Fingerprint:
        if var not in self._prints:
            self._prints[var] = fingerprint(self._array(var))
        return self._prints[var]

    def find(self, array: Array, tolerance: float) -> list[Var]:
        if array.size not in self._sorted:
            finite = (var for var in self._by_size.get(array.size, ()) if isfinite(self.of(var).rms))
            ordered = sorted(finite, key=lambda var: self.of(var).rms)
            self._sorted[array.size] = [self.of(var).rms for var in ordered], ordered
        wanted, (keys, ordered) = fingerprint(array), self._sorted[array.size]
        near = slice(
            bisect_left(keys, wanted.rms * (1 - tolerance)), bisect_right(keys, wanted.rms * (1 + tolerance))
        )
        return [var for var in ordered[near] if self.of(var).distance(wanted) <= tolerance]
