"""ONNX's own Attention and RotaryEmbedding."""

from __future__ import annotations

from typing import Any

from converter.generation.lowering.call import Call, Rule
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import lookups, shaping
from converter.generation.program import UnsupportedError, Var
from converter.generation.sizes import larger

_HIDDEN = float("-inf")


def _with_heads(x: Var, heads: int | None) -> Var:
    """As [batch, heads, length, width]."""
    if x.rank == 4:
        return x
    return shaping.transpose(
        shaping.reshape(x, [*x.shape[:2], heads or 1, x.shape[2] // (heads or 1)]), [0, 2, 1, 3]
    )


def _like(x: Var, rank: int) -> Var:
    batch, heads, length, width = x.shape
    return (
        x
        if rank == 4
        else shaping.reshape(shaping.transpose(x, [0, 2, 1, 3]), [batch, length, heads * width])
    )


def _attention(call: Call) -> list[Var]:
    if call.needs(3) or call.input(6) is not None:
        raise UnsupportedError("its scores as an output, and padded keys, cannot be written")
    query = _with_heads(call.array(), call.get("q_num_heads"))
    present = [_with_heads(call.array(at), call.get("kv_num_heads")) for at in (1, 2)]
    new = present[0].shape[2]
    present = [shaping.concat([*filter(None, [call.optional(4 + at)]), x], 2) for at, x in enumerate(present)]
    times: Any = query.shape[1] // present[0].shape[1]
    key, value = (shaping.repeat(x, times, 1) for x in present)
    if not isinstance(width := query.shape[3], int) or not isinstance(times, int):
        raise UnsupportedError("its heads have no fixed size")
    scores = ar.mul(ar.matmul(query, shaping.swap_last(key)), call.get("scale", width**-0.5))
    if cap := call.get("softcap"):
        scores = ar.mul(ar.tanh(ar.div(scores, cap)), cap)
    length, mask = key.shape[2], call.optional(3)
    if mask is not None:
        bias = mask if mask.is_float else ar.where(mask, 0.0, _HIDDEN, query.dtype)
        missing = larger(length - bias.shape[-1], 0) if isinstance(length - bias.shape[-1], int) else 0
        scores = ar.add(scores, shaping.pad(bias, [*[(0, 0)] * (bias.rank - 1), (0, missing)], value=_HIDDEN))
    if call.get("is_causal"):
        rows = shaping.unsqueeze(shaping.arange(length - new, length - new + query.shape[2]), [1])
        scores = ar.add(scores, ar.where(ar.less(rows, shaping.arange(0, length)), _HIDDEN, 0.0, query.dtype))
    weights = ar.scan("softmax", scores, -1)
    if mask is not None:
        # A query that may see nothing gives zeros.
        weights = ar.where(ar.elementwise("isnan", x=weights), 0.0, weights)
    return [_like(ar.matmul(weights, value), call.array().rank), *present]


def _rotary(call: Call) -> Var:
    x, positions = _with_heads(call.array(), call.get("num_heads")), call.optional(3)
    width = call.get("rotary_embedding_dim") or x.shape[3]
    tables = (
        call.array(at) if positions is None else lookups.take(call.array(at), positions, 0) for at in (1, 2)
    )
    cos, sin = (shaping.unsqueeze(shaping.part(table, -1, None, width // 2), [1]) for table in tables)
    is_interleaved = call.get("interleaved")
    ranges = (
        [(0, width, 2), (1, width, 2)] if is_interleaved else [(0, width // 2, 1), (width // 2, width, 1)]
    )
    first, second = (shaping.part(x, 3, *each) for each in ranges)
    pair = [ar.sub(ar.mul(first, cos), ar.mul(second, sin)), ar.add(ar.mul(first, sin), ar.mul(second, cos))]
    turned = (
        [shaping.reshape(shaping.stack(pair, -1), [*pair[0].shape[:3], width])] if is_interleaved else pair
    )
    return _like(shaping.concat([*turned, shaping.part(x, 3, width, None)], 3), call.array().rank)


RULES: dict[str, Rule] = {"Attention": _attention, "RotaryEmbedding": _rotary}
