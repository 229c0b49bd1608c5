"""The attention of onnxruntime's decoders: rotary positions, shared heads and a cache of any length."""

from __future__ import annotations

from converter.graph.dims import known
from converter.graph.rewrites.attention import HIDDEN, as_heads, mixed, scores_of
from converter.graph.values import Op, Value
from converter.graph.writing import END, FLOAT, INT64, OpWriter, Results, Rewrite

_NORM_EPSILON = 1e-6


def _turned(
    write: OpWriter, heads: Value, positions: Value, cos: Value, sin: Value, interleaved: bool
) -> Value:
    """Rotates as many features of each head as the tables cover. `positions` is [batch or 1, position]."""
    cos, sin = (write("Unsqueeze", write("Gather", table, positions), axes=(1,)) for table in (cos, sin))
    half = write("Unsqueeze", write.length(cos, 3), axes=(0,))
    width = write("Mul", half, 2)
    if interleaved:
        real, imaginary = (write("Slice", heads, [start], width, [3], [2]) for start in (0, 1))
    else:
        real, imaginary = write("Slice", heads, [0], half, [3]), write("Slice", heads, half, width, [3])
    parts = [
        write("Sub", write("Mul", real, cos), write("Mul", imaginary, sin)),
        write("Add", write("Mul", imaginary, cos), write("Mul", real, sin)),
    ]
    if interleaved:
        pairs = write("Concat", *(write("Unsqueeze", part, axes=(4,)) for part in parts), axis=4)
        parts = [write("Reshape", pairs, [0, 0, 0, -1])]
    result = write("Concat", *parts, write("Slice", heads, width, [END], [3]), axis=3)
    result.shape = heads.shape
    return result


def _rotary(write: OpWriter, op: Op) -> Results:
    data, positions, cos, sin = op.inputs
    stated, rank = op.attributes, len(known(data))
    if stated.get("is_packed_batching") or rank not in (3, 4):
        raise ValueError("its batch is ragged")
    if width := stated.get("rotary_embedding_dim"):
        cos, sin = (
            t if t.constant and known(t)[1] == width // 2 else write("Slice", t, [0], [width // 2], [1])
            for t in (cos, sin)
        )
    if rank == 4:
        heads = data
    elif stated.get("num_heads"):
        heads = as_heads(write, data, stated["num_heads"])
    else:
        size = write("Unsqueeze", write("Mul", write.length(cos, 1), 2), axes=(0,))
        heads = write(
            "Transpose", write("Reshape", data, write("Concat", [0, 0, -1], size, axis=0)), perm=(0, 2, 1, 3)
        )
    if positions.rank != 2:
        # One number is the first position, from which the others count up.
        is_first = write("Cast", write("Less", write("Size", write("Shape", positions)), 2), to=INT64)
        later = write("Mul", write.count(write.length(heads, 2)), is_first)
        positions = write("Add", positions, write("Unsqueeze", later, axes=(0,)))
    result = _turned(write, heads, positions, cos, sin, stated.get("interleaved", 0))
    return (
        result if rank == 4 else write("Reshape", write("Transpose", result, perm=(0, 2, 1, 3)), [0, 0, -1])
    )


def _grouped(write: OpWriter, op: Op) -> Results:
    stated = op.attributes
    is_quantised = {stated.get("k_quant_type", "NONE"), stated.get("v_quant_type", "NONE")} != {"NONE"}
    if is_quantised or op.input(16) or write.needs(3) or stated.get("sliding_window_cache"):
        raise ValueError("its cache or its outputs are of a rare kind")
    query, key, value = _heads(write, op)
    length = write.length(query, 2)
    total = write("Reshape", write("Cast", op.input(6), to=INT64), [])
    ends = write("Reshape", write("Add", write("Cast", op.input(5), to=INT64), 1), [-1, 1])
    # A first prompt may be padded on the right, and so end early; it has no past.
    starts = write("Where", write("Equal", total, length), 0, write("Sub", ends, length))
    positions = write("Add", starts, write.count(length))
    if stated.get("do_rotary"):
        turn = op.input(9) or positions, op.input(7), op.input(8), stated.get("rotary_interleaved", 0)
        query, key = _turned(write, query, *turn), _turned(write, key, *turn)
    present = [_cached(write, op.input(at), new, starts, total) for at, new in ((3, key), (4, value))]
    key, value = (_for_each_head(write, op, part, total) for part in present)
    scores = scores_of(write, op, query, key)
    if cap := float(stated.get("softcap", 0)):
        scores = write("Mul", write("Tanh", write("Div", scores, cap)), cap)
    scores = write(
        "Where", _visible(write, op, positions, ends, total), write.plus(scores, op.input(10)), HIDDEN
    )
    return mixed(write, _softmax(write, op, scores), value), *present


def _heads(write: OpWriter, op: Op) -> list[Value]:
    stated = op.attributes
    counts = stated["num_heads"], stated["kv_num_heads"], stated["kv_num_heads"]
    if op.input(1):
        heads = [as_heads(write, part, count) for part, count in zip(op.inputs, counts)]
    else:
        heads = write.several(3, "Split", as_heads(write, op.input(0), sum(counts)), axis=1, split=counts)
    for at, side in enumerate("qk"):
        if weight := op.input(14 + at):
            epsilon = stated.get(f"{side}_norm_epsilon", stated.get("qk_norm_epsilon", _NORM_EPSILON))
            heads[at] = write("RMSNormalization", heads[at], weight, epsilon=epsilon)
    return heads


def _cached(write: OpWriter, past: Value, new: Value, starts: Value, total: Value) -> Value:
    """The cache with the new positions written in from `starts`, and zeros behind them."""
    if not past:
        return new
    held, added = write.length(past, 2), write.length(new, 2)
    slots = write.count(write("Max", held, total))
    offset = write("Sub", slots, starts)
    picked = write(
        "Where",
        write("Less", offset, 0),
        slots,
        write("Add", held, write("Min", offset, write("Sub", added, 1))),
    )
    joined = write("Transpose", write("Concat", past, new, axis=2), perm=(0, 2, 1, 3))
    rows = write("GatherND", joined, write("Unsqueeze", picked, axes=(2,)), batch_dims=1)
    is_used = write("Unsqueeze", write("Less", offset, added), axes=(2, 3))
    return write("Transpose", write("Where", is_used, rows, 0.0), perm=(0, 2, 1, 3))


def _for_each_head(write: OpWriter, op: Op, cache: Value, total: Value) -> Value:
    heads, shared = op.attributes["num_heads"], op.attributes["kv_num_heads"]
    used = write("Slice", cache, [0], write("Unsqueeze", total, axes=(0,)), [2])
    return (
        used
        if heads == shared
        else write("Gather", used, write("Div", write.count(heads), heads // shared), axis=1)
    )


def _visible(write: OpWriter, op: Op, positions: Value, ends: Value, total: Value) -> Value:
    slots = write.count(total)
    visible = write("Less", slots, write("Unsqueeze", ends, axes=(2, 3)))
    if op.attributes.get("causal", 1):
        distance = write("Sub", write("Unsqueeze", positions, axes=(1, 3)), slots)
        visible = write("And", visible, write("GreaterOrEqual", distance, 0))
        if (window := op.attributes.get("local_window_size", -1)) > 0:
            visible = write("And", visible, write("Less", distance, window))
    return visible


def _softmax(write: OpWriter, op: Op, scores: Value) -> Value:
    """A sink is one more score for each head, whose share goes to no value."""
    if not op.input(11) and op.attributes.get("smooth_softmax") != 1:
        return write("Softmax", scores, axis=-1)
    sink = write("Cast", write("Slice", write("IsNaN", scores), [0], [1], [3]), to=FLOAT)
    sink = write.plus(sink, op.input(11) and write("Reshape", op.input(11), [-1, 1, 1]))
    return write("Slice", write("Softmax", write("Concat", scores, sink, axis=3), axis=-1), [0], [-1], [3])


REWRITES: dict[str, Rewrite] = {"RotaryEmbedding": _rotary, "GroupQueryAttention": _grouped}
