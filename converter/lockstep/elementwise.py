"""Undoes a function that works element by element, and that is known only by running it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from converter.lockstep.filling import Piece, values_of, whole, widened
from converter.lockstep.picking import without_repeats
from converter.lockstep.tape import Var
from converter.tensor import Array, Entry, steps

SOLVED = 5e-5
_LARGE = 2.0**24


def _power(exponent: float) -> Callable[[Entry], Entry]:
    return lambda entry: steps.power(entry, exponent)


def _functions(*names: str) -> Callable[[Entry], Entry]:
    def apply(entry: Entry) -> Entry:
        for name in names:
            entry = steps.function(entry, name)
        return entry

    return apply


def _logit(entry: Entry) -> Entry:
    return steps.scale(steps.function(steps.add(steps.function(entry, "reciprocal"), -1), "log"), -1)


# For a clamp or a normalisation, a value is its own inverse. Then: 1/x, roots, squares, exp, log,
# tanh, softplus and sigmoid.
_INVERSES: tuple[Callable[[Entry], Entry], ...] = (
    _functions(),
    _functions("reciprocal"),
    *map(_power, (-2, 2, 0.5, -0.5)),
    *map(_functions, ("log", "exp", "arctanh")),
    _functions("expm1", "log"),
    _logit,
)


def short(number: float, within: float = 2e-7) -> float:
    """The decimal that was probably typed."""
    options = (float(f"{number:.{digits}g}") for digits in range(1, 9))
    return next((option for option in options if abs(option - number) <= within * abs(number)), number)


def is_close(found: Array, wanted: Array, tolerance: float) -> bool:
    with np.errstate(all="ignore"):
        sizes = np.abs(wanted)
        allowed = tolerance * (sizes + 0.2 * sizes.max(initial=0, where=sizes < 1e3))
        return found.shape == wanted.shape and bool(
            ((np.abs(found - wanted) <= allowed) | (found == wanted)).all()
        )


def undone(forward: Callable[[Array | float], Array], piece: Piece, var: Var, source: Var) -> Iterator[Piece]:
    """What `source` must be for `var`, which `forward` makes from it, to be the piece."""
    with np.errstate(all="ignore"):
        offset = forward(0)
        slope = (forward(_LARGE) - offset) / _LARGE
        is_affine = is_close(forward(-0.75), offset - 0.75 * slope, SOLVED) and np.isfinite(slope).all()
    if is_affine:
        yield _narrowed(_affine_undone(piece, slope, offset), var, source)
    elif var.size == source.size:
        wanted = values_of(piece)
        for inverse in _INVERSES:
            candidate = piece._replace(entry=inverse(widened(piece.entry)))
            array = values_of(candidate).reshape(source.shape)
            if np.isfinite(array).all() and is_close(forward(array), wanted, SOLVED):
                yield _narrowed(candidate, var, source)
                return


def _affine_undone(piece: Piece, slope: Array, offset: Array) -> Piece:
    for step, operand, neutral in ((steps.subtract, offset, 0), (steps.divide, np.where(slope, slope, 1), 1)):
        first = float(operand.flat[0])
        if (operand == neutral).all():
            continue
        if (operand == first).all():
            piece = piece._replace(entry=step(widened(piece.entry), short(first)))
            continue
        entry = step(widened(whole(piece)), without_repeats(steps.from_array(operand), operand, 1))
        told = None if piece.places is None else np.where(piece.places < 0, -1, _numbered(operand.shape))
        piece = Piece(entry, told)
    return piece


def _numbered(shape: Sequence[int]) -> Array:
    return np.arange(int(np.prod(shape))).reshape(shape)


def _narrowed(piece: Piece, var: Var, source: Var) -> Piece:
    """Undoes the broadcasting of `source` to the shape of `var`."""
    if piece.places is None and var.size == source.size:
        return Piece(steps.reshape(piece.entry, source.shape))
    places = _numbered(var.shape) if piece.places is None else piece.places
    if var.size != source.size:
        padded = (1,) * (len(var.shape) - len(source.shape)) + source.shape
        places = places[tuple(slice(length) for length in padded)]
    return Piece(piece.entry, places.reshape(source.shape))
