"""Groups a model's weights into layers, and accounts for the rest."""

from __future__ import annotations

from collections.abc import Iterator

from converter.layers.flow import MALFORMED, Flow, Op, build_flow
from converter.layers.flow.values import SHAPE_READERS
from converter.layers.kinds import RECOGNISERS, Found
from converter.layers.layer import Layer
from converter.layers.names import name_layers
from converter.reader import Model
from converter.reader.catalog import is_shape_like
from converter.tensor import Entry


class Network:
    """A model seen as layers.

    Attributes:
        uses: every use of a layer, in execution order.
        loose: the weights outside any layer, by name, dequantised.
        first_reader: for a loose weight, the operation that first uses it.
        left_out: the constants that are no weights, each with the reason.
    """

    def __init__(self, flow: Flow, uses: list[Found]) -> None:
        self.flow = flow
        self.uses = uses
        self.loose: dict[str, Entry] = {}
        self.first_reader: dict[str, Op] = {}
        self.left_out: dict[str, str] = {}

    @property
    def layers(self) -> list[Layer]:
        """Each layer once, however often it is called."""
        return [use.layer for use in self.uses if use.repeats is None]


def find_layers(model: Model) -> Network:
    flow = build_flow(model)
    found = sorted(_recognise(flow), key=lambda use: use.ops[0].index)
    network = Network(flow, [use for use in found if use.layer.tensors])
    for use in network.uses:
        layer = use.layer
        layer.nodes = [op.name for op in use.ops]
        layer.input, layer.output, layer.top_level = use.input.name, use.output.name, use.ops[0].top_level
        if use.input.shape is not None:
            layer.input_shape = tuple(dim if isinstance(dim, int) else None for dim in use.input.shape)
    name_layers(model, network.uses)
    _account(
        model,
        network,
        {
            source
            for use in found
            for value in use.neutral
            if value.constant
            for source in value.weight.sources
        },
    )
    return network


def _recognise(flow: Flow) -> Iterator[Found]:
    claimed: set[Op] = set()
    for op in flow.ops:
        if op.type not in RECOGNISERS or op in claimed:
            continue
        try:
            found = list(RECOGNISERS[op.type](op))
        except MALFORMED:
            continue
        if claimed.isdisjoint(part for use in found for part in use.ops):
            claimed.update(part for use in found for part in use.ops)
            yield from found


def _account(model: Model, network: Network, neutral: set[str]) -> None:
    held = {source for use in network.uses for source in use.layer.sources}
    inside = {op for use in network.uses for op in use.ops}
    dequantized = network.flow.dequantized
    factors = set(network.flow.factors())
    shared = set()
    for op in network.flow.ops:
        for value in op.inputs if op.type not in SHAPE_READERS else ():
            for source in value.constant.sources if value.constant else ():
                network.first_reader.setdefault(source, op)
                # A bias that onnxruntime moved into a fused operation is still its layer's alone.
                if op not in inside and not op.node.domain:
                    shared.add(source)
    for name, tensor in model.weights.items():
        if name in held and (name not in shared or name in factors or not tensor.shape):
            continue
        if name in factors:
            network.left_out[name] = "used to dequantise"
        elif not tensor.shape:
            network.left_out[name] = "rank-0 constant"
        elif is_shape_like(tensor) and name not in dequantized and not _is_table(name, network):
            network.left_out[name] = "shape constant"
        elif name in neutral and name not in shared:
            network.left_out[name] = "neutral constant"
        else:
            network.loose[name] = dequantized.get(name) or Entry(tensor, (name,))


def _is_table(name: str, network: Network) -> bool:
    """Integers that are looked up by the model's data are its own, however few."""
    reader = network.first_reader.get(name)
    table = reader.input(0).constant if reader and reader.type == "Gather" else None
    return table is not None and name in table.sources
