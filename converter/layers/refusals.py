"""The weights that no layout can be trusted with, unless a config takes them on by name."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from converter.graph import FloatGraph, Op, Value
from converter.graph.op_types import MOVED_INPUTS, ROTATING
from converter.graph.values import SHAPE_READERS
from converter.graph.writing import FLOAT_CODES
from converter.reader import Model
from converter.tensor import Entry, ops


def refusals(
    model: Model, graph: FloatGraph, loose_weights: Mapping[str, Entry], named: Container[str]
) -> Iterator[str]:
    has_codes = any(tensor.dtype.bits <= 8 for tensor in model.weights.values()) or graph.rearranged
    if not has_codes and not any(op.node.domain for op in graph.ops):
        return
    loose = {entry.sources[0]: entry for entry in loose_weights.values()}
    refused = {alias for _, alias in graph.refused}
    for op, value, is_calculated_with in _readings(graph):
        source = value.weight.sources[0]
        if source in named or source in refused or value.alias in refused:
            continue
        is_stored_as_is = source in loose and not loose[source].history
        where = f"node {op.name!r} ({op.node.op_type}): {source!r}"
        if is_calculated_with and _are_codes(model, value, is_stored_as_is):
            problem = f"{where} holds quantised codes, and their scales cannot be followed back to it"
        elif source in loose and _is_opaque(op) and value.weight.tensor.size > 1:
            problem = f"{where} is a weight of an operator that no layout knows"
        else:
            continue
        refused.add(source)
        yield f"{problem}; to write it as it is stored, or to drop it, name it under `layers` in a config"


def _readings(graph: FloatGraph) -> Iterator[tuple[Op, Value, bool]]:
    """Each stored constant with an operation that reads it, and whether that takes it for numbers.

    Codes are followed through the operations that only move them.
    """
    roots: dict[Value, Value] = {}
    for op in graph.ops:
        if op.type in SHAPE_READERS:
            continue
        for value in op.inputs:
            value = roots.get(value, value)
            if not (value.constant and value.constant.sources):
                continue
            moves = op.type in MOVED_INPUTS and not op.domain
            if moves and value.holds_codes:
                roots |= dict.fromkeys(op.outputs, value)
            to_float = op.type == "Cast" and op.attributes.get("to") in FLOAT_CODES
            yield op, value, to_float or value.weight.tensor.dtype.is_float


def _are_codes(model: Model, value: Value, is_stored_as_is: bool) -> bool:
    source = value.weight.sources[0]
    stored = model.tensors[source]
    is_narrow = stored.dtype.bits <= 8 and stored.size > 1 and not stored.dtype.is_bool
    was_scaled = is_stored_as_is and (is_narrow or any(s.op == "dequantize" for s in value.weight.history))
    if stored.dtype.is_float and not any(step.op == "dequantize" for step in value.weight.history):
        return False
    # A mask may be stored as bytes.
    return (value.holds_codes or was_scaled) and not (
        stored.dtype == "uint8" and ops.values(stored).max() <= 1
    )


def _is_opaque(op: Op) -> bool:
    return op.node.op_type == "MoE" or (bool(op.domain) and op.type not in ROTATING)
