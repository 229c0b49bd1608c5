"""Sparse tensors, expanded a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod

from converter.errors import ModelError
from converter.tensor import BLOCK_BYTES, Array, Piece, Shape, Streamed, Tensor, ops


def densify(shape: Shape, values: Tensor, indices: Tensor | None, where: str) -> Tensor:
    size = prod(shape)

    def pieces() -> Iterator[Piece]:
        import numpy as np

        places = np.empty(0, np.int64)
        if indices is not None and values.size:
            places = ops.values(indices).astype(np.int64)
            if (places < 0).any() or (places >= (shape if places.ndim == 2 else size)).any():
                raise ModelError(f"{where}: a sparse index lies outside the shape {list(shape)}")
            if places.ndim == 2:
                places = places @ np.array([prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
        order = np.argsort(places)
        places, data = places[order], values.raw().ravel()[order]
        if (places[1:] == places[:-1]).any():
            raise ModelError(f"{where}: a sparse index appears twice")

        def block(start: int, stop: int) -> Array:
            dense = np.zeros(stop - start, data.dtype)
            inside = slice(*np.searchsorted(places, [start, stop]))
            dense[places[inside] - start] = data[inside]
            return dense

        step = BLOCK_BYTES // values.dtype.itemsize
        for start in range(0, size, step):
            yield partial(block, start, min(start + step, size))

    return Streamed(shape, values.dtype, pieces, values.name)
