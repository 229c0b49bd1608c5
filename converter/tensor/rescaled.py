"""A tensor that is worked out from codes, scales and zero points, a band of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from converter.tensor import ops
from converter.tensor.base import BLOCK_BYTES, Array, Piece, Shape, Tensor
from converter.tensor.calculated import Calculated
from converter.tensor.dtypes import DTYPES
from converter.tensor.stored import Stored
from converter.tensor.view import View

Formula: TypeAlias = "Callable[[Array, Array, Array | None], Array]"


class Rescaled(Tensor):
    """`factors` are the scale and the zero point, with the rank of `data`.

    Along `axis`, one factor serves `block` elements, and one element of `data` holds `per_byte` codes.
    """

    __slots__ = ("data", "factors", "formula", "axis", "block", "per_byte")

    def __init__(
        self,
        shape: Shape,
        data: Tensor,
        factors: Sequence[Tensor],
        formula: Formula,
        axis: int,
        block: int,
        per_byte: int,
    ) -> None:
        super().__init__(shape, DTYPES["float32"], data.name)
        self.data, self.factors, self.formula = data, factors, formula
        self.axis, self.block, self.per_byte = axis, block, per_byte

    def pieces(self) -> Iterator[Piece]:
        from converter.tensor.kernels.bits import unpack

        if not self.size:
            return
        in_file = isinstance(self.data.base if isinstance(self.data, View) else self.data, Stored)
        whole = None if in_file else ops.values(self.data)
        factors = [ops.values(factor) for factor in self.factors]
        rows, per_row = self.shape[0], self.per_byte if self.axis == 0 else 1
        step = max(BLOCK_BYTES // 4 * rows // self.size // per_row, 1) * per_row

        def band(start: int, stop: int) -> Array:
            part = slice(start // per_row, -(-stop // per_row))
            data = ops.values(ops.take(self.data, 0, part)) if whole is None else whole[part]
            if self.per_byte > 1:
                length = self.shape[self.axis] if self.axis else stop - start
                data = unpack(data, self.axis, 8 // self.per_byte, length)
            scale, *zero_point = (self._spread(factor, start, stop) for factor in factors)
            return self.formula(data, scale, zero_point[0] if zero_point else None)

        for start in range(0, rows, step):
            yield partial(band, start, min(start + step, rows))

    def _spread(self, factor: Array, start: int, stop: int) -> Array:
        if len(factor) > 1:
            block = self.block if self.axis == 0 else 1
            factor = factor[[row // block for row in range(start, stop)]] if block > 1 else factor[start:stop]
        if self.axis and self.block > 1 and factor.shape[self.axis] > 1:
            return _first(factor.repeat(self.block, self.axis), self.axis, self.shape[self.axis])
        return factor


def transpose(tensor: Tensor, order: Sequence[int] | None) -> Tensor:
    """As `ops.transpose`, but moves the codes and not the floats, so that the result still streams."""
    result = ops.transpose(tensor, order)
    inner = tensor.source if isinstance(tensor, ops.Cast) else tensor
    if isinstance(inner, Calculated):
        exact = inner.rearranged(result.shape, lambda operand: transpose(operand, order))
        return type(tensor)(exact, tensor.dtype) if isinstance(tensor, ops.Cast) else exact
    if not isinstance(inner, Rescaled) or order is None:
        return result
    data, *factors = (ops.transpose(part, order) for part in (inner.data, *inner.factors))
    axis = [at % inner.ndim for at in order].index(inner.axis)
    moved = Rescaled(result.shape, data, factors, inner.formula, axis, inner.block, inner.per_byte)
    return ops.cast(moved, tensor.dtype)


def _first(array: Array, axis: int, count: int) -> Array:
    return array[(slice(None),) * axis + (slice(count),)]
