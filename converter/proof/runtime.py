"""Runs operations of the float graph in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from converter.errors import ModelError, WeightportError
from converter.graph import ABSENT, Body, FloatGraph, Op, Value
from converter.graph.spelling import OLDEST_OPSET, spelled
from converter.graph.writing import HALF_CODES, HALVES
from converter.proof.failures import cause_of
from converter.reader import ValueInfo
from converter.tensor import Array, Tensor

_FATAL_ONLY = 4
# A larger constant is fed on each run, so that onnxruntime neither parses nor copies it.
_LARGEST_INITIALIZER = 4096
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_IR_VERSION = 10


class Session:
    """Computes `outputs` with `ops`, which are in execution order. Half precision is computed as float32.

    `inputs` lists what `run` must be fed: the values that are needed, not made and not constant.
    `replaced` gives constants other values.
    """

    def __init__(
        self,
        graph: FloatGraph,
        ops: Sequence[Op],
        outputs: Sequence[Value],
        replaced: Mapping[Value, Array] = MappingProxyType({}),
    ) -> None:
        self._graph, self._ops, self._outputs, self._replaced = graph, list(ops), list(outputs), replaced
        made = {value for op in ops for value in op.outputs}
        self._computed = [value for value in dict.fromkeys(outputs) if value in made]
        self._read = [value for value in Body([], self._ops, []).outer_values() if not self._is_fixed(value)]
        passed = [value for value in outputs if value not in made and not self._is_fixed(value)]
        self.inputs = list(dict.fromkeys([*self._read, *passed]))
        self._encoder = _Encoder(graph, replaced)
        self._session: Any = None

    def run(self, feed: Mapping[Value, Any]) -> list[Any]:
        if missing := [value.name for value in self.inputs if value not in feed]:
            raise ModelError(f"{self._graph.label}: no value is given for {missing[0]!r}")
        known = {value: _widened(feed[value]) for value in self.inputs}
        if self._computed:
            try:
                known |= zip(self._computed, self._compute(known))
            except WeightportError:
                raise
            except Exception as error:  # onnxruntime's errors have no common base.
                raise ModelError(
                    f"{self._graph.label}: onnxruntime cannot run it: {cause_of(error)}"
                ) from error
        return [known[value] if value in known else self._encoder.array(value) for value in self._outputs]

    def _is_fixed(self, value: Value) -> bool:
        return value.constant is not None or value in self._replaced

    def _compute(self, known: Mapping[Value, Any]) -> list[Any]:
        encoder = self._encoder
        if self._session is None:
            model = encoder.model(Body(self._read, self._ops, self._computed), known)
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), _options(), providers=["CPUExecutionProvider"]
            )
        feed = {encoder.name(value): known[value] for value in self._read}
        results: list[Any] = self._session.run(None, feed | encoder.weights)
        return results


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # The graph as written is the truth: some optimisations approximate.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _widened(given: Any) -> Any:
    if isinstance(given, list):
        return [_widened(item) for item in given]
    if given is None or isinstance(given, dict):
        return given
    array = np.asarray(given)
    return array.astype(np.float32) if array.dtype.name in HALVES else array


class _Encoder:
    """Writes a body as an ONNX model. `weights` holds the constants that it declares as inputs."""

    def __init__(self, graph: FloatGraph, replaced: Mapping[Value, Array]) -> None:
        self._opsets = {domain: version for domain, version in graph.opsets.items() if domain != "ai.onnx"}
        self._opset = self._opsets[""] = max(
            graph.opsets.get("", graph.opsets.get("ai.onnx", 1)), OLDEST_OPSET
        )
        self._replaced = replaced
        self._names = {ABSENT: ""}
        self._initializers: list[onnx.TensorProto] = []
        self._nodes = 0
        self.weights: dict[str, Array] = {}

    def array(self, constant: Value) -> Array:
        given = self._replaced[constant] if constant in self._replaced else constant.weight.tensor.numpy()
        array: Array = _widened(given)
        return array

    def name(self, value: Value) -> str:
        if value not in self._names:
            name = self._names[value] = f"{value.name}#{len(self._names)}"
            if value.constant or value in self._replaced:
                array = self.array(value)
                if (
                    array.nbytes > _LARGEST_INITIALIZER
                    and array.dtype.isbuiltin == 1
                    and array.dtype.kind != "O"
                ):
                    self.weights[name] = array
                else:
                    self._initializers.append(numpy_helper.from_array(array, name))
        return self._names[value]

    def model(self, body: Body, feed: Mapping[Value, Any]) -> onnx.ModelProto:
        graph = self._graph(body, [_type_of(feed[value], value.declared) for value in body.inputs])
        graph.initializer.extend(self._initializers)
        self._initializers.clear()
        for name, array in self.weights.items():
            graph.input.append(helper.make_tensor_value_info(name, _code(array.dtype), array.shape))
        opsets = [helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _graph(self, body: Body, types: Sequence[onnx.TypeProto | None]) -> onnx.GraphProto:
        graph = onnx.GraphProto(name="graph")
        for value, stated in zip(body.inputs, types):
            graph.input.append(onnx.ValueInfoProto(name=self.name(value), type=stated))
        for op in body.ops:
            for part in spelled(op, self._opset):
                self._add_node(graph, part)
        unclaimed = {value for op in body.ops for value in op.outputs}
        for position, value in enumerate(body.outputs):
            name = self.name(value)
            # A body must make each of its results itself, and once.
            if value not in unclaimed:
                name = self.name(Value(f"result {position}"))
                graph.node.append(helper.make_node("Identity", [self.name(value)], [name]))
            unclaimed.discard(value)
            graph.output.append(onnx.ValueInfoProto(name=name))
        return graph

    def _add_node(self, graph: onnx.GraphProto, op: Op) -> None:
        self._nodes += 1
        self._opsets.setdefault(op.domain, 1)
        node = graph.node.add(
            name=f"{op.name}#{self._nodes}",
            op_type=op.node.op_type if op.domain else op.type,
            domain=op.domain,
            input=map(self.name, op.inputs),
            output=[self.name(value) if value.name or not at else "" for at, value in enumerate(op.outputs)],
        )
        for name, value in op.attributes.items():
            if not (isinstance(value, tuple | list) and not value):
                node.attribute.append(helper.make_attribute(name, _attribute(name, value)))
        for name, body in op.bodies.items():
            types = [_declared_type(value.declared) for value in body.inputs]
            if op.type == "Loop":
                # onnxruntime makes the count and the condition in the rank that the body states.
                for at, code in enumerate((onnx.TensorProto.INT64, onnx.TensorProto.BOOL)):
                    types[at] = helper.make_tensor_type_proto(code, [1] * (body.inputs[at].rank or 0))
            node.attribute.append(helper.make_attribute(name, self._graph(body, types)))


def _attribute(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return numpy_helper.from_array(_widened(value.numpy()))
    if isinstance(value, ValueInfo):
        return _declared_type(value)
    if isinstance(value, tuple):
        return [_attribute("", item) for item in value]
    return onnx.TensorProto.FLOAT if name in _TYPE_ATTRIBUTES and value in HALF_CODES else value


def _code(dtype: np.dtype[Any]) -> int:
    code = onnx.TensorProto.STRING if dtype.kind in "OUS" else helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.TensorProto.FLOAT if code in HALF_CODES else code


def _type_of(given: Any, declared: ValueInfo | None) -> onnx.TypeProto | None:
    if declared and declared.kind != "tensor":
        return _declared_type(declared)
    if isinstance(given, list):
        code = _code(given[0].dtype) if given else onnx.TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    return helper.make_tensor_type_proto(_code(given.dtype), None)


def _declared_type(declared: ValueInfo | None) -> onnx.TypeProto | None:
    if declared is None or declared.dtype is None:
        return None
    stated = helper.make_tensor_type_proto(_code(declared.dtype.numpy()), None)
    for kind in reversed(declared.kind.split(" of ")):
        if kind == "sequence":
            stated = helper.make_sequence_type_proto(stated)
        elif kind == "optional":
            stated = helper.make_optional_type_proto(stated)
    return stated
