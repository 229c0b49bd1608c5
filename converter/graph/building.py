"""Lays a model's graph, subgraphs and function calls out as one flow."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from converter.errors import ModelError
from converter.graph.constants import fold
from converter.graph.feature_maps import track_feature_map
from converter.graph.quantised_ops import lower_quantised
from converter.graph.shapes import infer_shape
from converter.graph.values import ABSENT, Flow, Op, Value
from converter.reader import Function, Graph, Model, Node, ValueInfo
from converter.reader.catalog import as_tensor
from converter.reader.graph import AttributeReference
from converter.tensor import Entry, Shape, Tensor

_DEEPEST_CALL = 64
_MOST_INLINED_OPS = 2_000_000


class _Place(NamedTuple):
    """Where a node runs: the values it can see, and the function calls that led there."""

    values: ChainMap[str, Value]
    caller_attributes: Mapping[str, Any]
    prefix: str = ""
    calls: int = 0
    top_level: bool = True


def build_flow(model: Model, input_shapes: Mapping[str, Shape] | None = None) -> Flow:
    builder = _Builder(model)
    builder.add_graph(model.graph, _Place(ChainMap(), {}), {})
    flow = builder.flow
    for value in flow.inputs:
        value.shape = (input_shapes or {}).get(value.name, value.shape)
    lower_quantised(flow)
    for index, op in enumerate(flow.ops):
        op.index = index
        infer_shape(op)
        track_feature_map(op)
    return flow


class _Builder:
    def __init__(self, model: Model) -> None:
        self.flow = Flow()
        self._model = model
        self._opset = model.opsets.get("", model.opsets.get("ai.onnx", 1))
        self._functions = {
            (function.domain, function.name, function.overload): function for function in model.functions
        }
        self._inlined = 0
        self._has_blocked_weights = False

    def add_graph(self, graph: Graph, place: _Place, fixed: Mapping[str, Value]) -> list[Value]:
        """Returns the graph's outputs. `fixed` holds those of its inputs that are constant."""
        values = place.values
        for name, tensor in graph.initializers.items():
            values[name] = self._stored(name, tensor)
        for declared in graph.inputs:
            value = values[declared.name] = Value(declared.name)
            _declare(value, declared, symbolic=True)
            if place.top_level:
                self.flow.inputs.append(value)
        values.update(fixed)
        for node in graph.topological_order():
            self._add_node(node, graph, place)
        for declared in (*graph.value_info.values(), *graph.outputs):
            if declared.name in values.maps[0] and values[declared.name].producer:
                _declare(values[declared.name], declared, symbolic=False)
        outputs = [values.get(declared.name, ABSENT) for declared in graph.outputs]
        for value in filter(None, outputs):
            value.is_output = True
        return outputs

    def _stored(self, name: str, tensor: Tensor) -> Value:
        stored = self._model.tensors.get(tensor.name) is tensor
        return Value(name, Entry(tensor, (tensor.name,) if stored else ()))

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
        op.inputs = inputs
        op.outputs = [Value(name) for name in node.outputs or [""]]
        for subgraph in node.subgraphs:
            inner = place._replace(values=values.new_child(), top_level=False)
            carried = _carried_constants(node, subgraph, inputs)
            inputs += self.add_graph(subgraph, inner, carried)
            # The loop itself only passes these on, so it does not count as their reader.
            passed_on = [value.constant for value in carried.values()]
            inputs[:] = [ABSENT if value.constant in passed_on else value for value in inputs]
        if op.type == "com.microsoft.nchwc.Conv" and not self._has_blocked_weights:
            self._has_blocked_weights = True
            self.flow.problems.append(
                f"node {op.name!r}: onnxruntime reordered the conv weights for one kind of CPU (NCHWc); "
                "use the original model, or optimise it no further than ORT_ENABLE_EXTENDED"
            )
        if not fold(op, self.flow):
            op.connect(inputs)
            self.flow.ops.append(op)
            for value in op.outputs:
                value.producer = op
        values.update((value.name, value) for value in op.outputs if value.name)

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
        inner = _Place(
            values, {**function.defaults, **attributes}, f"{place.prefix}{node.name}/", place.calls + 1, False
        )
        self.add_graph(function.body, inner, {})
        return [values.get(name, ABSENT) for name in function.outputs]


def _carried_constants(node: Node, body: Graph, inputs: list[Value]) -> dict[str, Value]:
    """The loop variables that start as a constant, and that the body hands on unchanged."""
    scanned = node.attributes.get("num_scan_inputs", 0)
    if node.op_type not in ("Loop", "Scan") or not isinstance(scanned, int):
        return {}
    # A Loop's variables follow its count and its condition, and it returns the condition first.
    first_input, first_output = (2, 1) if node.op_type == "Loop" else (0, 0)
    end = len(body.all_inputs) - scanned
    carried = {}
    for declared, start, result in zip(
        body.all_inputs[first_input:end], inputs[first_input:], body.outputs[first_output:]
    ):
        name = result.name
        while (maker := body.producer(name)) and maker.op_type == "Identity" and maker.inputs:
            name = maker.inputs[0]
        if start.constant and name == declared.name:
            carried[name] = start
    return carried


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
