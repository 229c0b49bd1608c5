"""Follows the channel axis of feature maps, up to where they are flattened.

A channels-last framework flattens a map in another order, so the weights behind that point must be permuted.
"""

from __future__ import annotations

from contextlib import suppress

from converter.layers.flow import shapes
from converter.layers.flow.values import MALFORMED, SHAPE_READERS, Dim, Op, Segment, Value

_MAKERS = shapes.CONVOLUTIONS | shapes.POOLS | shapes.GLOBAL_POOLS
_AXIS_KEEPERS = (
    shapes.SAME_SHAPE
    | shapes.BROADCASTING
    | {"Concat", "Expand", "Pad", "Resize", "Slice", "Split", "Tile", "Upsample"}
)
# What comes out of these is laid out alike in every framework.
_ENDS = SHAPE_READERS | {
    "MatMul",
    "FusedMatMul",
    "Gemm",
    "FusedGemm",
    "Einsum",
    "LSTM",
    "GRU",
    "RNN",
    "Attention",
    "MultiHeadAttention",
}
_UNKNOWN = (Segment(None, None),)


def track_feature_map(op: Op) -> None:
    if op.type in _MAKERS:
        op.output.channel_axis, op.output.last_map = 1, op.output.shape or ()
        return
    sources = [value for value in op.inputs if value.last_map is not None]
    if not sources or op.type in _ENDS:
        return
    source = max(sources, key=lambda value: (value.channel_axis is not None, value.segments is not None))
    for value in op.outputs:
        value.last_map, value.map_is_lost = source.last_map, source.map_is_lost
        value.flattened_channels_last = source.flattened_channels_last
        try:
            _carry(op, source, value)
        except MALFORMED:
            value.map_is_lost = True


def _carry(op: Op, source: Value, value: Value) -> None:
    axis = source.channel_axis
    if source.segments is not None:
        value.segments = _segments_after(op, source, value)
    elif op.type in ("Reshape", "Flatten"):
        _reshape(op, source, value)
    elif op.type in _AXIS_KEEPERS:
        value.channel_axis = axis
    elif op.type in ("Transpose", "Squeeze", "Unsqueeze", "Gather", *shapes.REDUCTIONS):
        value.channel_axis = None if axis is None else _moved(op, axis, len(shapes.known(source)))
    elif value.rank is not None and value.rank == source.rank:
        value.channel_axis = axis
    else:
        value.map_is_lost = True


def _moved(op: Op, axis: int, rank: int) -> int | None:
    if op.type == "Transpose":
        return list(shapes.permutation(op)).index(axis)
    after = len(shapes.known(op.output))
    if op.type == "Unsqueeze":
        return [at for at in range(after) if at not in (shapes.axes_of(op, after) or ())][axis]
    if after == rank:
        return axis
    if op.type == "Gather":
        gone = [op.attributes.get("axis", 0) % rank]
    else:
        gone = shapes.axes_of(op, rank) or [
            at for at, dim in enumerate(shapes.known(op.input(0))) if dim == 1
        ]
    return None if axis in gone else axis - sum(at < axis for at in gone)


def _reshape(op: Op, source: Value, value: Value) -> None:
    before, after, axis = source.shape, value.shape, source.channel_axis
    if after is None:
        value.map_is_lost = source.map_is_lost or axis is not None
    elif _flattens(op, source, value):
        if source.map_is_lost or (axis is not None and before is None):
            value.segments = _UNKNOWN
        elif axis == 1 and before and len(before) > 2:
            value.segments = (Segment(_number(before[1]), _number(shapes.product(before[2:]))),)
        elif before and axis == len(before) - 1 and axis > 1 and shapes.product(before[1:-1]) != 1:
            value.flattened_channels_last = True
    elif axis is not None and before and len(after) > axis and _alike(before[: axis + 1], after[: axis + 1]):
        value.channel_axis = axis
    elif before and axis == len(before) - 1 and before[-1] == after[-1] and _number(after[-1]):
        value.channel_axis = len(after) - 1
    elif source.last_map and len(after) == len(source.last_map) and _alike(source.last_map[:2], after[:2]):
        # Back from the grouped form that a group norm or a channel shuffle works in.
        value.channel_axis, value.map_is_lost = 1, False


def _flattens(op: Op, source: Value, value: Value) -> bool:
    """Whether all but the batch axis end up in the last one."""
    after = shapes.known(value)
    if op.type == "Flatten" and op.attributes.get("axis", 1) in (1, 1 - (source.rank or 0)):
        return True
    if len(after) < 2 or any(dim != 1 for dim in after[1:-1]):
        return len(after) == 1
    features = _number(shapes.product(source.shape[1:])) if source.shape else None
    return features == after[-1] or (
        op.type == "Reshape" and (features is None or _number(after[-1]) is None)
    )


def _segments_after(op: Op, source: Value, value: Value) -> tuple[Segment, ...] | None:
    if op.type == "Concat" and op.attributes.get("axis", 0) % (value.rank or 2) == (value.rank or 2) - 1:
        parts = [
            part.segments or (Segment(1, _number(part.shape[-1]) if part.shape else None),)
            for part in op.inputs
        ]
        return tuple(segment for part in parts for segment in part)
    if op.type in shapes.REDUCTIONS:
        return None
    if op.type in shapes.BROADCASTING:
        # A loose weight for each feature would have to be permuted as well.
        per_feature = any(part.constant and part.constant.tensor.size > 1 for part in op.inputs)
        return source.segments if not per_feature or _all_plain(source) else _UNKNOWN
    if op.type in shapes.SAME_SHAPE or op.type == "Concat" or _all_plain(source):
        return source.segments
    with suppress(*MALFORMED):
        before, after = shapes.known(source), shapes.known(value)
        if op.type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            return source.segments if _alike(before[-1:], after[-1:]) else None
        if op.type == "Transpose" and shapes.permutation(op)[-1] == len(before) - 1:
            return source.segments
    return _UNKNOWN


def _all_plain(value: Value) -> bool:
    return all(1 in segment for segment in value.segments or ())


def _alike(left: tuple[Dim, ...], right: tuple[Dim, ...]) -> bool:
    return all(a == b or _number(a) is None or _number(b) is None for a, b in zip(left, right))


def _number(dim: Dim) -> int | None:
    return dim if isinstance(dim, int) else None
