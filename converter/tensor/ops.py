"""Operations on lazy tensors. None reads data; an impossible one raises ValueError at once."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, chain, zip_longest
from math import prod
from typing import Any

from converter.tensor import calculated, cursor
from converter.tensor.base import (
    BLOCK_BYTES,
    MAX_ELEMENTS,
    MAX_RANK,
    Array,
    Piece,
    Shape,
    Streamed,
    Tensor,
    computed,
    piece_array,
)
from converter.tensor.calculated import FLOAT64, Calculated
from converter.tensor.dtypes import DTYPES, STRUCT_CODES, DType
from converter.tensor.view import View

# For a tensor that is larger than what it is made from.
MAX_MADE_ELEMENTS = 1 << 29


class Cast(Tensor):
    __slots__ = ("source",)

    def __init__(self, source: Tensor, dtype: DType) -> None:
        super().__init__(source.shape, dtype, source.name)
        self.source = source

    def pieces(self) -> Iterable[Piece]:
        from converter.tensor.kernels.casts import convert

        def cast_piece(piece: Piece) -> Array:
            return convert(piece_array(piece, self.source.dtype), self.source.dtype, self.dtype, self.name)

        # A piece is held both before and after its cast.
        growth = 1 + self.dtype.itemsize / self.source.dtype.itemsize
        pieces = self.source.pieces(growth) if isinstance(self.source, View) else self.source.pieces()
        return (partial(cast_piece, piece) for piece in pieces)


class _Rounded(Cast):
    """The result of arithmetic. Further arithmetic starts from its unrounded source."""

    __slots__ = ()


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """Round to nearest even. Reading fails on a value that would overflow or lose its integer value."""
    if dtype is tensor.dtype:
        return tensor
    if tensor.dtype.is_string or dtype.is_string or (tensor.dtype.is_complex and not dtype.is_complex):
        raise ValueError(f"{tensor.dtype} cannot be cast to {dtype}")
    return Cast(tensor, dtype)


def transpose(tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    axes = list(reversed(range(tensor.ndim))) if order is None else positive_axes(order, tensor.ndim)
    if len(axes) != tensor.ndim:
        raise ValueError(f"the order {list(order or ())} must name all {tensor.ndim} axes")
    return _restride(tensor, lambda view: view.permuted(axes))


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    known = prod(length for length in shape if length != -1)
    if list(shape).count(-1) > 1 or min(shape, default=0) < -1 or len(shape) > MAX_RANK:
        raise ValueError(f"{list(shape)} is not a shape: at most {MAX_RANK} lengths, of which one may be -1")
    full = tuple(tensor.size // max(known, 1) if length == -1 else length for length in shape)
    if prod(full) != tensor.size or (-1 in shape and not known) or prod(filter(None, full)) >= MAX_ELEMENTS:
        raise ValueError(f"{tensor.size:,} elements do not fit the shape {list(shape)}")
    return tensor if full == tensor.shape else _restride(tensor, lambda view: view.reshaped(full))


def squeeze(tensor: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    ones = [axis for axis, length in enumerate(tensor.shape) if length == 1]
    gone = ones if axes is None else positive_axes(axes, tensor.ndim)
    for axis in gone:
        if axis not in ones:
            raise ValueError(f"axis {axis} has length {tensor.shape[axis]}, not 1")
    return reshape(tensor, [length for axis, length in enumerate(tensor.shape) if axis not in gone])


def unsqueeze(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    shape = list(tensor.shape)
    for axis in sorted(positive_axes(axes, tensor.ndim + len(axes))):
        shape.insert(axis, 1)
    return reshape(tensor, shape)


def flip(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in positive_axes(axes, tensor.ndim):
        tensor = take(tensor, axis, slice(None, None, -1))
    return tensor


def take(tensor: Tensor, axis: int, part: slice) -> Tensor:
    """Slice one axis, by Python's rules."""
    (axis,) = positive_axes([axis], tensor.ndim)
    return _restride(tensor, lambda view: view.sliced(axis, range(tensor.shape[axis])[part]))


def length_of(tensor: Tensor, axis: int) -> int:
    return tensor.shape[positive_axes([axis], tensor.ndim)[0]]


def split(tensor: Tensor, axis: int, parts: int | Sequence[int]) -> list[Tensor]:
    """Cut into a number of equal parts, or into the given sizes."""
    length = length_of(tensor, axis)
    if isinstance(parts, int):
        if parts < 1 or length % parts:
            raise ValueError(f"axis {axis} has length {length}, which does not divide into {parts} parts")
        parts = [length // parts] * parts
    if sum(parts) != length or min(parts, default=0) < 0:
        raise ValueError(f"the sizes {list(parts)} do not add up to axis {axis}'s length, {length}")
    return [take(tensor, axis, slice(end - size, end)) for size, end in zip(parts, accumulate(parts))]


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first
    (axis,) = positive_axes([axis], first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for other in tensors:
        if other.ndim != first.ndim or (other.shape[:axis], other.shape[axis + 1 :]) != (before, after):
            raise ValueError(f"{list(first.shape)} and {list(other.shape)} do not join along axis {axis}")
        if other.dtype is not first.dtype:
            raise ValueError(f"the types differ: {first.dtype} and {other.dtype}")
    shape = (*before, sum(tensor.shape[axis] for tensor in tensors), *after)
    if prod(before) == 1:
        return Streamed(
            shape, first.dtype, lambda: chain.from_iterable(t.pieces() for t in tensors), first.name
        )

    def join() -> Array:
        import numpy as np

        return np.concatenate([tensor.raw() for tensor in tensors], axis)

    return computed(shape, first.dtype, join, first.name)


def full(shape: Shape, dtype: DType, value: float) -> Tensor:
    if dtype.name not in STRUCT_CODES:
        return repeated([(prod(shape), value)], shape, dtype)
    # Packed without numpy, which a port to PyTorch then never imports.
    try:
        element = struct.pack(f"<{STRUCT_CODES[dtype.name]}", value)
    except (OverflowError, struct.error) as error:
        raise ValueError(f"{dtype} cannot hold {value}") from error
    size, step = prod(shape), BLOCK_BYTES // len(element)
    return Streamed(
        shape, dtype, lambda: (memoryview(element * min(step, size - at)) for at in range(0, size, step))
    )


def repeated(runs: Sequence[tuple[int, Any]], shape: Shape, dtype: DType) -> Tensor:
    """Each run is a count and a value."""
    wide = DTYPES["float64" if dtype.is_float else dtype.widened or dtype.name]

    def spread() -> Array:
        import numpy as np

        numbers = np.array([value for _, value in runs], wide.name)
        narrow = cast(computed(numbers.shape, wide, lambda: numbers), dtype).raw()
        return narrow.repeat(np.array([count for count, _ in runs], "int64"))

    return computed(shape, dtype, spread)


def checked_shape(shape: Shape) -> Shape:
    if min(shape, default=0) < 0 or len(shape) > MAX_RANK or prod(filter(None, shape)) >= MAX_ELEMENTS:
        raise ValueError(f"{list(shape)} is not a shape: at most {MAX_RANK} lengths, none negative or vast")
    return shape


def broadcast_shape(*shapes: Shape) -> Shape:
    lengths = [set(dims) - {1} or {1} for dims in zip_longest(*(s[::-1] for s in shapes), fillvalue=1)]
    shape = tuple(min(options) for options in reversed(lengths))
    if any(len(options) > 1 for options in lengths) or min(shape, default=0) < 0:
        raise ValueError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    if len(shape) > MAX_RANK or prod(filter(None, shape)) > max(MAX_MADE_ELEMENTS, *map(prod, shapes[:1])):
        raise ValueError(f"the shape {list(shape)} is past the limit of {MAX_MADE_ELEMENTS:,} elements")
    return shape


def broadcast(tensor: Tensor, shape: Shape) -> Tensor:
    def spread() -> Array:
        import numpy as np

        return np.broadcast_to(tensor.raw(), shape).copy()

    return computed(shape, tensor.dtype, spread, tensor.name)


def calculate(formula: Callable[..., Array], first: Tensor, *others: Tensor) -> Tensor:
    """Arithmetic element by element in float64, rounded once to the type of `first`. The shapes broadcast."""
    given = [_unrounded(tensor) for tensor in (first, *others)]
    wide = [cast(tensor, FLOAT64) for tensor in given]
    shape = broadcast_shape(*sorted((tensor.shape for tensor in given), key=prod, reverse=True))
    size = prod(shape)
    if size <= cursor.RUN_ELEMENTS:
        whole = partial(calculated.evaluate, formula, [tensor.raw for tensor in wide])
        return _rounded(computed(shape, FLOAT64, whole, first.name), first.dtype)

    def fitted(own: Tensor, widened: Tensor) -> Tensor:
        if own.size == 1:
            return computed((), own.dtype, own.raw, own.name)
        return reshape(own, shape) if own.size == size else View.over(widened, own.shape).broadcast(shape)

    return _rounded(Calculated(shape, formula, list(map(fitted, given, wide)), first.name), first.dtype)


def total(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Sums in float64, as `calculate` does. The axes stay, with length 1."""
    over, exact = tuple(positive_axes(axes, tensor.ndim)), _unrounded(tensor)
    shape = tuple(1 if axis in over else length for axis, length in enumerate(tensor.shape))
    add_up = partial(calculated.summed, exact, over)
    if tensor.size <= cursor.RUN_ELEMENTS:
        whole = cast(exact, FLOAT64).raw
        add_up = partial(calculated.evaluate, lambda data: data.sum(over, keepdims=True), [whole])
    return _rounded(computed(shape, FLOAT64, add_up, tensor.name), tensor.dtype)


def norm(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return calculate(lambda sums: sums**0.5, total(calculate(lambda data: data * data, tensor), axes))


def _unrounded(tensor: Tensor) -> Tensor:
    return tensor.source if isinstance(tensor, _Rounded) else tensor


def _rounded(exact: Tensor, dtype: DType) -> Tensor:
    return exact if dtype is FLOAT64 else _Rounded(exact, dtype)


def are_equal(one: Tensor, other: Tensor) -> bool:
    """Whether the shapes and the values are equal. It reads a run at a time, up to the first difference."""
    if one.shape != other.shape:
        return False
    left, right = (cursor.Cursor(_calculable(tensor)) for tensor in (one, other))
    return all((left.take(count) == right.take(count)).all() for count in cursor.run_lengths(one.size))


def values(tensor: Tensor) -> Array:
    """The whole array in a type that numpy can calculate with."""
    return _calculable(tensor).raw()


def _calculable(tensor: Tensor) -> Tensor:
    return cast(tensor, DTYPES[tensor.dtype.widened or tensor.dtype.name])


def _restride(tensor: Tensor, change: Callable[[View], View]) -> Tensor:
    # Rearranging first and casting second lets both stream from the file.
    if isinstance(tensor, Cast):
        return type(tensor)(_restride(tensor.source, change), tensor.dtype)
    view = change(tensor if isinstance(tensor, View) else View.over(tensor, tensor.shape))
    if isinstance(tensor, Calculated):
        return tensor.rearranged(view.shape, lambda operand: _restride(operand, change))
    return view


def positive_axes(axes: Sequence[int], rank: int) -> list[int]:
    for axis in axes:
        if not -rank <= axis < rank:
            raise ValueError(f"there is no axis {axis} among {rank}")
    positive = [axis % rank for axis in axes]
    if len(set(positive)) != len(positive):
        raise ValueError(f"{list(axes)} names an axis twice")
    return positive
