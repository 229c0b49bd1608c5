"""Reads from the values how two models order the same features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import isqrt

import numpy as np

from converter.tensor import Array

_SAMPLE = 48


def signatures(array: Array, axes: Sequence[int]) -> Array:
    """A row of statistics for each feature. The features run over `axes`, in that order."""
    moved = np.moveaxis(np.asarray(array, np.float32), axes, range(len(axes)))
    features = moved.reshape(int(np.prod(moved.shape[: len(axes)])), -1)
    return np.stack([features.max(1), features.min(1), features.mean(1)], 1)


def agree(ours: Array, theirs: Array, tolerance: float) -> bool:
    return ours.shape == theirs.shape and bool(
        np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()
    )


def swapped(size: int, outer: int, inner: int, tail: int = 1, places: Array | None = None) -> Array:
    """The places that turn features laid out as (..., outer, inner, tail) into (..., inner, outer, tail)."""
    places = np.arange(size) if places is None else places
    block, within = np.divmod(places, outer * inner * tail)
    pair, last = np.divmod(within, tail)
    result: Array = (block * outer * inner + pair % outer * inner + pair // outer) * tail + last
    return result


def find_permutation(ours: Array, theirs: Array, tolerance: float) -> Array | None:
    """For each of our features, its place among theirs. Both are `signatures`.

    Features with equal values, such as those that a ReLU silenced, are placed only by a regular pattern.
    """
    if ours.shape != theirs.shape or not agree(np.sort(ours, 0), np.sort(theirs, 0), tolerance):
        return None
    size, allowed = len(ours), tolerance * np.abs(theirs).max()
    telling = np.argsort(-np.abs(ours).sum(1))[: max(size // 4, _SAMPLE)]
    sample = telling[:: max(len(telling) // _SAMPLE, 1)]
    for pattern in _patterns(size):
        if np.abs(ours[sample] - theirs[swapped(size, *pattern, sample)]).max() <= allowed:
            places = swapped(size, *pattern)
            if agree(ours, theirs[places], tolerance):
                return places
    return _by_rank(ours, theirs, tolerance)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _patterns(size: int) -> Iterator[tuple[int, int, int]]:
    yield 1, 1, 1
    for tail in _divisors(size):
        for block in reversed(_divisors(size // tail)):
            yield from ((outer, block // outer, tail) for outer in _divisors(block)[1:-1])


def _by_rank(ours: Array, theirs: Array, tolerance: float) -> Array | None:
    """Pairs the features that stand out, and fills each gap by continuing a run beside it."""
    size, blend = len(ours), np.array([1.0, 0.618, 1.732])
    our_keys, their_keys = ours @ blend, theirs @ blend
    our_order, their_order = np.argsort(our_keys), np.argsort(their_keys)
    noise = np.abs(our_keys[our_order] - their_keys[their_order]).max()
    apart = np.diff(their_keys[their_order], prepend=-np.inf, append=np.inf) > 4 * noise
    certain = apart[1:] & apart[:-1]
    places = np.full(size, -1)
    places[our_order[certain]] = their_order[certain]
    taken, allowed = set(places.tolist()), tolerance * np.abs(theirs).max()
    for step in (1, -1):
        for feature in range(size)[::step]:
            beside = places[feature - step] if 0 <= feature - step < size else -1
            guess = int(beside) + step
            is_open = places[feature] < 0 <= beside and 0 <= guess < size and guess not in taken
            if is_open and np.abs(ours[feature] - theirs[guess]).max() <= allowed:
                places[feature] = guess
                taken.add(guess)
    if len(rest := np.flatnonzero(places < 0)) == 1:
        places[rest] = np.setdiff1d(np.arange(size), places)
    return places if places.min() >= 0 and agree(ours, theirs[places], tolerance) else None
