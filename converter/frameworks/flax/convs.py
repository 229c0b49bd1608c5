"""The settings of a Flax conv, which NNX and linen spell alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from converter.frameworks import convs
from converter.layers.padding import extents


def conv_attributes(module: Any, kernel: Sequence[int], transposed: bool) -> dict[str, Any]:
    rank, padding = len(kernel), module.padding
    group = getattr(module, "feature_group_count", 1)
    attributes = convs.geometry(rank, module.strides, module.kernel_dilation, group)
    spans = extents(kernel, attributes["dilations"])
    if not transposed:
        attributes["input_dilations"] = convs.per_axis(module.input_dilation, rank)
    if not isinstance(padding, str):
        edges = [convs.per_axis(edge, 2) for edge in convs.per_axis(padding, rank)]
    elif transposed and padding.upper() in ("SAME", "VALID"):
        edges = [convs.transposed_edges(padding, *axis) for axis in zip(spans, attributes["strides"])]
    else:
        return attributes | convs.named_padding(padding, spans)
    if transposed:
        return attributes | convs.transposed_padding(edges, spans)
    return attributes | {"pads": tuple(edge[side] for side in (0, 1) for edge in edges)}
