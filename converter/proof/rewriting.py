"""Copies of the float graph in which some operations have given way to others."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

from converter.graph import Body, FloatGraph, Op


def rewritten(graph: FloatGraph, rule: Callable[[Op], Sequence[Op]]) -> FloatGraph:
    """`rule` sees every operation in order, and gives those that make its outputs. The values are shared."""
    result = copy.copy(graph)
    result.main = _body(graph.main, rule)
    result.ops = list(result.main.all_ops())
    return result


def _body(body: Body, rule: Callable[[Op], Sequence[Op]]) -> Body:
    ops: list[Op] = []
    for op in body.ops:
        if op.bodies:
            op = op.like(op.type, op.inputs, op.attributes, op.outputs)
            op.bodies = {name: _body(inner, rule) for name, inner in op.bodies.items()}
        ops += rule(op)
    return Body(body.inputs, ops, body.outputs)
