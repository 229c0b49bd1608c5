"""Recognises a value that is still the ONNX model's in many elements, and far from it in others."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from converter.proof.outputs import axis_orders, largest_error, scale_of
from converter.tensor import Array

_SAMPLES = 512
_NEAR = 0.05
# Between unrelated values, about one element in fifty is near.
LEAST_NEARNESS = 0.25


def sample_of(array: Array) -> Array:
    """Arrays of one size are sampled at the same places."""
    return np.asarray(array.flat[_places(array.size)], np.float32)


@lru_cache(64)
def _places(size: int) -> Array:
    return np.arange(size) if size <= _SAMPLES else np.random.default_rng(0).integers(size, size=_SAMPLES)


def nearness(wanted: Array, got: Array) -> Array:
    """The share of near elements along the last axis. Zeros on both sides say nothing."""
    with np.errstate(invalid="ignore", over="ignore"):
        near = (np.abs(wanted - got) < _NEAR * np.abs(wanted)).sum(-1)
    return np.asarray(near / np.maximum(((wanted != 0) | (got != 0)).sum(-1), 1))


def in_order_of(wanted: Array, got: Array) -> Array | None:
    """The view of `got` whose elements are near those of `wanted`, wherever its channels lie."""
    if got.size != wanted.size or not got.size:
        return None
    sample = sample_of(wanted)
    shares = [(float(nearness(sample, sample_of(view))), view) for view in axis_orders(got)]
    share, view = max(shares, key=lambda pair: pair[0])
    return view if share >= LEAST_NEARNESS else None


def samples_agree(wanted: Array, views: Sequence[Array], tolerance: float) -> bool:
    """Whether one of the views of an array has the same elements, at a sample of places."""
    if views[0].size != wanted.size or not wanted.size:
        return False
    sample = sample_of(wanted)
    allowed = tolerance * np.abs(sample).max()
    return any(np.abs(sample - sample_of(view)).max() < allowed for view in views)


def differs(wanted: Array, got: Array, tolerance: float) -> bool:
    """By more than that share of the largest element. `got` has the same order, in any shape."""
    return largest_error(wanted.reshape(got.shape), got) > tolerance * scale_of(wanted)
