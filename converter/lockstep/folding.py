"""For a model that has no layer for the batch norm, or the scale, after an ONNX product."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from converter.lockstep.filling import widened
from converter.lockstep.sites import Family, core
from converter.lockstep.spots import SiteMap
from converter.lockstep.tape import Var
from converter.tensor import Entry, steps

_LONGEST_CHAIN = 8


class Fold(NamedTuple):
    """`end` is the product's output times `scale`, plus `shift`. Both have a number for each feature."""

    end: Var
    scale: Entry
    shift: Entry | None


def folds(onnx: SiteMap, output: Var, features: int) -> Iterator[Fold]:
    """Follows the scales and shifts after a product. A fold ends just before a scale, or after the last."""
    scale: Entry | None = None
    shift: Entry | None = None
    for _ in range(_LONGEST_CHAIN):
        sites = [s for s in onnx.direct([output]) if s.family in (Family.SCALE, Family.SHIFT)]
        # A batch norm's shortest route is its whole scale, and then its whole shift.
        site = next((s for s in sites[::-1] if core(s.weight).size == features), None)
        if scale and (site is None or site.family is Family.SCALE):
            yield Fold(output, scale, shift)
        if site is None:
            return
        weight = steps.reshape(widened(onnx.probe.entry(core(site.weight))), [-1])
        if site.family is Family.SCALE:
            weight = steps.function(weight, "reciprocal") if site.is_inverse else weight
            scale, shift = (
                steps.scale(scale, weight) if scale else weight,
                shift and steps.scale(shift, weight),
            )
        else:
            weight = steps.scale(weight, -1) if site.is_inverse else weight
            shift = steps.add(shift, weight) if shift else weight
        output = site.node.output
