"""Reorders the weights that depend on where a feature map has its channels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from converter.graph.feature_maps import UNKNOWN_SEGMENTS
from converter.graph.values import Segment
from converter.layers import Layer, LayerUse
from converter.layers.layer import CONVS, NORMS, RECURRENT
from converter.mapping.config.model import CHANNELS_FIRST
from converter.tensor import Entry, steps


def order_channels(
    use: LayerUse, layer: Layer, flatten: Sequence[int] | str | None, channels_last: bool
) -> None:
    """Changes `layer`, a copy of the use's. Raises ValueError if a flattened map cannot be known."""
    roles = _feature_axes(use, layer)
    if flatten == CHANNELS_FIRST:
        if roles and use.input.flattened_channels_last:
            _reorder(layer, roles, [size[::-1] for size in segment_sizes(use, _features(use, roles))])
    elif not channels_last:
        return
    elif roles and flatten and not isinstance(flatten, str):
        _reorder(layer, roles, _complete([Segment(flatten[0], prod(flatten[1:]))], _features(use, roles)))
    elif roles and flatten is None and (use.input.segments or _may_be_flattened(use)):
        _reorder(layer, roles, segment_sizes(use, _features(use, roles)))
    elif layer.kind in (*NORMS, "prelu") and use.input.channel_axis == 1:
        for role, entry in layer.tensors.items():
            if entry.tensor.ndim > 1 and entry.tensor.ndim + 1 == use.input.rank:
                layer.tensors[role] = steps.transpose(entry, [*range(1, entry.tensor.ndim), 0])


def segment_sizes(use: LayerUse, features: int) -> list[tuple[int, int]]:
    """The channels and the positions of each map that went into the layer's input."""
    if use.input.segments is None and (channels := use.input.flattened_channels_last):
        return _complete([Segment(channels, None)], features)
    return _complete(use.input.segments or UNKNOWN_SEGMENTS, features)


def _features(use: LayerUse, roles: Mapping[str, int]) -> int:
    role, axis = next(iter(roles.items()))
    return use.layer.tensors[role].tensor.shape[axis]


def _reorder(layer: Layer, roles: Mapping[str, int], sizes: Sequence[tuple[int, int]]) -> None:
    # A map with one channel or one position flattens alike in both orders.
    if any(1 not in size for size in sizes):
        for role, axis in roles.items():
            layer.tensors[role] = reordered(layer.tensors[role], axis, sizes)


def _may_be_flattened(use: LayerUse) -> bool:
    """Operations that are not understood turned a feature map into rows with more than its channels."""
    data = use.input
    if use.layer.kind != "linear" or not data.map_is_lost:
        return False
    is_matrix = data.rank == 2 or (data.rank is None and use.ops[0].type.endswith("Gemm"))
    return is_matrix and (data.last_map or ())[1:2] != use.layer.tensors["weight"].tensor.shape[1:]


def _feature_axes(use: LayerUse, layer: Layer) -> dict[str, int]:
    """By role, the axis that runs over the layer's input features."""
    if layer.kind == "linear":
        return {"weight": 1}
    if layer.kind in CONVS and layer.attributes["group"] == 1 and set((use.input.shape or ())[2:]) == {1}:
        return {"weight": 1 if layer.kind == "conv" else 0}
    if layer.kind in RECURRENT:
        return {"input": 2}
    if layer.kind in (*NORMS, "prelu") and (layer.kind != "batch_norm" or use.input.rank in (2, None)):
        return {
            role: 0
            for role, entry in layer.tensors.items()
            if entry.tensor.ndim == 1 and entry.tensor.size > 1
        }
    return {}


def _complete(segments: Sequence[Segment], features: int) -> list[tuple[int, int]]:
    """One unknown map size follows from the number of features."""
    open_ended = [segment for segment in segments if segment.positions is None]
    if len(open_ended) > 1 or any(not segment.channels for segment in segments):
        raise ValueError(
            "it reads a flattened feature map whose shape the graph does not tell; give it as "
            "`flatten: [C, H, W]` in this layer's entry under `layers`, or `flatten: false` for no reordering"
        )
    rest = features - sum((channels or 0) * (positions or 0) for channels, positions in segments)
    sizes = [
        (channels or 1, positions or max(rest // (channels or 1), 1)) for channels, positions in segments
    ]
    if sum(map(prod, sizes)) != features:
        maps = " + ".join(f"{channels} channels of {positions}" for channels, positions in sizes)
        raise ValueError(
            f"it reads {features} features, but the flattened map has {maps}; set `flatten: [C, H, W]`"
        )
    return sizes


def reordered(entry: Entry, axis: int, sizes: Sequence[tuple[int, int]]) -> Entry:
    parts = []
    for part, size in zip(steps.split(entry, axis, [prod(size) for size in sizes]), sizes):
        shape = part.tensor.shape
        spread = steps.reshape(part, [prod(shape[:axis]), *size, -1])
        parts.append(steps.reshape(steps.transpose(spread, [0, 2, 1, 3]), shape))
    return steps.worded(steps.concat(parts, axis), "reorder the flattened map's channels", entry)
