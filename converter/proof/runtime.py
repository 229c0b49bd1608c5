"""Runs operations of the float graph in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import onnxruntime

from converter.errors import ModelError, WeightportError
from converter.graph import ABSENT, Body, FloatGraph, Op, Value
from converter.graph.spelling import OLDEST_OPSET, spelled
from converter.graph.writing import HALF_CODES, HALVES
from converter.proof import messages
from converter.proof.failures import cause_of
from converter.reader import ValueInfo
from converter.reader.sessions import session_options
from converter.tensor import Array, Tensor

# A larger constant is fed on each run, so that onnxruntime neither parses nor copies it.
_LARGEST_INITIALIZER = 4096
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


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
                model, _options(), providers=["CPUExecutionProvider"]
            )
        feed = {encoder.name(value): known[value] for value in self._read}
        results: list[Any] = self._session.run(None, feed | encoder.weights)
        return results


def _options() -> Any:
    options = session_options()
    options.enable_mem_pattern = False
    # In this order a value's shape is read at once, so asking for it does not keep the value in memory.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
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
        self._initializers: list[bytes] = []
        self._nodes = 0
        self.weights: dict[str, Array] = {}

    def array(self, constant: Value) -> Array:
        given = self._replaced[constant] if constant in self._replaced else constant.weight.tensor.borrowed()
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
                    self._initializers.append(messages.tensor(array, name))
        return self._names[value]

    def model(self, body: Body, feed: Mapping[Value, Any]) -> bytes:
        graph = self._graph(body, [_type_of(feed[value], value.declared) for value in body.inputs])
        weights = (
            messages.value_info(name, messages.tensor_type(_code(array.dtype), array.shape))
            for name, array in self.weights.items()
        )
        graph += messages.graph((), weights, (), self._initializers)
        self._initializers.clear()
        return messages.model(graph, self._opsets)

    def _graph(self, body: Body, types: Sequence[bytes | None]) -> bytes:
        inputs = [messages.value_info(self.name(value), stated) for value, stated in zip(body.inputs, types)]
        nodes = [self._node(part) for op in body.ops for part in spelled(op, self._opset)]
        outputs, unclaimed = [], {value for op in body.ops for value in op.outputs}
        for position, value in enumerate(body.outputs):
            name = self.name(value)
            # A body must make each of its results itself, and once.
            if value not in unclaimed:
                name = self.name(Value(f"result {position}"))
                nodes.append(messages.node("Identity", [self.name(value)], [name]))
            unclaimed.discard(value)
            outputs.append(messages.value_info(name))
        return messages.graph(nodes, inputs, outputs)

    def _node(self, op: Op) -> bytes:
        self._nodes += 1
        self._opsets.setdefault(op.domain, 1)
        name, inputs = f"{op.name}#{self._nodes}", list(map(self.name, op.inputs))
        outputs = [self.name(value) if value.name or not at else "" for at, value in enumerate(op.outputs)]
        attributes = [
            messages.attribute(key, _attribute(key, value))
            for key, value in op.attributes.items()
            if not (isinstance(value, tuple | list) and not value)
        ]
        for key, body in op.bodies.items():
            types = [_declared_type(value.declared) for value in body.inputs]
            if op.type == "Loop":
                # onnxruntime makes the count and the condition in the rank that the body states.
                for at, code in enumerate((messages.INT64, messages.BOOL)):
                    types[at] = messages.tensor_type(code, [1] * (body.inputs[at].rank or 0))
            attributes.append(messages.attribute(key, messages.as_graph(self._graph(body, types))))
        return messages.node(
            op.node.op_type if op.domain else op.type, inputs, outputs, name, op.domain, attributes
        )


def _attribute(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return messages.as_tensor(_widened(value.numpy()))
    if isinstance(value, ValueInfo):
        return messages.as_type(_declared_type(value) or b"")
    if isinstance(value, tuple):
        return [_attribute("", item) for item in value]
    return messages.FLOAT if name in _TYPE_ATTRIBUTES and value in HALF_CODES else value


def _code(dtype: np.dtype[Any]) -> int:
    code = messages.type_code(dtype)
    return messages.FLOAT if code in HALF_CODES else code


def _type_of(given: Any, declared: ValueInfo | None) -> bytes | None:
    if declared and declared.kind != "tensor":
        return _declared_type(declared)
    if isinstance(given, list):
        return messages.sequence_type(
            messages.tensor_type(_code(given[0].dtype) if given else messages.FLOAT)
        )
    return messages.tensor_type(_code(given.dtype))


def _declared_type(declared: ValueInfo | None) -> bytes | None:
    if declared is None or declared.dtype is None:
        return None
    stated = messages.tensor_type(_code(declared.dtype.numpy()))
    for kind in reversed(declared.kind.split(" of ")):
        if kind == "sequence":
            stated = messages.sequence_type(stated)
        elif kind == "optional":
            stated = messages.optional_type(stated)
    return stated
