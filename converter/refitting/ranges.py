"""Activation ranges that were measured with the old weights."""

from __future__ import annotations

from converter.errors import ConversionError
from converter.reader import Model
from converter.text import listed


def refuse_calibrated(model: Model) -> None:
    if ranges := _calibrated_ranges(model):
        raise ConversionError(
            f"its activation ranges ({listed(ranges, 3)}) were calibrated for the old weights, and would be "
            "stale; refit the float model, and quantise that again"
        )


def _calibrated_ranges(model: Model) -> list[str]:
    """The stored scales and zero points with which the file quantises what flows through it."""
    if not any("Quant" in op or op.startswith(("QLinear", "QGemm")) for op in model.op_counts):
        return []
    from converter.graph import build_graph

    graph = build_graph(model)
    names = graph.activation_factors - set(graph.factors())
    for op in graph.ops:
        if op.type == "QuantizeLinear" or op.type.startswith("QLinear"):
            names.update(name for value in op.inputs[1:2] if value.constant for name in value.weight.sources)
    return [name for name in model.tensors if name in names]
