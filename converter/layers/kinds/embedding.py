"""Lookup tables."""

from __future__ import annotations

from collections.abc import Iterator

from converter.graph import Op
from converter.graph.op_types import ROTATING
from converter.layers.use import LayerUse


def _gather(op: Op) -> Iterator[LayerUse]:
    table = op.input(0).weight.tensor
    is_lookup = op.attributes.get("axis", 0) in (0, -2) and op.node.op_type not in ROTATING
    if table.ndim == 2 and table.dtype.is_float and is_lookup:
        yield LayerUse("embedding", op, op.input(1)).take("weight", op.input(0))


RECOGNISERS = {"Gather": _gather}
