"""Follows the channel axis of feature maps, from the inputs up to where they are flattened.

A channels-last framework flattens a map in another order, so the weights behind that point must be permuted.
"""

from __future__ import annotations

from contextlib import suppress

from converter.graph import op_types
from converter.graph.dims import axes_of, known, permutation, product
from converter.graph.values import ABSENT, MALFORMED, SHAPE_READERS, Dim, Dims, Op, Segment, Value

UNKNOWN_SEGMENTS = (Segment(None, None),)

_MAKERS = op_types.CONVOLUTIONS | op_types.POOLS | op_types.GLOBAL_POOLS
_NORMS = frozenset(["BatchNormalization", "InstanceNormalization"])
_CHANNEL_READERS = _MAKERS | _NORMS | {"GroupNormalization"}
_AXIS_KEEPERS = (
    op_types.SAME_SHAPE
    | op_types.BROADCASTING
    | {"Concat", "Expand", "Pad", "Resize", "Slice", "Split", "Tile", "Upsample"}
)
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_PRODUCTS = frozenset(["MatMul", "Gemm", "Einsum"])
# What comes out of these is laid out alike in every framework.
_ENDS = SHAPE_READERS | _PRODUCTS | op_types.RECURRENT_OPS | {"Attention", "MultiHeadAttention"}
_MOST_TRACKED = 256
_MOST_COLOURS = 4


def track_feature_map(op: Op) -> None:
    data = op.input(0)
    rank = data.rank or 0
    is_image = rank > 3
    is_image_norm = is_image and op.type in _NORMS
    if op.type in _MAKERS or (is_image_norm and data.last_map is None):
        op.output.channel_axis, op.output.last_map = 1, op.output.shape or ()
    elif op.type in _ENDS:
        is_channels_last_image = is_image and data.channel_axis == rank - 1
        if op.type == "MatMul" and op.input(1).constant and is_channels_last_image:
            op.output.channel_axis, op.output.last_map = data.channel_axis, data.last_map
    elif sources := [value for value in op.operands() if value.last_map is not None]:
        source = max(sources, key=lambda v: (v.segments is not None, v.channel_axis is not None))
        for value in op.outputs:
            value.last_map, value.map_is_lost = source.last_map, source.map_is_lost
            value.flattened_channels_last = source.flattened_channels_last
            value.has_mixed_axes = source.has_mixed_axes
            try:
                _carry(op, source, value)
            except MALFORMED:
                value.map_is_lost = True
                value.segments = source.segments and UNKNOWN_SEGMENTS
    elif op.type in ("Reshape", "Flatten") and op.output.rank == 2 and is_image:
        _flatten_input(op, data)


def input_channels(value: Value) -> tuple[int, Op] | None:
    """Where an input has its channels, 1 or -1, and the first operation that takes them for such."""
    waiting = [(value, 1, 1), (value, (value.rank or 2) - 1, -1)]
    seen = {(value, axis) for _, axis, _ in waiting}
    for source, axis, start in waiting:
        for op in source.consumers:
            if op.type in _CHANNEL_READERS:
                if axis == 1 and op.input(0) is source:
                    return start, op
            elif op.type in _AXIS_KEEPERS or op.type == "Transpose":
                with suppress(*MALFORMED):
                    moved = _moved(op, axis, source.rank or 0) if op.type == "Transpose" else axis
                    # Against an operand of more axes, it is a mask or a condition, and no map.
                    for made in op.outputs:
                        is_alike = made.rank == source.rank or None in (made.rank, source.rank)
                        if moved is not None and is_alike and (made, moved) not in seen:
                            seen.add((made, moved))
                            waiting.append((made, moved, start))
    return None


def _flatten_input(op: Op, data: Value) -> None:
    """An input image that is flattened as it is counts as a map, in the order that its shape suggests."""
    image = data
    while image.producer and image.producer.type in op_types.SAME_SHAPE | op_types.BROADCASTING:
        image = next((value for value in image.producer.inputs if not value.constant), ABSENT)
    if image and image.producer is None and data.shape and not looks_channels_last(data.shape):
        data.channel_axis, data.last_map = 1, data.shape
        track_feature_map(op)


def looks_channels_last(shape: Dims) -> bool:
    """ONNX's images have their channels first, unless only the last axis is short enough to be colours."""
    second, last = _number(shape[1]), _number(shape[-1])
    return last is not None and last <= _MOST_COLOURS and (second is None or second > _MOST_COLOURS)


def _carry(op: Op, source: Value, value: Value) -> None:
    axis = source.channel_axis
    if source.segments is not None:
        value.per_feature_ops = source.per_feature_ops
        value.segments = _segments_after(op, source, value)
        if len(value.segments or ()) + len(value.per_feature_ops) > _MOST_TRACKED:
            value.segments, value.per_feature_ops = UNKNOWN_SEGMENTS, ()
    elif op.type in ("Reshape", "Flatten"):
        _reshape(op, source, value)
    elif op.type in _AXIS_KEEPERS:
        value.channel_axis = axis
    elif op.type in ("Transpose", "Squeeze", "Unsqueeze", "Gather", *op_types.REDUCTIONS):
        value.channel_axis = None if axis is None else _moved(op, axis, len(known(source)))
        if op.type in op_types.REDUCTIONS and value.rank in (2, None):
            value.map_is_lost = False
    elif value.rank is not None and value.rank == source.rank:
        value.channel_axis = axis
    else:
        value.map_is_lost = source.map_is_lost or axis is not None


def _moved(op: Op, axis: int, rank: int) -> int | None:
    if op.type == "Transpose":
        return list(permutation(op)).index(axis)
    after = len(known(op.output))
    if op.type == "Unsqueeze":
        return [at for at in range(after) if at not in (axes_of(op, after) or ())][axis]
    if after == rank:
        return axis
    if op.type == "Gather":
        gone = [op.attributes.get("axis", 0) % rank]
    else:
        gone = axes_of(op, rank) or [at for at, dim in enumerate(known(op.input(0))) if dim == 1]
    return None if axis in gone else axis - sum(at < axis for at in gone)


def _reshape(op: Op, source: Value, value: Value) -> None:
    before, after, axis = source.shape, value.shape, source.channel_axis
    if after is None:
        value.map_is_lost = source.map_is_lost or axis is not None
    elif _flattens(op, source, value):
        if source.map_is_lost or (axis is not None and before is None):
            value.segments = UNKNOWN_SEGMENTS
        elif axis == 1 and before and len(before) > 2:
            value.segments = (Segment(_number(before[1]), _number(product(before[2:]))),)
        elif axis is None or not before:
            value.has_mixed_axes |= len(before or ()) > 2
        elif axis < len(before) - 1:
            value.has_mixed_axes = True
        elif product(before[1:-1]) != 1:
            value.flattened_channels_last = _number(before[-1])
    elif axis is not None and before and len(after) > axis and _alike(before[: axis + 1], after[: axis + 1]):
        value.channel_axis = axis
    elif before and axis == len(before) - 1 and before[-1] == after[-1] and _number(after[-1]):
        value.channel_axis = len(after) - 1
    elif not _regains_map(source, value):
        value.has_mixed_axes |= axis is not None


def _regains_map(source: Value, value: Value) -> bool:
    """Back from the grouped form that a group norm or a channel shuffle works in."""
    last, after = source.last_map, known(value)
    if last and len(after) == len(last) and _alike(last[:2], after[:2]):
        value.channel_axis, value.map_is_lost, value.has_mixed_axes = 1, False, False
    return value.channel_axis is not None


def _flattens(op: Op, source: Value, value: Value) -> bool:
    """Whether all but the batch axis end up in one."""
    after = known(value)
    if op.type == "Flatten" and op.attributes.get("axis", 1) in (1, 1 - (source.rank or 0)):
        return True
    if len(after) < 2 or len(lengths := _beside_batch(after)) != 1:
        return len(after) == 1
    features = _number(product(source.shape[1:])) if source.shape else None
    if after[-1] == 1 and source.shape and _alike(source.shape[1:2], tuple(lengths)):
        return False  # Pooled channels, or a length that is not known to be more than the channels.
    return features == lengths[0] or (op.type == "Reshape" and None in (features, _number(lengths[0])))


def _segments_after(op: Op, source: Value, value: Value) -> tuple[Segment, ...] | None:
    rank = value.rank or 2
    if op.type == "Concat" and op.attributes.get("axis", 0) % rank == rank - 1:
        value.per_feature_ops = tuple(step for part in op.inputs for step in part.per_feature_ops)
        return tuple(segment for part in op.inputs for segment in _segments_of(part))
    if op.type in op_types.REDUCTIONS:
        return None
    if op.type in op_types.BROADCASTING or op.type == "Concat":
        others = [part for part in op.inputs if not part.shape or part.shape[-1] != 1]
        if any(part.constant and part.shape for part in others):
            value.per_feature_ops = (*source.per_feature_ops, op)
        # Features that came another way would have to be permuted as well.
        variables = [part for part in others if not part.constant and part.shape != ()]
        if not all(part.segments == source.segments for part in variables):
            return None if all(map(is_plain, variables)) else UNKNOWN_SEGMENTS
        return source.segments
    if op.type in op_types.SAME_SHAPE:
        return source.segments
    if is_plain(source):
        return source.segments if op.type in _RESHAPES and _keeps_features(source, value) else None
    if op.type in _RESHAPES:
        if _keeps_features(source, value):
            return source.segments
        value.has_mixed_axes = not _regains_map(source, value)
        return None
    if op.type == "Transpose" and permutation(op)[-1] == len(known(source)) - 1:
        return source.segments
    return UNKNOWN_SEGMENTS


def is_plain(value: Value) -> bool:
    """Whether the features have one order, wherever the channels were."""
    return all(1 in segment for segment in value.segments or ())


def _segments_of(value: Value) -> tuple[Segment, ...]:
    if value.segments is None and value.map_is_lost:
        return UNKNOWN_SEGMENTS
    return value.segments or (Segment(1, _number(value.shape[-1]) if value.shape else None),)


def _keeps_features(source: Value, value: Value) -> bool:
    before, after = ([dim for dim in known(v) if dim != 1][-1:] for v in (source, value))
    return _alike(tuple(before), tuple(after))


def _beside_batch(shape: Dims) -> list[Dim]:
    return [dim for dim in shape[1:] if dim != 1]


def _alike(left: Dims, right: Dims) -> bool:
    return all(a == b or _number(a) is None or _number(b) is None for a, b in zip(left, right))


def _number(dim: Dim) -> int | None:
    return dim if isinstance(dim, int) else None
