"""Keeps made-up inputs cheap where their values decide how much is computed, as a voice's durations do."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import islice

from converter.errors import ModelError
from converter.graph import Op, Value
from converter.graph.values import SHAPE_READERS
from converter.proof.reference import Reference
from converter.proof.rewriting import rewritten
from converter.tensor import Array

# The search and a diagnosis hold all of a run's values at once.
_MOST_ELEMENTS = 1 << 28
_MOST_DRAWS = 8
# The inputs whose numbers say how large the result is.
_SIZES = {"Range": slice(3), "ConstantOfShape": slice(1), "Expand": slice(1, 2), "Tile": slice(1, 2)}


def affordable(
    reference: Reference, draws: Iterable[dict[str, Array]], varying: Iterable[str]
) -> dict[str, Array]:
    """The first draw that is cheap enough, or else the cheapest. They differ in the `varying` inputs."""
    if not _decide_sizes(reference, set(varying)):
        return next(iter(draws))
    costs = []
    for arrays in islice(draws, _MOST_DRAWS):
        if (cost := _elements(reference, arrays)) <= _MOST_ELEMENTS:
            return arrays
        costs.append((cost, arrays))
    return min(costs, key=lambda pair: pair[0])[1]


def _decide_sizes(reference: Reference, names: set[str]) -> bool:
    reached = {value for value in reference.graph.inputs if value.name in names}
    for op in reference.graph.ops:
        if op.type in _SIZES and not reached.isdisjoint(op.inputs[_SIZES[op.type]]):
            return True
        if op.type not in SHAPE_READERS and not reached.isdisjoint(op.operands()):
            reached.update(op.outputs)
    return False


def _elements(reference: Reference, arrays: Mapping[str, Array]) -> float:
    """Of all values of the main graph, found without keeping them. Infinite if it cannot run."""
    outermost, sizes = set(reference.graph.main.ops), list[Value]()

    def measured(op: Op) -> list[Op]:
        if op not in outermost or not op.output.name or op.domain or "Sequence" in op.type:
            return [op]
        asking = op.like("Size", [op.output])
        sizes.append(asking.output)
        return [op, asking]

    graph = rewritten(reference.graph, measured)
    try:
        return sum(map(int, reference.results(reference.session(graph, sizes), arrays)))
    except ModelError:
        return math.inf
