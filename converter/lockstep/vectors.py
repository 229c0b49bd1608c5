"""Options for the remaining sites: biases, scales, statistics, slopes, tokens. Later values confirm them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice, takewhile

from converter.lockstep import cuts, vector_fills
from converter.lockstep.filling import Piece
from converter.lockstep.picking import spreads
from converter.lockstep.sites import Family, Site, core, is_plain
from converter.lockstep.spots import Spot
from converter.lockstep.tape import Kind, Role
from converter.lockstep.turn import Claim, Freedom, Option, Outcome, Turn, node_name
from converter.lockstep.vector_fills import NEUTRAL
from converter.tensor import squeezed, steps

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
        and site.family in NEUTRAL
    ):
        yield Option("joined", partial(vector_fills.joined, turn, arrangement))
        if not is_lenient:
            return
    if turn.spot.owed and site.family is Family.SHIFT and size == turn.spot.owed.tensor.size:
        yield Option("owed", partial(vector_fills.owed, turn, turn.spot.owed))
        return
    direct = _fitting(turn, _ranked(turn, turn.direct))
    turn.rivals |= set(map(Claim, _first_routes([s for s in direct if s.data[:1] == direct[0].data[:1]])))
    idle = (
        [Option(("neutral", len(direct)), partial(vector_fills.neutral, turn))]
        if site.family in NEUTRAL
        else []
    )
    # A mean or a variance stays neutral if a plainer parameter after it can take the weight.
    defers = bool(idle and direct) and _has_plainer_follower(turn) and not _are_both_derived(turn, direct[0])
    if is_lenient:
        yield from (
            Option(("aligned", at), partial(vector_fills.aligned, turn, offer))
            for at, offer in enumerate(
                direct or _fitting(turn, _ranked(turn, turn.nearby, by_name=False))[:_MOST_NEARBY]
            )
        )
    yield from idle if defers else ()
    yield from _taking(turn, "direct", direct if is_lenient else _first_routes(direct), is_lenient)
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


def _first_routes(offers: Sequence[Site]) -> list[Site]:
    """A batch norm offers several routes, and the first fits the parameters best."""
    return list({offer.node.origin: offer for offer in offers[::-1]}.values())[::-1]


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
        # A recurrent layer's gates, repeated, are never those of a wider one.
        spreadable = (
            e for e in stored if e.tensor.size > 1 and owners[e.sources][1].family is not Family.RECURRENT
        )
        repeated = (form for entry in spreadable for form in spreads(entry, var.shape))
        every = chain(every, ({var.key: Piece(form)} for form in repeated))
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
    found = [
        s
        for s in sites
        if s.family not in _LAYERS and (is_partial or turn.is_available(vector_fills.claim_on(s)))
    ]
    if not by_name or len(found) < 2:
        return found
    count = len(turn.free)
    return sorted(turn.by_name(found), key=lambda offer: len(turn.stage.probe.stored(offer.weight)) != count)


def _is_alike(site: Site, offer: Site) -> bool:
    return site.family is offer.family or site.family is Family.OTHER


def _fits(turn: Turn, offer: Site) -> bool:
    """One number is a model's own constant far more often than a weight for every feature."""
    size = core(offer.weight).size
    return (size > 1 or core(turn.site.weight).size == 1) and next(
        vector_fills.placements(turn, offer), None
    ) is not None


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
        for weight in node.inputs:
            is_same_family = node.kind is (Kind.ADD if site.family is Family.SHIFT else Kind.MULTIPLY)
            if is_same_family and weight.role is Role.WEIGHT and is_plain(weight):
                return core(weight).size == core(site.weight).size and bool(turn.stage.filling.free(weight))
    return False


def _taking(
    turn: Turn, tier: str, offers: Sequence[Site], is_lenient: bool, sign: int = 1
) -> Iterator[Option]:
    for rank, offer in enumerate(offers):
        for at, entry in enumerate(islice(vector_fills.placements(turn, offer), None if is_lenient else 2)):
            signed = entry if sign == 1 else steps.scale(entry, sign)
            yield Option(
                (tier, rank, at), partial(vector_fills.taken, turn, offer, signed, turn.spot.arrangement)
            )
