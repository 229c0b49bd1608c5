"""The ways to fill a bias, a scale or the like: with an ONNX site's weight, with several, or with none."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice, product

import numpy as np

from converter.lockstep.filling import widened
from converter.lockstep.permutations import find_permutation, signatures
from converter.lockstep.picking import orders, parts, picked, spreads, without_repeats
from converter.lockstep.sites import Family, Site, core, table_of
from converter.lockstep.spots import Arrangement, Part, Spot
from converter.lockstep.tape import Kind, Role, Var
from converter.lockstep.turn import Claim, Freedom, Outcome, Turn, node_name
from converter.tensor import Entry, squeezed, steps

NEUTRAL = {Family.SHIFT: 0, Family.SCALE: 1}
_FARTHEST = 24
_MOST_VALUES = 4


def claim_on(offer: Site) -> Claim:
    """The rows of a table are spoken for with the table."""
    table = table_of(offer.weight)
    return Claim(offer if table is None else Site(table, 0, Family.LOOKUP))


def _value(turn: Turn, offer: Site) -> Entry:
    """The offer's weight, as our operation must be given it."""
    entry, site = turn.stage.probe.entry(core(offer.weight)), turn.site
    if site.is_inverse == offer.is_inverse or (site.family is not offer.family and site.family in NEUTRAL):
        return entry
    if offer.family is Family.SCALE:
        return steps.function(widened(entry), "reciprocal")
    return steps.scale(entry, -1)


def _arranged(entry: Entry, arrangement: Arrangement | None, size: int, family: Family) -> Entry:
    """A weight for each feature follows the features. One for each head follows the first head."""
    if arrangement is None or len(arrangement.parts) > 1:
        return entry
    (part,), picks = arrangement.parts, arrangement.picks
    if (entry.tensor.size, size) == (part.width, len(picks)):
        entry = picked(steps.reshape(entry, [-1]), 0, picks)
        return (
            steps.scale(widened(entry), part.factor) if family is Family.SHIFT and part.factor != 1 else entry
        )
    if entry.tensor.size == size and len(picks) % size == 0:
        first = picks[:size] - picks[:size].min()
        if first.max() == size - 1:
            return picked(steps.reshape(entry, [-1]), 0, first)
    return entry


def placements(turn: Turn, offer: Site) -> Iterator[Entry]:
    weight, source = core(turn.site.weight), core(offer.weight)
    entry = _arranged(_value(turn, offer), turn.spot.arrangement, weight.size, turn.site.family)
    if entry.tensor.size > weight.size and entry.tensor.shape == source.shape:
        entry = without_repeats(entry, turn.stage.probe.array(source), weight.size)
    is_table = len(squeezed(entry.tensor.shape)) > 1 and (
        turn.site.family is Family.OTHER or Freedom.VECTORS in turn.freedom
    )
    return chain(
        orders(entry, weight.shape),
        spreads(entry, weight.shape),
        parts(entry, weight.shape) if is_table else (),
    )


def taken(turn: Turn, offer: Site, entry: Entry, arrangement: Arrangement | None) -> Outcome | None:
    pieces = turn.solved(core(turn.site.weight), entry, [offer.weight])
    if pieces is None:
        turn.remarks.append(f"no values of its parameters give the weight of {node_name(offer)}")
        return None
    is_direct = offer in turn.direct and len(turn.site.node.inputs) == 2 and turn.site.family is offer.family
    evidence = (
        f"it gets the input of {node_name(offer)}"
        if is_direct
        else f"later values agree with {node_name(offer)}"
    )
    return Outcome(pieces, evidence, (claim_on(offer),), Spot((offer.node.output,), is_direct, arrangement))


def neutral(turn: Turn) -> Outcome | None:
    site, weight = turn.site, core(turn.site.weight)
    pieces = turn.solved(weight, steps.fill(NEUTRAL[site.family], weight.shape), ())
    if pieces is None or any(
        piece.places is not None and piece.places.min() < 0 for piece in pieces.values()
    ):
        return None
    is_unchanged = site.data[0].shape == site.node.output.shape and (
        site.position or site.node.kind in (Kind.ADD, Kind.MULTIPLY)
    )
    results = [turn.stage.replay.value(site.data[0])] if is_unchanged else None
    return Outcome(
        pieces, "the file has no such step", spot=turn.spot if is_unchanged else None, results=results
    )


def owed(turn: Turn, bias: Entry) -> Outcome | None:
    weight = core(turn.site.weight)
    entry = steps.reshape(steps.scale(bias, -1) if turn.site.is_inverse else bias, weight.shape)
    pieces = turn.solved(weight, entry, ())
    return (
        pieces and Outcome(pieces, "the steps after its layer, folded", spot=turn.spot._replace(owed=None))
    ) or None


def joined(turn: Turn, arrangement: Arrangement) -> Outcome | None:
    """After a product that joins several ONNX layers, each has its own weight here, or none."""
    family, weight = turn.site.family, core(turn.site.weight)
    entries, offers, moved = [], [], []
    for part in arrangement.parts:
        fitting = (
            s
            for s in turn.stage.onnx.direct([part.tip])
            if s.family is family and core(s.weight).size == part.width
        )
        offer = next(fitting, None)
        entry = (
            steps.reshape(widened(_value(turn, offer)), [-1])
            if offer
            else steps.fill(NEUTRAL[family], [part.width])
        )
        entries.append(
            steps.scale(entry, part.factor) if family is Family.SHIFT and part.factor != 1 else entry
        )
        offers += [offer] if offer else []
        moved.append(part._replace(tip=offer.node.output) if offer else part)
    entry = steps.reshape(picked(steps.concat(entries, 0), 0, arrangement.picks), weight.shape)
    pieces = turn.solved(weight, entry, (offer.weight for offer in offers))
    if pieces is None:
        return None
    spot = Spot(tuple(part.tip for part in moved), True, Arrangement(tuple(moved), arrangement.picks))
    evidence = (
        f"it gets the inputs of {' and '.join(map(node_name, offers))}"
        if offers
        else "the file has no such step"
    )
    return Outcome(pieces, evidence, spot=spot)


def aligned(turn: Turn, offer: Site) -> Outcome | None:
    """The input has the right values in another order, so the weight follows them."""
    stage, weight = turn.stage, core(turn.site.weight)
    if weight.size != core(offer.weight).size:
        return None
    ours = [signatures(stage.replay.array(var), axes) for var, axes in _feature_values(turn.site)]
    theirs = [
        signatures(stage.probe.array(var), axes)
        for var, axes in _feature_values(offer)
        if stage.probe.has_array(var)
    ]
    found = (find_permutation(one, other, stage.locator.tolerance) for one, other in product(ours, theirs))
    places = next((places for places in found if places is not None), None)
    if places is None or (np.diff(places) == 1).all():
        return None
    entry = steps.reshape(picked(steps.reshape(_value(turn, offer), [-1]), 0, places), weight.shape)
    return taken(turn, offer, entry, Arrangement((Part(offer.node.output, weight.size),), places))


def _feature_values(site: Site) -> list[tuple[Var, list[int]]]:
    """The nearest values before a site that have its weight's features, and their axes.

    A norm's scale may meet only the statistics of those.
    """
    shape = site.weight.shape
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    values = site.data[:1]
    for var in values:
        if var.node and not var.node.is_layer and len(values) < _FARTHEST:
            values += (v for v in var.node.inputs if v.role is Role.ACTIVATION and v not in values)
    fitting = (
        v for v in values if all(-axis <= len(v.shape) and v.shape[axis] == shape[axis] for axis in axes)
    )
    return [(var, axes) for var in islice(fitting, _MOST_VALUES)]
