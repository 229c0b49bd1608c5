"""Sampling on a grid, and the choice among a detector's boxes."""

from __future__ import annotations

from functools import reduce
from itertools import product
from typing import Any

from converter.generation.batching import batch_in, keep_apart
from converter.generation.building import emit
from converter.generation.lowering.call import Call, Rule
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import lookups, shaping
from converter.generation.program import Type, UnsupportedError, Var
from converter.generation.sizes import unknown


def _taps(place: Var, size: Any, mode: str, padding: str, aligns: bool) -> list[tuple[Var, Any]]:
    """Along one axis: the positions to read, each with its weight. `place` runs from -1 to 1."""
    margin = 0.0 if aligns else 0.5
    span = size - 1 if aligns else size
    place = ar.mul(ar.mul(ar.add(place, 1.0), 0.5), span)
    if padding == "reflection":
        place = ar.sub(span, ar.absolute(ar.sub(ar.mod(ar.absolute(place), 2 * span), span)))
    place = ar.sub(place, margin)
    place = place if padding == "zeros" else ar.clip(place, 0, size - 1)
    taps: list[tuple[Var, Any]] = [(ar.elementwise("round", x=place), 1.0)]
    if mode != "nearest":
        part = ar.sub(place, below := ar.floor(place))
        taps = [(below, ar.sub(1.0, part)), (ar.add(below, 1.0), part)]
    inside = [ar.clip(tap, 0, size - 1) for tap, _ in taps]
    if padding == "zeros":
        taps = [
            (tap, ar.where(ar.equal(tap, held), weight, 0.0, tap.dtype))
            for (tap, weight), held in zip(taps, inside)
        ]
    return [(ar.cast(held, "int64"), weight) for (_, weight), held in zip(taps, inside)]


def _grid_sample(call: Call) -> Var:
    x, grid, mode = call.array(), call.array(1), call.choice("mode", "linear", "bilinear", "nearest")
    if not x.is_float:
        raise UnsupportedError("sampling of integers cannot be written")
    keep_apart([*x.shape[1:], *grid.shape[1:]])
    if batch_in(batch := ar.merged(x.shape[0], grid.shape[0])):
        x, grid = (shaping.broadcast(each, (batch, *each.shape[1:])) for each in (x, grid))
    settings = (
        mode,
        call.choice("padding_mode", "zeros", "border", "reflection"),
        bool(call.get("align_corners")),
    )
    axes = [_taps(shaping.select(grid, -1, -1 - at), size, *settings) for at, size in enumerate(x.shape[2:])]
    samples, pixels = lookups.positions(grid.shape[:-1], 0), shaping.move_axis(x, 1, -1)
    terms = []
    for corner in product(*axes):
        term = lookups.gather(pixels, [samples, *(index for index, _ in corner)])
        weights = [weight for _, weight in corner if isinstance(weight, Var)]
        terms.append(ar.mul(term, shaping.unsqueeze(reduce(ar.mul, weights), [-1])) if weights else term)
    return shaping.move_axis(reduce(ar.add, terms), -1, 1)


def _suppression(call: Call) -> Var:
    boxes, scores = call.array(), call.array(1)
    keep_apart([*boxes.shape, *scores.shape])
    halves = [shaping.part(boxes, -1, start, start + 2) for start in (0, 2)]
    if call.get("center_point_box"):
        halves = [side(halves[0], ar.mul(halves[1], 0.5)) for side in (ar.sub, ar.add)]
    limits = {"most": call.number(2, default=0), "overlap": call.number(3, default=0.0)}
    corners = {"low": ar.minimum(*halves), "high": ar.maximum(*halves)}
    type, floor = Type("int64", (unknown("count"), 3)), call.number(4, default=float("-inf"))
    return emit("best_boxes", type, **corners, scores=scores, **limits, floor=floor)


RULES: dict[str, Rule] = {"GridSample": _grid_sample, "NonMaxSuppression": _suppression}
