"""Quantised constants to floats, with a record of each in the graph."""

from __future__ import annotations

from converter.graph.values import FloatGraph, Op, Value
from converter.reader.tensors import ONNX_DTYPES
from converter.tensor import Entry
from converter.tensor.quantised import Scheme, dequantize


def scheme_of(op: Op) -> Scheme:
    """The scheme of a QuantizeLinear or a DequantizeLinear."""
    stated = op.attributes
    return Scheme(
        op.input(1).weight,
        op.input(2).weight if op.input(2) else None,
        stated.get("axis", 1),
        stated.get("block_size", 0),
        ONNX_DTYPES.get(stated.get("output_dtype", 0)),
    )


def record(graph: FloatGraph, codes: Value, result: Entry, scheme: Scheme | None = None) -> None:
    """Note the float form of the stored tensor behind `codes`."""
    sources, done, stored = codes.weight.sources, {step.op for step in codes.weight.history}, codes.stored
    if sources and done <= {"quantize"}:
        graph.dequantized.setdefault(sources[0], result)
    elif sources and stored and scheme and scheme.scale.tensor.size == 1:
        graph.dequantized.setdefault(sources[0], dequantize(stored, scheme))
    elif "quantize" not in done:
        graph.rearranged += sources[:1]


def refuse(graph: FloatGraph, op: Op, weight: Value, cause: Exception) -> None:
    where = f"node {op.name!r} ({op.node.op_type})"
    graph.problems.append(f"{where}: {weight.alias!r} cannot be dequantised: {cause}")
