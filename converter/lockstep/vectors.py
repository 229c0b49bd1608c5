"""Options for the remaining sites: biases, scales, statistics, slopes, tokens. Later values confirm them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice, product, takewhile

import numpy as np

from converter.lockstep import cuts
from converter.lockstep.filling import Piece, widened
from converter.lockstep.permutations import find_permutation, signatures
from converter.lockstep.picking import orders, parts, picked, spreads, without_repeats
from converter.lockstep.sites import Family, Site, core, is_plain, table_of
from converter.lockstep.spots import Arrangement, Part, Spot
from converter.lockstep.tape import Kind, Role, Var
from converter.lockstep.turn import Claim, Freedom, Option, Outcome, Turn, node_name
from converter.tensor import Entry, squeezed, steps

_NEUTRAL = {Family.SHIFT: 0, Family.SCALE: 1}
_LAYERS = (Family.PRODUCT, Family.LOOKUP, Family.RECURRENT)
_MOST_NEARBY = 4
_MOST_OFFERS = 12


def vector_options(turn: Turn) -> Iterator[Option]:
    site, arrangement = turn.site, turn.spot.arrangement
    is_lenient, size = Freedom.VECTORS in turn.freedom, core(turn.site.weight).size
    if (
        arrangement
        and len(arrangement.parts) > 1
        and size == len(arrangement.picks)
        and site.family in _NEUTRAL
    ):
        yield Option("joined", partial(_joined, turn, arrangement))
        if not is_lenient:
            return
    if turn.spot.owed and site.family is Family.SHIFT and size == turn.spot.owed.tensor.size:
        yield Option("owed", partial(_owed, turn, turn.spot.owed))
        return
    direct = _fitting(turn, _ranked(turn, turn.direct))
    turn.rivals |= {Claim(offer) for offer in direct if offer.data[:1] == direct[0].data[:1]}
    turn.rivals = set({claim.site.node.origin: claim for claim in turn.rivals}.values())
    idle = [Option(("neutral", len(direct)), partial(_neutral, turn))] if site.family in _NEUTRAL else []
    # A mean or a variance stays neutral if a plainer parameter after it can take the weight.
    defers = bool(idle and direct) and _has_plainer_follower(turn) and not _are_both_derived(turn, direct[0])
    if is_lenient:
        yield from (
            Option(("aligned", at), partial(_aligned, turn, offer))
            for at, offer in enumerate(
                direct or _fitting(turn, _ranked(turn, turn.nearby, by_name=False))[:_MOST_NEARBY]
            )
        )
    yield from idle if defers else ()
    # A batch norm offers several routes, and the first fits the parameters best.
    firsts = list({offer.node.origin: offer for offer in direct[::-1]}.values())[::-1]
    yield from _taking(turn, "direct", direct if is_lenient else firsts, is_lenient)
    if any(len(var.readers) > 1 for var in site.data):
        # One branch of an activation that the model spells out, and the file holds as one operation.
        yield from guesses(
            turn, [offer for offer in _ranked(turn, turn.direct) if offer.family is Family.OTHER], "branch"
        )
    is_settled = turn.spot.is_exact and bool(direct or (idle and len(squeezed(core(site.weight).shape)) < 2))
    yield from idle if is_settled and not defers and (is_lenient or not direct) else ()
    if is_lenient or not is_settled:
        yield from (
            each.marked(is_far_fetched=is_settled) for each in _distant_options(turn, direct, is_lenient)
        )
        yield from () if is_settled else idle


def _distant_options(turn: Turn, direct: Sequence[Site], is_lenient: bool) -> Iterator[Option]:
    site = turn.site
    others = [offer for offer in _ranked(turn, turn.nearby, by_name=False) if offer not in direct]
    alike = _fitting(turn, others)
    alike = turn.by_name(alike[: _MOST_OFFERS if is_lenient or not site.data else _MOST_NEARBY])
    turn.rivals |= {Claim(offer) for offer in alike if _follow_one_value(offer, alike[0])}
    # An operation of another kind that comes first, such as a PRelu, may be what the model spells out.
    sooner = takewhile(lambda offer: offer not in alike, others) if alike and site.data else ()
    yield from guesses(
        turn, [offer for offer in sooner if offer.family is Family.OTHER][:_MOST_NEARBY], "sooner"
    )
    yield from _taking(turn, "nearby", alike, is_lenient)
    unlike = [
        offer
        for offer in others
        if offer not in alike and offer.family not in _LAYERS and (is_lenient or offer.family is Family.OTHER)
    ]
    yield from guesses(turn, [*([*direct, *alike] if is_lenient else ()), *unlike][:_MOST_OFFERS])
    if is_lenient:
        yield from _taking(turn, "unlike", unlike[:_MOST_OFFERS], True)
        yield from _taking(turn, "negated", [*direct, *others][:_MOST_OFFERS], False, sign=-1)
        taken = [
            offer for offer in turn.nearby if offer.family not in _LAYERS and offer not in (*direct, *others)
        ]
        yield from _taking(turn, "shared", taken[:_MOST_NEARBY], True)


def _fitting(turn: Turn, offers: Sequence[Site]) -> list[Site]:
    return [offer for offer in offers if _is_alike(turn.site, offer) and _fits(turn, offer)]


def guesses(turn: Turn, offers: Sequence[Site], tier: str = "guessed") -> Iterator[Option]:
    """The parameters take stored tensors as they are, whatever value that gives the site."""
    owners = {
        entry.sources: (entry, offer)
        for offer in offers[::-1]
        for entry in turn.stage.probe.stored(offer.weight)
    }
    stored = [entry for entry, _ in reversed(owners.values())]
    every = turn.stage.solver.assignments(turn.free, stored)
    if len(turn.free) == 1:
        (var,) = turn.free
        repeated = (form for entry in stored if entry.tensor.size > 1 for form in spreads(entry, var.shape))
        every = chain(every, ({var.key or "": Piece(form)} for form in repeated))
    for at, pieces in enumerate(islice(every, _MOST_OFFERS)):
        used = [owners[piece.entry.sources][1] for piece in pieces.values() if piece.entry.sources in owners]
        if used:
            evidence = f"later values agree with the weight of {node_name(used[0])}"
            spot = Spot(tuple(offer.node.output for offer in used))
            yield Option((tier, at), partial(Outcome, pieces, evidence, tuple(map(Claim, used)), spot))


def _ranked(turn: Turn, sites: Sequence[Site], by_name: bool = True) -> list[Site]:
    """A slice of a tensor may be taken while another layer holds the rest."""
    arrangement = turn.spot.arrangement
    is_partial = arrangement is not None and len(arrangement.picks) < sum(
        part.width for part in arrangement.parts
    )
    found = [s for s in sites if s.family not in _LAYERS and (is_partial or turn.is_available(_claim(s)))]
    if not by_name or len(found) < 2:
        return found
    count = len(turn.free)
    return sorted(turn.by_name(found), key=lambda offer: len(turn.stage.probe.stored(offer.weight)) != count)


def _claim(offer: Site) -> Claim:
    """The rows of a table are spoken for with the table."""
    table = table_of(offer.weight)
    return Claim(offer if table is None else Site(table, 0, Family.LOOKUP))


def _is_alike(site: Site, offer: Site) -> bool:
    return site.family is offer.family or site.family is Family.OTHER


def _fits(turn: Turn, offer: Site) -> bool:
    """One number is a model's own constant far more often than a weight for every feature."""
    size = core(offer.weight).size
    return (size > 1 or core(turn.site.weight).size == 1) and next(_placements(turn, offer), None) is not None


def _follow_one_value(one: Site, other: Site) -> bool:
    """As the scales of two norms of one input do."""
    starts = [[var.node.inputs[:1] if var.node else [var] for var in site.data[:1]] for site in (one, other)]
    return starts[0] == starts[1]


def _are_both_derived(turn: Turn, offer: Site) -> bool:
    is_statistic = offer.node.name == "BatchNormalization" or offer.is_inverse == turn.site.is_inverse is True
    return (
        is_statistic
        or not is_plain(offer.weight)
        or (bool(turn.stage.probe.entry(core(offer.weight)).history) and len(turn.free) > 1)
    )


def _has_plainer_follower(turn: Turn) -> bool:
    site = turn.site
    if is_plain(site.weight) and not site.is_inverse:
        return False
    for node in cuts.following(site.node.output):
        for at, weight in enumerate(node.inputs):
            later = Site(node, at, site.family)
            is_same_family = node.kind is (Kind.ADD if site.family is Family.SHIFT else Kind.MULTIPLY)
            if is_same_family and weight.role is Role.WEIGHT and is_plain(later.weight):
                return core(weight).size == core(site.weight).size and bool(turn.stage.filling.free(weight))
    return False


def _value(turn: Turn, offer: Site) -> Entry:
    """The offer's weight, as our operation must be given it."""
    entry, site = turn.stage.probe.entry(core(offer.weight)), turn.site
    if site.is_inverse == offer.is_inverse or (site.family is not offer.family and site.family in _NEUTRAL):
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


def _placements(turn: Turn, offer: Site) -> Iterator[Entry]:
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


def _taking(
    turn: Turn, tier: str, offers: Sequence[Site], is_lenient: bool, sign: int = 1
) -> Iterator[Option]:
    for rank, offer in enumerate(offers):
        for at, entry in enumerate(islice(_placements(turn, offer), None if is_lenient else 2)):
            signed = entry if sign == 1 else steps.scale(entry, sign)
            yield Option((tier, rank, at), partial(_take, turn, offer, signed, turn.spot.arrangement))


def _take(turn: Turn, offer: Site, entry: Entry, arrangement: Arrangement | None) -> Outcome | None:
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
    return Outcome(pieces, evidence, (_claim(offer),), Spot((offer.node.output,), is_direct, arrangement))


def _neutral(turn: Turn) -> Outcome | None:
    site, weight = turn.site, core(turn.site.weight)
    pieces = turn.solved(weight, steps.fill(_NEUTRAL[site.family], weight.shape), ())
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


def _owed(turn: Turn, bias: Entry) -> Outcome | None:
    weight = core(turn.site.weight)
    entry = steps.reshape(steps.scale(bias, -1) if turn.site.is_inverse else bias, weight.shape)
    pieces = turn.solved(weight, entry, ())
    return (
        pieces and Outcome(pieces, "the steps after its layer, folded", spot=turn.spot._replace(owed=None))
    ) or None


def _joined(turn: Turn, arrangement: Arrangement) -> Outcome | None:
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
            else steps.fill(_NEUTRAL[family], [part.width])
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


def _aligned(turn: Turn, offer: Site) -> Outcome | None:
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
    return _take(turn, offer, entry, Arrangement((Part(offer.node.output, weight.size),), places))


def _feature_values(site: Site) -> list[tuple[Var, list[int]]]:
    """The nearest values before a site that have its weight's features, and their axes.

    A norm's scale may meet only the statistics of those.
    """
    shape = site.weight.shape
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    values = site.data[:1]
    for var in values:
        if var.node and not var.node.is_layer and len(values) < _MOST_OFFERS * 2:
            values += (v for v in var.node.inputs if v.role is Role.ACTIVATION and v not in values)
    fitting = (
        v for v in values if all(-axis <= len(v.shape) and v.shape[axis] == shape[axis] for axis in axes)
    )
    return [(var, axes) for var in islice(fitting, _MOST_NEARBY)]
