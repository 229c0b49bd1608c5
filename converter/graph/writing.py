"""Writes the operations that take the place of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from converter.graph.quantisation import record
from converter.graph.values import FloatGraph, Op, Value
from converter.reader.catalog import as_tensor
from converter.tensor import Entry, steps

# A float stands for a float32 constant, and an int or a list for an int64 one.
Operand: TypeAlias = Value | float | list[int]
Results: TypeAlias = Value | Sequence[Value] | None
Rewrite: TypeAlias = Callable[["OpWriter", Op], Results]

# The domain of onnxruntime's own operators.
RUNTIME = "com.microsoft"
# Where a Slice ends that takes the rest.
END = 1 << 62
# ONNX's numbers for these types.
FLOAT, INT32, INT64, BOOL = 1, 6, 7, 9
HALVES, HALF_CODES = ("float16", "bfloat16"), (10, 16)
FLOAT_CODES = (FLOAT, 11, *HALF_CODES)


def integers(numbers: int | Sequence[int]) -> Value:
    return _literal(numbers if isinstance(numbers, int) else tuple(numbers))


def floats(numbers: float | Sequence[float]) -> Value:
    return _literal(tuple(map(float, numbers)) if isinstance(numbers, Sequence) else float(numbers))


def _literal(numbers: Any) -> Value:
    tensor = as_tensor(numbers)
    if tensor is None:
        raise ValueError(f"{numbers!r} are no numbers")
    return Value("", steps.values(tensor))


class OpWriter:
    """Collects operations for the node of `op`. Calling it adds one, and gives its output.

    `rounds` is to be set if the original rounds its activations, as these operations will not.
    """

    def __init__(self, op: Op) -> None:
        self._op = op
        self.ops: list[Op] = []
        self.rounds = False
        self._float_forms: list[tuple[Value, Entry]] = []

    def __call__(self, op_type: str, /, *inputs: Operand, **attributes: Any) -> Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(self, count: int, op_type: str, /, *inputs: Operand, **attributes: Any) -> list[Value]:
        values = [
            item if isinstance(item, Value) else floats(item) if isinstance(item, float) else integers(item)
            for item in inputs
        ]
        while values and not values[-1]:
            values.pop()
        outputs = [Value(f"{self._op.name}/{op_type}") for _ in range(count)]
        op = self._op.like(op_type, values, attributes, outputs)
        op.domain = ""
        self.ops.append(op)
        return outputs[:]

    def kept(self, op_type: str, *inputs: Value) -> list[Value]:
        """An operator of the original's own domain, with its attributes."""
        outputs = self.several(len(self._op.outputs), op_type, *inputs, **self._op.attributes)
        self.ops[-1].domain = self._op.domain
        return outputs

    def plus(self, data: Value, summand: Value) -> Value:
        return self("Add", data, summand) if summand else data

    def length(self, value: Value, axis: int) -> Value:
        """The length of an axis, as a scalar."""
        if value.constant:
            return integers(value.constant.tensor.shape[axis])
        return self("Gather", self("Shape", value), axis)

    def count(self, limit: Operand) -> Value:
        return self("Range", 0, limit, 1)

    def needs(self, position: int) -> bool:
        """Whether anything uses this output of the original."""
        return any(value.consumers or value.is_output for value in self._op.outputs[position : position + 1])

    def float_form(self, codes: Value, entry: Entry) -> Value:
        self._float_forms.append((codes, entry))
        return Value(codes.name, entry, codes.alias)

    def report_to(self, graph: FloatGraph) -> None:
        graph.is_exact &= not self.rounds
        for codes, entry in self._float_forms:
            record(graph, codes, entry)

    def finish(self, results: Value | Sequence[Value]) -> list[Op]:
        """The operations, with the original's outputs in the place of `results`."""
        given = [results] if isinstance(results, Value) else results
        fresh = {value for op in self.ops for value in op.outputs}
        renamed: dict[Value, Value] = {}
        for position, output in enumerate(self._op.outputs):
            result = given[position] if position < len(given) else None
            if not result:
                if self.needs(position):
                    raise ValueError(f"its output {output.name!r} is not understood")
            elif result in fresh and result not in renamed:
                renamed[result] = output
            elif not position or self.needs(position):
                renamed[self("Identity", result)] = output
        for op in self.ops:
            op.inputs = [renamed.get(value, value) for value in op.inputs]
            op.outputs = [renamed.get(value, value) for value in op.outputs]
        return self.ops
