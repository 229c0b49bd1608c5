"""Options for a matrix product or a conv. One counts if it gives the output that its ONNX node gave."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from math import prod

import numpy as np

from converter.lockstep.blueprints import Blueprint, Designer, Kernel, kernels, repeated_like
from converter.lockstep.elementwise import short
from converter.lockstep.filling import floats, widened
from converter.lockstep.fingerprints import Fingerprint, crops, fingerprint
from converter.lockstep.folding import Fold, folds
from converter.lockstep.permutations import agree, find_permutation, signatures, swapped
from converter.lockstep.picking import picked
from converter.lockstep.sites import Family, Site
from converter.lockstep.spots import Arrangement, Part, Spot
from converter.lockstep.turn import Claim, Freedom, Option, Outcome, Turn, node_name
from converter.proof.drift import samples_agree
from converter.proof.outputs import axis_orders
from converter.tensor import Array, Entry, steps


def product_options(turn: Turn) -> Iterator[Option]:
    designer, plain = Designer(turn), list[tuple[Hashable, Blueprint]]()
    for key, blueprint in _blueprints(turn, designer):
        plain.append((key, blueprint))
        # Queries and keys are rotated alike, so the first of them decides for the other.
        rotation = _sibling_rotation(turn)
        rotated = rotation and designer.rotations(blueprint).get(rotation)
        yield Option(key, partial(_attempt, turn, rotated or blueprint))
    yield from (Option((key, "aligned"), partial(_aligned, turn, blueprint)) for key, blueprint in plain)
    for key, blueprint in plain if Freedom.KERNELS in turn.freedom else ():
        yield from (Option((key, *name), attempt) for name, attempt in _variants(turn, designer, blueprint))
    if Freedom.VECTORS in turn.freedom and not turn.follows_a_guess:
        for key, blueprint in plain:
            yield Option((key, "blind"), partial(_attempt, turn, blueprint, is_blind=True))


def _variants(
    turn: Turn, designer: Designer, blueprint: Blueprint
) -> Iterator[tuple[tuple[Hashable, ...], Callable[[], Outcome | None]]]:
    if turn.may_rescale:
        yield ("rescaled",), partial(_attempt, turn, blueprint, may_rescale=True)
    for at, columns in enumerate(_window_orders(turn.site, blueprint.kernels[0])):
        yield ("window", at), partial(_attempt, turn, blueprint, columns)
    for at, variant in enumerate(designer.scalings(blueprint)):
        yield ("scaled", at), partial(_attempt, turn, variant)
    if blueprint.picks is None:
        (kernel,) = blueprint.kernels
        for at, fold in enumerate(folds(turn.stage.onnx, kernel.site.node.output, kernel.rows)):
            yield ("folded", at), partial(_folded, turn, blueprint, fold)
    siblings = [site for site in turn.direct if site.family is Family.PRODUCT]
    if not _sibling_rotation(turn):
        for rotation, variant in designer.rotations(blueprint).items():
            yield ("rotated", rotation), partial(_rotated, turn, variant, rotation)
    if len(siblings) < 2 and len(designer.own_groups) == 1 and blueprint.picks is None:
        for at, variant in enumerate(designer.unflattenings(blueprint)):
            yield ("unflattened", at), partial(_attempt, turn, variant)


def _folded(turn: Turn, blueprint: Blueprint, fold: Fold) -> Outcome | None:
    if (outcome := _attempt(turn, blueprint)) is None:
        return None
    kernel = steps.reshape(widened(blueprint.entry()), [turn.site.rows, -1])
    entry = _as_weight(turn.site, steps.scale(kernel, steps.reshape(fold.scale, [-1, 1])), None)
    if (pieces := turn.solved(turn.site.weight, entry, ())) is None:
        return None
    return outcome._replace(pieces=pieces, spot=Spot((fold.end,), True, owed=fold.shift), results=None)


def _sibling_rotation(turn: Turn) -> Hashable:
    turns = (other for site in turn.direct for _, other in turn.stage.claims.get(site, ()))
    return next((other.outcome.rotation for other in turns if other.outcome and other.outcome.rotation), None)


def _rotated(turn: Turn, blueprint: Blueprint, rotation: Hashable) -> Outcome | None:
    outcome = _attempt(turn, blueprint)
    return outcome and outcome._replace(rotation=rotation)


def _blueprints(turn: Turn, designer: Designer) -> Iterator[tuple[Hashable, Blueprint]]:
    def fitting(sites: Sequence[Site]) -> list[list[Kernel]]:
        products = turn.by_name(site for site in sites if site.family is Family.PRODUCT)
        forms = (
            [
                repeated_like(k, turn.site)
                for k in kernels(turn.stage.probe, site)
                if k.columns == turn.site.columns
            ]
            for site in products
        )
        return [found for found in forms if found]

    found = fitting(turn.direct) or fitting(turn.nearby)
    whole = [own for forms in found if (own := [kernel for kernel in forms if kernel.rows == turn.site.rows])]
    free = [forms for forms in whole if turn.is_available(Claim(forms[0].site))]
    turn.rivals |= {Claim(forms[0].site) for forms in free}
    for rank, forms in enumerate(free):
        yield from (((rank, at), Blueprint((kernel,))) for at, kernel in enumerate(forms))
    joins = list(designer.joins([forms[0] for forms in found]))
    turn.rivals |= {claim for blueprint in joins for claim in blueprint.claims()}
    yield from ((("joined", rank), blueprint) for rank, blueprint in enumerate(joins))
    # A simplifier merges two equal layers that read one value.
    if not free and turn.freedom is Freedom.ALL:
        yield from ((("shared", rank), Blueprint((forms[0],))) for rank, forms in enumerate(whole))


def _features(site: Site, array: Callable[..., Array]) -> Array:
    return signatures(array(site.data[0]), site.node.axes[1 - site.position].summed)


def _comparable(turn: Turn, kernel: Kernel) -> tuple[Array, Array] | None:
    """The statistics of each input feature, ours and theirs."""
    if kernel.site not in turn.direct or not turn.stage.probe.has_array(kernel.site.data[0]):
        return None
    ours, theirs = (
        _features(turn.site, turn.stage.replay.array),
        _features(kernel.site, turn.stage.probe.array),
    )
    return (ours, theirs) if ours.shape == theirs.shape else None


def _aligned(turn: Turn, blueprint: Blueprint) -> Outcome | None:
    """The input has the right values in another order, so the columns follow them."""
    both = _comparable(turn, blueprint.kernels[0])
    places = both and find_permutation(*both, turn.stage.locator.tolerance)
    if places is None or turn.site.columns % len(places) or (places == np.arange(len(places))).all():
        return None
    return _attempt(turn, blueprint, places)


def _window_orders(site: Site, kernel: Kernel) -> Iterator[Array]:
    """One side cuts out patches itself, with their channels last; or it reads the window backwards."""
    ours, theirs = (
        each.kernel_shape[-len(each.node.axes[each.position].summed) :] for each in (site, kernel.site)
    )
    if len(theirs) > 1 and 1 < theirs[0] < prod(theirs):
        yield swapped(site.columns, theirs[0], prod(theirs[1:]))
    if len(ours) > 1 and 1 < ours[0] < prod(ours) and ours != theirs:
        yield swapped(site.columns, prod(ours[1:]), ours[0])
    if prod(theirs[1:]) > 1 and kernel.site.node.name == "Conv":
        yield np.arange(site.columns).reshape(theirs[0], -1)[:, ::-1].ravel()


def _expected(turn: Turn, blueprint: Blueprint) -> Fingerprint:
    stage, each = turn.stage, list(blueprint.rows_of_each())
    if len(each) == 1 and each[0][1] is None and each[0][0].factor == 1:
        return stage.onnx.index.of(each[0][0].site.node.output)
    arrays = []
    for kernel, rows in each:
        output = stage.probe.array(kernel.site.node.output)
        arrays.append(
            (output if rows is None else output.take(rows, kernel.feature_axis)).ravel() * kernel.factor
        )
    return fingerprint(np.concatenate(arrays))


def _fingerprints(turn: Turn, blueprint: Blueprint, output: Array) -> tuple[Fingerprint, Fingerprint]:
    """Ours and theirs. One model may compute more positions and crop them, or go step by step."""
    (kernel, *_), stage = blueprint.kernels, turn.stage
    theirs = kernel.site.node.output
    if blueprint.picks is not None or output.size == theirs.size or not output.size:
        return fingerprint(output), _expected(turn, blueprint)
    if output.size < theirs.size:
        found, scaled = fingerprint(output), stage.probe.array(theirs) * kernel.factor
        return found, min(crops(scaled, output.size), key=found.distance)
    expected = _expected(turn, blueprint)
    return min(crops(output, theirs.size), key=expected.distance), expected


def _is_mirrored(turn: Turn, offer: Site, output: Array) -> bool:
    """Where a transposed conv's windows do not overlap, a flipped kernel gives the same numbers elsewhere."""
    if offer.node.name != "ConvTranspose":
        return False
    theirs = turn.stage.probe.array(offer.node.output)
    forms = [form for form in (theirs, np.moveaxis(theirs, 1, -1)) if form.shape == output.shape]
    return bool(forms) and not any(agree(output, form, 10 * turn.stage.locator.tolerance) for form in forms)


def _as_weight(site: Site, kernel: Entry, columns: Array | None) -> Entry:
    if columns is not None:
        kernel = picked(
            steps.reshape(kernel, [site.rows, len(columns), -1][: 2 + (len(columns) < site.columns)]),
            1,
            columns,
        )
    return steps.transpose(steps.reshape(kernel, site.kernel_shape), np.argsort(site.kernel_order).tolist())


def _attempt(
    turn: Turn,
    blueprint: Blueprint,
    columns: Array | None = None,
    may_rescale: bool = False,
    is_blind: bool = False,
) -> Outcome | None:
    stage, site, tolerance = turn.stage, turn.site, turn.stage.locator.tolerance
    # Where the kernel is much larger than the data, the data tells sooner that its order is another.
    if columns is None and site.weight.size > max(64 * site.data[0].size, 1 << 20):
        both = _comparable(turn, blueprint.kernels[0])
        if both and not agree(*both, 10 * tolerance):
            return None
    entry = _as_weight(site, blueprint.entry(), columns)
    results = stage.replay.apply(site.node, {site.weight: floats(entry)})
    output = stage.replay.tape.numpy(results[0])
    found, expected = _fingerprints(turn, blueprint, output)
    agrees = found.distance(expected) <= tolerance
    if (may_rescale or is_blind) and agrees:
        return None
    if agrees and turn.freedom is not Freedom.ALL and _is_mirrored(turn, blueprint.kernels[0].site, output):
        return None
    if may_rescale and found.rms and np.isfinite(found.rms):
        factor = short(expected.rms / found.rms, 2e-6)
        agrees = Fingerprint(*(number * factor for number in found)).distance(expected) <= tolerance
        entry, results = steps.scale(widened(entry), factor), []
    if not (agrees or is_blind):
        return None
    pieces = turn.solved(site.weight, entry, (kernel.site.weight for kernel in blueprint.kernels))
    if pieces is None:
        turn.remarks.append(
            f"no values of its parameters give the weight of {node_name(blueprint.kernels[0].site)}"
        )
        return None
    if agrees:
        # Rounding adds up along a deep model, so the tolerance follows what is seen.
        stage.locator.tolerance = max(tolerance, min(20 * found.distance(expected), 1e-2) * (not may_rescale))
    parts = tuple(Part(kernel.site.node.output, kernel.rows, kernel.factor) for kernel in blueprint.kernels)
    is_arranged = blueprint.picks is not None or parts[0].factor != 1
    spot = Spot(
        tuple(part.tip for part in parts),
        True,
        Arrangement(parts, blueprint.order()) if is_arranged else None,
    )
    names = " and ".join(node_name(kernel.site) for kernel in blueprint.kernels)
    evidence = (
        f"it gives the output of {names}" if agrees else f"later values agree with the weight of {names}"
    )
    is_confirmed = agrees and expected.rms > 0
    is_firm = is_confirmed and samples_agree(stage.probe.array(parts[0].tip), axis_orders(output), tolerance)
    return Outcome(
        pieces, evidence, blueprint.claims(), spot, results or None, is_confirmed, not agrees, is_firm=is_firm
    )
