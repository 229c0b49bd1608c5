"""Recognises an array among the ONNX model's values, whatever the order of its elements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from converter.proof.outputs import axis_orders, largest_error, scale_of
from converter.tensor import Array

_SAMPLES = 512


class Values:
    """Sorting never widens the largest difference between two arrays, so equal arrays are always found."""

    def __init__(self, arrays: Mapping[str, Array], tolerance: float) -> None:
        self.arrays = arrays
        self._tolerance = tolerance
        self._by_size: dict[int, list[str]] = defaultdict(list)
        self._profiles: dict[str, Array] = {}
        for name, array in arrays.items():
            self._by_size[array.size].append(name)

    def holding(self, array: Array | None) -> set[str]:
        """The values with the same elements, in any order."""
        if array is None or not array.size:
            return set()
        profile, names = _profile(array), self._by_size[array.size]
        self._profiles |= {name: _profile(self.arrays[name]) for name in names if name not in self._profiles}
        return {name for name in names if self._close(self._profiles[name], profile)}

    def same_elements(self, a: Array, b: Array) -> bool:
        return a.size == b.size and self._close(_profile(a), _profile(b))

    def same_order(self, name: str, array: Array, pads: Sequence[int] = ()) -> bool:
        """Whether the array is that value, padded as by a conv, but for where its channels lie."""
        edges = [(0, 0), (0, 0), *zip(pads, pads[len(pads) // 2 :])]
        wanted = (np.pad(self.arrays[name], edges) if pads else self.arrays[name]).ravel()
        return wanted.size == array.size and any(self._close(wanted, a.ravel()) for a in axis_orders(array))

    def zero_padded(self, name: str, array: Array) -> bool:
        """Whether the array may be that value with zeros around it."""
        wanted = self.arrays[name]
        extra = array.size - wanted.size
        return extra > 0 and self.same_elements(np.pad(wanted.ravel(), (0, extra)), array)

    def _close(self, expected: Array, actual: Array) -> bool:
        return largest_error(expected, actual) <= self._tolerance * scale_of(expected)


def _profile(array: Array) -> Array:
    ordered = np.sort(array.astype(np.float32), axis=None)
    return ordered[np.linspace(0, ordered.size - 1, min(ordered.size, _SAMPLES)).astype(np.intp)]
