"""Groups a model's weights into layers, and accounts for the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from converter.graph import MALFORMED, FloatGraph, Op, build_graph
from converter.graph.feature_maps import UNKNOWN_SEGMENTS, is_plain
from converter.layers.exporters import Traces
from converter.layers.kinds import RECOGNISERS
from converter.layers.leftovers import sort_leftovers
from converter.layers.names import name_layers
from converter.layers.network import Network
from converter.layers.numbering import in_numbering_order, leaves_named_weights_alone
from converter.layers.originals import restore_parameters
from converter.layers.refusals import refusals
from converter.layers.use import LayerUse
from converter.reader import Model


def find_layers(model: Model, named: Collection[str] = ()) -> Network:
    """`named` are the names in a config."""
    graph, traces, named = build_graph(model), Traces(model), set(named)
    found = sorted(_recognise(graph), key=lambda use: use.ops[0].index)
    uses = [
        use
        for use in found
        if use.layer.tensors and (not named or leaves_named_weights_alone(use, named, graph))
    ]
    inside = {op for use in uses for op in use.ops}
    for use in uses:
        use.describe()
        # A loose weight for each feature would have to be permuted as well.
        if not inside.issuperset(use.input.per_feature_ops) and not is_plain(use.input):
            use.input.segments = UNKNOWN_SEGMENTS
    bodies = [body for op in graph.ops if op.type == "If" for body in op.bodies.values()]
    name_layers(in_numbering_order(uses), traces, {op: body for body in bodies for op in body.ops})
    for use in uses:
        restore_parameters(use, traces)
    neutral = {source for use in found for source in use.neutral}
    leftovers = sort_leftovers(model, graph, uses, neutral, traces, named)
    problems = [*graph.problems, *refusals(model, graph, leftovers.loose, named)]
    return Network(graph, uses, leftovers, problems, model.weights, traces)


def _recognise(graph: FloatGraph) -> Iterator[LayerUse]:
    claimed: set[Op] = set()
    for op in graph.ops:
        if op.type not in RECOGNISERS or op in claimed or op.domain:
            continue
        try:
            found = list(RECOGNISERS[op.type](op))
        except MALFORMED:
            continue
        # An empty or integer tensor is nothing that a framework's layer could load.
        tensors = [entry.tensor for use in found for entry in use.layer.tensors.values()]
        is_sound = all(tensor.size and tensor.dtype.is_float for tensor in tensors)
        # A norm of a constant is a step in working out a weight.
        is_sound &= not any(use.input.constant and use.late_roles for use in found)
        if is_sound and claimed.isdisjoint(part for use in found for part in use.ops):
            claimed.update(part for use in found for part in use.ops)
            yield from found
