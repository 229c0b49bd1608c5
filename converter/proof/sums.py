"""How large the error of a float32 sum gets, which depends on how many terms it has."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from math import prod

from converter.errors import ModelError
from converter.graph import MALFORMED, Op, Value
from converter.graph.op_types import CONVOLUTIONS, REDUCTIONS
from converter.proof.precision import FLOAT32
from converter.proof.reference import Reference
from converter.proof.rewriting import rewritten
from converter.tensor import Array, Shape

PRODUCTS = {*CONVOLUTIONS, "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention", "DFT", "STFT"}
NORMS = {
    *(
        f"{kind}Normalization"
        for kind in ("Batch", "Layer", "Instance", "Group", "RMS", "Lp", "MeanVariance")
    ),
    "LRN",
}
_ON_LAST_AXIS = {"LayerNormalization", "RMSNormalization", "LpNormalization", "Softmax"}
SUMS = {
    "ReduceMean",
    "ReduceSum",
    "ReduceL2",
    "ReduceSumSquare",
    "AveragePool",
    "GlobalAveragePool",
    "CumSum",
}
SHORT_SUM = 4 * FLOAT32
# Past about this many terms, a running total rounds each new one the same way.
_LONG_SUM = 10_000
_FFT_UNITS = 16


def summed_shapes(reference: Reference, feed: Mapping[str, Array]) -> dict[Value, Shape]:
    """The shapes of what the main graph sums over, where only a run tells them."""
    summing = {*PRODUCTS, *NORMS, *SUMS, "Softmax"}
    given = [op.input(0) for op in reference.graph.main.ops if op.type in summing and not _has_matrix(op)]
    unknown = {value for value in given if not all(isinstance(dim, int) for dim in value.shape or [None])}
    outermost, shapes = set(reference.graph.main.ops), {}

    def measured(op: Op) -> list[Op]:
        if op not in outermost or op.input(0) not in unknown or op.input(0) in shapes:
            return [op]
        asking = op.like("Shape", [op.input(0)])
        shapes[op.input(0)] = asking.output
        return [asking, op]

    graph = rewritten(reference.graph, measured)
    with suppress(ModelError):
        found = reference.results(reference.session(graph, list(shapes.values())), feed)
        return {value: tuple(shape.tolist()) for value, shape in zip(shapes, found)}
    return {}


def summing_unit(op: Op, input_shape: Shape | None) -> float:
    """The largest likely error, as a share of the size of the terms."""
    terms = _terms(op, input_shape)
    drift = min((terms / _LONG_SUM) ** 2, terms / 100)
    return float(SHORT_SUM + FLOAT32 * (terms**0.5 / 4 if op.type in PRODUCTS else terms**0.5 / 8 + drift))


def fourier_unit(op: Op) -> float:
    """An STFT's error, as a share of its frame's largest bin.

    Unless the frame's length is a power of two, onnxruntime's error grows in proportion to it.
    """
    length = op.input(3).scalar() or next(iter(op.input(2).shape or ()), None)
    units = length / 4 if isinstance(length, int) and length.bit_count() > 1 else 0
    return FLOAT32 * max(units, _FFT_UNITS)


def _has_matrix(op: Op) -> bool:
    return op.type in PRODUCTS and op.input(1).constant is not None and bool(op.input(1).shape)


def _terms(op: Op, input_shape: Shape | None) -> int:
    if _has_matrix(op):
        shape = op.input(1).weight.tensor.shape
        return prod(shape[1:]) if op.type in CONVOLUTIONS or op.attributes.get("transB") else shape[-2:][0]
    dims = input_shape or op.input(0).shape or ()
    summed = dims[-1:] if op.type in PRODUCTS or op.type in _ON_LAST_AXIS else dims[2:]
    with suppress(*MALFORMED):
        if op.type in REDUCTIONS:
            summed = tuple(dims[axis] for axis in op.setting("axes", 1) or range(len(dims)))
        elif op.type in ("AveragePool", "BatchNormalization"):
            summed = op.attributes.get("kernel_shape", ())
    return prod(dim for dim in summed if isinstance(dim, int))
