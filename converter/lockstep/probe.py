"""One run of the ONNX model, as a tape on which each operation has one weight at most."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from converter.graph import FloatGraph, Op, Value
from converter.graph.constants import folded
from converter.graph.values import SHAPE_READERS
from converter.lockstep.bodies import body_runs
from converter.lockstep.filling import floats
from converter.lockstep.recording import einsum_axes, matmul_axes
from converter.lockstep.replay import pending, run_node
from converter.lockstep.sites import table_of
from converter.lockstep.splitting import NORMS, Affine, batch_norm_routes, channel_shape, split
from converter.lockstep.tape import Axes, Kind, Node, Role, Tape, Var, kinds_by_name, upstream
from converter.proof.runtime import Session
from converter.tensor import DTYPES, Array, Entry, Tensor, ops, steps

_KINDS = kinds_by_name(
    {
        Kind.PRODUCT: "Conv ConvTranspose MatMul Gemm Einsum",
        Kind.LOOKUP: "Gather",
        Kind.ADD: "Add Sum",
        Kind.SUBTRACT: "Sub",
        Kind.MULTIPLY: "Mul",
        Kind.DIVIDE: "Div",
        Kind.RESHAPE: "Reshape Flatten Squeeze Unsqueeze Identity Dropout Cast CastLike",
        Kind.TRANSPOSE: "Transpose",
        Kind.BROADCAST: "Expand",
        Kind.MOVE: "Slice Split Concat Tile Pad",
        Kind.RECURRENT: "LSTM GRU RNN",
    }
)


class Probe:
    """Every value is at hand, but for those that the ONNX model computes inside one operation.

    `exercised` names the stored tensors that the run read. `factors` has the two tensors whose product a
    batch norm's scale is.
    """

    def __init__(
        self,
        graph: FloatGraph,
        tensors: Mapping[str, Tensor],
        feed: Mapping[str, Array],
        replaced: Mapping[Value, Entry],
    ) -> None:
        self.tape = Tape(np.asarray, np.asarray)
        self.exercised: set[str] = set()
        self.factors: dict[Var, Sequence[Entry]] = {}
        self._graph, self._tensors, self._replaced = graph, tensors, replaced
        self._entries: dict[Var, Entry] = {}
        self._vars: dict[Value, Var] = {}
        self._twins: dict[Op, Value] = {}
        self._sessions: dict[int, tuple[list[Op], list[Value], Session]] = {}
        for value in graph.inputs:
            self._vars[value] = _computed(feed[value.name], Role.ACTIVATION)
        self.inputs = [self._vars[value] for value in graph.inputs]
        self._run(graph.main.ops)
        self.tape.finish({value.name: self._var(value) for value in graph.outputs})
        for var in self.tape.outputs.values():
            var.fixed = self._held(var.node.inputs[0]) if var.node else None
        self._sessions.clear()
        self.outputs: dict[str, Array] = {}
        for name, var in self.tape.outputs.items():
            is_sequence = isinstance(var.fixed, list)
            parts = (
                {f"{name}.{at}": part for at, part in enumerate(var.fixed)}
                if is_sequence
                else {name: var.fixed}
            )
            self.outputs |= {place: np.asarray(part) for place, part in parts.items()}

    def has_array(self, var: Var) -> bool:
        return isinstance(var.fixed, np.ndarray) or var in self._entries

    def array(self, var: Var) -> Array:
        array: Array = self._held(var)
        return array

    def apply(self, node: Node, given: Mapping[Var, Array]) -> list[Any]:
        return run_node(node, [given[var] if var in given else self.array(var) for var in node.inputs])

    def entry(self, var: Var) -> Entry:
        """The steps that make a weight. One that no steps make is given by its numbers."""
        for node in pending(var, lambda v: v in self._entries or v.role is not Role.WEIGHT):
            made = node.origin and _folded(node.origin, [self._known(source) for source in node.inputs])
            if made and [entry.tensor.shape for entry in made] == [output.shape for output in node.outputs]:
                self._entries.update(zip(node.outputs, made))
        return self._known(var)

    def stored(self, var: Var) -> list[Entry]:
        """The file's own float tensors that a weight, or a row of a table, is made from."""
        behind = upstream([var], lambda v: v.role is Role.WEIGHT or table_of(v) is not None)
        leaves = (self._entries[v] for v in behind if v.node is None and v in self._entries)
        names = dict.fromkeys(name for entry in leaves for name in entry.sources)
        found = (self._graph.dequantized.get(name) or steps.stored(self._tensors[name]) for name in names)
        return [entry for entry in found if entry.tensor.dtype.is_float]

    def _known(self, var: Var) -> Entry:
        return self._entries.get(var) or steps.from_array(np.asarray(var.fixed))

    def _held(self, var: Var) -> Any:
        if var.fixed is not None or var not in self._entries:
            return var.fixed
        return floats(self._entries[var]) if var.is_float else ops.values(self._entries[var].tensor)

    def _var(self, value: Value) -> Var:
        if value not in self._vars:
            self._vars[value] = self._constant(self._replaced.get(value) or value.weight)
        return self._vars[value]

    def _constant(self, entry: Entry) -> Var:
        is_float = entry.tensor.dtype.is_float
        var = Var(entry.tensor.shape, is_float, Role.WEIGHT if is_float else Role.CONSTANT)
        self._entries[var] = entry
        return var

    def _run(self, body: list[Op]) -> None:
        if id(body) not in self._sessions:
            plain = [part for op in body for part in split(op, self._twins)]
            made = [value for op in plain for value in op.outputs if value.name]
            replaced = {value: floats(entry) for value, entry in self._replaced.items()}
            self._sessions[id(body)] = plain, made, Session(self._graph, plain, made, replaced)
        plain, made, session = self._sessions[id(body)]
        results = dict(
            zip(made, session.run({value: self._held(self._var(value)) for value in session.inputs}))
        )
        for op in plain:
            self._record(op, results)

    def _record(self, op: Op, results: Mapping[Value, Any]) -> None:
        outputs = [value for value in op.outputs if value.name]
        inputs = [self._var(value) for value in op.inputs if value]
        if op.type in SHAPE_READERS:
            self._vars[op.output] = _computed(results[op.output], Role.CONSTANT)
            return
        if all(np.size(results[value]) for value in outputs if isinstance(results[value], np.ndarray)):
            self.exercised.update(
                name for value in op.inputs if value.constant for name in value.weight.sources
            )
        is_norm = op.type in (*NORMS, "BatchNormalization") and inputs[0].role is Role.ACTIVATION
        if op.bodies:
            inputs += self._enter_bodies(op)
        kind = _kind(op, inputs, results[outputs[0]] if outputs else None)
        node = Node(op.type, kind, _folding(op), inputs[:1] if is_norm else inputs, _axes(op, inputs), op)
        if not is_norm:
            self._add(node, outputs, results)
        elif op.type == "BatchNormalization":
            routes = batch_norm_routes(op, [self.entry(var) for var in inputs[1:5]], len(inputs[0].shape))
            self._add_affine(op, inputs[0], routes, results[op.output])
        elif op in self._twins:
            shape = channel_shape(op, len(inputs[0].shape))
            weights = [steps.reshape(self.entry(v), shape) if shape else self.entry(v) for v in inputs[1:]]
            kinds = (Kind.MULTIPLY, Kind.ADD)
            chain = [Affine(at, at + 1, *pair) for at, pair in enumerate(zip(kinds, weights))]
            self._add_affine(op, self._vars[self._twins[op]], chain, results[op.output])
        else:
            self._add(node, outputs, results)
        for value in outputs:
            self._vars.setdefault(value, _computed(results[value], Role.ACTIVATION))

    def _add(self, node: Node, outputs: Sequence[Value], results: Mapping[Value, Any]) -> None:
        samples = [_computed(results[value], Role.CONSTANT) for value in outputs]
        for value, sample, var in zip(
            outputs, samples, self.tape.add(node, [(v.shape, v.is_float) for v in samples])
        ):
            var.fixed, self._vars[value] = sample.fixed, var

    def _add_affine(self, op: Op, data: Var, routes: Sequence[Affine], result: Array) -> None:
        """Several routes may lead to one stop. The last stop is the operation's output."""
        stops = {0: data}
        for start, end, kind, entry, factors in routes:
            weight = self._constant(entry)
            self.factors[weight] = factors
            node = Node(op.type, kind, _unknown, [stops[start], weight], origin=op)
            (made,) = self.tape.add(node, [(result.shape, True)])
            node.outputs = [stops.setdefault(end, made)]
        self._vars[op.output] = stops[max(stops)]
        self._vars[op.output].fixed = result

    def _enter_bodies(self, op: Op) -> Iterator[Var]:
        """Runs the branch that was taken, or a loop's first turns, again. Gives their results."""
        results: list[Var] = []
        for body, given in body_runs(op, lambda value: self._held(self._var(value))):
            for value, source in zip(body.inputs, given):
                if not value.constant:
                    is_carried = isinstance(source, Value)
                    self._vars[value] = (
                        self._var(source) if is_carried else _computed(source, Role.ACTIVATION)
                    )
            self._run(body.ops)
            results = [self._var(value) for value in body.outputs]
            self.exercised.update(name for v in body.outputs if v.constant for name in v.weight.sources)
        return iter(
            results
            + [
                self._var(value)
                for value in op.reads()
                if value and not value.constant and value in self._vars
            ]
        )


def _computed(result: Any, role: Role) -> Var:
    if not isinstance(result, np.ndarray):
        return Var((0,), False, role, result)
    is_float = result.dtype.name in DTYPES and DTYPES[result.dtype.name].is_float
    return Var(result.shape, is_float, role, result)


def _kind(op: Op, inputs: Sequence[Var], result: Any) -> Kind:
    kind = _KINDS.get(op.type, Kind.OTHER)
    is_binary = kind in (Kind.PRODUCT, Kind.ADD)
    if (is_binary and len(inputs) != 2) or (kind is Kind.RESHAPE and not inputs[0].is_float):
        return Kind.OTHER
    # TensorFlow's exporter writes `x[..., 0]` as a slice that keeps everything, and a squeeze.
    if kind is Kind.MOVE and inputs[0].role is Role.ACTIVATION and np.array_equal(inputs[0].fixed, result):
        kind = Kind.RESHAPE
    return kind if _computed(result, Role.CONSTANT).is_float else Kind.OTHER


def _axes(op: Op, inputs: Sequence[Var]) -> Sequence[Axes]:
    ranks = [len(var.shape) for var in inputs]
    if op.type in ("Conv", "ConvTranspose"):
        return Axes((1,)), Axes((int(op.type == "Conv"), *range(2, ranks[1])))
    if op.type in ("MatMul", "Gemm"):
        return matmul_axes(ranks[0], ranks[1], [op.attributes.get(name) for name in ("transA", "transB")])
    return einsum_axes(op.attributes["equation"], ranks) if op.type == "Einsum" else ()


def _folded(op: Op, entries: Sequence[Entry]) -> list[Entry] | None:
    given = iter(entries)
    return None if op.bodies else folded(op, [next(given, None) if value else None for value in op.inputs])


def _folding(op: Op) -> Any:
    def run(*arrays: Array) -> list[Array]:
        entries = _folded(op, [steps.from_array(np.asarray(array)) for array in arrays])
        return _unknown() if entries is None else [ops.values(entry.tensor) for entry in entries]

    return run


def _unknown(*_: Array) -> list[Array]:
    raise ValueError("only onnxruntime can run it")
