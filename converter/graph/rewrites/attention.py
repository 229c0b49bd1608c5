"""onnxruntime's attention operators. Heads are laid out as [batch, head, position, feature]."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from converter.graph.dims import known
from converter.graph.values import ABSENT, Op, Value
from converter.graph.writing import BOOL, FLOAT, INT32, INT64, OpWriter, Results, Rewrite
from converter.tensor import steps

HIDDEN = -3.4028234663852886e38
_MASK_FILTER = -10000.0


def as_heads(write: OpWriter, data: Value, heads: int) -> Value:
    return write("Transpose", write("Reshape", data, [0, 0, heads, -1]), perm=(0, 2, 1, 3))


def scores_of(write: OpWriter, op: Op, query: Value, key: Value) -> Value:
    product = write("MatMul", query, write("Transpose", key, perm=(0, 1, 3, 2)))
    if scale := op.attributes.get("scale"):
        return write("Mul", product, float(scale))
    return write("Div", product, write("Sqrt", write("Cast", write.length(query, 3), to=FLOAT)))


def mixed(write: OpWriter, weights: Value, value: Value) -> Value:
    return write(
        "Reshape", write("Transpose", write("MatMul", weights, value), perm=(0, 2, 1, 3)), [0, 0, -1]
    )


def _attend(
    write: OpWriter, op: Op, heads: Sequence[Value], past: Sequence[Value], mask: Value, bias: Value
) -> tuple[Value, Value, Value]:
    """The result, and the keys and values with their past."""
    query, key, value = heads
    if past[0]:
        key, value = (write("Concat", old, new, axis=2) for old, new in zip(past, (key, value)))
    scores = write.plus(scores_of(write, op, query, key), bias)
    if mask:
        penalty = float(op.attributes.get("mask_filter_value", _MASK_FILTER))
        scores = write("Add", scores, write("Where", _visible(write, mask, key), 0.0, penalty))
    if op.attributes.get("unidirectional"):
        rows = write("Unsqueeze", write.count(write.length(query, 2)), axes=(1,))
        rows = write("Add", rows, write.length(past[0], 2)) if past[0] else rows
        # A single query sees every key.
        is_single = write("Equal", write.length(query, 2), 1)
        is_earlier = write("LessOrEqual", write.count(write.length(key, 2)), rows)
        scores = write("Where", write("Or", is_earlier, is_single), scores, HIDDEN)
    return mixed(write, write("Softmax", scores, axis=-1), value), key, value


def _visible(write: OpWriter, mask: Value, key: Value) -> Value:
    """A mask is 0 or 1 for each key, or holds the sequences' ends, and perhaps then their starts."""
    rank = len(known(mask))
    if rank > 1:
        return write("Unsqueeze", write("Cast", mask, to=BOOL), axes=(1, 2) if rank == 2 else (1,))
    batch, positions = write.length(key, 0), write.count(write.length(key, 2))
    bounds = write("Reshape", write("Cast", mask, to=INT64), [-1, 1, 1, 1])
    has_starts = write("Cast", write("Equal", write.length(mask, 0), write("Mul", batch, 2)), to=INT64)
    ends = write("Gather", bounds, write.count(batch))
    later = write("Gather", bounds, write("Add", write.count(batch), write("Mul", batch, has_starts)))
    return write(
        "And",
        write("Less", positions, ends),
        write("GreaterOrEqual", positions, write("Mul", later, has_starts)),
    )


def _is_plain(op: Op, mask: Value) -> bool:
    stated = op.attributes
    is_special = stated.get("do_rotary") or stated.get("past_present_share_buffer")
    return not is_special and (not mask or mask.rank in (1, 2, 3))


def _sizes(op: Op, total: object) -> Sequence[int]:
    if sizes := op.attributes.get("qkv_hidden_sizes"):
        return tuple(sizes)
    if not isinstance(total, int) or total % 3:
        raise ValueError("its query, key and value have no known size")
    return (total // 3,) * 3


def projected_attention(write: OpWriter, op: Op, inputs: Sequence[Value]) -> Results:
    """`inputs` are those of the Attention operator, with the weight in any form that has its shape."""
    data, weight, bias, mask, past, added = [*inputs, *[ABSENT] * 6][:6]
    sizes = _sizes(op, known(op.input(1))[1])
    packed = write.plus(write("MatMul", data, weight), bias)
    if not _is_plain(op, mask):
        return _without_weights(write, op, "Attention", packed, sum(sizes), inputs[3:])
    parts = write.several(3, "Split", packed, axis=-1, split=sizes)
    heads = [as_heads(write, part, op.attributes["num_heads"]) for part in parts]
    earlier = [write("Gather", past, side) if past else ABSENT for side in (0, 1)]
    result, *present = _attend(write, op, heads, earlier, mask, added)
    if not write.needs(1):
        return result
    return result, write("Concat", *(write("Unsqueeze", part, axes=(0,)) for part in present), axis=0)


def _without_weights(
    write: OpWriter, op: Op, op_type: str, packed: Value, size: int, rest: Sequence[Value]
) -> Results:
    """A rare form stays the runtime's own operator, with a projection that changes nothing."""
    identity = write("EyeLike", write("ConstantOfShape", [size, size]))
    return write.kept(op_type, packed, identity, write("ConstantOfShape", [size]), *rest)


def _has_weights(op: Op) -> bool:
    return op.input(1).made_by("EyeLike") is None


def _biased(write: OpWriter, op: Op) -> list[Value]:
    """The query, key and value, each with its part of the packed bias. Cached heads have theirs already."""
    parts, bias = [op.input(at) for at in range(3)], op.input(3)
    if not all(parts):
        raise ValueError("its query, key and value are packed")
    if not bias:
        return parts
    (total,) = bias.weight.tensor.shape
    width = parts[0].shape[-1] if parts[0].shape else None
    sizes = (width, width, total - 2 * width) if isinstance(width, int) else _sizes(op, total)
    for at, (size, end) in enumerate(zip(sizes, accumulate(sizes))):
        if parts[at].rank != 4:
            share = Value("", steps.slice_axis(bias.weight, 0, slice(end - size, end)))
            share.is_late = True
            parts[at] = write("Add", parts[at], share)
    return parts


def _multi_head(write: OpWriter, op: Op) -> Results:
    parts, mask = _biased(write, op), op.input(4)
    if op.input(8) or write.needs(3) or not _is_plain(op, mask):
        return write.kept(op.type, *parts, ABSENT, *op.inputs[4:]) if op.input(3) else None
    heads = [part if part.rank == 4 else as_heads(write, part, op.attributes["num_heads"]) for part in parts]
    return _attend(write, op, heads, (op.input(6), op.input(7)), mask, op.input(5))


def _within_sequences(write: OpWriter, op: Op, parts: Sequence[Value], starts: Value) -> Value:
    """Attention among tokens that lie end to end, where `starts` says where each sequence begins."""
    query, key, value = (
        as_heads(write, write("Unsqueeze", part, axes=(0,)), op.attributes["num_heads"]) for part in parts
    )
    tokens = write("Unsqueeze", write.count(write.length(query, 2)), axes=(1,))
    has_begun = write("Cast", write("GreaterOrEqual", tokens, write("Cast", starts, to=INT64)), to=INT64)
    sequence = write("ReduceSum", has_begun, axes=(1,))
    is_same = write("Equal", sequence, write("Transpose", sequence, perm=(1, 0)))
    weights = write("Softmax", write("Where", is_same, scores_of(write, op, query, key), HIDDEN), axis=-1)
    return write("Squeeze", mixed(write, weights, value), axes=(0,))


def _packed(write: OpWriter, op: Op) -> Results:
    if not _has_weights(op):
        return None
    sizes = _sizes(op, known(op.input(1))[1])
    packed = write.plus(write("MatMul", *op.inputs[:2]), op.input(2))
    if op.input(5):
        return _without_weights(write, op, op.type, packed, sum(sizes), op.inputs[3:])
    return _within_sequences(write, op, write.several(3, "Split", packed, axis=-1, split=sizes), op.input(4))


def _packed_multi_head(write: OpWriter, op: Op) -> Results:
    parts = _biased(write, op)
    if op.input(6):
        return write.kept(op.type, *parts, ABSENT, *op.inputs[4:]) if op.input(3) else None
    return _within_sequences(write, op, parts, op.input(5))


def _remove_padding(write: OpWriter, op: Op) -> Results:
    """The real tokens end to end; where each of them, and then each of the others, was; and the bounds."""
    data, lengths = op.inputs
    ends = write("Unsqueeze", write("Cast", lengths, to=INT64), axes=(1,))
    is_real = write("Less", write.count(write.length(data, 1)), ends)
    flat = write("Reshape", is_real, [-1])
    real, rest = (write("Squeeze", write("NonZero", part), axes=(0,)) for part in (flat, write("Not", flat)))
    places = write("Reshape", write("Concat", real, rest, axis=0), write("Shape", is_real))
    starts = write("Pad", write("CumSum", lengths, 0), [1, 0])
    tokens = write("Gather", write("Flatten", data, axis=2), real)
    return tokens, write("Cast", places, to=INT32), starts, write("ReduceMax", lengths)


def _restore_padding(write: OpWriter, op: Op) -> Results:
    tokens, places = op.inputs
    order = write("Reshape", write("Cast", places, to=INT64), [-1])
    missing = write("Unsqueeze", write("Sub", write.length(order, 0), write.length(tokens, 0)), axes=(0,))
    padded = write("Pad", tokens, write("Concat", [0, 0], missing, [0], axis=0))
    placed = write("ScatterND", padded, write("Unsqueeze", order, axes=(1,)), padded)
    return write("Reshape", placed, write("Concat", write("Shape", places), [-1], axis=0))


REWRITES: dict[str, Rewrite] = {
    "Attention": lambda write, op: projected_attention(write, op, op.inputs) if _has_weights(op) else None,
    "MultiHeadAttention": _multi_head,
    "PackedAttention": _packed,
    "PackedMultiHeadAttention": _packed_multi_head,
    "RemovePadding": _remove_padding,
    "RestorePadding": _restore_padding,
}
