"""Writes the operations that take the place of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from converter.graph.values import Op, Value
from converter.reader.catalog import as_tensor
from converter.tensor import steps

# A float stands for a float32 constant, and an int or a list for an int64 one.
Operand: TypeAlias = Value | float | list[int]


def integers(numbers: int | Sequence[int]) -> Value:
    return _literal(numbers if isinstance(numbers, int) else tuple(numbers))


def floats(numbers: float | Sequence[float]) -> Value:
    return _literal(tuple(map(float, numbers)) if isinstance(numbers, Sequence) else float(numbers))


def _literal(numbers: Any) -> Value:
    tensor = as_tensor(numbers)
    if tensor is None:
        raise ValueError(f"{numbers!r} are no numbers")
    return Value("", steps.values(tensor))


class Writer:
    """Collects operations for the node of `op`. Calling it adds one, and gives its output."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self.ops: list[Op] = []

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

    def finish(self, results: Value | Sequence[Value]) -> list[Op]:
        """The operations, with the original's outputs in the place of `results`."""
        given = [results] if isinstance(results, Value) else results
        fresh = {value for op in self.ops for value in op.outputs}
        renamed: dict[Value, Value] = {}
        for position, output in enumerate(self._op.outputs):
            result = given[position] if position < len(given) else None
            if not result:
                if output.name and (output.consumers or output.is_output):
                    raise ValueError(f"its output {output.name!r} is not understood")
            elif result in fresh and result not in renamed:
                renamed[result] = output
            else:
                renamed[self("Identity", result)] = output
        for op in self.ops:
            op.inputs = [renamed.get(value, value) for value in op.inputs]
            op.outputs = [renamed.get(value, value) for value in op.outputs]
        return self.ops
