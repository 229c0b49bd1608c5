"""The noise that both models get in place of their random numbers.

An element's value depends only on its index and the length along each axis, and not on the order of the
axes or on those of length 1. So a port gets the same noise wherever its channels lie. "Normal" noise
has the right mean and variance, and is uniform.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from converter.graph import FloatGraph, Op
from converter.graph.writing import OpWriter
from converter.proof.rewriting import rewritten
from converter.tensor import Array

_RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_PRIME, _SQUARE, _LINEAR = 65521, 28411, 40503
_OFFSET = 24242
_NORMAL_WIDTH = 12**0.5
_FLOAT = 1


def uniform(shape: Sequence[int]) -> Array:
    lengths = [int(length) for length in shape]
    total = np.full(lengths, _OFFSET, np.int64)
    for index, length in zip(np.indices(lengths, np.int64, sparse=True), lengths):
        total += (index * _SQUARE + length * _LINEAR) % _PRIME * index
    return np.asarray((total % _PRIME + 0.5) / _PRIME, np.float32)


def normal(shape: Sequence[int]) -> Array:
    return np.asarray((uniform(shape) - 0.5) * _NORMAL_WIDTH, np.float32)


def draws_noise(graph: FloatGraph) -> bool:
    return any(op.type in _RANDOM_OPS for op in graph.ops)


def with_fixed_noise(graph: FloatGraph) -> FloatGraph:
    return rewritten(graph, lambda op: _computed(op) if op.type in _RANDOM_OPS else [op])


def _computed(op: Op) -> list[Op]:
    """The same numbers as `uniform` gives, for a shape that only a run tells."""
    add, settings = OpWriter(op), op.attributes
    shape = add("Shape", op.input(0)) if op.inputs else add("Identity", list(settings["shape"]))
    # With one more axis, a scalar has an index too.
    lengths = add("Concat", [1], shape, axis=0)
    indices = add("NonZero", add("Expand", 1.0, lengths))
    slopes = add("Add", add("Mul", indices, _SQUARE), add("Mul", add("Reshape", lengths, [-1, 1]), _LINEAR))
    terms = add("Mod", add("Mul", add("Mod", slopes, _PRIME), indices), _PRIME)
    total = add("Mod", add("Add", add("ReduceSum", terms, axes=(0,)), _OFFSET), _PRIME)
    unit = add("Div", add("Add", add("Cast", total, to=_FLOAT), 0.5), float(_PRIME))
    if "Normal" in op.type:
        width = _NORMAL_WIDTH * settings.get("scale", 1.0)
        low = settings.get("mean", 0.0) - width / 2
    else:
        low = settings.get("low", 0.0)
        width = settings.get("high", 1.0) - low
    drawn = add("Reshape", add("Add", add("Mul", unit, float(width)), float(low)), shape)
    if op.type == "Bernoulli":
        drawn = add("Less", drawn, add("Cast", op.input(0), to=_FLOAT))
    return add.finish(add("Cast", drawn, to=settings.get("dtype", _FLOAT)))
