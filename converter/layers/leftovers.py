"""Sorts the constants outside any layer into weights, which keep their names, and the rest."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import TYPE_CHECKING

from converter.graph import Op, Value
from converter.graph.values import SHAPE_READERS, TRANSPARENT
from converter.layers.exporters import Traces
from converter.layers.names import MERGED, own_name
from converter.reader import Model
from converter.reader.catalog import is_shape_like
from converter.tensor import Entry, Tensor, ops

if TYPE_CHECKING:
    from converter.layers.finding import Network

_LARGEST_INSPECTED = 1 << 22
# Simplifiers number the constants that they make.
_KEPT_NAME = re.compile(r"(?!\d+$|_?v(?:al)?_\d+$|ortshared_|scalar_tensor|const)[\w.]+", re.IGNORECASE)
# What attention masks add to hide a position is this or lower.
MASKED_BELOW = -9999


def account(model: Model, network: Network, neutral: set[str], traces: Traces, named: Container[str]) -> None:
    held = {source for use in network.uses for source in use.layer.sources}
    dequantized, factors = network.graph.dequantized, set(network.graph.factors())
    shared, merged, states = _readings(network, traces)
    for name, tensor in model.weights.items():
        reader = network.first_reader.get(name)
        if name in held and (name not in shared or name in factors or not tensor.shape):
            continue
        if name in factors:
            reason = "used to dequantise"
        elif not tensor.shape and not _is_learned(name, model, reader, traces):
            reason = "rank-0 constant"
        elif name in network.graph.activation_factors and not reader:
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
            key = name if own in model.weights or own in network.loose else own
            if reader:
                network.first_reader[key] = reader
            network.loose[key] = dequantized.get(name) or Entry(tensor, (name,))
            continue
        network.left_out[name] = reason
    for name, source in merged.items():
        if source in model.weights and model.weights[source].shape:
            network.loose.setdefault(name, Entry(model.weights[source], (source,)))


def _readings(network: Network, traces: Traces) -> tuple[set[str], dict[str, str], set[str]]:
    """The constants read outside layers, the names lost to an equal constant, and the initial states."""
    inside = {op for use in network.uses for op in use.ops}
    shared, merged, states = set[str](), dict[str, str](), set[str]()
    for op in network.graph.ops:
        if op.type in ("LSTM", "GRU", "RNN"):
            origins = (state.origin(TRANSPARENT | {"Expand", "Slice"}) for state in op.inputs[5:7])
            states.update(source for state in origins if state.constant for source in state.weight.sources)
        if op.type in SHAPE_READERS:
            continue
        for value in op.operands():
            if not value.constant:
                continue
            for source in value.constant.sources:
                network.first_reader.setdefault(source, op)
                if op in inside:
                    continue
                if name := _name_before_merging(op, value, traces):
                    merged[name] = source
                    network.first_reader.setdefault(name, op)
                else:
                    shared.add(source)
    return shared, merged, states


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
