"""Copies a strided view into C order, in a way that suits the cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from converter.tensor.base import BLOCK_BYTES, Array, Piece
from converter.tensor.stored import PAGE_RUN_BYTES, RESIDENT_BYTES, MappedFile

_TILE = 512
_TILE_ROWS = 512
# Rows a power of two apart all land in one cache set; a little padding spreads them.
_PADDING_BYTES = 64
_LARGEST_BAND_BYTES = 16 << 20
_KEPT_RESIDENT_BYTES = 64 << 20
_NEAR_STRIDE_BYTES = 128
_UNTILED_SIZE = 4096


def strided(array: Array, offset: int, factors: Sequence[tuple[int, int]]) -> Array:
    shape, strides = zip(*factors or [(1, 1)])
    return as_strided(array.ravel()[offset:], shape, [s * array.itemsize for s in strides], writeable=False)


def bands(view: Array, growth: float = 1) -> Iterator[Piece]:
    """Cut a view of a mapped file into runs of rows that can be copied one by one."""
    row_bytes = view.nbytes // len(view)
    # There is room for a cast that halves each band, which is the usual one.
    largest = int(_LARGEST_BAND_BYTES / max(growth / 1.5, 1))
    if row_bytes > largest:
        for row in view:
            yield from bands(row, growth)
        return
    rows = max(BLOCK_BYTES // row_bytes, 1)
    is_modest = max(_span(view), view.nbytes) <= _KEPT_RESIDENT_BYTES
    if view.ndim > 2 and 0 < abs(view.strides[0]) * len(view) < _TILE and is_modest:
        # A kernel's few positions lie side by side, and each band would read a sliver of every cache line.
        rows = len(view)
    elif abs(view.strides[0]) < abs(view.strides[-1]) and _span(view) > _KEPT_RESIDENT_BYTES:
        # Each band of a transpose passes over the whole source, so few wide ones are best.
        # Twice the usual size fits in memory only if no cast follows.
        rows = (2 if growth == 1 else 1) * largest // row_bytes
    elif abs(view.strides[0]) < abs(view.strides[-1]):
        rows = max(rows, min(_TILE, largest // 2 // row_bytes))
    for start in range(0, len(view), rows):
        band = view[start : start + rows]
        # Allocated here, because malloc would keep a few spare bands for each worker thread.
        yield partial(_copy_band, np.empty(band.shape, band.dtype), band, _span(view) / view.size)


def contiguous(view: Array) -> Array:
    out = np.empty(view.shape, view.dtype)
    _copy(out, view)
    return out


def _copy_band(out: Array, view: Array, file_bytes_per_element: float) -> Array:
    if _span(view) <= _KEPT_RESIDENT_BYTES:
        # Neighbouring bands read the same pages, so each counts only its share.
        MappedFile.touch(int(view.size * file_bytes_per_element))
        _copy(out, view)
        return out
    widest = int(np.argmax([abs(stride) * (length - 1) for length, stride in zip(view.shape, view.strides)]))
    # However little of a row is read, it can bring in a whole run of pages.
    row = view[next(_cuts(view, widest, 1))]
    row_bytes = min(abs(view.strides[widest]), _span(row) + PAGE_RUN_BYTES)
    step = max(RESIDENT_BYTES // 6 // row_bytes, 1)
    for part in _cuts(view, widest, step):
        # Counted double, so that pages go back sooner and leave room for the wide bands.
        MappedFile.touch(2 * row_bytes * out[part].shape[widest])
        _copy(out[part], view[part])
    return out


def _copy(out: Array, view: Array) -> None:
    if view.ndim < 2 or view.size <= _UNTILED_SIZE or abs(view.strides[-1]) <= _NEAR_STRIDE_BYTES:
        out[...] = view
        return
    scratch = np.empty((_TILE_ROWS, _TILE + _PADDING_BYTES // view.itemsize), view.dtype)
    last = view.ndim - 1
    in_file_order = [last, *sorted(range(last), key=lambda axis: -abs(view.strides[axis]))]
    _copy_tiles(
        out.transpose(in_file_order), view.transpose(in_file_order), scratch, np.argsort(in_file_order)
    )


def _copy_tiles(out: Array, view: Array, scratch: Array, back: Array) -> None:
    """Read rows as they lie into `scratch`, then write them out across. Axis 0 is the output's fastest."""
    row_size = view.size // len(view)
    if len(view) > _TILE_ROWS:
        parts = _cuts(view, 0, _TILE_ROWS)
    elif row_size > _TILE:
        axis = next(axis for axis in range(1, view.ndim) if view.shape[axis] > 1)
        parts = _cuts(view, axis, max(_TILE * view.shape[axis] // row_size, 1))
    else:
        tile = scratch[: len(view), :row_size].reshape(view.shape)
        tile[...] = view
        out.transpose(back)[...] = tile.transpose(back)
        return
    for part in parts:
        _copy_tiles(out[part], view[part], scratch, back)


def _cuts(view: Array, axis: int, step: int) -> Iterator[tuple[slice, ...]]:
    return ((*[slice(None)] * axis, slice(at, at + step)) for at in range(0, view.shape[axis], step))


def _span(view: Array) -> int:
    return sum(abs(stride) * (length - 1) for length, stride in zip(view.shape, view.strides)) + view.itemsize
