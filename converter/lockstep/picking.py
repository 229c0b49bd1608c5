"""Says "these elements, in this order" in the fewest and cheapest steps."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, pairwise, permutations
from math import prod

import numpy as np

from converter.tensor import Array, Entry, Shape, squeezed, steps

_MOST_RUNS = 16
_MOST_ORDERS = 24
# Some libraries start their position tables a few rows in.
_MOST_SPARE_ROWS = 4


def picked(entry: Entry, axis: int, indices: Array) -> Entry:
    """As `steps.take`, but by reshapes, transposes and slices wherever those do the same."""
    shape = entry.tensor.shape
    before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if len(indices) == length and (indices == np.arange(length)).all():
        return entry
    factors = _factors(indices)
    if result := _strided(entry, axis, int(indices[0]), factors):
        return steps.reshape(result, (*before, len(indices), *after))
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1)[:_MOST_RUNS] + 1)
    if len(runs) <= _MOST_RUNS:
        return steps.concat(
            [steps.slice_axis(entry, axis, slice(int(r[0]), int(r[-1]) + 1)) for r in runs], axis
        )
    run = int(np.gcd.reduce([length, len(indices), *(np.flatnonzero(np.diff(indices) != 1) + 1)]))
    run = int(np.gcd.reduce(indices[::run], initial=run))
    if run == 1:
        return steps.take(entry, axis, indices.tolist())
    rows = picked(steps.reshape(entry, (*before, length // run, run, *after)), axis, indices[::run] // run)
    return steps.reshape(rows, (*before, len(indices), *after))


def gathered(entry: Entry, indices: Array) -> Entry:
    """`indices` are places in the flattened entry, and the result has their shape."""
    flat = steps.reshape(entry, [-1])
    result = picked(flat, 0, indices.ravel())
    return steps.reshape(entry if result is flat else result, indices.shape)


def _factors(indices: Array) -> list[tuple[int, int]] | None:
    """Lengths and strides that give the indices, the outermost first."""
    factors: list[tuple[int, int]] = []
    while len(indices) > 1:
        gaps = np.diff(indices)
        breaks = gaps != gaps[0]
        length = int(breaks.argmax()) + 1 if breaks.any() else len(indices)
        if len(indices) % length or np.append(breaks, False).reshape(-1, length)[:, :-1].any():
            return None
        factors.insert(0, (length, int(gaps[0])))
        indices = indices[::length]
    return factors


def _strided(entry: Entry, axis: int, offset: int, factors: list[tuple[int, int]] | None) -> Entry | None:
    if factors is None:
        return None
    shape = entry.tensor.shape
    offset += sum((length - 1) * stride for length, stride in factors if stride < 0)
    moving = sorted(
        (at for at, (_, stride) in enumerate(factors) if stride), key=lambda at: -abs(factors[at][1])
    )
    bounds = [shape[axis], *(abs(factors[at][1]) for at in moving), 1]
    if any(outer % inner for outer, inner in pairwise(bounds)):
        return None
    dims = [outer // inner for outer, inner in pairwise(bounds)]
    lengths = [*(factors[at][0] for at in moving), 1]
    if dims[-1] == 1 and moving:
        del dims[-1], lengths[-1]
    starts = [int(start) for start in np.unravel_index(offset, dims)]
    if any(start + length > dim for start, length, dim in zip(starts, lengths, dims)):
        return None
    entry = steps.reshape(entry, (*shape[:axis], *dims, *shape[axis + 1 :]))
    for at, (start, length) in enumerate(zip(starts, lengths)):
        entry = steps.slice_axis(entry, axis + at, slice(start, start + length))
    if flipped := [axis + place for place, at in enumerate(moving) if factors[at][1] < 0]:
        entry = steps.flip(entry, flipped)
    order = [axis + moving.index(at) for at in sorted(moving)]
    entry = steps.transpose(entry, [*range(axis), *order, *range(axis + len(order), entry.tensor.ndim)])
    if len(moving) == len(factors):
        return entry
    thin = [length if stride else 1 for length, stride in factors]
    entry = steps.reshape(entry, (*shape[:axis], *thin, *shape[axis + 1 :]))
    return steps.broadcast(entry, (*shape[:axis], *(length for length, _ in factors), *shape[axis + 1 :]))


def orders(entry: Entry, shape: Shape) -> Iterator[Entry]:
    """The ways to lay all of the entry's elements out in `shape`, the plainest first."""
    dims, wanted = squeezed(entry.tensor.shape), squeezed(shape)
    if prod(dims) != prod(wanted):
        return
    every = list(islice(permutations(range(len(dims))), _MOST_ORDERS))
    fitting = [order for order in every if tuple(dims[axis] for axis in order) == wanted]
    for order in fitting or every:
        is_moved = list(order) != sorted(order)
        yield steps.reshape(steps.transpose(steps.reshape(entry, dims), order) if is_moved else entry, shape)


def parts(entry: Entry, shape: Shape) -> Iterator[Entry]:
    """For an entry that differs from `shape` in one length: its slices, or itself after spare rows."""
    dims, wanted = squeezed(entry.tensor.shape), squeezed(shape)
    choices = [wanted] if len(dims) == len(wanted) else []
    choices += [(*wanted[:at], 1, *wanted[at:]) for at in range(len(dims)) if len(dims) == len(wanted) + 1]
    for lengths in choices:
        differing = [axis for axis, (ours, theirs) in enumerate(zip(dims, lengths)) if ours != theirs]
        if len(differing) != 1:
            continue
        (axis,) = differing
        whole, spare = steps.reshape(entry, dims), dims[axis] - lengths[axis]
        starts = [
            0,
            spare,
            *(range(0, spare, lengths[axis])[:_MOST_SPARE_ROWS] if spare % lengths[axis] == 0 else ()),
        ]
        for start in dict.fromkeys(starts) if spare > 0 else ():
            yield steps.reshape(steps.slice_axis(whole, axis, slice(start, start + lengths[axis])), shape)
        if axis == 0 and len(dims) > 1 and 0 < -spare <= _MOST_SPARE_ROWS:
            unread = steps.fill(0, (-spare, *dims[1:]), entry.tensor.dtype)
            yield steps.reshape(steps.concat([unread, whole], 0), shape)


def spreads(entry: Entry, shape: Shape) -> Iterator[Entry]:
    """The ways to repeat a smaller entry until it fills `shape`. Features are likelier last than first."""
    dims = squeezed(entry.tensor.shape)
    if entry.tensor.size >= prod(shape):
        return
    places = (
        at for at in permutations(range(len(shape))[::-1], len(dims)) if tuple(shape[a] for a in at) == dims
    )
    for at in sorted(islice(places, _MOST_ORDERS), key=lambda at: list(at) != sorted(at)):
        moved = steps.transpose(steps.reshape(entry, dims), np.argsort(at).tolist())
        thin = [length if axis in at else 1 for axis, length in enumerate(shape)]
        yield steps.broadcast(steps.reshape(moved, thin), shape)
    if len(dims) == 1 and prod(shape) % dims[0] == 0 and dims[0] not in shape:
        for thin in ([1, dims[0]], [dims[0], 1]):
            full = [length if length > 1 else prod(shape) // dims[0] for length in thin]
            yield steps.reshape(steps.broadcast(steps.reshape(entry, thin), full), shape)


def without_repeats(entry: Entry, array: Array, size: int) -> Entry:
    """The entry, whose values are `array`, cut to length 1 along axes that only repeat it, down to `size`."""
    for axis, length in enumerate(array.shape):
        first = array[(slice(None),) * axis + (slice(1),)]
        if length > 1 and first.size >= size and (array == first).all():
            entry, array = steps.slice_axis(entry, axis, slice(1)), first
    return entry
