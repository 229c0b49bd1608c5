"""Brings a layer together again where an exporter put reshapes and transposes between its parts."""

from __future__ import annotations

from converter.generation.building import current
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import shaping
from converter.generation.program import Var

_MOST_VIEWS = 3


def as_biased_conv(var: Var) -> Var | None:
    """tf2onnx adds a conv's bias only after it has given the result Keras's axes."""
    if (
        var.op != "add"
        or not isinstance(bias := var["y"], Var)
        or not bias.constant
        or var.shape != var["x"].shape
    ):
        return None
    long = [axis for axis, size in enumerate(bias.shape, var.rank - bias.rank) if size != 1]
    x, views = var["x"], list[Var]()
    while len(long) == 1 and x.op in ("reshape", "transpose") and len(views) < _MOST_VIEWS:
        views.append(x)
        long, x = _axis_before(x, long[0]), x["x"]
    if not views or long != [1] or x.op not in ("conv", "conv_transpose") or x["bias"]:
        return None
    x = ar.add(x, shaping.reshape(bias, [x.shape[1], *[1] * (x.rank - 2)]))
    for view in reversed(views):
        x = shaping.reshape(x, view.shape) if view.op == "reshape" else shaping.transpose(x, view["order"])
    return x


def _axis_before(view: Var, axis: int) -> list[int]:
    """Empty if a reshape does more than add or remove axes of length 1."""
    if view.op == "transpose":
        return [view["order"][axis]]
    before, after = ({at: size for at, size in enumerate(x.shape) if size != 1} for x in (view["x"], view))
    return [dict(zip(after, before))[axis]] if list(before.values()) == list(after.values()) else []


def as_batched_product(var: Var) -> Var | None:
    """Some exporters make a matrix of a linear layer's input, and give the result its axes back."""
    if var.op != "reshape":
        return None
    product, bias = var["x"], None
    if product.op == "add" and isinstance(product["y"], Var) and product["y"].rank == 1:
        product, bias = product["x"], product["y"]
    if product.op != "matmul" or product["x"].op != "reshape" or product["y"].rank != 2:
        return None
    matrix = product["y"]
    if var.shape[-1:] != matrix.shape[1:] or var.rank <= product.rank or not product.node:
        return None
    x, current().name = shaping.reshape(product["x"], [*var.shape[:-1], matrix.shape[0]]), product.node.name
    return ar.add(ar.matmul(x, matrix), bias or 0)
