"""Measures what rounding can do to each output element, by running the float graph with noise of its size.

The noise is `GAIN` times as large as rounding's, so that near ties show and float32 does not lose it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from converter.errors import ModelError
from converter.graph import Op, Value
from converter.graph.writing import OpWriter
from converter.proof.outputs import errors_of
from converter.proof.precision import FLOAT32, Precision
from converter.proof.reference import Reference
from converter.proof.rewriting import rewritten
from converter.proof.sums import NORMS, PRODUCTS, SHORT_SUM, SUMS, fourier_unit, summed_shapes, summing_unit
from converter.tensor import Array, Shape

GAIN = 3

_STEEP = {"Sin", "Cos", "Tan", "Exp", "Log"}
_SAMPLERS = {"Resize", "GridSample"}
# Kernels approximate these, with an error that does not shrink with the result.
_APPROXIMATED = {"Sigmoid", "Tanh", "Erf"}
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "PRelu", "Softmax", "LogSoftmax"),
    *("Gelu", "Elu", "Selu", "Softplus", "Mish", "HardSwish", "HardSigmoid"),
}
_NOT_FLOAT = {
    *("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "IsNaN", "IsInf", "Multinomial"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "CastLike"),
}
# Sums of whole numbers, such as a voice's durations, are exact.
_WHOLE = {"Floor", "Ceil", "Round"}
_FLOAT_CODES = (1, 10, 11, 16)


class Spread:
    """How far each output element moves, over the noisy runs so far."""

    def __init__(
        self,
        reference: Reference,
        precision: Precision,
        feed: Mapping[str, Array],
        expected: Mapping[str, Array],
    ) -> None:
        self._reference, self._feed, self._expected = reference, feed, expected
        graph = rewritten(reference.graph, _Injector(reference, precision, summed_shapes(reference, feed)))
        self._session = reference.session(graph, graph.outputs)
        self._squares = {name: np.zeros(array.shape) for name, array in expected.items()}
        self.runs = 0
        self.reshaped: set[str] = set()

    def extend_to(self, runs: int) -> None:
        for _ in range(self.runs, runs):
            self.runs += 1
            try:
                noisy = self._reference.outputs_of(self._session, self._feed)
            except ModelError:  # What cannot be measured is not allowed for.
                continue
            for name, array in self._expected.items():
                if name not in noisy or noisy[name].shape != array.shape:
                    self.reshaped.add(name)
                    continue
                moved = errors_of(array, noisy[name]).astype(np.float64)
                self._squares[name] += np.square(moved, where=np.isfinite(moved), out=np.zeros_like(moved))

    def of(self, name: str) -> Array:
        """The standard deviation that rounding itself gives each element."""
        return np.asarray(np.sqrt(self._squares[name] / self.runs) / GAIN)


class _Injector:
    """Leaves alone what is exact in any arithmetic, such as masks, and sizes worked out in floats."""

    def __init__(self, reference: Reference, precision: Precision, shapes: Mapping[Value, Shape]) -> None:
        self._precision, self._shapes = precision, shapes
        declared = zip(reference.graph.inputs, reference.model.inputs)
        self._floats = {value for value, info in declared if info.dtype and info.dtype.is_float}
        self._rounded = set(reference.starts)
        self._floats |= self._rounded
        self._seeds = 0

    def __call__(self, op: Op) -> list[Op]:
        kind, varying = op.type, [value for value in op.inputs if value and not value.constant]
        weights = [value for value in op.inputs if value.constant and value.weight.tensor.dtype.is_float]
        is_table = kind == "Gather" and op.input(0) in weights
        is_layer = kind in NORMS or (kind in PRODUCTS and bool(weights))
        data = varying[:1] if is_layer else []
        data += [value for value in varying if value in self._floats]
        is_sum = bool(data) and (is_layer or kind in PRODUCTS or kind in SUMS)
        is_rounded = is_table or is_sum or any(value in self._rounded for value in varying)
        if op.bodies:
            self._follow_bodies(op)
        elif (data or is_table) and _gives_floats(op):
            outputs = op.outputs if kind in ("Split", "LSTM", "GRU", "RNN") else op.outputs[:1]
            self._floats.update(outputs)
            self._rounded.update(outputs if is_rounded else ())
        is_plain = kind in _ELEMENTWISE and is_rounded and all(value in data for value in varying)
        is_curve = kind in _APPROXIMATED or kind in _STEEP or (kind in _SAMPLERS and op.input(0) in data)
        if is_table or is_sum or is_plain or is_curve:
            return self._with_noise(op, data if is_sum else [], is_sum or is_plain, is_table)
        return [op]

    def _follow_bodies(self, op: Op) -> None:
        for body in op.bodies.values():
            for output, result in zip(reversed(op.outputs), reversed(body.outputs)):
                if result in self._rounded:
                    self._floats.add(output)
                    self._rounded.add(output)

    def _with_noise(self, op: Op, summed: Sequence[Value], has_weights: bool, is_table: bool) -> list[Op]:
        kind, unit = op.type, self._precision.arithmetic
        add, inputs = OpWriter(op), list(op.inputs)
        summing = summing_unit(op, self._shapes.get(op.input(0)))
        # In a product the terms cancel, so its error goes by their sizes and not by the result's.
        before = summing if kind in PRODUCTS else SHORT_SUM
        after = summing if summed and kind not in NORMS else SHORT_SUM * bool(summed)
        for at, value in enumerate(inputs):
            if value.constant and has_weights and kind != "Pow":
                inputs[at] = self._noisy(add, value, self._precision.of_constant(value))
            elif value in summed:
                inputs[at] = self._noisy(add, value, before if value in self._rounded else max(before, unit))
            elif at == 0 and kind in _STEEP | _SAMPLERS:
                inputs[at] = self._noisy(add, value, 2 * FLOAT32)
        results = [Value(value.name) for value in op.outputs]
        add.ops.append(op.like(kind, inputs, op.attributes, results))
        if is_table:
            unit = max(unit, self._precision.of_constant(op.input(0)))
        if results[0].name:
            results[0] = self._noisy(add, results[0], max(unit, after))
        if kind in _APPROXIMATED:
            results[0] = add("Add", results[0], self._around(add, results[0], 0, 2 * FLOAT32))
        if kind == "InstanceNormalization" or (
            kind == "LayerNormalization" and op.attributes.get("axis", -1) < 0
        ):
            results[0] = add("Add", results[0], self._error_of_statistics(add, op, summing))
        if kind == "STFT":
            # Every bin has an error of its frame's size, even a part that is zero in exact arithmetic.
            size = add("ReduceMax", add("Abs", results[0]), axes=(2, 3))
            error = add("Mul", size, self._around(add, results[0], 0, fourier_unit(op)))
            results[0] = add("Add", results[0], error)
        if kind == "Softmax":
            # One sum divides a whole row.
            row = add(
                "ReduceMax", results[0], axes=(op.attributes.get("axis", -1) if op.opset >= 13 else -1,)
            )
            results[0] = add("Mul", results[0], self._around(add, row, 1, summing))
        return add.finish(results)

    def _error_of_statistics(self, add: OpWriter, op: Op, unit: float) -> Value:
        """A norm's mean and variance are sums too, whose errors move all its outputs together."""
        data, scale = op.input(0), op.input(1)
        axes = tuple(range(op.attributes.get("axis", -1), 0))
        if op.type == "InstanceNormalization":
            data, scale = add("Reshape", data, [0, 0, -1]), add("Reshape", scale, [-1, 1])
        mean = add("ReduceMean", data, axes=axes)
        centred = add("Sub", data, mean)
        variance = add("ReduceMean", add("Mul", centred, centred), axes=axes)
        deviation = add("Sqrt", add("Add", variance, float(op.attributes.get("epsilon", 1e-5))))
        offset = add("Div", mean, deviation)
        shift = add("Mul", offset, self._around(add, mean, 0, unit))
        # Many kernels take the variance as the mean square less the squared mean.
        cancelled = add("Mul", add("Mul", offset, offset), self._around(add, mean, 0, FLOAT32))
        stretch = add("Div", add("Add", cancelled, self._around(add, mean, 0, unit)), deviation)
        error = add("Mul", add("Add", add("Mul", centred, stretch), shift), scale)
        return add("Reshape", error, add("Shape", op.input(0)))

    def _noisy(self, add: OpWriter, value: Value, unit: float) -> Value:
        return add("Mul", value, self._around(add, value, 1, unit)) if unit else value

    def _around(self, add: OpWriter, like: Value, centre: float, unit: float) -> Value:
        self._seeds += 1
        # Seeds that are close give streams that are alike.
        seed = float(self._seeds * 2654435761 % 16777213 + 1)
        low, high = float(centre - GAIN * unit), float(centre + GAIN * unit)
        return add("RandomUniformLike", like, low=low, high=high, seed=seed)


def _gives_floats(op: Op) -> bool:
    if op.type == "Cast":
        return op.attributes.get("to") in _FLOAT_CODES
    return op.type not in _NOT_FLOAT | _WHOLE and "Sequence" not in op.type
