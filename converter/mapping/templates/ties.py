"""Layers that hold the same values, so that it does not matter which of them goes where."""

from __future__ import annotations

from collections.abc import Sequence

from converter.layers.entries import recipe
from converter.mapping.templates.sources import Source
from converter.tensor import Tensor, ops


def tie_groups(sources: Sequence[Source], ignoring_bias: bool = False) -> dict[Source, Source]:
    """For each layer, the first of its group: the same tensors, or a head with an embedding's table."""
    tables = {s.layer.tensors["weight"].tensor.shape for s in sources if s.layer.kind == "embedding"}
    firsts: dict[object, Source] = {}
    groups = {}
    for source in sources:
        layer = source.layer
        is_bare = layer.kind in ("embedding", "linear") and (ignoring_bias or "bias" not in layer.tensors)
        if is_bare and (matrix := layer.tensors["weight"].tensor).shape in tables:
            first = firsts.setdefault((matrix.shape, _last_row(matrix)), source)
            is_same = first is source or _are_equal(first.layer.tensors["weight"].tensor, matrix)
            groups[source] = first if is_same else source
        else:
            groups[source] = firsts.setdefault((layer.kind, source.direction, recipe(layer.tensors)), source)
    return groups


def _last_row(matrix: Tensor) -> bytes:
    return ops.values(ops.take(matrix, 0, slice(-1, None))).tobytes()


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return bool((ops.values(one) == ops.values(other)).all())
