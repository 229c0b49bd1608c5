"""Reads a tensor's elements in runs of any length, however its pieces are cut."""

from __future__ import annotations

from converter.tensor.base import Array, Tensor, piece_array

# Small enough that the arithmetic on a run stays in the cache.
RUN_ELEMENTS = 1 << 17


class Cursor:
    def __init__(self, tensor: Tensor) -> None:
        import numpy as np

        self._parts = (piece_array(piece, tensor.dtype) for piece in tensor.pieces())
        self._rest: Array = np.empty(0, tensor.dtype.storage)

    def take(self, count: int) -> Array:
        """The next elements, flat and as `dtype.storage`. There must be that many, and at least one."""
        import numpy as np

        parts = []
        while count:
            if not len(self._rest):
                self._rest = next(self._parts)
            parts.append(self._rest[:count])
            self._rest, count = self._rest[count:], count - len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def run_lengths(size: int) -> list[int]:
    return [min(RUN_ELEMENTS, size - start) for start in range(0, size, RUN_ELEMENTS)]
