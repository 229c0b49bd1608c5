"""Sorts the constants outside any layer into weights, which keep their names, and the rest."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from converter.graph import FloatGraph, Op, Value
from converter.graph.op_types import RECURRENT_OPS
from converter.graph.values import SHAPE_READERS, TRANSPARENT
from converter.layers.exporters import Traces
from converter.layers.names import MERGED, own_name
from converter.layers.use import LayerUse
from converter.reader import Model
from converter.reader.catalog import is_shape_like
from converter.tensor import Entry, Tensor, ops

_LARGEST_INSPECTED = 1 << 22
# Simplifiers number the constants that they make.
_KEPT_NAME = re.compile(r"(?!\d+$|_?v(?:al)?_\d+$|ortshared_|scalar_tensor|const)[\w.]+", re.IGNORECASE)
# What attention masks add to hide a position is this or lower.
MASKED_BELOW = -9999


class Leftovers(NamedTuple):
    """`loose` has the weights outside any layer, dequantised, and `first_reader` the operation that first
    uses each. `left_out` has the constants that are no weights, each with the reason.
    """

    loose: Mapping[str, Entry]
    first_reader: Mapping[str, Op]
    left_out: Mapping[str, str]


def sort_leftovers(
    model: Model,
    graph: FloatGraph,
    uses: Sequence[LayerUse],
    neutral: Container[str],
    traces: Traces,
    named: Container[str],
) -> Leftovers:
    loose, left_out = dict[str, Entry](), dict[str, str]()
    held = {source for use in uses for source in use.layer.sources}
    dequantized, factors = graph.dequantized, set(graph.factors())
    first_reader, shared, merged, states = _readings(graph, uses, traces)
    for name, tensor in model.weights.items():
        reader = first_reader.get(name)
        if name in held and (name not in shared or name in factors or not tensor.shape):
            continue
        if name in factors:
            reason = "used to dequantise"
        elif not tensor.shape and not _is_learned(name, model, reader, traces):
            reason = "rank-0 constant"
        elif name in graph.activation_factors and not reader:
            reason = "used to dequantise"
        elif not tensor.size and reader and reader.type == "If":
            reason = "empty placeholder"
        elif name not in dequantized and _is_setting(name, tensor, reader):
            reason = "shape constant"
        elif name in neutral and name not in shared:
            reason = "neutral constant"
        elif reader and traces.is_made_up(name) and _is_literal(tensor, name in states, traces, reader):
            reason = "literal in the model's code"
        else:
            own = name if name in named else MERGED.sub("", name)
            key = name if own in model.weights or own in loose else own
            if reader:
                first_reader[key] = reader
            loose[key] = dequantized.get(name) or Entry(tensor, (name,))
            continue
        left_out[name] = reason
    for name, source in merged.items():
        if source in model.weights and model.weights[source].shape:
            loose.setdefault(name, Entry(model.weights[source], (source,)))
    return Leftovers(loose, first_reader, left_out)


def _readings(
    graph: FloatGraph, uses: Sequence[LayerUse], traces: Traces
) -> tuple[dict[str, Op], set[str], dict[str, str], set[str]]:
    """Each constant's first reader; those read outside layers; the names lost to an equal constant; and
    the initial states.
    """
    inside = {op for use in uses for op in use.ops}
    first_reader: dict[str, Op] = {}
    shared, merged, states = set[str](), dict[str, str](), set[str]()
    for op in graph.ops:
        if op.type in RECURRENT_OPS:
            origins = (state.origin(TRANSPARENT | {"Expand", "Slice"}) for state in op.inputs[5:7])
            states.update(source for state in origins if state.constant for source in state.weight.sources)
        if op.type in SHAPE_READERS:
            continue
        for value in op.operands():
            if not value.constant:
                continue
            for source in value.constant.sources:
                first_reader.setdefault(source, op)
                if op in inside:
                    continue
                if name := _name_before_merging(op, value, traces):
                    merged[name] = source
                    first_reader.setdefault(name, op)
                else:
                    shared.add(source)
    return first_reader, shared, merged, states


def _name_before_merging(op: Op, value: Value, traces: Traces) -> str | None:
    if len(value.weight.sources) != 1:
        return None
    if value.is_renamed:
        return value.alias
    parameters = traces.parameters(op) if value.alias in traces.state else []
    return parameters[0] if len(parameters) == 1 and parameters[0] != value.alias else None


def _is_learned(name: str, model: Model, reader: Op | None, traces: Traces) -> bool:
    """Whether a single number is a parameter, and no literal of the model's code."""
    if reader is None or not model.weights[name].dtype.is_float or reader.type in TRANSPARENT - {"Cast"}:
        return False
    if traces.state or traces.is_parameter(name, reader):
        return traces.is_parameter(name, reader)
    # PyTorch's older exporter makes its literals Constant nodes, or gives them names with `::` or `/`.
    is_kept = model.producer_name == "pytorch" and name in model.graph.initializers
    return own_name(name) is not None or (is_kept and bool(_KEPT_NAME.fullmatch(name)))


def _is_setting(name: str, tensor: Tensor, reader: Op | None) -> bool:
    data = reader.input(0).constant if reader else None
    is_data = data is not None and name in data.sources
    if reader and reader.type in ("Resize", "Upsample"):
        return not is_data
    # Integers that are looked up by the model's data are its own, however few.
    return is_shape_like(tensor) and not (is_data and reader and reader.type == "Gather")


def _is_literal(tensor: Tensor, is_state: bool, traces: Traces, reader: Op) -> bool:
    """A single number, a recurrent layer's zero state, or an attention mask."""
    if tensor.size == 1 and not is_state:
        # torch.export also renames a parameter that it has reshaped.
        return not traces.state or (tensor.name.startswith("val_") and not traces.parameters(reader))
    if not is_state and tensor.shape[-2:-1] != tensor.shape[-1:]:
        return False
    if tensor.size > _LARGEST_INSPECTED or not tensor.dtype.is_float:
        return False
    data = ops.values(tensor)
    masked = data < MASKED_BELOW
    return bool((masked | (data == 0)).all() and (is_state or masked.any()))
