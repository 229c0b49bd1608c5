"""Quantises a weight again in the file's own scheme: the same codes, blocks and kind of zero point."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from converter.refitting.replaying import replayed
from converter.refitting.undoing import Fitter, Quantised, with_codes
from converter.tensor import Array, Entry, Tensor, ops
from converter.tensor.kernels.bits import unpack
from converter.tensor.quantised import Scheme

# A scale of few bits may round down by this much, and so cut off the largest values.
_COARSEST_SCALE = 1.07


class _Blocks:
    """Between a weight's elements and its scales. `shape` is that of the scales, with the weight's rank."""

    def __init__(self, scheme: Scheme, shape: tuple[int, ...]) -> None:
        self._full, varies = shape, scheme.scale.tensor.size > 1
        self._axis, self._size = scheme.axis % len(shape) if varies else 0, scheme.block_size * varies
        if self._size:
            self.shape = tuple(-(-n // self._size) if at == self._axis else n for at, n in enumerate(shape))
        else:
            self.shape = tuple(n if at == self._axis and varies else 1 for at, n in enumerate(shape))

    def shaped(self, factor: Array) -> Array:
        return np.broadcast_to(factor.reshape(self.shape if factor.size > 1 else ()), self.shape).astype("f8")

    def reduced(self, function: np.ufunc, array: Array) -> Array:
        result: Array
        if self._size:
            result = function.reduceat(array, range(0, self._full[self._axis], self._size), self._axis)
        else:
            result = function.reduce(array, tuple(at for at, n in enumerate(self.shape) if n == 1))
        return result.reshape(self.shape)

    def spread(self, factor: Array) -> Array:
        return (
            factor.take(np.arange(self._full[self._axis]) // self._size, self._axis) if self._size else factor
        )


class Requantiser:
    """`new` receives the codes and the factors. No tensor that is `shared` changes as a zero point."""

    def __init__(self, stored: Mapping[str, Tensor], shared: Collection[str]) -> None:
        self._fitter, self._stored, self._shared = Fitter(stored, None), stored, shared
        self.new = self._fitter.new

    def requantise(self, weight: Quantised) -> None:
        """Raises ValueError."""
        entry, count = weight.entry, len(weight.entry.history) - 1
        scheme, wanted = Scheme.from_argument(entry.history[-1].argument), np.atleast_1d(weight.floats.raw())
        if not np.isfinite(wanted).all():
            raise ValueError("no code stands for a value that is not finite")
        blocks = _Blocks(scheme, wanted.shape)
        is_changed = blocks.reduced(np.logical_or, wanted != np.atleast_1d(self._fitter.value(entry)))
        held = replayed(entry, self._stored.__getitem__, count).tensor
        codes = ops.values(held)
        if scheme.columns is not None:
            codes = unpack(codes, 1, scheme.bits, scheme.columns)
        low, high = _range(entry, scheme, held, codes)
        scale, zero = self._factors(scheme, blocks, wanted, low, high)
        # A weight that is stored as floats has the scheme twice: to quantise, and to dequantise.
        rounding = [at for at, step in enumerate(entry.history) if step.op == "quantize"]
        for each in (scheme, *(Scheme.from_argument(entry.history[at].argument) for at in rounding)):
            self._set(each.scale, scale, is_changed)
            self._set(each.zero_point, zero, is_changed)
        scale, zero = (blocks.spread(factor) for factor in self._held(scheme, blocks))
        exact = np.divide(wanted, scale, out=np.zeros(wanted.shape), where=scale != 0) + zero
        slack = max(high * (_COARSEST_SCALE - 1), float(held.dtype.is_integer))
        if ((exact < low - slack) | (exact > high + slack)).any():
            raise ValueError("its values lie outside the range that its codes can stand for")
        told = np.broadcast_to(blocks.spread(is_changed), wanted.shape)
        if rounding:
            self._fitter.fit(entry, *_shaped(held, wanted, told), rounding[0])
            return
        exact = exact.clip(low, high)
        if scheme.columns is not None:
            exact, told = with_codes(held.raw(), scheme.bits, exact.round(), told), np.ones(held.shape, bool)
        self._fitter.fit(entry, *_shaped(held, exact, told), count)

    def error(self, weight: Quantised) -> float:
        """By the file's own steps: the largest error, over the largest magnitude."""
        found = replayed(weight.entry, self._rounded).tensor
        wanted = weight.floats.raw()
        return float(np.abs(ops.values(found) - wanted).max() / (np.abs(wanted).max() or 1))

    def loses_tuning(self, weight: Quantised) -> bool:
        """Whether the rounding error is over half of the change that was asked for."""
        wanted = weight.floats.raw()
        error, change = (
            np.linalg.norm((ops.values(replayed(weight.entry, tensors).tensor) - wanted).ravel())
            for tensors in (self._rounded, self._stored.__getitem__)
        )
        return bool(2 * error > change > 0)

    def _rounded(self, name: str) -> Tensor:
        return ops.cast(self.new.get(name) or self._stored[name], self._stored[name].dtype)

    def _held(self, scheme: Scheme, blocks: _Blocks) -> tuple[Array, Array]:
        scale, zero = (
            blocks.shaped(ops.values(replayed(factor, self._rounded).tensor) if factor else np.zeros(()))
            for factor in (scheme.scale, scheme.zero_point)
        )
        return scale, zero

    def _set(self, factor: Entry | None, values: Array, is_changed: Array) -> None:
        if factor and factor.tensor.size == values.size:
            values = values.reshape(factor.tensor.shape)
            told = is_changed.reshape(values.shape) & (values != self._fitter.value(factor))
            self._fitter.fit(factor, values, np.asarray(told))

    def _factors(
        self, scheme: Scheme, blocks: _Blocks, wanted: Array, low: float, high: float
    ) -> tuple[Array, Array]:
        old, zero = self._held(scheme, blocks)
        least = blocks.reduced(np.minimum, wanted).clip(None, 0).astype(np.float64)
        most = blocks.reduced(np.maximum, wanted).clip(0).astype(np.float64)
        if self._has_free_zero(scheme, zero, low, high):
            scale = (most - least) / (high - low)
            zero = np.where(scale > 0, low - least / scale, zero)
            is_whole = scheme.zero_point and scheme.zero_point.tensor.dtype.is_integer
            zero = zero.round() if is_whole else zero
        else:
            up, down = (np.where(room > 0, room, np.inf) for room in (high - zero, zero - low))
            scale = np.maximum(most / up, -least / down)
            if (old < 0).any():  # The sign lets the largest value have the code furthest from zero.
                mirrored = np.maximum(most / down, -least / up)
                scale = np.where(mirrored < scale, -mirrored, scale)
        return np.where(scale != 0, scale, old), zero

    def _has_free_zero(self, scheme: Scheme, zero: Array, low: float, high: float) -> bool:
        point = scheme.zero_point
        if not point or not point.sources or point.tensor.size != zero.size:
            return False
        is_symmetric = (np.abs(zero - (low + high) / 2) <= 0.5).all()
        return not is_symmetric and set(point.sources).isdisjoint(self._shared)


def _shaped(like: Tensor, *arrays: Array) -> tuple[Array, Array]:
    values, told = (array.reshape(like.shape) for array in arrays)
    return values, told


def _range(entry: Entry, scheme: Scheme, held: Tensor, codes: Array) -> tuple[float, float]:
    """The lowest and the highest code. A file that leaves some unused does so to avoid an overflow."""
    dtype = held.dtype
    if levels := next((step.argument["levels"] for step in entry.history if step.op == "decode"), None):
        return min(levels), max(levels)
    if scheme.columns is not None:
        return 0, (1 << scheme.bits) - 1
    if not dtype.is_integer:
        if dtype.bits > 8:
            raise ValueError(f"its codes are {dtype}, whose range the file does not tell")
        every = np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy()).astype(np.float64)
        largest = float(every[np.isfinite(every)].max())
        return -largest, largest
    half = 1 << dtype.bits - 1
    ranges = [(-half, half - 1)] if dtype.is_signed else [(0, 2 * half - 1)]
    if dtype.bits == 8:
        ranges[:0] = [(-64, 64), (-127, 127)] if dtype.is_signed else [(0, 127)]
    return next(pair for pair in ranges if pair[0] <= codes.min() and codes.max() <= pair[1])
