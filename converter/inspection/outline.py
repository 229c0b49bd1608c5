"""The float graph as short text: small constants by value, and repeated blocks once."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import count, takewhile

from converter.errors import ModelError
from converter.graph import MALFORMED, Body, FloatGraph, Op, Value
from converter.graph.repeats import Repeat, runs
from converter.inspection.graph_text import settings, value_text, without_defaults
from converter.text import elide, printable

_INDENT = "  "
_MOST_INTEGERS = 12
_MOST_FLOATS = 4
_LONGEST_NAME = 90
_MOST_STEPS = 4
_WORDS = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)


def outline_lines(graph: FloatGraph, outputs: Sequence[str]) -> Iterator[str]:
    """`outputs` are the names that the file gives the results."""
    outline = _Outline()
    lines = [f"input {value.name}: {value.declared.type}" for value in graph.inputs if value.declared]
    lines += outline.op_lines(graph.main.ops, "")
    lines += (f"output {name} = {outline.operand([value])}" for name, value in zip(outputs, graph.outputs))
    if not graph.is_exact:
        lines.append("# The file itself computes with less precision than this graph.")
    lines += (f"# Problem: {problem}" for problem in graph.problems)
    return map(printable, lines)


class _Outline:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._numbers = count(1)
        # What a line refers to before it is made must get a line of its own.
        self._spoken_of: set[Value] = set()

    def op_lines(self, ops: Sequence[Op], indent: str) -> Iterator[str]:
        for run in runs(ops, _signature):
            end = run.start + run.length * run.times
            # Each column holds one operation of every block.
            columns = [ops[at : end : run.length] for at in range(run.start, run.start + run.length)]
            if run.times == 1:
                yield from self._lines(columns[0], indent)
            else:
                yield from self._run_lines(run, columns, indent)

    def _run_lines(self, run: Repeat, columns: Sequence[Sequence[Op]], indent: str) -> Iterator[str]:
        for column in columns:
            self._name(column[0].outputs)
        made = {value for column in columns for value in column[0].outputs}
        yield f"{indent}repeat {run.times} times:"
        for column in columns:
            yield from self._lines(column, indent + _INDENT, made)
        for column in columns:
            names = [self._names[value] for value in column[0].outputs]
            for number, op in enumerate(column, start=1):
                self._names |= {value: f"{name}@{number}" for value, name in zip(op.outputs, names)}

    def _lines(self, column: Sequence[Op], indent: str, block: set[Value] | None = None) -> Iterator[str]:
        op = column[0]
        self._name(op.outputs)
        operands = []
        for values in zip(*(each.inputs for each in column)):
            if block and values[1] in block and values[0] not in block:
                self._spoken_of.add(values[1])
                operands.append(f"{self.operand(values[:1])} then {self._names[values[1]]}")
            else:
                operands.append(self.operand(values[:1] if block and values[0] in block else values))
        if op.output not in self._spoken_of and (expression := _lengths(op, operands)):
            self._names[op.output] = expression
            return
        results = ", ".join(self._names[value] for value in op.outputs)
        operator = f"{op.domain}.{op.node.op_type}" if op.domain else op.type
        shape = op.output.shape
        lengths = (str(length) if isinstance(length, int) else "?" for length in shape or ())
        note = f"  # [{','.join(lengths)}]" if shape and op.output.dims is None else ""
        arguments = ", ".join([*operands, *settings(without_defaults(op.attributes).items())])
        yield f"{indent}{results} = {operator}({arguments}){note}"
        for title, body in op.bodies.items():
            yield from self._body_lines(title, body, indent + _INDENT)

    def _body_lines(self, title: str, body: Body, indent: str) -> Iterator[str]:
        self._name(body.inputs)
        yield f"{indent}{title}({', '.join(self._names[value] for value in body.inputs)}):"
        yield from self.op_lines(body.ops, indent + _INDENT)
        yield f"{indent}{_INDENT}return {', '.join(self.operand([value]) for value in body.outputs)}"

    def _name(self, values: Sequence[Value]) -> None:
        for value in values:
            if value not in self._names:
                self._names[value] = f"%{next(self._numbers)}"

    def operand(self, values: Sequence[Value]) -> str:
        """What stands in one place of each block."""
        first, last = values[0], values[-1]
        if not first.constant:
            return _span(*(self._names.get(value, value.name or "_") for value in (first, last)))
        literals = {_literal(value, _MOST_FLOATS) for value in values}
        if len(literals) == 1 and (literal := literals.pop()):
            return literal
        if all(map(_is_index, values)):
            indices = [int(value.numbers()[0]) for value in values]
            way = 1 if indices[-1] > indices[0] else -1
            is_count = indices == list(range(indices[0], indices[-1] + way, way))
            return f"{{{indices[0]}..{indices[-1]}}}" if is_count else f"{{{','.join(map(str, indices))}}}"
        history = list(dict.fromkeys(step.op for step in first.weight.history))
        made = (
            f" via {'+'.join(history[:_MOST_STEPS])}{'+...' * (len(history) > _MOST_STEPS)}"
            if history
            else ""
        )
        return f"<{_span(first.alias, last.alias)} {value_text(first.weight.tensor)}{made}>"


def _span(first: str, last: str) -> str:
    """`layers.{0..5}.weight`, for the first and the last of a row of names."""
    if first == last:
        return elide(first, _LONGEST_NAME)
    left, right = _WORDS.findall(first), _WORDS.findall(last)
    head = _shared(left, right)
    tail = _shared(left[head:][::-1], right[head:][::-1])
    own = ("".join(words[head : len(words) - tail]) for words in (left, right))
    return elide(
        f"{''.join(left[:head])}{{{'..'.join(own)}}}{''.join(left[len(left) - tail :])}", _LONGEST_NAME
    )


def _shared(left: Sequence[str], right: Sequence[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, left, right)))


def _lengths(op: Op, operands: Sequence[str]) -> str:
    """Lengths that are only picked from shapes and listed, as an expression; else nothing."""
    if op.output.dims is None or not operands or sum(map(len, operands)) > _LONGEST_NAME:
        return ""
    if op.type == "Shape" and not op.attributes and " " not in operands[0]:
        return f"{operands[0]}.shape"
    if op.type == "Gather" and op.input(1).shape == ():
        return f"{operands[0]}[{operands[1]}]"
    if op.type == "Unsqueeze" and op.input(0).shape == () and op.output.shape == (1,):
        return f"[{operands[0]}]"
    if op.type == "Concat" and all(text[:1] + text[-1:] == "[]" for text in operands):
        return f"[{','.join(text[1:-1] for text in operands)}]"
    return ""


def _literal(constant: Value, most_floats: int) -> str:
    tensor = constant.weight.tensor
    if tensor.dtype.is_string or tensor.size > (most_floats if tensor.dtype.is_float else _MOST_INTEGERS):
        return ""
    try:
        numbers = constant.numbers()
    except (ModelError, *MALFORMED):  # The graph is worth seeing even without its external data.
        return ""
    if not tensor.shape:
        return value_text(numbers[0])
    return value_text(numbers) + (f" as {value_text(tensor.shape)}" if tensor.ndim > 1 else "")


def _is_index(value: Value) -> bool:
    return bool(
        value.constant and value.shape == () and value.weight.tensor.dtype.is_integer and _literal(value, 1)
    )


def _signature(op: Op) -> Hashable:
    """Settings count by value, and weights by shape. An operation with bodies is like no other.

    The steps of an unrolled loop each pick another element of an activation.
    """
    if op.bodies:
        return op
    is_pick = op.type == "Gather" and len(op.inputs) == 2 and _is_index(op.inputs[1])
    if is_pick and not op.inputs[0].constant and op.output.dims is None:
        return op.type, repr(sorted(op.attributes.items()))
    constants = (
        value.constant and (_literal(value, 1), value_text(value.constant.tensor)) for value in op.inputs
    )
    return op.domain, op.type, len(op.outputs), repr(sorted(op.attributes.items())), *constants
