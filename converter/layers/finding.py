"""Groups a model's weights into layers, and accounts for the rest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from converter.graph import MALFORMED, FloatGraph, Op, build_graph
from converter.graph.feature_maps import UNKNOWN_SEGMENTS, is_plain
from converter.layers.exporters import Traces
from converter.layers.kinds import RECOGNISERS, Found
from converter.layers.layer import Layer
from converter.layers.leftovers import account
from converter.layers.names import name_layers
from converter.layers.originals import restore_parameters
from converter.reader import Model
from converter.tensor import Entry, Shape, Tensor


class Network:
    """A model seen as layers.

    Attributes:
        uses: every use of a layer, in execution order.
        loose: the weights outside any layer, by name, dequantised.
        first_reader: for a loose weight, the operation that first uses it.
        left_out: the constants that are no weights, each with the reason.
    """

    def __init__(self, flow: FloatGraph, uses: list[Found], tensors: Mapping[str, Tensor]) -> None:
        self.flow = flow
        self.uses = uses
        self.loose: dict[str, Entry] = {}
        self.first_reader: dict[str, Op] = {}
        self.left_out: dict[str, str] = {}
        self._tensors = tensors

    def keep(self, names: Iterable[str]) -> None:
        """Count these as loose weights after all, if they were left out."""
        for name in names:
            if self.left_out.pop(name, None):
                self.loose[name] = Entry(self._tensors[name], (name,))

    @property
    def layers(self) -> list[Layer]:
        """Each layer once, however often it is called."""
        return [use.layer for use in self.uses if use.repeats is None]


def find_layers(model: Model, input_shapes: Mapping[str, Shape] | None = None) -> Network:
    """`input_shapes` settle the sizes that the graph leaves open."""
    flow = build_graph(model, input_shapes)
    found = sorted(_recognise(flow), key=lambda use: use.ops[0].index)
    network = Network(flow, [use for use in found if use.layer.tensors], model.weights)
    inside = {op for use in network.uses for op in use.ops}
    for use in network.uses:
        layer = use.layer
        layer.nodes = [op.name for op in use.ops]
        layer.input, layer.output, layer.top_level = use.input.name, use.output.name, use.ops[0].top_level
        if use.input.shape is not None:
            layer.input_shape = tuple(dim if isinstance(dim, int) else None for dim in use.input.shape)
        # A loose weight for each feature would have to be permuted as well.
        if not inside.issuperset(use.input.per_feature_ops) and not is_plain(use.input):
            use.input.segments = UNKNOWN_SEGMENTS
    traces = Traces(model)
    name_layers(network.uses, traces)
    for use in network.uses:
        restore_parameters(use, traces)
    account(model, network, {source for use in found for source in use.neutral}, traces)
    return network


def _recognise(flow: FloatGraph) -> Iterator[Found]:
    claimed: set[Op] = set()
    for op in flow.ops:
        if op.type not in RECOGNISERS or op in claimed:
            continue
        try:
            found = list(RECOGNISERS[op.type](op))
        except MALFORMED:
            continue
        # An empty or integer tensor is nothing that a framework's layer could load.
        tensors = [entry.tensor for use in found for entry in use.layer.tensors.values()]
        is_sound = all(tensor.size and tensor.dtype.is_float for tensor in tensors)
        if is_sound and claimed.isdisjoint(part for use in found for part in use.ops):
            claimed.update(part for use in found for part in use.ops)
            yield from found
