"""Layers that hold the same values, so that it does not matter which of them goes where."""

from __future__ import annotations

from collections.abc import Sequence

from converter.layers.entries import recipe
from converter.mapping.templates.sources import Source
from converter.tensor import Tensor, ops


def tie_groups(sources: Sequence[Source], ignoring_bias: bool = False) -> dict[Source, Source]:
    """For each layer, the first of its group: the same tensors, or a head with an embedding's table."""
    tables = {s.layer.tensors["weight"].tensor.shape for s in sources if s.layer.kind == "embedding"}
    # Nothing would show which way round a place wants a square one.
    tables = {shape for shape in tables if shape[0] != shape[1]}
    firsts: dict[object, Source] = {}
    groups: dict[Source, Source] = {}
    for source in sources:
        layer = source.layer
        first = firsts.setdefault((layer.kind, source.direction, recipe(layer.tensors)), source)
        if first is source and layer.kind in ("embedding", "linear"):
            # An exporter may store a matrix again for each use. Only likely copies are read.
            matrix, bias = (
                layer.tensors["weight"].tensor,
                None if ignoring_bias else layer.tensors.get("bias"),
            )
            if bias or matrix.shape in tables:
                like = firsts.setdefault((matrix.shape, recipe(bias) if bias else _last_row(matrix)), source)
                if like is not source and _are_equal(like.layer.tensors["weight"].tensor, matrix):
                    first = like
        groups[source] = groups.get(first, source)
    return groups


def _last_row(matrix: Tensor) -> bytes:
    return ops.values(ops.take(matrix, 0, slice(-1, None))).tobytes()


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return _last_row(one) == _last_row(other) and ops.are_equal(one, other)
