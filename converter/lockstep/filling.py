"""What the search has found for each parameter so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from converter.lockstep.picking import gathered
from converter.lockstep.tape import Var, parameters_of
from converter.mapping.target import Slot
from converter.tensor import DTYPES, Array, Entry, ops, steps

FLOAT32 = DTYPES["float32"]


class Piece(NamedTuple):
    """Values for a tensor. `places` has the tensor's shape, and gives each element's place in the flattened
    `entry`, or -1 where this piece does not tell. Without `places`, the entry is the tensor.
    """

    entry: Entry
    places: Array | None = None
    is_kept: bool = False


Pieces: TypeAlias = dict[str, Piece]


def floats(entry: Entry) -> Array:
    return ops.cast(entry.tensor, FLOAT32).raw()


def widened(entry: Entry) -> Entry:
    """For arithmetic, which would otherwise round to a half-precision file's type."""
    return steps.cast(entry, FLOAT32) if entry.tensor.dtype.bits < 32 else entry


def joined(pieces: list[Piece]) -> Piece:
    """Where pieces overlap, the earlier one counts."""
    if len(pieces) == 1:
        return pieces[0]
    flats, places, offset = [], np.array(-1), 0
    for entry, own, _ in pieces:
        own = np.arange(entry.tensor.size).reshape(entry.tensor.shape) if own is None else own
        if ((places < 0) & (own >= 0)).any():
            places = np.where((places < 0) & (own >= 0), own + offset, places)
            flats.append(steps.reshape(entry, [-1]))
            offset += entry.tensor.size
    if len({flat.tensor.dtype for flat in flats}) > 1:
        flats = [steps.cast(flat, FLOAT32) for flat in flats]
    return Piece(steps.concat(flats, 0), places)


def whole(piece: Piece) -> Entry:
    """Elements that the piece does not tell get an arbitrary one of its values."""
    return piece.entry if piece.places is None else gathered(piece.entry, piece.places.clip(0))


def values_of(piece: Piece) -> Array:
    """As `floats(whole(piece))`, without working out the steps."""
    array = floats(piece.entry)
    return array if piece.places is None else np.asarray(array.ravel()[piece.places])


class Filling:
    """`current` gives the value that the model itself holds."""

    def __init__(self, slots: Mapping[str, Slot], current: Callable[[str], Array]) -> None:
        self.slots = slots
        self.current = current
        self.pieces: dict[str, list[Piece]] = {}
        self._complete: set[str] = set()

    def copy(self) -> Filling:
        other = Filling(self.slots, self.current)
        other.pieces = {key: list(pieces) for key, pieces in self.pieces.items()}
        other._complete = set(self._complete)
        return other

    def add(self, found: Pieces) -> None:
        for key, piece in found.items():
            self.pieces.setdefault(key, []).append(piece)
            if piece.places is None or not self.missing(key):
                self._complete.add(key)

    def remove(self, found: Pieces) -> None:
        for key in found:
            self.pieces[key].pop()
            if not self.pieces[key]:
                del self.pieces[key]
            if key not in self.pieces or self.missing(key):
                self._complete.discard(key)

    def is_complete(self, key: str) -> bool:
        return key in self._complete

    def missing(self, key: str) -> int:
        """How many elements of a parameter with pieces are still unknown."""
        places = [piece.places for piece in self.pieces[key]]
        told = [own >= 0 for own in places if own is not None]
        return 0 if len(told) < len(places) else int((~np.logical_or.reduce(told)).sum())

    def may_keep(self, parameters: Iterable[Var]) -> bool:
        return all(self.slots[var.key].optional for var in parameters)

    def sources(self) -> set[str]:
        return {name for pieces in self.pieces.values() for piece in pieces for name in piece.entry.sources}

    def free(self, weight: Var) -> list[Var]:
        return [var for var in parameters_of(weight) if var.key not in self._complete]

    def kept(self, key: str) -> Piece:
        return Piece(steps.from_array(np.asarray(self.current(key))), is_kept=True)

    def array(self, key: str) -> Array:
        return values_of(joined(self.pieces[key])) if key in self.pieces else self.current(key)
