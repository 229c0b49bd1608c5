"""Activations, norms, attention and indexing, spelled out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from converter.generation.building import emit
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import lookups, shaping
from converter.generation.program import Var
from converter.generation.sizes import larger, product


def _gelu_tanh(x: Var) -> Var:
    gate = ar.tanh(ar.mul(ar.add(x, ar.mul(ar.power(x, 3), 0.044715)), (2 / math.pi) ** 0.5))
    return ar.mul(ar.mul(x, 0.5), ar.add(gate, 1.0))


def _signed(function: Callable[[Any, Any], Var], takes_both_signs: bool) -> Callable[[Any, Any], Var]:
    """C's division and remainder, from Python's."""

    def expand(x: Any, y: Any) -> Var:
        dtype = (x if isinstance(x, Var) else y).dtype
        x, y = (each if isinstance(each, Var) else shaping.full((), each, dtype) for each in (x, y))
        if dtype.startswith("uint"):
            return function(x, y)
        result = ar.mul(function(ar.absolute(x), ar.absolute(y)), ar.sign(x))
        return ar.mul(result, ar.sign(y)) if takes_both_signs else result

    return expand


def _log_sum_exp(x: Var, axes: Sequence[int], keepdims: bool) -> Var:
    top = ar.reduce("max", x, axes)
    top = ar.where(ar.elementwise("isinf", x=top), 0.0, top)
    result = ar.add(ar.log(ar.reduce("sum", ar.exp(ar.sub(x, top)), axes)), top)
    return result if keepdims else shaping.squeeze(result, axes)


def _standardise(x: Var, axes: Sequence[int], epsilon: float, centres: bool) -> Var:
    x = ar.sub(x, ar.reduce("mean", x, axes)) if centres else x
    return ar.mul(x, ar.rsqrt(ar.add(ar.reduce("mean", ar.power(x, 2), axes), epsilon)))


def _batch_norm(x: Var, epsilon: float, momentum: float, **weights: Var) -> Var:
    shaped = {
        role: shaping.reshape(var, [*var.shape, *[1] * (x.rank - 1 - var.rank)])
        for role, var in weights.items()
    }
    mean, variance = (emit("fixed", shaped[role].type, x=shaped[role]) for role in ("mean", "variance"))
    plain = ar.mul(ar.sub(x, mean), ar.rsqrt(ar.add(variance, epsilon)))
    return ar.add(ar.mul(plain, shaped["weight"]), shaped["bias"])


def _attention(query: Var, key: Var, value: Var, bias: Var | None, scale: float) -> Var:
    scores = ar.mul(ar.matmul(query, shaping.swap_last(key)), scale)
    return ar.matmul(ar.scan("softmax", scores if bias is None else ar.add(scores, bias), -1), value)


def _triangle(test: str, x: Var, diagonal: Any) -> Var:
    rows = shaping.unsqueeze(shaping.arange(diagonal, x.shape[-2] + diagonal), [1])
    return ar.where(
        ar.elementwise(test, x=shaping.arange(0, x.shape[-1]), y=rows), x, 0 if x.dtype != "bool" else False
    )


def _pad(x: Var, pads: Sequence[tuple[Any, Any]], mode: str, value: Any) -> Var:
    """By looking each position up, which is right however long the pads are."""
    for axis, (before, after) in enumerate(pads):
        if (before, after) == (0, 0):
            continue
        size = x.shape[axis]
        places = shaping.arange(-before, size + after)
        if mode == "edge" or size == 1:
            places = ar.clip(places, 0, size - 1)
        elif mode == "wrap":
            places = ar.mod(places, size)
        else:
            places = ar.sub(
                size - 1, ar.absolute(ar.sub(ar.mod(ar.absolute(places), larger(2 * size - 2, 1)), size - 1))
            )
        x = lookups.take(x, places, axis)
    return x


def _rows(x: Var, indices: Sequence[Var]) -> tuple[Var, Var]:
    """The indexed axes as one, and the indices into that."""
    place = ar.mod(indices[0], x.shape[0])
    for index, size in zip(indices[1:], x.shape[1:]):
        place = ar.add(ar.mul(place, size), ar.mod(index, size))
    return shaping.reshape(x, [product(x.shape[: len(indices)]), *x.shape[len(indices) :]]), place


def _gather(x: Var, indices: Sequence[Var]) -> Var:
    rows, place = _rows(x, indices)
    return emit("take", x.type._replace(shape=(*place.shape, *rows.shape[1:])), x=rows, indices=place, axis=0)


def _scatter(op: str, x: Var, indices: Sequence[Var], updates: Var) -> Var:
    rows, place = _rows(x, indices)
    count = product(place.shape)
    args = {
        "indices": shaping.reshape(place, [count]),
        "updates": shaping.reshape(updates, [count, *rows.shape[1:]]),
    }
    return shaping.reshape(emit(op, rows.type, x=rows, **args), x.shape)


def _pixel_shuffle(x: Var, factor: int) -> Var:
    batch, channels, height, width = x.shape
    blocks = shaping.reshape(x, [batch, channels // factor**2, factor, factor, height, width])
    shape = [batch, channels // factor**2, height * factor, width * factor]
    return shaping.reshape(shaping.transpose(blocks, [0, 1, 4, 2, 5, 3]), shape)


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "gelu": lambda x: ar.mul(ar.mul(x, 0.5), ar.add(ar.elementwise("erf", x=ar.mul(x, 0.5**0.5)), 1.0)),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: ar.mul(x, ar.sigmoid(x)),
    "mish": lambda x: ar.mul(x, ar.tanh(ar.elementwise("softplus", x=x))),
    "hard_sigmoid": lambda x: ar.clip(ar.add(ar.div(x, 6), 0.5), 0, 1),
    "hard_swish": lambda x: ar.mul(x, ar.elementwise("hard_sigmoid", x=x)),
    "softsign": lambda x: ar.div(x, ar.add(ar.absolute(x), 1.0)),
    "selu": lambda x: ar.mul(ar.elementwise("elu", x=x, alpha=1.6732632), 1.050701),
    "prelu": lambda x, slope: ar.where(ar.less(x, 0), ar.mul(x, slope), x),
    "leaky_relu": lambda x, slope: ar.where(ar.less(x, 0), ar.mul(x, slope), x),
    "truncdiv": _signed(ar.binary("floordiv"), takes_both_signs=True),
    "fmod": _signed(ar.mod, takes_both_signs=False),
    "logsumexp": _log_sum_exp,
    "log_softmax": lambda x, axis: ar.sub(x, _log_sum_exp(x, [axis], True)),
    "standardise": _standardise,
    "batch_norm": _batch_norm,
    "attention": _attention,
    "tril": partial(_triangle, "le"),
    "triu": partial(_triangle, "ge"),
    "pad": _pad,
    "gather": _gather,
    "scatter": partial(_scatter, "put"),
    "scatter_add": partial(_scatter, "put_add"),
    "pixel_shuffle": _pixel_shuffle,
}
