"""Lookup tables."""

from __future__ import annotations

from collections.abc import Iterator

from converter.graph import Op
from converter.layers.kinds.found import Found
from converter.layers.kinds.norms import short_float


def _gather(op: Op) -> Iterator[Found]:
    table = op.input(0).weight.tensor
    if table.ndim == 2 and table.dtype.is_float and op.attributes.get("axis", 0) in (0, -2):
        yield Found("embedding", op, op.input(1)).take("weight", op.input(0))


def _embed_layer_norm(op: Op) -> Iterator[Found]:
    """onnxruntime's fusion of BERT's word, position and segment tables with the norm after them."""
    for table, indices in ((2, 0), (3, 8), (4, 1)):
        if op.input(table):
            yield Found("embedding", op, op.input(indices)).take("weight", op.input(table))
    epsilon = short_float(op.attributes.get("epsilon", 1e-12))
    yield (
        Found("layer_norm", op, op.input(0), epsilon=epsilon)
        .take("weight", op.input(5))
        .take("bias", op.input(6))
    )


RECOGNISERS = {"Gather": _gather, "EmbedLayerNormalization": _embed_layer_norm}
