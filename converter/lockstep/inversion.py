"""A site says what value it needs. This solves for the parameters that the value is computed from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product
from typing import NamedTuple

import numpy as np

from converter.lockstep.elementwise import SOLVED, is_close, short, undone
from converter.lockstep.filling import Filling, Piece, Pieces, floats, values_of, widened
from converter.lockstep.picking import orders, parts
from converter.lockstep.replay import Replay, ReplayError, run_node
from converter.lockstep.tape import MOVING, REARRANGING, Kind, Node, Role, Var, before
from converter.tensor import Array, Entry, steps

# A stored tensor is the trained parameter if it gives the value but for rounding.
_SAME = 3e-6
_MOST_ASSIGNMENTS = 64
_MOST_SOLUTIONS = 12
# Whole numbers added to the bits of 1.0 are floats that no framework rounds or flushes.
_ONE_BITS = 0x3F800000


class Needed(NamedTuple):
    """`entry` has the shape of the weight. `stored` are the file's tensors that it was made from, and
    `factors` two entries whose product it is.
    """

    entry: Entry
    stored: Sequence[Entry] = ()
    factors: Sequence[Entry] = ()


class Solver:
    def __init__(self, replay: Replay, filling: Filling) -> None:
        self._replay = replay
        self._filling = filling

    def solve(self, weight: Var, needed: Needed) -> Pieces | None:
        """The stored tensors themselves if they give the value, and otherwise the simplest that do."""
        piece = Piece(needed.entry)
        while weight.node and weight.node.kind in REARRANGING:
            piece, weight = self._moved_back(weight.node, piece), weight.node.inputs[0]
        if weight.key:
            return {weight.key: piece}
        wanted, free = floats(piece.entry), self._filling.free(weight)
        if self._filling.may_keep(free):
            kept = {var.key: self._filling.kept(var.key) for var in free}
            if self._gives(weight, kept, wanted, _SAME):
                return kept
        for found in self.assignments(free, needed.stored):
            if self._gives(weight, found, wanted, _SAME):
                return found
        solutions = islice(self._invert(weight, piece, needed.factors), _MOST_SOLUTIONS)
        with suppress(ReplayError, ValueError):
            for found in chain(solutions, self._rescaled(weight, piece.entry, free)):
                if self._gives(weight, found, wanted, SOLVED):
                    return found
        return None

    def assignments(self, free: Sequence[Var], stored: Sequence[Entry]) -> Iterator[Pieces]:
        """The ways to give each parameter a stored tensor of its own. A buffer may also keep its value."""
        choices = []
        for var in free:
            fitting: list[tuple[object, Piece]] = [
                (at, Piece(entry))
                for form in (orders, parts)
                for at, tensor in enumerate(stored)
                if form is orders or len(var.shape) > 1
                for entry in form(tensor, var.shape)
            ]
            if self._filling.slots[var.key].optional:
                fitting.append((var, self._filling.kept(var.key)))
            choices.append(fitting)
        every = islice(product(*choices), _MOST_ASSIGNMENTS**2)
        distinct = (picks for picks in every if len({at for at, _ in picks}) == len(picks))
        for picks in islice(distinct, _MOST_ASSIGNMENTS):
            yield {var.key: piece for var, (_, piece) in zip(free, picks)}

    def _gives(self, weight: Var, found: Pieces, wanted: Array, tolerance: float) -> bool:
        given = {self._replay.tape.parameters[key]: values_of(piece) for key, piece in found.items()}
        with suppress(ReplayError):
            is_finite = (
                all(np.isfinite(array).all() for array in given.values()) or not np.isfinite(wanted).all()
            )
            return is_finite and is_close(self._replay.evaluate(weight, given), wanted, tolerance)
        return False

    def _free_inputs(self, node: Node) -> list[Var]:
        return [v for v in dict.fromkeys(node.inputs) if v.role is Role.WEIGHT and self._filling.free(v)]

    def _invert(self, var: Var, piece: Piece, factors: Sequence[Entry] = ()) -> Iterator[Pieces]:
        node = var.node
        if node is None:
            yield {var.key: piece}
            return
        inputs = self._free_inputs(node)
        owners = [source for operand in inputs for source in self._filling.free(operand)]
        if node.kind in REARRANGING:
            yield from self._invert(inputs[0], self._moved_back(node, piece))
        elif node.kind in MOVING:
            yield from self._all(self._traced_back(var, inputs, piece))
        elif len(inputs) == 2 and len(set(owners)) == len(owners):
            yield from self._shared_out(node, piece, factors)
        elif source := self._bottleneck(var):
            for earlier in self._undone(var, source, piece):
                yield from self._invert(source, earlier)

    def _all(self, wanted: Sequence[tuple[Var, Piece]]) -> Iterator[Pieces]:
        each = (list(islice(self._invert(var, piece), 2)) for var, piece in wanted)
        for found in product(*each):
            yield {key: piece for pieces in found for key, piece in pieces.items()}

    def _moved_back(self, node: Node, piece: Piece) -> Piece:
        shape = node.inputs[0].shape
        if node.kind is Kind.RESHAPE:
            if piece.places is None:
                return Piece(steps.reshape(piece.entry, shape))
            return Piece(piece.entry, piece.places.reshape(shape))
        # The axis order shows in the shape that a small array comes out with.
        sample = self._replay.tape.native(np.zeros(range(1, len(shape) + 1), np.float32))
        back = np.argsort(tuple(run_node(node, [sample, *map(self._replay.value, node.inputs[1:])])[0].shape))
        if piece.places is None:
            return Piece(steps.transpose(piece.entry, back.tolist()))
        return Piece(piece.entry, piece.places.transpose(back))

    def _traced_back(self, var: Var, inputs: Sequence[Var], piece: Piece) -> list[tuple[Var, Piece]]:
        """Sends numbered elements through an operation, to see where each input's elements end up."""
        ends = np.cumsum([source.size for source in inputs])
        numbers = np.arange(_ONE_BITS + 1, _ONE_BITS + 1 + ends[-1], dtype=np.int32).view(np.float32)
        given = {
            source: numbers[end - source.size : end].reshape(source.shape)
            for source, end in zip(inputs, ends)
        }
        arrived = np.ascontiguousarray(self._replay.evaluate(var, given)).view(np.int32).ravel()
        origins = arrived.astype(np.int64) - (_ONE_BITS + 1)
        told = np.arange(var.size) if piece.places is None else piece.places.ravel()
        usable = np.flatnonzero((origins >= 0) & (origins < ends[-1]) & (told >= 0))[::-1]
        places = np.full(ends[-1], -1)
        places[origins[usable]] = told[usable]
        found = [
            (source, places[end - source.size : end].reshape(source.shape))
            for source, end in zip(inputs, ends)
        ]
        return [(source, Piece(piece.entry, own)) for source, own in found if own.max() >= 0]

    def _shared_out(self, node: Node, piece: Piece, factors: Sequence[Entry]) -> Iterator[Pieces]:
        """One operand takes the value and the other changes nothing, unless the file has both factors."""
        if node.kind is Kind.MULTIPLY and factors:
            for pair in (factors, factors[::-1]):
                if all(var.size == entry.tensor.size for var, entry in zip(node.inputs, pair)):
                    shaped = [(var, Piece(steps.reshape(e, var.shape))) for var, e in zip(node.inputs, pair)]
                    # The learned scale belongs to the operand that is a parameter as it is.
                    if _is_bare(node.inputs[pair is not factors]):
                        yield from self._all(shaped)
        neutral = {Kind.ADD: 0, Kind.SUBTRACT: 0, Kind.MULTIPLY: 1, Kind.DIVIDE: 1}.get(node.kind)
        if neutral is None:
            return
        for main in sorted(node.inputs, key=lambda v: (self._is_buffer(v), -v.size, not _is_bare(v))):
            (other,) = (var for var in node.inputs if var is not main)
            idle = steps.fill(neutral, other.shape)
            for earlier in self._undone(node.output, main, piece, {other: floats(idle)}):
                yield from self._all([(main, earlier), (other, Piece(idle))])

    def _is_buffer(self, var: Var) -> bool:
        return self._filling.may_keep(self._filling.free(var))

    def _bottleneck(self, var: Var) -> Var | None:
        """The nearest earlier value through which all the unknown parameters reach this one."""
        front = {var}
        while latest := max(
            (v for v in front if v.node), key=lambda v: v.node.index if v.node else 0, default=None
        ):
            assert latest.node
            front = front - {latest} | set(self._free_inputs(latest.node))
            if len(front) == 1:
                return front.pop()
        return None

    def _undone(
        self, var: Var, source: Var, piece: Piece, fixed: dict[Var, Array] | None = None
    ) -> Iterator[Piece]:
        """What `source` must be, if `var` is a function of it element by element."""

        def forward(array: Array | float) -> Array:
            full = np.broadcast_to(np.asarray(array, np.float32), source.shape).copy()
            return self._replay.evaluate(var, {**(fixed or {}), source: full})

        return undone(forward, piece, var, source)

    def _rescaled(self, weight: Var, entry: Entry, free: Sequence[Var]) -> Iterator[Pieces]:
        """A weight that is normalised and then scaled: the direction takes it, and the gain its norm."""
        if len(free) != 2:
            return
        gain, direction = sorted(free, key=lambda var: var.size)
        if direction.size != weight.size:
            return
        entry = steps.reshape(entry, direction.shape)
        wanted = floats(entry).astype(np.float64)
        unit = self._replay.evaluate(
            weight, {direction: floats(entry), gain: np.ones(gain.shape, np.float32)}
        )
        rank = len(direction.shape)
        kept = (
            [[axis] for axis in range(rank) if direction.shape[axis] == gain.size] if gain.size > 1 else [[]]
        )
        for own in kept:
            axes = tuple(axis for axis in range(rank) if axis not in own)
            squares = np.square(wanted).sum(axes).ravel()
            gains = squares / np.square(unit.reshape(wanted.shape), dtype=np.float64).sum(axes).ravel().clip(
                1e-60
            )
            norm = steps.norm(widened(entry), axes)
            ratio = short(float(np.median(gains / squares.clip(1e-60))) ** 0.5, 1e-6)
            forms = [norm if ratio == 1 else steps.scale(norm, ratio)]
            # An epsilon in the normalisation adds a constant to the square.
            slope, offset = np.linalg.lstsq(np.stack([squares, np.ones_like(squares)], 1), gains, rcond=None)[
                0
            ]
            forms.insert(
                0, steps.power(steps.add(steps.scale(steps.power(norm, 2), float(slope)), float(offset)), 0.5)
            )
            for form in forms[::-1] if np.allclose(gains, squares * ratio**2, rtol=2e-6, atol=0) else forms:
                yield {
                    direction.key: Piece(entry),
                    gain.key: Piece(steps.reshape(form, gain.shape)),
                }


def _is_bare(var: Var) -> bool:
    return bool(before(var, MOVING).key)
