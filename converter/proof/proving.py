"""Runs the reference and the user's model, as it is now, and says whether they agree."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache

from converter.errors import ModelError
from converter.layers import find_layers
from converter.proof.divergence import Search
from converter.proof.failures import RunError
from converter.proof.inputs import Feed
from converter.proof.judging import ATOL, RTOL, Comparison, CutComparison, Tolerance, judge
from converter.proof.live import LiveModel, Observation
from converter.proof.precision import Precision
from converter.proof.reference import Reference
from converter.proof.result import Divergence, OutputCheck, Verification
from converter.proof.rounding import Spread
from converter.proof.stretches import find_cuts, restarted
from converter.proof.values import Values
from converter.tensor import Array
from converter.text import listed

_SILENCED = (
    "Your model draws random numbers and the file does not, so it was compared with zeros in their place"
)
_STRETCHED = (
    "Compared in stretches, because the steps before {} magnify rounding: "
    "the outputs of two right runs differ from there on"
)


def prove(
    reference: Reference,
    live: LiveModel,
    feed: Feed,
    pairing: Mapping[str, str],
    atol: float | None = None,
    rtol: float | None = None,
) -> Verification:
    """A mismatch comes with its diagnosis. Raises ModelError or RunError if either side cannot run."""
    live.build(feed)
    result = compare(reference, live, feed, live.run(feed.ported), pairing, Tolerance(atol, rtol))
    return diagnosed(result, reference, live, feed)


def may_move(live: LiveModel, feed: Feed) -> bool:
    """Whether the port's outputs may have their channels elsewhere."""
    return live.channels_last or bool(feed.recipe.moves)


def compare(
    reference: Reference,
    live: LiveModel,
    feed: Feed,
    actual: Mapping[str, Array],
    pairing: Mapping[str, str],
    tolerance: Tolerance,
    stored: Collection[str] = (),
) -> Verification:
    """`actual` is what the model gave for the feed, and `stored` the types in the file that it loaded."""

    precision = cache(lambda: Precision(reference, live, feed.ported, stored))

    def judged(part: Reference, comparisons: Mapping[str, Comparison]) -> tuple[list[OutputCheck], bool]:
        return judge(
            comparisons, lambda doubtful: (precision(), Spread(part, precision(), feed.onnx, doubtful))
        )

    def against(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> dict[str, Comparison]:
        return {
            name: Comparison(name, expected[name], actual.get(place), may_move(live, feed), tolerance)
            for name, place in pairing.items()
        }

    checks, unstable = judged(reference, against(reference.run(feed.onnx), actual))
    is_rough = not (reference.graph.is_exact or reference.replaced or reference.is_noisy)
    # A port may quantise its activations just as the file does.
    if is_rough and not all(check.passed for check in checks) and (own := reference.run_file(feed.onnx)):
        second = [each.check() for each in against(own, actual).values()]
        if all(check.passed for check in second):
            checks, unstable = second, False
    result = Verification(
        checks,
        {name: array.shape for name, array in feed.ported.items()},
        ATOL if tolerance.atol is None else tolerance.atol,
        RTOL if tolerance.rtol is None else tolerance.rtol,
        unstable=unstable,
        notes=[_SILENCED] if live.was_silenced else [],
    )
    if unstable and tolerance.rtol is None:
        with suppress(RunError, ModelError):  # It then stays unstable.
            return _in_stretches(result, reference, live, feed, judged, against)
    return result


def _in_stretches(
    whole: Verification,
    reference: Reference,
    live: LiveModel,
    feed: Feed,
    judged: Callable[[Reference, Mapping[str, Comparison]], tuple[list[OutputCheck], bool]],
    against: Callable[[Mapping[str, Array], Mapping[str, Array]], dict[str, Comparison]],
) -> Verification:
    """Gives `whole` back unless the stretches settle it."""
    calls: list[Observation] = []
    actual = live.run(feed.ported, calls.append)
    if not (cuts := find_cuts(reference, feed.onnx, calls)):
        return whole
    del calls
    inner: list[OutputCheck] = []
    for value, cut in cuts.items():
        part = restarted(reference, cuts, value)
        comparison = CutComparison(cut.name, part.run(feed.onnx)[cut.name], cut.array, False, Tolerance())
        checks, unstable = judged(part, {cut.name: comparison})
        if unstable:
            return whole
        inner += checks
        if not checks[0].passed:
            break
    rest = restarted(reference, cuts)
    if inner[-1].passed:
        checks, unstable = judged(rest, against(rest.run(feed.onnx), actual))
        places = listed([cut.path for cut in cuts.values() if cut.is_input])
        result = whole._replace(outputs=checks, unstable=False, cuts=inner)
        if result:
            return result._replace(notes=[*whole.notes, _STRETCHED.format(places)])
        return whole if unstable else result._replace(divergence=_locate(result, rest, live, feed))
    cause = f"{cut.name} is further from the ONNX model's than rounding explains; check the steps up to it"
    return whole._replace(unstable=False, cuts=inner, divergence=Divergence(cut.path, cut.node, cause))


def diagnosed(result: Verification, reference: Reference, live: LiveModel, feed: Feed) -> Verification:
    if result or result.unstable or result.cuts or result.only_lacks_outputs:
        return result
    return result._replace(divergence=_locate(result, reference, live, feed))


def _locate(result: Verification, reference: Reference, live: LiveModel, feed: Feed) -> Divergence | None:
    calls: list[Observation] = []
    try:
        live.run(feed.ported, calls.append)
        arrays = reference.inner_values(feed.onnx)
    except (RunError, ModelError):  # The verdict stands without a culprit.
        return None
    measured = [check for check in result.outputs if math.isfinite(check.error) and check.scale]
    worst = max((check.relative_error for check in measured), default=0)
    rounding = max((check.allowed / check.scale for check in measured), default=0)
    # A fault may grow on its way to the output, but rounding must not be blamed for a gross one.
    tolerance = max(min(rounding, worst) / 2, RTOL / 2, min(worst, 1) / 10_000)
    layers = [use.layer for use in find_layers(reference.model).uses]
    if layers and not any(layer.top_level for layer in layers):
        return None  # The values inside a branch are out of sight.
    return Search(live, calls, layers, Values(arrays, tolerance)).first_divergence()
