"""Arithmetic in float64 on large tensors, a run of elements at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import TypeAlias

from converter.tensor import cursor
from converter.tensor.base import Array, Piece, Shape, Tensor
from converter.tensor.dtypes import DTYPES
from converter.tensor.view import View

FLOAT64 = DTYPES["float64"]

# Given a count, reads that many elements, and gives the work that is left. Any thread may do that.
_Reader: TypeAlias = "Callable[[int], Callable[[], Array]]"


class Calculated(Tensor):
    """A formula that goes element by element. Each operand has the result's shape, or just one element."""

    __slots__ = ("formula", "operands")

    def __init__(
        self, shape: Shape, formula: Callable[..., Array], operands: Sequence[Tensor], name: str
    ) -> None:
        super().__init__(shape, FLOAT64, name)
        self.formula, self.operands = formula, operands

    def rearranged(self, shape: Shape, change: Callable[[Tensor], Tensor]) -> Calculated:
        """Moves the operands and not the result, so that they still stream from the file."""
        operands = [operand if operand.size == 1 else change(operand) for operand in self.operands]
        return Calculated(shape, self.formula, operands, self.name)

    def pieces(self) -> Iterator[Piece]:
        return map(_reader(self), cursor.run_lengths(self.size))


def evaluate(formula: Callable[..., Array], operands: Sequence[Callable[[], Array]]) -> Array:
    import numpy as np

    with np.errstate(all="ignore"):
        return np.asarray(formula(*(operand() for operand in operands)))


def summed(tensor: Tensor, axes: tuple[int, ...]) -> Array:
    """The sums along `axes`, which stay with length 1. Only the result is held whole."""
    import numpy as np

    shape, read = tensor.shape, _reader(tensor)
    sums = np.zeros([1 if axis in axes else length for axis, length in enumerate(shape)])
    cut = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= cursor.RUN_ELEMENTS)
    step = cursor.RUN_ELEMENTS // prod(shape[cut + 1 :])
    for *outer, start in product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        lengths = (*[1] * cut, min(step, shape[cut] - start), *shape[cut + 1 :])
        spans = [*(slice(at, at + 1) for at in outer), slice(start, start + step)]
        place = tuple(slice(None) if axis in axes else span for axis, span in enumerate(spans))
        with np.errstate(all="ignore"):
            sums[place] += read(prod(lengths))().reshape(lengths).sum(axes, keepdims=True)
    return sums


def _reader(tensor: Tensor) -> _Reader:
    from converter.tensor.kernels.casts import convert

    if isinstance(tensor, Calculated):
        readers = list(map(_reader, tensor.operands))
        return lambda count: partial(evaluate, tensor.formula, [read(count) for read in readers])
    widened = partial(convert, source=tensor.dtype, target=FLOAT64, name=tensor.name)
    if tensor.size == 1:
        number = widened(tensor.raw().ravel())
        return lambda _: lambda: number
    if isinstance(tensor, View) and tensor.size:
        if (cycle := tensor.cycle()).size <= cursor.RUN_ELEMENTS:
            return _repeating(widened(cycle.raw().ravel()))
        distinct, times = tensor.stretched()
        if max(distinct.size, times) <= cursor.RUN_ELEMENTS:
            return _stretching(widened(distinct.raw().ravel()), times)
    elements = cursor.Cursor(tensor)
    return lambda count: partial(widened, elements.take(count))


def _repeating(cycle: Array) -> _Reader:
    """Every run is a slice of one array, so nothing is copied."""
    import numpy as np

    repeats, position = np.tile(cycle, cursor.RUN_ELEMENTS // len(cycle) + 2), 0

    def read(count: int) -> Callable[[], Array]:
        nonlocal position
        run, position = repeats[position : position + count], (position + count) % len(cycle)
        return lambda: run

    return read


def _stretching(distinct: Array, times: int) -> _Reader:
    """Leaves the repeating to the thread that does the arithmetic, in whose cache it then lies."""
    position = 0

    def read(count: int) -> Callable[[], Array]:
        nonlocal position
        first, skipped = divmod(position, times)
        position += count
        part = distinct[first : -(-position // times)]
        return lambda: part.repeat(times)[skipped : skipped + count]

    return read
