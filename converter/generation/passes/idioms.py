"""Finds activations, norms and attention in their expansions.

Exporters spell one function in many ways, so a candidate is not matched against patterns. It is run on
sample values, and compared with the functions that have a name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from converter.generation.building import rewritten
from converter.generation.passes.attention import as_attention, as_merged_attention, as_swap
from converter.generation.passes.biases import as_batched_product, as_biased_conv
from converter.generation.primitives import arithmetic as ar
from converter.generation.program import Body, Node, Var, syms
from converter.tensor import Array

_MOST_NODES = 26
_TOLERANCE = 2e-6
_POINTS = np.concatenate([np.linspace(-8.1, 8.3, 83), [-1e4, -300, -40, -12, 0, 12, 40, 300, 1e4]])
_SHORT_AXIS = 7


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


_erf = np.vectorize(math.erf)
_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "pow": lambda x, y: x**y,
    "neg": lambda x: -x,
    "clip": lambda x, low, high: np.clip(x, low, high),
    "relu": lambda x: np.maximum(x, 0),
}
_OF_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "erf": lambda x: _erf(x),
    "tanh": lambda x: np.tanh(x),
    "exp": lambda x: np.exp(x),
    "sigmoid": _sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hard_sigmoid": _ACTIVATIONS["hard_sigmoid"],
}
_OF_NORMS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "sqrt": lambda x: np.sqrt(x),
    "rsqrt": lambda x: x**-0.5,
    "mean": lambda x, axes, keepdims: x.mean(axes, keepdims=keepdims),
    "sum": lambda x, axes, keepdims: x.sum(axes, keepdims=keepdims),
    "broadcast": lambda x, shape: x,
    "reshape": lambda x, shape: x,
}


def with_idioms(program: Body) -> Body:
    expected = {name: _sampled(partial(function, _POINTS)) for name, function in _ACTIVATIONS.items()}

    def rule(var: Var) -> Var | None:
        if not var.is_float:
            return None
        if var.op in ("mul", "div", "clip", "add"):
            return _as_activation(var, expected) or _as_norm(var) or as_biased_conv(var)
        return (
            as_attention(var)
            if var.op == "matmul"
            else as_swap(var) or as_merged_attention(var) or as_batched_product(var)
        )

    return rewritten(program, rule)


def _sampled(compute: Callable[[], Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(compute(), np.float64)


def _agree(got: Array, wanted: Array) -> bool:
    return got.shape == wanted.shape and bool(np.allclose(got, wanted, _TOLERANCE, _TOLERANCE))


def _cones(
    result: Var, ops: Container[str], most_weights: int
) -> Iterator[tuple[Var, list[Node], list[Var]]]:
    """Each value of which alone the result is a function, with the nodes between and their constants."""
    frontier, nodes, weights = {result}, list[Node](), list[Var]()
    while frontier and len(nodes) < _MOST_NODES:
        frontier.remove(latest := max(frontier, key=lambda var: var.serial))
        if not latest.node or latest.op not in ops:
            return
        if latest.op not in ("broadcast", "reshape") and syms(list(latest.node.args.values())):
            return
        nodes.insert(0, latest.node)
        frontier.update(var for var in latest.node.operands if not var.constant)
        weights += [var for var in latest.node.operands if var.constant and var not in weights]
        if len(weights) > most_weights:
            return
        if len(frontier) == 1:
            yield next(iter(frontier)), nodes, weights


def _run(nodes: Sequence[Node], functions: dict[str, Callable[..., Any]], given: dict[Var, Array]) -> Array:
    def compute() -> Any:
        values = dict(given)
        for node in nodes:
            args = {name: values[arg] if isinstance(arg, Var) else arg for name, arg in node.args.items()}
            values[node.output] = functions[node.op](**args)
        return values[nodes[-1].output]

    return _sampled(compute)


def _as_activation(result: Var, expected: dict[str, Array]) -> Var | None:
    for x, nodes, _ in _cones(result, _OF_ACTIVATIONS, 0):
        if len(nodes) > 1:
            got = _run(nodes, _OF_ACTIVATIONS, {x: _POINTS})
            if name := next((name for name, wanted in expected.items() if _agree(got, wanted)), None):
                return ar.elementwise(name, x=x)
    return None


def _as_norm(result: Var) -> Var | None:
    """The one that reaches back the farthest: a layer norm holds an RMS norm."""
    best = None
    for x, nodes, weights in _cones(result, _OF_NORMS, 2):
        reductions = [node for node in nodes if node.op in ("mean", "sum")]
        over = {(node["axes"], node["x"].rank) for node in reductions}
        if len(over) != 1 or x.shape != result.shape or not all(map(_keeps_its_axes, nodes)):
            continue
        ((axes, rank),) = over
        reduced = [x.shape[axis] for axis in axes] if rank == x.rank else []
        is_counted = any(node.op == "sum" for node in reductions)
        if not reduced or (is_counted and syms(reduced)):
            continue
        # Only the lengths that matter are real.
        real = {1, *(size for var in weights for size in var.shape), *reduced * is_counted}
        lengths = {size: size if size in real else _SHORT_AXIS if size in reduced else 2 for size in x.shape}
        best = _norm_that_agrees(x, nodes, weights, axes, lengths) or best
    return best


def _keeps_its_axes(node: Node) -> bool:
    before, after = ([size for size in var.shape if size != 1] for var in (node.operands[0], node.output))
    return node.op != "reshape" or before == after


def _norm_that_agrees(
    x: Var, nodes: list[Node], weights: list[Var], axes: tuple[int, ...], lengths: Mapping[Any, Any]
) -> Var | None:
    added = [node["y"] for node in nodes if node.op == "add" and isinstance(node["y"], float)]
    if len(added) != 1 or (epsilon := added[0]) <= 0:
        return None
    random = np.random.default_rng(0)
    given = {var: random.normal(1, 1, var.shape) for var in weights}  # type: ignore[arg-type]
    # Where the variance is near epsilon, it shows where epsilon is added.
    samples = [
        random.normal(1, 1, [lengths[size] for size in x.shape]) * spread for spread in (1, epsilon**0.5)
    ]
    functions = _OF_NORMS | {"reshape": lambda x, shape: x.reshape([lengths.get(size, 1) for size in shape])}
    try:
        results = [_run(nodes, functions, {x: sample, **given}) for sample in samples]
    except ValueError:  # Its shapes follow from something else than x.
        return None
    for centres in (True, False):
        centred = [sample - centres * sample.mean(axes, keepdims=True) for sample in samples]
        plain = [each / np.sqrt((each**2).mean(axes, keepdims=True) + epsilon) for each in centred]
        for order in permutations(weights):
            scale, bias = [*(given[var] for var in order), *(1, 0)[len(order) :]][:2]
            if all(_agree(got, each * scale + bias) for got, each in zip(results, plain)):
                result = ar.standardise(x, axes, epsilon, centres)
                for function, var in zip((ar.mul, ar.add), order):
                    result = function(result, var)
                return result
    return None
