"""Reductions, products and norms."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

from converter.generation.batching import is_batch, keep_apart
from converter.generation.building import emit
from converter.generation.lowering.call import Call, Rule
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import shaping
from converter.generation.program import UnsupportedError, Var
from converter.generation.sizes import product

_MOST_NEIGHBOURS = 64
_EMPTY = {"max": float("-inf"), "min": float("inf"), "logsumexp": float("-inf")}


def _same(x: Var) -> Var:
    return x


def _square(x: Var) -> Var:
    return ar.power(x, 2)


def _reduction(op: str, before: Callable[[Var], Var] = _same, after: Callable[[Var], Var] = _same) -> Rule:
    def rule(call: Call) -> Var:
        x, keeps = call.array(), bool(call.get("keepdims", 1))
        usual = range(0 if call.get("noop_with_empty_axes") else x.rank)
        axes = ar.axes_of(x, call.fixed(1, "axes") or usual)
        if op in _EMPTY and 0 in x.shape:
            if not x.is_float:
                raise UnsupportedError("it reduces no elements")
            return shaping.full(ar.reduce(op, x, axes, keeps).shape, _EMPTY[op], x.dtype)
        is_exact = x.is_float or (
            op in ("sum", "max", "min", "prod") and after is _same and x.dtype != "bool"
        )
        data = before(x if is_exact else ar.cast(x, "float32"))
        # A batch of 1 has nothing to reduce, and keeps its samples apart if it keeps its axis.
        over = [axis for axis in axes if not (keeps and is_batch(x.shape[axis]) and len(axes) == x.rank)]
        result = after(ar.reduce(op, data, over, keeps))
        # Sums of narrow integers come out wider.
        is_widened = op in ("sum", "prod") and is_exact and not x.is_float and x.dtype != "int64"
        return emit("cast", result.type, x=result, dtype=x.dtype) if is_widened else ar.cast(result, x.dtype)

    return rule


def _softmax(call: Call) -> Var:
    """Until opset 13, it ran over all the axes from `axis` on."""
    x, is_old = call.array(), call.op.opset < 13
    (axis,) = ar.axes_of(x, [call.get("axis", 1 if is_old else -1)])
    flat = x
    if is_old and any(size != 1 for size in x.shape[axis + 1 :]):
        keep_apart(x.shape[axis:])
        flat = shaping.reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
    if call.type == "Hardmax":
        places = shaping.reshape(
            shaping.arange(0, flat.shape[axis]), [flat.shape[axis], *[1] * (flat.rank - 1 - axis)]
        )
        result = ar.cast(ar.equal(ar.reduce("argmax", flat, [axis], True, "int64"), places), x.dtype)
    else:
        result = ar.scan("softmax" if call.type == "Softmax" else "log_softmax", flat, axis)
    return shaping.reshape(result, x.shape)


def _cumulative(call: Call) -> Var:
    x, (axis,) = call.array(), ar.axes_of(call.array(), call.fixed(1, "axes") or [])
    backwards, op = [axis] if call.get("reverse") else [], call.type.lower()
    data = shaping.flip(x, backwards)
    if call.get("exclusive"):
        shift = [(1, -1) if at == axis else (0, 0) for at in range(x.rank)]
        data = shaping.pad(data, shift, value=int(op == "cumprod"))
    result = ar.scan(op, data, axis)
    if not x.is_float and x.dtype != "int64":
        result = emit("cast", result.type, x=result, dtype=x.dtype)
    return shaping.flip(result, backwards)


def _product(x: Var, y: Var) -> Var:
    """Few devices multiply matrices of integers."""
    if x.is_float:
        return ar.matmul(x, y)
    if min(x.rank, y.rank) < 2:
        raise UnsupportedError("it multiplies vectors of integers")
    total = ar.reduce("sum", ar.mul(shaping.unsqueeze(x, [-1]), shaping.unsqueeze(y, [-3])), [-2], False)
    return emit("cast", total.type, x=total, dtype=x.dtype)


def _gemm(call: Call) -> Var:
    x, y = (
        shaping.swap_last(call.array(at)) if call.get(flag) else call.array(at)
        for at, flag in enumerate(("transA", "transB"))
    )
    result, summand, beta = (
        ar.mul(_product(x, y), call.get("alpha", 1.0)),
        call.optional(2),
        call.get("beta", 1.0),
    )
    if summand is None or beta == 0 or (summand.op == "full" and summand["value"] == 0):
        return result
    return ar.add(result, ar.mul(summand, beta))


def _einsum(call: Call) -> Var:
    xs, (left, arrow, result) = call.arrays(), call.required("equation").replace(" ", "").partition("->")
    if not set(left + result) <= {*string.ascii_letters, ",", "."}:
        raise UnsupportedError("its equation is malformed")
    terms, spare = left.split(","), [letter for letter in string.ascii_lowercase if letter not in left]
    counts = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, xs, strict=True)]
    dots = "".join(spare[: max(counts)])
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, counts)]
    return ar.einsum(terms, result.replace("...", dots), xs)


def _affine(x: Var, scale: Var | None, bias: Var | None, trailing: int = 0) -> Var:
    for function, operand in ((ar.mul, scale), (ar.add, bias)):
        if operand is not None:
            shaped = shaping.reshape(operand, [*operand.shape, *[1] * trailing])
            x = function(x, operand["value"] if operand.op == "full" else shaped)
    return x


def _layer_norm(call: Call) -> list[Var]:
    x, epsilon = call.array(), call.get("epsilon", 1e-5)
    axes, centres = range(ar.axes_of(x, [call.get("axis", -1)])[0], x.rank), call.type == "LayerNormalization"
    result = _affine(ar.standardise(x, axes, epsilon, centres), call.array(1), call.optional(2))
    mean = ar.reduce("mean", x, axes)
    inverse = ar.rsqrt(ar.add(ar.reduce("mean", _square(ar.sub(x, mean) if centres else x), axes), epsilon))
    return [result, mean, inverse] if centres else [result, inverse]


def _instance_norm(call: Call) -> Var:
    x = call.array()
    plain = ar.standardise(x, range(2, x.rank), call.get("epsilon", 1e-5))
    return _affine(plain, call.array(1), call.array(2), x.rank - 2)


def _group_norm(call: Call) -> Var:
    x, groups = call.array(), call.required("num_groups")
    keep_apart(x.shape[1:])
    grouped = shaping.reshape(x, [x.shape[0], groups, product(x.shape[1:]) // groups])
    plain = ar.standardise(grouped, [2], call.get("epsilon", 1e-5))
    if call.array(1).shape != x.shape[1:2]:
        return shaping.reshape(_affine(plain, call.array(1), call.array(2), 1), x.shape)
    return _affine(shaping.reshape(plain, x.shape), call.array(1), call.array(2), x.rank - 2)


def _batch_norm(call: Call) -> Any:
    x, epsilon = call.array(), call.get("epsilon", 1e-5)
    scale, bias, mean, variance = call.arrays()[1:]
    keep_apart(x.shape[1:2])
    if not call.get("training_mode"):
        weights = {"weight": scale, "bias": bias, "mean": mean, "variance": variance}
        return emit("batch_norm", x.type, x=x, **weights, epsilon=epsilon, momentum=call.get("momentum", 0.9))
    axes, kept = [0, *range(2, x.rank)], call.get("momentum", 0.9)
    seen = ar.reduce("mean", x, axes)
    running = (
        ar.add(ar.mul(old, kept), ar.mul(shaping.reshape(new, old.shape), 1 - kept))
        for old, new in ((mean, seen), (variance, ar.reduce("mean", _square(ar.sub(x, seen)), axes)))
    )
    return [_affine(ar.standardise(x, axes, epsilon), scale, bias, x.rank - 2), *running]


def _lp_norm(x: Var, axes: Sequence[int], order: int) -> Var:
    total = ar.reduce("sum", _square(x) if order == 2 else ar.power(ar.absolute(x), order), axes)
    return total if order == 1 else ar.sqrt(total) if order == 2 else ar.power(total, 1 / order)


def _lp_normalization(call: Call) -> Var:
    norm = _lp_norm(call.array(), [call.get("axis", -1)], call.get("p", 2))
    return ar.div(call.array(), ar.where(ar.equal(norm, 0), 1.0, norm))


def _mean_variance(call: Call) -> Var:
    x, axes = call.array(), call.get("axes", (0, 2, 3)) or range(call.array().rank)
    centred = ar.sub(x, ar.reduce("mean", x, axes))
    return ar.div(
        centred, ar.add(ar.sqrt(ar.reduce("mean", _square(centred), axes)), call.get("epsilon", 1e-9))
    )


def _lrn(call: Call) -> Var:
    x, size = call.array(), call.required("size")
    if size > _MOST_NEIGHBOURS:
        raise UnsupportedError(f"a window of more than {_MOST_NEIGHBOURS} channels cannot be written")
    pads = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    squares = shaping.pad(_square(x), pads)
    total = shaping.part(squares, 1, 0, x.shape[1])
    for start in range(1, size):
        total = ar.add(total, shaping.part(squares, 1, start, x.shape[1] + start))
    base = ar.add(ar.mul(total, call.get("alpha", 1e-4) / size), call.get("bias", 1.0))
    return ar.div(x, ar.power(base, call.get("beta", 0.75)))


def _global(op: str) -> Rule:
    return lambda call: ar.reduce(op, call.array(), range(2, call.array().rank))


RULES: dict[str, Rule] = {
    **{
        f"Reduce{name}": _reduction(name.lower())
        for name in ("Sum", "Mean", "Max", "Min", "Prod", "LogSumExp")
    },
    "ReduceL1": _reduction("sum", ar.absolute),
    "ReduceL2": _reduction("sum", _square, ar.sqrt),
    "ReduceSumSquare": _reduction("sum", _square),
    "ReduceLogSum": _reduction("sum", after=ar.log),
    "GlobalAveragePool": _global("mean"),
    "GlobalMaxPool": _global("max"),
    "GlobalLpPool": lambda call: _lp_norm(call.array(), range(2, call.array().rank), call.get("p", 2)),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], _softmax),
    **dict.fromkeys(["CumSum", "CumProd"], _cumulative),
    "MatMul": lambda call: _product(call.array(), call.array(1)),
    "Gemm": _gemm,
    "Einsum": _einsum,
    **dict.fromkeys(["LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"], _layer_norm),
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "BatchNormalization": _batch_norm,
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance,
    "LRN": _lrn,
}
