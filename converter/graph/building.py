"""Lays a model's graph, subgraphs and function calls out as one float graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from converter.errors import ModelError
from converter.graph.constants import fold
from converter.graph.feature_maps import track_feature_map
from converter.graph.rewriting import rewrite
from converter.graph.values import ABSENT, Body, FloatGraph, Op, Value
from converter.reader import Function, Graph, Model, Node, ValueInfo
from converter.reader.attributes import type_problem
from converter.reader.catalog import as_tensor
from converter.reader.graph import AttributeReference
from converter.tensor import Tensor, steps

_DEEPEST_CALL = 64
_MOST_INLINED_OPS = 2_000_000
# How many of a body's inputs and results precede the variables: a Loop has a count and a condition.
_LOOP_PREFIXES = {"Loop": (2, 1), "Scan": (0, 0)}


class _Place(NamedTuple):
    """Where a node runs: the body that it joins, the values it can see, and the calls that led there."""

    ops: list[Op]
    values: ChainMap[str, Value]
    caller_attributes: Mapping[str, Any]
    prefix: str = ""
    calls: int = 0
    top_level: bool = True


def build_graph(model: Model) -> FloatGraph:
    builder = _Builder(model)
    graph = builder.graph
    graph.main = builder.add_graph(model.graph, _Place([], ChainMap(), {}), {})
    graph.ops = list(graph.main.all_ops())
    rewrite(graph)
    for index, op in enumerate(graph.ops):
        op.index = index
        track_feature_map(op)
    return graph


class _Builder:
    def __init__(self, model: Model) -> None:
        self.graph = FloatGraph(model.label, model.opsets)
        self._model = model
        self._opset = model.opsets.get("", model.opsets.get("ai.onnx", 1))
        self._functions = {
            (function.domain, function.name, function.overload): function for function in model.functions
        }
        self._inlined = 0
        self._has_blocked_weights = False

    def add_graph(self, graph: Graph, place: _Place, fixed: Mapping[str, Value]) -> Body:
        """`fixed` holds those of the graph's inputs that are constant."""
        values = place.values
        for name, tensor in graph.initializers.items():
            values[name] = self._stored(name, tensor)
        inputs = []
        for declared in graph.inputs:
            value = values[declared.name] = Value(declared.name)
            value.declared = declared
            _declare(value, declared, symbolic=True)
            inputs.append(value)
        values.update(fixed)
        for node in graph.topological_order():
            self._add_node(node, graph, place)
        for declared in (*graph.value_info.values(), *graph.outputs):
            if declared.name in values.maps[0] and values[declared.name].producer:
                _declare(values[declared.name], declared, symbolic=False)
        outputs = [values.get(declared.name, ABSENT) for declared in graph.outputs]
        for value in filter(None, outputs):
            value.is_output = True
        return Body(inputs, place.ops, outputs)

    def _stored(self, name: str, tensor: Tensor) -> Value:
        if self._model.tensors.get(tensor.name) is tensor:
            return Value(name, steps.stored(tensor))
        return Value(name, steps.values(tensor))

    def _add_node(self, node: Node, graph: Graph, place: _Place) -> None:
        values = place.values
        attributes = _resolved(node.attributes, place.caller_attributes) if place.calls else node.attributes
        inputs = [values.get(name, ABSENT) for name in node.inputs]
        if self._functions and (function := self._functions.get((node.domain, node.op_type, node.overload))):
            values.update(zip(node.outputs, self._call(function, node, inputs, attributes, place)))
            values.pop("", None)
            return
        if node.op_type == "Constant" and node.outputs:
            # In a function, the value may be an attribute of the caller.
            tensor = graph.constants.get(node.outputs[0]) or next(map(as_tensor, attributes.values()), None)
            if tensor is not None:
                values[node.outputs[0]] = self._stored(node.outputs[0], tensor)
                return
        op = Op(node, attributes, self._opset, place.top_level)
        op.name = place.prefix + node.name
        if op.type == node.op_type and (problem := type_problem(op.type, attributes)):
            self.graph.problems.append(f"node {op.name!r}: {problem}")
            op.type = f"malformed.{op.type}"
        op.inputs = inputs
        results = op.outputs = [Value(name) for name in node.outputs or [""]]
        if node.subgraphs:
            self._add_bodies(op, place)
        if op.type == "com.microsoft.nchwc.Conv" and not self._has_blocked_weights:
            self._has_blocked_weights = True
            self.graph.problems.append(
                f"node {op.name!r}: onnxruntime reordered the conv weights for one kind of CPU (NCHWc); "
                "use the original model, or optimise it no further than ORT_ENABLE_EXTENDED"
            )
        if not fold(op, self.graph):
            op.link()
            place.ops.append(op)
        values.update((value.name, value) for value in results if value.name)

    def _add_bodies(self, op: Op, place: _Place) -> None:
        subgraphs = {name: value for name, value in op.attributes.items() if isinstance(value, Graph)}
        op.attributes = {name: value for name, value in op.attributes.items() if name not in subgraphs}
        bodies = op.bodies = {}
        for name, subgraph in subgraphs.items():
            carried = _carried_constants(op, subgraph)
            fixed = {subgraph.all_inputs[at].name: op.inputs[at] for at in carried}
            inner = place._replace(ops=[], values=place.values.new_child(), top_level=False)
            bodies[name] = self.add_graph(subgraph, inner, fixed)
            if 0 < len(carried) < len(op.outputs) and len(bodies[name].inputs) == len(op.inputs):
                _stop_carrying(op, bodies[name], carried)

    def _call(
        self,
        function: Function,
        node: Node,
        inputs: list[Value],
        attributes: Mapping[str, Any],
        place: _Place,
    ) -> list[Value]:
        self._inlined += len(function.body.nodes) + 1
        if place.calls >= _DEEPEST_CALL or self._inlined > _MOST_INLINED_OPS:
            limits = f"{_DEEPEST_CALL} calls deep, or {_MOST_INLINED_OPS:,} nodes"
            raise ModelError(
                f"{self._model.label}: function {function.name!r} is in a cycle or past {limits}"
            )
        values = ChainMap(dict(zip(function.inputs, inputs)))
        prefix = f"{place.prefix}{node.name}/"
        inner = _Place(place.ops, values, {**function.defaults, **attributes}, prefix, place.calls + 1, False)
        self.add_graph(function.body, inner, {})
        return [values.get(name, ABSENT) for name in function.outputs]


def _carried_constants(op: Op, body: Graph) -> list[int]:
    """The positions of the loop variables that start as a constant, and that the body hands on unchanged."""
    scanned = op.attributes.get("num_scan_inputs", 0)
    if op.type not in _LOOP_PREFIXES or not isinstance(scanned, int):
        return []
    first_input, first_result = _LOOP_PREFIXES[op.type]
    positions = range(first_input, min(len(body.all_inputs) - scanned, len(op.inputs)))
    carried = []
    for at, result in zip(positions, body.outputs[first_result:]):
        name = result.name
        while (maker := body.producer(name)) and maker.op_type == "Identity" and maker.inputs:
            name = maker.inputs[0]
        if op.inputs[at].constant and name == body.all_inputs[at].name:
            carried.append(at)
    return carried


def _stop_carrying(op: Op, body: Body, positions: list[int]) -> None:
    """The body reads these constants directly, so the loop need not pass them round."""
    first_input, first_result = _LOOP_PREFIXES[op.type]
    op.outputs = list(op.outputs)
    for at in reversed(positions):
        if at - first_input < len(op.outputs):
            start, end = op.inputs.pop(at), op.outputs.pop(at - first_input)
            end.constant, end.shape, end.alias = start.constant, start.shape, start.alias
            end.is_late = True
            del body.inputs[at], body.outputs[at - first_input + first_result]


def _resolved(attributes: Mapping[str, Any], caller: Mapping[str, Any]) -> dict[str, Any]:
    resolved = {
        name: caller.get(value.name) if isinstance(value, AttributeReference) else value
        for name, value in attributes.items()
    }
    return {name: value for name, value in resolved.items() if value is not None}


def _declare(value: Value, declared: ValueInfo, symbolic: bool) -> None:
    if declared.shape is not None and declared.kind == "tensor":
        value.shape = tuple(
            dim if isinstance(dim, int) and dim > 0 else f"{value.name}:{axis}" if symbolic else None
            for axis, dim in enumerate(declared.shape)
        )
