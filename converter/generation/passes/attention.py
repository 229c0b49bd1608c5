"""Finds scaled dot-product attention: a softmax between two matrix products."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

from converter.generation.building import emit
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import shaping
from converter.generation.program import Shape, UnsupportedError, Var
from converter.generation.sizes import Size

# Added to a score, this leaves nothing of it.
_HIDING = -1e30
_DEEPEST = 6


def as_swap(var: Var) -> Var | None:
    """torch.export merges the leading axes to swap the last two, and parts them again."""
    if (
        var.op != "reshape"
        or (turned := var["x"]).op != "transpose"
        or (merged := turned["x"]).op != "reshape"
    ):
        return None
    source: Var = merged["x"]
    is_swap = turned["order"] == (*range(turned.rank - 2), turned.rank - 1, turned.rank - 2)
    if (
        is_swap
        and merged.shape[-2:] == source.shape[-2:]
        and var.shape == source.shape[:-2] + turned.shape[-2:]
    ):
        return shaping.swap_last(source)
    return None


def as_attention(result: Var) -> Var | None:
    return _attention(result.shape, result["x"], result["y"]) if result.rank == 4 else None


def as_merged_attention(result: Var) -> Var | None:
    """The same with the heads merged into the batch, seen where they are parted again."""
    if result.op != "reshape" or result.rank != 4 or (product := result["x"]).op != "matmul":
        return None
    if product.rank != 3 or product.shape[1:] != result.shape[2:]:
        return None
    try:
        parted = partial(_parted, merged=product.shape[0], heads=result.shape[:2])
        return _attention(result.shape, parted(product["x"], _DEEPEST), parted(product["y"], 0))
    except UnsupportedError:
        return None


def _parted(x: Any, depth: int, merged: Size, heads: Shape) -> Any:
    """With four axes. Up to `depth` steps are made anew, back to the first product."""
    if not isinstance(x, Var) or x.rank < 3:
        return x
    if x.rank > 3 or x.shape[0] not in (1, merged):
        raise UnsupportedError("its first axis is another")
    shape = (*(heads if x.shape[0] != 1 else (1, 1)), *x.shape[1:])
    again = partial(_parted, merged=merged, heads=heads)
    if x.op == "transpose" and x["order"] == (0, 2, 1):
        return shaping.swap_last(again(x["x"], 0))
    if depth and x.op == "reshape" and x["x"].op == "add" and x["x"].shape == shape:
        # The exporter parted the scores itself, to add a mask.
        summands = x["x"]["x"], x["x"]["y"]
        return ar.add(*(again(y["x"], depth - 1) if _is_parted_product(y) else y for y in summands))
    if not (depth and x.node and x.op in ("softmax", "add", "mul", "div", "matmul")):
        return shaping.reshape(x, shape)
    args = {name: again(arg, 0 if x.op == "matmul" else depth - 1) for name, arg in x.node.args.items()}
    if x.op == "softmax" and args["axis"] != 2:
        raise UnsupportedError("it is no softmax over the keys")
    return emit(x.op, x.type._replace(shape=shape), **args | ({"axis": 3} if x.op == "softmax" else {}))


def _is_parted_product(x: Any) -> bool:
    return (
        isinstance(x, Var) and x.op == "reshape" and x["x"].op == "matmul" and x["x"].shape[1:] == x.shape[2:]
    )


def _attention(shape: Shape, weights: Var, value: Var) -> Var | None:
    hides_nan = weights.op == "where" and weights["condition"].op == "isnan" and weights["x"] == 0
    if hides_nan and weights["condition"]["x"] is weights["y"]:
        weights = weights["y"]
    if weights.op != "softmax" or weights["axis"] != 3 or weights.rank != 4:
        return None
    scores, biases = _without_biases(weights["x"])
    product, scale = _unscaled(scores)
    if product.op != "matmul":
        return None
    (query, first), (turned, second) = _unscaled(product["x"]), _unscaled(product["y"])
    key = shaping.swap_last(turned) if turned.rank == 4 else turned
    if {query.rank, key.rank, value.rank} != {4} or not query.shape[3] == key.shape[3] == value.shape[3]:
        return None
    # The frameworks broadcast the bias, and nothing else.
    for parts in (*zip(query.shape[:2], key.shape, value.shape), *zip(product.shape, weights.shape)):
        if 1 in parts and set(parts) != {1}:
            return None
    bias = shaping.with_rank(reduce(ar.add, biases), 4) if biases else None
    factor = float(f"{scale * first * second:.7g}")
    attended = emit(
        "attention",
        value.type._replace(shape=shape),
        query=query,
        key=key,
        value=value,
        bias=bias,
        scale=factor,
    )
    return ar.where(ar.elementwise("isnan", x=attended), 0.0, attended) if hides_nan else attended


def _unscaled(var: Var) -> tuple[Var, float]:
    scale = 1.0
    while var.op in ("mul", "div") and isinstance(factor := var["y"], int | float) and factor:
        var, scale = var["x"], scale * factor if var.op == "mul" else scale / factor
    return var, scale


def _without_biases(scores: Var, depth: int = 3) -> tuple[Var, list[Var]]:
    if depth and scores.op in ("add", "where"):
        for own, other in ((scores["x"], scores["y"]), (scores["y"], scores["x"])):
            is_masked = scores.op == "where" and isinstance(other, float) and other <= _HIDING
            if not isinstance(own, Var) or not (is_masked or (scores.op == "add" and isinstance(other, Var))):
                continue
            inner, biases = _without_biases(own, depth - 1)
            if _unscaled(inner)[0].op == "matmul":
                if is_masked:
                    first, second = (0.0, other) if own is scores["x"] else (other, 0.0)
                    other = ar.where(scores["condition"], first, second, scores.dtype)
                return inner, [*biases, other]
    return scores, []
