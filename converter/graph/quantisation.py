"""Quantised constants to floats, with a record of each in the graph."""

from __future__ import annotations

from converter.graph.op_types import MOVED_INPUTS
from converter.graph.values import SHAPE_READERS, FloatGraph, Op, Value
from converter.reader.tensors import ONNX_DTYPES
from converter.tensor import Entry
from converter.tensor.quantised import Scheme, dequantize

_ON_CODES = ("MatMulInteger", "ConvInteger", "QLinearConv", "QLinearMatMul", "QLinearConvTranspose")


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


def dequantised(graph: FloatGraph, codes: Value, scheme: Scheme) -> Value:
    entry = dequantize(codes.weight, scheme)
    record(graph, codes, entry, scheme)
    return Value(codes.name, entry, codes.alias)


def record(graph: FloatGraph, codes: Value, result: Entry, scheme: Scheme | None = None) -> None:
    """Note the float form of the stored tensor behind `codes`."""
    sources, done, stored = codes.weight.sources, {step.op for step in codes.weight.history}, codes.stored
    if sources and done <= {"quantize", "cast"}:
        graph.dequantized.setdefault(sources[0], result)
    elif sources and stored and scheme and scheme.scale.tensor.size == 1:
        graph.dequantized.setdefault(sources[0], dequantize(stored, scheme))
    elif "quantize" not in done:
        graph.rearranged += sources[:1]


def refuse(graph: FloatGraph, op: Op, weight: Value, cause: Exception) -> None:
    where = f"node {op.name!r} ({op.node.op_type})"
    if (op.node, weight.alias) not in graph.refused:
        graph.refused.add((op.node, weight.alias))
        graph.problems.append(f"{where}: {weight.alias!r} cannot be dequantised: {cause}")


def refuse_remaining_codes(graph: FloatGraph) -> None:
    """Stored codes that still reach an operator on codes, however they were moved, have no float form."""
    roots: dict[Value, Value] = {}
    for op in graph.ops:
        found = [
            value if value.holds_codes else roots[value]
            for value in op.inputs
            if value.holds_codes or value in roots
        ]
        if not found or op.type in SHAPE_READERS:
            continue
        codes = max(found, key=lambda value: value.weight.tensor.size)
        if op.type in MOVED_INPUTS and not op.domain:
            roots |= dict.fromkeys(op.outputs, codes)
        elif op.type == "DequantizeLinear":
            # A zero point for each channel is no weight.
            if op.input(0).holds_codes or op.input(0) in roots:
                refuse(graph, op, codes, ValueError("its scales cannot be followed back to it"))
        elif op.domain == "com.microsoft" or op.type in _ON_CODES:
            refuse(graph, op, codes, ValueError("this kind of quantisation is not supported"))
