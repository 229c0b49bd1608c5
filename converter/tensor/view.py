"""Rearranged tensors. Any chain of reshapes, transposes, flips and slices costs one copy at most."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import TypeAlias

from converter.tensor.base import BLOCK_BYTES, Array, Piece, Shape, Tensor
from converter.tensor.stored import PAGE_RUN_BYTES, Stored

# A (length, stride in elements) pair. An axis that merges several is a tuple of them, outermost first.
Factor: TypeAlias = tuple[int, int]
Axis: TypeAlias = tuple[Factor, ...]

_SHORTEST_ROW_BYTES = 1024
# Small enough to be still in the cache when it is written.
_JOINED_BYTES = 1 << 20


class View(Tensor):
    """The elements of `base`, taken in C order, picked by an offset and strides."""

    __slots__ = ("base", "offset", "axes")

    def __init__(self, base: Tensor, offset: int, axes: Sequence[Axis]) -> None:
        super().__init__(tuple(prod(length for length, _ in axis) for axis in axes), base.dtype, base.name)
        self.base = base
        self.offset = offset
        self.axes = tuple(axes)

    @classmethod
    def over(cls, base: Tensor, shape: Shape) -> View:
        return cls(base, 0, [((length, prod(shape[axis + 1 :])),) for axis, length in enumerate(shape)])

    def permuted(self, order: Sequence[int]) -> View:
        return View(self.base, self.offset, [self.axes[axis] for axis in order])

    def broadcast(self, shape: Shape) -> View:
        axes: list[Axis] = [*[()] * (len(shape) - self.ndim), *self.axes]
        lengths = (*[1] * (len(shape) - self.ndim), *self.shape)
        spread = [
            axis if own == wanted else ((wanted, 0),) for axis, own, wanted in zip(axes, lengths, shape)
        ]
        return View(self.base, self.offset, spread)

    def cycle(self) -> View:
        """The elements that a broadcast along the first axes repeats; all of them, if there is none."""
        factors = self._factors()
        if not factors or factors[0][1]:
            return self
        return View(self.base, self.offset, [(factor,) for factor in factors[1:]])

    def stretched(self) -> tuple[View, int]:
        """The elements that a broadcast along the last axes repeats, and how many times each."""
        factors = self._factors()
        if not factors or factors[-1][1]:
            return self, 1
        return View(self.base, self.offset, [(factor,) for factor in factors[:-1]]), factors[-1][0]

    def sliced(self, axis: int, indices: range) -> View:
        factors = _coalesce(self.axes[axis]) or [(1, 1)]
        if len(factors) > 1:
            return View.over(self, self.shape).sliced(axis, indices)
        stride = factors[0][1]
        axes = list(self.axes)
        axes[axis] = ((len(indices), stride * indices.step),)
        return View(self.base, self.offset + indices.start * stride, axes)

    def reshaped(self, shape: Shape) -> View:
        if not self.size:
            return View.over(self, shape)
        remaining = self._factors()[::-1]
        axes = []
        for wanted in shape:
            axis = []
            while wanted > 1:
                length, stride = remaining.pop()
                if length % wanted == 0 and length != wanted:
                    remaining.append((length // wanted, stride))
                    length, stride = wanted, stride * (length // wanted)
                elif wanted % length:
                    return View.over(self, shape)
                axis.append((length, stride))
                wanted //= length
            axes.append(tuple(axis))
        return View(self.base, self.offset, axes)

    def pieces(self, growth: float = 1) -> Iterable[Piece]:
        """`growth` is how many times more memory a cast will make each piece take."""
        if not self.size:
            return ()
        base, factors = self.base, self._factors()
        if factors in ([], [(self.size, 1)]):
            if isinstance(base, Stored):
                start = base.offset + self.offset * self.dtype.itemsize
                return Stored(self.shape, self.dtype, base.file, start).pieces()
            if self.size == base.size:
                return base.pieces()
        if isinstance(base, Stored) and len(factors) == 2 and factors[1][1] == 1 and growth == 1:
            (count, stride), (length, _) = factors
            if _SHORTEST_ROW_BYTES <= length * self.dtype.itemsize <= BLOCK_BYTES:
                return _rows(base, self.offset, count, stride, length)
        from converter.tensor.kernels import gather

        if isinstance(base, Stored):
            return gather.bands(gather.strided(base.untracked(), self.offset, factors), growth)
        if self.size > base.size:
            return gather.bands(gather.strided(base.raw(), self.offset, factors), growth)

        def whole() -> Array:
            return gather.contiguous(gather.strided(base.raw(), self.offset, factors))

        return (whole,)

    def _factors(self) -> list[Factor]:
        return _coalesce(factor for axis in self.axes for factor in axis)


def _rows(base: Stored, offset: int, count: int, stride: int, length: int) -> Iterator[Piece]:
    """Whole rows are joined without numpy, whose import would take as long as copying 200 MB."""
    width, file = base.dtype.itemsize, base.file
    first, step, size = base.offset + offset * width, stride * width, length * width
    reach = max(min(abs(step), size + PAGE_RUN_BYTES), size)
    file.watch()
    memory, per_piece = file.memory, max(_JOINED_BYTES // reach, 1)
    for row in range(0, count, per_piece):
        starts = [first + at * step for at in range(row, min(row + per_piece, count))]
        file.touch(reach * len(starts))
        yield memoryview(b"".join([memory[start : start + size] for start in starts]))


def _coalesce(factors: Iterable[Factor]) -> list[Factor]:
    merged: list[Factor] = []
    for length, stride in factors:
        if length == 1:
            continue
        if merged and merged[-1][1] == length * stride:
            length *= merged.pop()[0]
        merged.append((length, stride))
    return merged
