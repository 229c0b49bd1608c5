"""Rearranged tensors. Any chain of reshapes, transposes, flips and slices costs one copy at most."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import TypeAlias

from converter.tensor.base import Array, Piece, Shape, Tensor
from converter.tensor.stored import Stored

# A (length, stride in elements) pair. An axis that merges several is a tuple of them, outermost first.
Factor: TypeAlias = tuple[int, int]
Axis: TypeAlias = tuple[Factor, ...]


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


def _coalesce(factors: Iterable[Factor]) -> list[Factor]:
    merged: list[Factor] = []
    for length, stride in factors:
        if length == 1:
            continue
        if merged and merged[-1][1] == length * stride:
            length *= merged.pop()[0]
        merged.append((length, stride))
    return merged
