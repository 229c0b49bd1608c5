"""Takes wanted values back through an entry's steps, into the stored tensors.

Nothing here is trusted: a step without an inverse passes nothing on, and the caller runs the steps forwards
to see what came of it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from converter.layers.entries import recipe
from converter.refitting.replaying import applied, is_made, start_of
from converter.tensor import DTYPES, Array, Entry, Step, Tensor, computed, ops, steps
from converter.tensor.kernels.bits import unpack

_FLOAT32 = DTYPES["float32"]
# From the result and the present input, to the input that gives the result.
_FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "abs": np.copysign,
    "arctanh": lambda y, _: np.tanh(y),
    "exp": lambda y, _: np.log(y),
    "expm1": lambda y, _: np.log1p(y),
    "log": lambda y, _: np.exp(y),
    "log1p": lambda y, _: np.expm1(y),
    "reciprocal": lambda y, _: 1 / y,
    "sqrt": lambda y, _: y * y,
    "tanh": lambda y, _: np.arctanh(y),
}
# From the result and the operand to the input; and from the result and the input to the operand.
_BINARY: dict[str, tuple[Callable[[Array, Any], Array], Callable[[Array, Any], Array] | None]] = {
    "add": (np.subtract, np.subtract),
    "subtract": (np.add, lambda y, x: x - y),
    "scale": (np.divide, np.divide),
    "divide": (np.multiply, lambda y, x: x / y),
    "power": (lambda y, power: np.copysign(np.abs(y) ** (1 / power), y), None),
    "maximum": (lambda y, _: y, None),
    "minimum": (lambda y, _: y, None),
}
_ROUNDING = 2e-6


class Quantised(NamedTuple):
    """`entry` ends with its `dequantize` step. `floats` are what it should give."""

    entry: Entry
    floats: Tensor


def as_tensor(array: Array, name: str = "") -> Tensor:
    return computed(np.shape(array), DTYPES[array.dtype.name], lambda: np.asarray(array, order="C"), name)


def misses(found: Array, wanted: Array, room: Any = 0.0) -> Array:
    """Where they differ by more than rounding explains. `room` is the size of what was added on the way."""
    apart: Array = (found != wanted) & ~((found != found) & (wanted != wanted))
    if wanted.dtype.kind == "f" and apart.any():
        apart &= ~(np.abs(found - wanted) <= _ROUNDING * (np.abs(wanted) + room)) | np.isinf(wanted)
    return apart


class Fitter:
    """Holds new values for some stored tensors. Half-precision ones are held as float32, and rounded last.

    A quantised weight is held as floats, in `quantised`, unless the fitter `reaches_codes`.
    """

    def __init__(self, stored: Mapping[str, Tensor], quantised: dict[Hashable, Quantised] | None) -> None:
        self.stored = stored
        self.new: dict[str, Tensor] = {}
        self.quantised = ChainMap[Hashable, Quantised]({}, quantised or {})
        self.reaches_codes = quantised is None

    def value(self, entry: Entry) -> Array:
        return ops.values(self.forward(entry).tensor)

    def forward(self, entry: Entry, count: int | None = None) -> Entry:
        """The entry after `count` steps, with what is held now."""
        if not entry.sources and count is None:
            return _wide(entry)
        first, result = self._start(entry)
        for step in entry.history[first:count]:
            narrows = step.op == "cast" and result.tensor.dtype.is_float and DTYPES[step.argument].is_float
            if not narrows or DTYPES[step.argument].bits > result.tensor.dtype.bits:
                result = _wide(applied(step, result, self.forward))
        return result

    def room(self, entry: Entry, count: int | None = None) -> float:
        """How large the terms are that may have cancelled."""
        room = 0.0
        for at, step in list(enumerate(entry.history))[self._start(entry)[0] : count]:
            if step.op in ("add", "subtract"):
                room += float(np.abs(self._operand(step)).max(initial=0))
                if any(
                    each.op in steps.REDUCTIONS for operand in step.operands() for each in operand.history
                ):
                    room += float(np.abs(ops.values(self.forward(entry, at).tensor)).max(initial=0))
            elif step.op in ("scale", "divide") and room:
                room *= float(np.abs(self._operand(step) ** (1 if step.op == "scale" else -1)).max(initial=0))
            elif step.op in ("log", "arctanh"):
                room += 1
            elif step.op == "concat":
                room = max(room, *map(self.room, step.operands()))
        return room if np.isfinite(room) else 0.0

    def fit(self, entry: Entry, wanted: Array, told: Array, count: int | None = None) -> None:
        """Make the entry give `wanted` after `count` steps, in the elements that are `told`."""
        count = len(entry.history) if count is None else count
        if not entry.sources or not told.any():
            return
        if count == self._start(entry)[0]:
            self._hold(entry, wanted, told)
            return
        step, before = entry.history[count - 1], self.forward(entry, count - 1)
        if step.op in _BINARY:
            self._arithmetic(entry, wanted, told, count)
        elif step.op == "concat":
            parts, axis = list(step.operands()), step.argument["axis"]
            ends = np.cumsum([part.tensor.shape[axis] for part in (before, *parts[:-1])])
            shares = list(zip(np.split(wanted, ends, axis), np.split(told, ends, axis)))
            self.fit(entry, *shares[0], count - 1)
            for part, share in zip(parts, shares[1:]):
                self.fit(part, *share)
        elif earlier := _undone(step, before, wanted, told):
            self.fit(entry, *earlier, count - 1)

    def _start(self, entry: Entry) -> tuple[int, Entry]:
        """The number of steps that lie behind what is held, and that."""
        count = next((at + 1 for at, step in enumerate(entry.history) if step.op == "dequantize"), 0)
        if not count or self.reaches_codes:
            return is_made(entry), _wide(
                start_of(entry, lambda name: self.new.get(name) or self.stored[name])
            )
        prefix = _prefix(entry, count)
        held = self.quantised.get(_identity(prefix))
        return count, Entry(
            held.floats if held else Fitter(self.stored, None).forward(prefix).tensor, prefix.sources
        )

    def _hold(self, entry: Entry, wanted: Array, told: Array) -> None:
        count, start = self._start(entry)
        if not start.sources:
            return
        dtype, name = start.tensor.dtype, start.sources[0]
        if dtype.is_integer and wanted.dtype.kind == "f":
            wanted = wanted.round()
        merged = wanted if told.all() else np.where(told, wanted, ops.values(start.tensor))
        array = ops.cast(as_tensor(merged, name), dtype).raw()
        tensor = computed(array.shape, dtype, lambda: array, name)
        if count:
            prefix = _prefix(entry, count)
            self.quantised[_identity(prefix)] = Quantised(prefix._replace(tensor=start.tensor), tensor)
        else:
            self.new[name] = tensor

    def _operand(self, step: Step) -> Any:
        return (
            self.value(step.argument).astype(np.float64)
            if isinstance(step.argument, Entry)
            else step.argument
        )

    def _arithmetic(self, entry: Entry, wanted: Array, told: Array, count: int) -> None:
        """The input takes the change. What it cannot take, as after a normalisation, goes to the operand."""
        step, wanted = entry.history[count - 1], wanted.astype(np.float64)
        to_input, to_operand = _BINARY[step.op]
        if (before := self.forward(entry, count - 1)).sources:
            self.fit(
                entry, *_narrowed(to_input(wanted, self._operand(step)), wanted, told, before), count - 1
            )
        if to_operand and isinstance(step.argument, Entry) and step.argument.sources:
            if before.sources:
                told = told & misses(
                    ops.values(self.forward(entry, count).tensor), wanted, self.room(entry, count)
                )
            if told.any():
                found = to_operand(wanted, ops.values(self.forward(entry, count - 1).tensor))
                self.fit(step.argument, *_narrowed(found, wanted, told, step.argument))


def _prefix(entry: Entry, count: int) -> Entry:
    history = entry.history[:count]
    operands = (name for step in history for operand in step.operands() for name in operand.sources)
    sources = dict.fromkeys([*(() if is_made(entry) else entry.sources[:1]), *operands])
    return Entry(entry.tensor, tuple(sources), history)


def _identity(prefix: Entry) -> Hashable:
    """A port may have fewer reshapes than the graph has."""
    identity: Hashable = recipe(
        prefix._replace(history=tuple(s for s in prefix.history if s.op != "reshape"))
    )
    return identity


def _wide(entry: Entry) -> Entry:
    dtype = entry.tensor.dtype
    return steps.cast(entry, _FLOAT32) if dtype.is_float and dtype.bits == 16 else entry


def _undone(step: Step, before: Entry, wanted: Array, told: Array) -> tuple[Array, Array] | None:
    shape = before.tensor.shape
    if step.op in ("cast", "reshape"):
        return wanted.reshape(shape), told.reshape(shape)
    if step.op == "transpose":
        back = np.argsort(step.argument)
        return wanted.transpose(back), told.transpose(back)
    if step.op in steps.SELECTIONS:
        numbered = steps.from_array(np.arange(before.tensor.size).reshape(shape))
        return _scattered(applied(step, numbered).tensor.raw(), wanted, told, shape)
    if step.op in _FUNCTIONS:
        found = _FUNCTIONS[step.op](wanted.astype(np.float64), ops.values(before.tensor))
        return _narrowed(found, wanted, told, before)
    if step.op == "decode":
        levels = np.array(step.argument["levels"])
        order = np.argsort(levels, kind="stable")
        return order[np.searchsorted((levels[order][1:] + levels[order][:-1]) / 2, wanted)], told
    if step.op == "unpack":
        return with_codes(before.tensor.raw(), step.argument["bits"], wanted, told), np.ones(shape, bool)
    return None


def with_codes(packed: Array, bits: int, codes: Array, told: Array) -> Array:
    """Rows of bytes, in which the codes that are `told` have been replaced."""
    per_byte = 8 // bits
    every = unpack(packed, 1, bits, packed.shape[1] * per_byte).copy()
    np.copyto(every[:, : codes.shape[1]], codes, "unsafe", where=told)
    result: Array = np.bitwise_or.reduce([every[:, at::per_byte] << at * bits for at in range(per_byte)])
    return result


def _narrowed(found: Array, wanted: Array, told: Array, entry: Entry) -> tuple[Array, Array]:
    """For an entry that was broadcast. Where no finite value gives the result, nothing is told."""
    shape, found = entry.tensor.shape, np.broadcast_to(found, wanted.shape)
    told = np.asarray(told & (np.isfinite(found) | ~np.isfinite(wanted)))
    if entry.tensor.size == wanted.size:
        return found.reshape(shape), told.reshape(shape)
    numbered = np.broadcast_to(np.arange(entry.tensor.size).reshape(shape), wanted.shape)
    # Of the elements that tell one value, the last counts, and the largest is the most precise.
    order = np.argsort(np.abs(wanted), axis=None)
    origins, found, told = (array.ravel()[order] for array in (numbered, found, told))
    return _scattered(origins, found, told, shape)


def _scattered(origins: Array, wanted: Array, told: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    values, reached, places = np.zeros(shape, wanted.dtype), np.zeros(shape, bool), origins[told]
    values.reshape(-1)[places], reached.reshape(-1)[places] = wanted[told], True
    return values, reached
