"""Pairs a port's outputs with the ONNX model's."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice, product

import numpy as np

from converter.errors import MatchError
from converter.proof.given import Trial
from converter.tensor import Array, Shape

# A mask's "minus infinity" is often a huge finite number, which must not set the scale.
_LARGEST_SIGNAL = 1e8
_MOST_PAIRINGS = 6
_NOWHERE = "."
_CACHE = re.compile(r"present([._]|\d|$)")


def output_pairings(
    expected: Mapping[str, Shape], actual: Mapping[str, Shape], trial: Trial, may_move: bool
) -> Iterator[dict[str, str]]:
    """For each ONNX output, its place in the model's result: the likeliest way first.

    With `may_move`, the channels may lie elsewhere. Raises MatchError if an output has no counterpart.
    """
    first = likeliest_pairing(expected, actual, trial, may_move)
    lacking = [
        name
        for name, place in first.items()
        if place not in actual or not _orders(actual[place], expected[name], may_move)
    ]
    if lacking:
        returned = ", ".join(
            f"{place or 'one array'} {list(shape)}" for place, shape in islice(actual.items(), 8)
        )
        raise MatchError(
            *(
                f"your model returns nothing that fits the output {name!r} {list(expected[name])}; "
                f"it returns {returned or 'no array'}"
                for name in lacking
            ),
            advice_on_outputs([name for name in first if name not in lacking]),
        )
    return islice(_alternatives(first, expected, actual, may_move), _MOST_PAIRINGS)


def likeliest_pairing(
    expected: Mapping[str, Shape], actual: Mapping[str, Shape], trial: Trial, may_move: bool
) -> dict[str, str]:
    """By name, and the rest in order. What nothing fits gets a place that is left, if there is one."""
    chosen = trial.chosen_outputs
    names = [name for name in expected if not chosen or name in chosen or name.rpartition(".")[0] in chosen]
    # A decoder gives an empty cache in the place of one that it has not changed.
    names = [name for name in names if 0 not in expected[name] or not _CACHE.match(name)] or names
    pairing = {name: name for name in names if _is_named(name, actual)}
    free = dict.fromkeys(place for place in actual if not _is_named(place, expected))
    for name in names:
        fitting = (place for place in free if _orders(actual[place], expected[name], may_move))
        if name not in pairing and (place := next(fitting, None)) is not None:
            pairing[name] = place
            del free[place]
    needed = [name for name in names if name in pairing or chosen or not _CACHE.match(name)] or names
    left = iter(free)
    return {name: pairing[name] if name in pairing else next(left, _NOWHERE) for name in needed}


def advice_on_outputs(paired: Sequence[str]) -> str:
    flags = " ".join(f"--outputs {shlex.quote(name)}" for name in paired if not _CACHE.match(name))
    return f"to compare only some of the ONNX outputs, name them: {flags or '--outputs NAME'}"


def _alternatives(
    first: dict[str, str], expected: Mapping[str, Shape], actual: Mapping[str, Shape], may_move: bool
) -> Iterator[dict[str, str]]:
    """Other choices among the places that fit. Outputs of one shape keep their order."""
    yield first
    groups: dict[Shape, list[str]] = {}
    for name in first:
        if not _is_named(name, actual) and not _CACHE.match(name):
            groups.setdefault(expected[name], []).append(name)
    free = [place for place in actual if not _is_named(place, expected)]
    choices = []
    for shape, names in groups.items():
        fitting = [place for place in free if _orders(actual[place], shape, may_move)]
        chosen = islice(combinations(fitting, len(names)), _MOST_PAIRINGS)
        choices.append([dict(zip(names, places)) for places in chosen])
    for parts in islice(product(*choices), _MOST_PAIRINGS**2):
        other = first | {name: place for part in parts for name, place in part.items()}
        if other != first and len(set(other.values())) == len(other):
            yield other


def _is_named(name: str, others: Mapping[str, Shape]) -> bool:
    """A number is a position in a tuple on one side, and an exporter's count on the other."""
    return name in others and not name.isdecimal()


def aligned(array: Array, shape: Shape, may_move: bool) -> list[Array]:
    """The ways to give a port's output that shape."""
    return [array.transpose(order).reshape(shape) for order in _orders(array.shape, shape, may_move)]


def _orders(given: Shape, wanted: Shape, may_move: bool) -> list[tuple[int, ...]]:
    axes = tuple(range(len(given)))
    orders = [axes]
    if may_move and len(axes) > 2:
        orders += dict.fromkeys([(0, axes[-1], *axes[1:-1]), (0, *axes[2:], 1)])
    lengths = [length for length in wanted if length != 1]
    return [order for order in orders if [given[axis] for axis in order if given[axis] != 1] == lengths]


def axis_orders(array: Array) -> list[Array]:
    """The array as it is, and with its channels moved to the other end."""
    return [array, np.moveaxis(array, -1, 1), np.moveaxis(array, 1, -1)] if array.ndim > 2 else [array]


def scale_of(array: Array) -> float:
    magnitudes = np.abs(_real(array))
    return float(np.max(magnitudes, initial=0, where=magnitudes < _LARGEST_SIGNAL))


def errors_of(expected: Array, actual: Array) -> Array:
    """Equal infinities agree. A NaN agrees with nothing."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.asarray(np.abs(_real(expected) - _real(actual)))
    if not np.isfinite(errors).all():
        errors[np.isnan(errors)] = math.inf
        errors[expected == actual] = 0
    return errors


def largest_error(expected: Array, actual: Array) -> float:
    return float(np.max(errors_of(expected, actual), initial=0))


def _real(array: Array) -> Array:
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)
