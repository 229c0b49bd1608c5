"""`--dequantize` without a layout: each quantised weight becomes a float tensor of the same name."""

from __future__ import annotations

from converter.errors import ConversionError
from converter.graph import build_graph
from converter.mapping.plan import Plan
from converter.reader import Model
from converter.tensor import Entry
from converter.text import counted


def dequantize(model: Model) -> Plan:
    graph = build_graph(model)
    problems = graph.problems + [
        f"tensor {name!r} is rearranged before its scales apply, so only a layout can dequantise it"
        for name in dict.fromkeys(graph.rearranged)
        if name not in graph.dequantized
    ]
    if problems:
        raise ConversionError(*problems)
    plan = Plan({})
    plan.left_out = dict.fromkeys(graph.factors(), "used to dequantise")
    for name, tensor in model.weights.items():
        if name not in plan.left_out:
            plan.entries[name] = graph.dequantized.get(name) or Entry(tensor, (name,))
    plan.notes.append(f"Dequantised {counted(len(graph.dequantized), 'tensor')}")
    return plan
