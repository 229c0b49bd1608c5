"""Resizing as lookups along one axis after another, for each of ONNX's ways to place the samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import lookups, shaping
from converter.generation.primitives.maps import Sampling, are_whole
from converter.generation.program import Shape, Var, syms
from converter.generation.sizes import exact_quotient, larger, opaque


def _resize(x: Var, shape: Shape, scales: Sequence[Any] | None, is_spatial: bool, **stated: Any) -> Var:
    sampling = Sampling(**stated)
    for axis, (before, after) in enumerate(zip(x.shape, shape)):
        scale = scales[axis] if scales else _ratio(after, before)
        if scale == 1:
            continue
        if sampling.repeats and are_whole([scale]):
            x = shaping.repeat(x, int(scale), axis)
        else:
            x = _sampled(x, axis, _places(before, after, scale, sampling.coordinates), sampling)
    return x


def _ratio(top: Any, bottom: Any) -> Any:
    if not syms([top, bottom]):
        return top / bottom
    return exact_quotient(top, bottom) or opaque("x / y", top, bottom, is_whole=False)


def _places(before: Any, after: Any, scale: Any, coordinates: str) -> Var:
    """Where in the input each output lies."""
    steps = shaping.arange(0, after, 1, "float32")
    if coordinates == "align_corners":
        return ar.div(ar.mul(steps, before - 1), larger(after - 1, 1))
    if coordinates == "asymmetric":
        return ar.div(steps, scale)
    centres = ar.div(ar.add(steps, 0.5), scale)
    if coordinates == "tf_half_pixel_for_nn":
        return centres
    if coordinates == "half_pixel_symmetric":
        centres = ar.add(centres, (before - _ratio(after, scale)) * 0.5)
    places = ar.sub(centres, 0.5)
    if coordinates == "pytorch_half_pixel":
        return ar.mul(
            places, opaque("float(x > y)", after, 1, is_whole=False) if syms(after) else int(after > 1)
        )
    return places


def _sampled(x: Var, axis: int, places: Var, sampling: Sampling) -> Var:
    last = x.shape[axis] - 1

    def at(whole: Var) -> Var:
        return lookups.take(x, ar.cast(ar.clip(whole, 0, last), "int64"), axis)

    def along(weights: Var) -> Var:
        return shaping.reshape(weights, [*weights.shape, *[1] * (x.rank - 1 - axis)])

    if sampling.mode == "nearest":
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(sampling.rounding, 0)
        goes_up = sampling.rounding in ("ceil", "round_prefer_floor")
        return at(ar.elementwise("ceil" if goes_up else "floor", x=ar.add(places, shift)))
    below = ar.floor(places)
    part = ar.sub(places, below)
    if sampling.mode == "linear":
        return ar.add(
            ar.mul(at(below), along(ar.sub(1.0, part))), ar.mul(at(ar.add(below, 1.0)), along(part))
        )
    taps = [ar.add(below, float(offset)) for offset in range(-1, 3)]
    weights = [
        _cubic(ar.absolute(ar.sub(part, offset)), offset in (0, 1), sampling.cubic) for offset in range(-1, 3)
    ]
    if sampling.excludes_outside:
        weights = [
            ar.where(ar.equal(tap, ar.clip(tap, 0, last)), each, 0.0) for tap, each in zip(taps, weights)
        ]
        weights = [ar.div(each, reduce(ar.add, weights)) for each in weights]
    return reduce(ar.add, (ar.mul(at(tap), along(each)) for tap, each in zip(taps, weights)))


def _cubic(distance: Var, is_near: bool, a: float) -> Var:
    """Keys' kernel."""
    first, *others = (a + 2, -a - 3, 0, 1) if is_near else (a, -5 * a, 8 * a, -4 * a)
    result = ar.add(ar.mul(distance, first), others[0])
    for factor in others[1:]:
        result = ar.add(ar.mul(result, distance), factor)
    return result


EXPANSIONS: dict[str, Callable[..., Any]] = {"resize": _resize}
