"""Groups a model's weights into layers, and accounts for the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

from converter.graph import MALFORMED, FloatGraph, Op, build_graph
from converter.graph.feature_maps import UNKNOWN_SEGMENTS, is_plain
from converter.layers.exporters import Traces
from converter.layers.kinds import RECOGNISERS, Found
from converter.layers.kinds.cells import find_cells
from converter.layers.layer import Layer
from converter.layers.leftovers import account
from converter.layers.names import name_layers
from converter.layers.numbering import in_numbering_order, leaves_named_weights_alone
from converter.layers.originals import restore_parameters
from converter.layers.refusals import refusals
from converter.reader import Model
from converter.tensor import Entry, Shape, Tensor


class Network:
    """A model seen as layers.

    Attributes:
        uses: every use of a layer, in execution order.
        loose: the weights outside any layer, by name, dequantised.
        first_reader: for a loose weight, the operation that first uses it.
        left_out: the constants that are no weights, each with the reason.
        problems: why a layout cannot convert some of the weights.
    """

    def __init__(
        self, graph: FloatGraph, uses: list[Found], tensors: Mapping[str, Tensor], traces: Traces
    ) -> None:
        self.graph = graph
        self.uses = uses
        self.loose: dict[str, Entry] = {}
        self.first_reader: dict[str, Op] = {}
        self.left_out: dict[str, str] = {}
        self.problems = list(graph.problems)
        self._tensors, self._traces = tensors, traces

    @cached_property
    def cells(self) -> list[Found]:
        """The recurrent cells that are spelled out. `uses` has their products as linear layers."""
        cells = list(find_cells(self.graph))
        for cell in cells:
            _describe(cell)
        name_layers(cells, self._traces, {})
        return cells

    def adopt(self, cell: Found) -> list[Found]:
        """Count a cell as a layer, in the place of the layers that hold its weights. Returns those."""
        sources = set(cell.layer.sources)
        parts = [use for use in self.uses if not sources.isdisjoint(use.layer.sources)]
        others = [use for use in self.uses if sources.isdisjoint(use.layer.sources)]
        self.uses = sorted([cell, *others], key=lambda use: use.ops[0].index)
        self.loose = {name: entry for name, entry in self.loose.items() if entry.sources[0] not in sources}
        return parts

    def keep(self, names: Iterable[str]) -> None:
        """Count these as loose weights after all, if they were left out."""
        for name in names:
            if self.left_out.pop(name, None):
                self.loose[name] = Entry(self._tensors[name], (name,))

    @property
    def layers(self) -> list[Layer]:
        """Each layer once, however often it is called."""
        return [use.layer for use in self.uses if use.repeats is None]


def find_layers(
    model: Model, input_shapes: Mapping[str, Shape] | None = None, named: Collection[str] = ()
) -> Network:
    """`input_shapes` settle the sizes that the graph leaves open. `named` are the names in a config."""
    graph, traces, named = build_graph(model, input_shapes), Traces(model), set(named)
    found = sorted(_recognise(graph), key=lambda use: use.ops[0].index)
    uses = [
        use
        for use in found
        if use.layer.tensors and (not named or leaves_named_weights_alone(use, named, graph))
    ]
    network = Network(graph, uses, model.weights, traces)
    inside = {op for use in uses for op in use.ops}
    for use in uses:
        _describe(use)
        # A loose weight for each feature would have to be permuted as well.
        if not inside.issuperset(use.input.per_feature_ops) and not is_plain(use.input):
            use.input.segments = UNKNOWN_SEGMENTS
    bodies = [body for op in graph.ops if op.type == "If" for body in op.bodies.values()]
    name_layers(in_numbering_order(uses), traces, {op: body for body in bodies for op in body.ops})
    for use in uses:
        restore_parameters(use, traces)
    account(model, network, {source for use in found for source in use.neutral}, traces, named)
    network.problems += refusals(model, network, named)
    return network


def _describe(use: Found) -> None:
    layer, main = use.layer, use.ops[0]
    # A bias that onnxruntime moved into the next node does not make that node the layer's.
    own = (op for op in use.ops if op.node is main.node or op.node.op_type.removeprefix("QLinear") == op.type)
    layer.nodes = list(dict.fromkeys(op.name for op in own))
    layer.input, layer.output, layer.top_level = use.input.name, use.output.name, main.top_level
    if use.input.shape is not None:
        layer.input_shape = tuple(dim if isinstance(dim, int) else None for dim in use.input.shape)


def _recognise(graph: FloatGraph) -> Iterator[Found]:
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
