"""Linear layers whose output becomes a feature map, as at the start of a decoder.

A channels-last model reshapes that output to H, W, C, so its features are needed in that order.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from converter.graph import Op
from converter.graph.op_types import SAME_SHAPE
from converter.layers import Layer, LayerUse, Network
from converter.layers.layer import CONVS
from converter.mapping.porting.channel_order import reordered

_BEFORE_THE_CONV = SAME_SHAPE | {"Resize", "Upsample", "Pad"}


class Unflattening(NamedTuple):
    """`layers` have a parameter for each feature, and the linear one comes first. `conv` reads the map."""

    layers: list[LayerUse]
    conv: LayerUse
    channels: int

    def reorder(self, copies: Mapping[LayerUse, Layer]) -> None:
        size = self.channels, self.layers[0].layer.output_channels // self.channels
        for use in self.layers:
            for role, entry in copies[use].tensors.items():
                if entry.tensor.size > 1:
                    copies[use].tensors[role] = reordered(entry, 0, [size])


def reshape_to_map(use: LayerUse) -> Op | None:
    """The Reshape that makes a conv's input from rows of features, if its axis order matters."""
    reshape = use.input.origin(_BEFORE_THE_CONV).made_by("Reshape") if use.layer.kind in CONVS else None
    if reshape is None or reshape.input(0).rank != 2 or not (shape := reshape.output.shape):
        return None
    return reshape if shape[1] != 1 and any(dim != 1 for dim in shape[2:]) else None


def unflattenings(network: Network) -> dict[LayerUse, Unflattening]:
    """By linear layer. One whose output is also used in another way is left out."""
    makers = {use.output: use for use in network.uses}
    shared = {use.repeats for use in network.uses}
    found = {}
    for conv in network.uses:
        reshape = reshape_to_map(conv)
        channels = reshape.output.shape[1] if reshape and reshape.output.shape else None
        if reshape is None or not isinstance(channels, int):
            continue
        value, layers = reshape.input(0), list[LayerUse]()
        while value.sole_reader(()) and value.producer:
            use = makers.get(value)
            if use is None and value.producer.type in SAME_SHAPE:
                value = value.producer.input(0)
                continue
            if use is None or use.repeats or use in shared:
                break
            layers.insert(0, use)
            if use.layer.kind == "linear":
                if use.layer.output_channels % channels == 0:
                    found[use] = Unflattening(layers, conv, channels)
                break
            value = use.input
    return found
