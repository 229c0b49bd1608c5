"""LSTM and GRU cells that are spelled out in products, in a loop's body or step by step.

Only the flow of data tells the gates apart: their order in the weights differs between frameworks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import accumulate, permutations
from typing import NamedTuple

from converter.graph import MALFORMED, FloatGraph, Op, Value
from converter.graph.constants import slices, split_sizes
from converter.graph.op_types import MOVED_INPUTS
from converter.graph.values import TRANSPARENT
from converter.layers.entries import filled
from converter.layers.kinds.recurrent import DEFAULT_ACTIVATIONS
from converter.layers.use import LayerUse
from converter.tensor import Entry, steps

_DEEPEST = 6
_MOVING = TRANSPARENT | MOVED_INPUTS.keys() - {"Where", "Concat", "Max", "Min", "Clip"}


class _Affine(NamedTuple):
    """A sum of products and biases. For each value that it reads, a matrix [out, in] and perhaps a bias.

    A bias that is added to several products at once has the key None.
    """

    weights: dict[Value, Entry]
    biases: dict[Value | None, Entry]
    ops: list[Op]

    @property
    def size(self) -> int:
        return next(iter(self.weights.values())).tensor.shape[0]

    def part(self, rows: slice) -> _Affine:
        weights = {key: steps.slice_axis(weight, 0, rows) for key, weight in self.weights.items()}
        return _Affine(
            weights, {key: steps.slice_axis(bias, 0, rows) for key, bias in self.biases.items()}, self.ops
        )

    def shifted(self, bias: Entry) -> _Affine:
        vector = steps.broadcast(steps.reshape(bias, [-1]), [self.size])
        key = next(iter(self.weights)) if len(self.weights) == 1 else None
        total = steps.add(self.biases[key], vector) if key in self.biases else vector
        return self._replace(biases={**self.biases, key: total})

    def bias(self, *keys: Value | None) -> Entry:
        parts = [self.biases[key] for key in keys if key in self.biases]
        return (
            reduce(steps.add, parts) if parts else filled(next(iter(self.weights.values())), 0, [self.size])
        )


def find_cells(graph: FloatGraph) -> Iterator[LayerUse]:
    """Each cell once, however many steps are spelled out."""
    if not any(op.type == "Tanh" for op in graph.ops):
        return
    seen: set[tuple[str, ...]] = set()
    states: dict[Value, Value] = {}
    for op in graph.ops:
        if op.type in ("Loop", "Scan") and (body := op.bodies.get("body")):
            skipped = 1 if op.type == "Loop" else 0
            states |= zip(body.inputs[skipped:], (result.origin() for result in body.outputs))
    for op in graph.ops:
        if op.type not in ("Mul", "Add"):
            continue
        with suppress(*MALFORMED):
            cell = _lstm(op, states) if op.type == "Mul" else _gru(op)
            if cell and tuple(cell.layer.sources) not in seen:
                seen.add(tuple(cell.layer.sources))
                yield cell


def _lstm(last: Op, states: dict[Value, Value]) -> LayerUse | None:
    """h = o * tanh(f * c + i * g)"""
    opening = _factors(last, "Sigmoid", "Tanh")
    total = opening and opening[1].input(0).made_by("Add")
    if not opening or not total:
        return None
    for kept, added in permutations(value.made_by("Mul") for value in total.inputs):
        news = _factors(added, "Sigmoid", "Tanh")
        forget = kept and next(filter(None, (value.made_by("Sigmoid") for value in kept.inputs)), None)
        if not (kept and news and forget) or _factors(kept, "Sigmoid", "Tanh"):
            continue
        gates = [_affine(op.input(0)) for op in (news[0], opening[0], forget, news[1])]
        memory = next(value for value in kept.inputs if value.origin().producer is not forget)
        data, hidden = _data_and_state(gates[0], last.output, memory, states)
        found = _cell("lstm", last, data, hidden, gates, gates)
        found.layer.attributes["input_forget"] = 0
        return found
    return None


def _gru(last: Op) -> LayerUse | None:
    """h = z * h + (1 - z) * n, or n + z * (h - n), with n = tanh(x W + r * (h R))"""
    if not (blend := _blend(last)):
        return None
    update, hidden, candidate = blend
    total = candidate.input(0).made_by("Add")
    for direct, gated in permutations(total.inputs if total else (), 2):
        product = gated.made_by("Mul")
        for gate, recurrent in permutations(product.inputs if product else (), 2):
            if reset := gate.made_by("Sigmoid"):
                gates = [_affine(op.input(0)) for op in (update, reset)]
                new, old = _affine(direct), _affine(recurrent)
                (data,), (state,) = new.weights, old.weights
                found = _cell("gru", last, data, state, [*gates, new], [*gates, old])
                found.layer.attributes["linear_before_reset"] = 1
                return found if state is hidden.origin() else None
    return None


def _blend(last: Op) -> tuple[Op, Value, Op] | None:
    """A GRU's update gate, its state and its candidate."""
    for first, second in permutations(last.inputs, 2):
        kept = first.made_by("Mul")
        for gate, other in permutations(kept.inputs if kept else (), 2):
            if not (update := gate.made_by("Sigmoid")):
                continue
            difference, candidate = other.made_by("Sub"), second.made_by("Tanh")
            if difference and candidate and difference.input(1).made_by("Tanh") is candidate:
                return update, difference.input(0), candidate
            rest = _factors(second.made_by("Mul"), "Sub", "Tanh")
            if rest and rest[0].input(0).scalar() == 1 and rest[0].input(1).made_by("Sigmoid") is update:
                return update, other, rest[1]
    return None


def _factors(product: Op | None, first: str, second: str) -> tuple[Op, Op] | None:
    """The operations of these two types whose results a Mul multiplies."""
    for left, right in permutations(product.inputs if product else (), 2):
        if (one := left.made_by(first)) and (other := right.made_by(second)):
            return one, other
    return None


def _affine(value: Value, depth: int = 0) -> _Affine:
    """Raises ValueError if the value is anything else."""
    value = value.origin()
    op = value.producer
    if op is None or depth > _DEEPEST:
        raise ValueError("it is no product")
    if op.type in ("MatMul", "Gemm"):
        return _product(op)
    if op.type == "Add" and not all(operand.constant for operand in op.inputs):
        parts = [_affine(operand, depth + 1) for operand in op.inputs if not operand.constant]
        total = reduce(_sum, parts)
        total = reduce(_Affine.shifted, (v.constant for v in op.inputs if v.constant), total)
        return total._replace(ops=[*total.ops, op])
    whole = _affine(op.input(0), depth + 1) if op.type in ("Split", "Slice") else None
    last_axes = (-1, (op.input(0).rank or 2) - 1)
    if whole and op.type == "Split" and op.attributes.get("axis", 0) in last_axes:
        sizes, at = split_sizes(op, whole.size), op.outputs.index(value)
        return whole.part(slice(sum(sizes[:at]), sum(sizes[: at + 1])))
    if whole and op.type == "Slice":
        ((axis, rows),) = slices(op)
        if axis in last_axes:
            return whole.part(rows)
    raise ValueError("it is no product")


def _product(op: Op) -> _Affine:
    stated, weight, data = op.attributes, op.input(1).weight, op.input(0).origin()
    if stated.get("transA") or stated.get("alpha", 1) != 1 or stated.get("beta", 1) != 1:
        raise ValueError("it is no plain product")
    weight = weight if stated.get("transB") else steps.transpose(weight, [1, 0])
    weights = {data: weight}
    # TensorFlow 1 multiplies the input and the state side by side, by one matrix.
    if (
        (joined := data.made_by("Concat"))
        and joined.attributes["axis"] in (-1, 1)
        and len(joined.inputs) == 2
    ):
        widths = [part.shape[-1] if part.shape else None for part in joined.inputs]
        first = widths[0] if isinstance(widths[0], int) else weight.tensor.shape[1] - int(widths[1] or "")
        bounds = list(accumulate([0, first, weight.tensor.shape[1] - first]))
        weights = {
            part.origin(): steps.slice_axis(weight, 1, slice(*bounds[at : at + 2]))
            for at, part in enumerate(joined.inputs)
        }
    product = _Affine(weights, {}, [op])
    return product.shifted(op.input(2).weight) if op.input(2) else product


def _sum(left: _Affine, right: _Affine) -> _Affine:
    if (
        left.weights.keys() & right.weights.keys()
        or left.biases.keys() & right.biases.keys()
        or left.size != right.size
    ):
        raise ValueError("it is no sum of separate products")
    return _Affine(left.weights | right.weights, left.biases | right.biases, [*left.ops, *right.ops])


def _data_and_state(
    gate: _Affine, result: Value, memory: Value, states: dict[Value, Value]
) -> tuple[Value, Value]:
    """Which of the two values that the gates read is the cell's own earlier result."""
    first, second = gate.weights

    def evidence(value: Value) -> tuple[bool, ...]:
        root = value.origin(_MOVING)
        is_earlier_step = root.producer is not None and _follows(root, memory)
        return (
            gate.weights[value].tensor.shape[1] == gate.size,
            states.get(value) is result or is_earlier_step,
            root is memory.origin(_MOVING),
            root.producer is None,
        )

    if evidence(first) == evidence(second):
        raise ValueError("nothing tells the input from the state")
    data, hidden = sorted((first, second), key=evidence)
    return data, hidden


def _follows(hidden: Value, memory: Value) -> bool:
    """Whether a step made this hidden state from this memory."""
    step = _factors(hidden.made_by("Mul"), "Sigmoid", "Tanh")
    return step is not None and step[1].input(0).origin() is memory.origin(_MOVING)


def _cell(
    kind: str,
    last: Op,
    data: Value,
    hidden: Value,
    on_data: Sequence[_Affine],
    on_state: Sequence[_Affine],
) -> LayerUse:
    """The gates are in ONNX's order."""
    size, gates = on_data[0].size, [*on_data, *on_state]
    is_square = all(gate.weights[hidden].tensor.shape == (size, size) for gate in on_state)
    if not is_square or data is hidden or any(gate.weights.keys() - {data, hidden} for gate in gates):
        raise ValueError("the gates do not fit one another")
    ops = sorted({op for gate in gates for op in gate.ops}, key=lambda op: op.index)
    ops.sort(key=lambda op: op.input(0).origin() is not data)
    stated = {
        "hidden_size": size,
        "direction": "forward",
        "activations": DEFAULT_ACTIVATIONS[kind],
        "clip": None,
    }
    found = LayerUse(kind, ops[0], data, **stated)
    found.ops, found.output = [*ops, last], last.output
    biases = [*(gate.bias(data, None) for gate in on_data), *(gate.bias(hidden) for gate in on_state)]
    found.aliases["input"] = ops[0].input(1).alias
    for role, parts in (
        ("input", [gate.weights[data] for gate in on_data]),
        ("hidden", [gate.weights[hidden] for gate in on_state]),
        ("bias", biases if any(gate.biases for gate in gates) else []),
    ):
        if parts:
            joined = steps.concat(parts, 0)
            found.layer.tensors[role] = steps.reshape(joined, [1, *joined.tensor.shape])
    return found
