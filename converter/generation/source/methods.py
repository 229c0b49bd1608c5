"""Writes the body of a forward method, with its branches and loops."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from converter.generation.program import Var, variables
from converter.generation.source.blocks import Chain
from converter.generation.source.expressions import (
    INDENT,
    slot_value,
    text,
)
from converter.generation.source.lines import Lines, callee
from converter.generation.source.statements import Routine, Statement

_NO_BRANCH = "this input takes a branch whose shapes do not fit"


class Method(Lines):
    def _compound(self, statement: Statement, depth: int, dying: Sequence[Var], used: Sequence[Var]) -> None:
        if isinstance(statement, Chain):
            self._chain(statement, depth, dying)
        elif statement.op == "check":
            self.line(f"if {text(self._expression(statement))}:", depth)
            self.line(f'raise ValueError("{_NO_BRANCH}")', depth + 1)
        elif statement.op == "if":
            self._branch(statement, depth, used)
        else:
            self._loop(statement, depth, dying, used)

    def _carry(
        self, starts: Sequence[Any], variables: Sequence[Var], free: Iterable[Var], depth: int
    ) -> list[str]:
        """Names for what a loop replaces. A value that nothing else needs hands its own on."""
        names, spare = [], set(free)
        for start, var in zip(starts, variables):
            if start in spare and start in self._named and list(starts).count(start) == 1:
                self._named[var] = self._named.pop(start)
                self._values[var] = self._values[start]
            else:
                value = text(self._value(start))
                self.line(f"{self.take(var)} = {value}", depth)
            names.append(text(self._values[var]))
        return names

    def _chain(self, statement: Chain, depth: int, dying: Sequence[Var]) -> None:
        assert statement.member
        names = self._carry(
            [statement.operands[at] for at in statement.carried], statement.outputs, dying, depth
        )
        given = [self._values[var] for var in statement.operands]
        for at, name in zip(statement.carried, names):
            given[at] = ast.Name(name)
        attribute = f"self.{self._members[statement.member]}"
        block = callee(statement)
        each = "stage" if block and any(isinstance(s, Chain) for s in block.routine.statements) else "block"
        self.line(
            f"for _ in range({statement.times}):" if statement.times else f"for {each} in {attribute}:", depth
        )
        call = self._call(attribute if statement.times else each, statement, given)
        self.line(f"{', '.join(names)} = {text(call)}", depth + 1)

    def _arguments(self, statement: Statement) -> dict[str, Any]:
        assert statement.form
        return {
            name: slot_value(slot, statement.operands.__getitem__, int) for name, slot in statement.form.holes
        }

    def _set(self, names: Sequence[str], values: Sequence[ast.expr], depth: int) -> None:
        pairs = [
            (name, source) for name, source in zip(names, map(text, values)) if name not in (source, "_")
        ]
        if pairs:
            self.line(" = ".join(map(", ".join, zip(*pairs))), depth)

    def _branch(self, statement: Statement, depth: int, used: Sequence[Var]) -> None:
        condition = text(self._value(self._arguments(statement)["condition"]))
        names = [self.take(var) if var in used else "_" for var in statement.outputs]
        for head, routine in zip((f"if {condition}:", "else:"), statement.routines):
            self.line(head, depth)
            routine = _giving(routine, [name != "_" for name in names])
            # A result is made under the name that it leaves with.
            counts = routine.use_counts()
            kept = zip(routine.results, (name for name in names if name != "_"))
            self._leaving |= {var: name for var, name in kept if counts[var] == 1 and var not in self._values}
            for name, value in zip((name for name in names if name != "_"), self.write(routine, depth + 1)):
                self._set([name], [value], depth + 1)
            self._end_suite(depth + 1)

    def _end_suite(self, depth: int) -> None:
        if self.lines[-1].endswith(":"):
            self.line("pass", depth)

    def _loop(self, statement: Statement, depth: int, dying: Sequence[Var], used: Sequence[Var]) -> None:
        (body,), stated = statement.routines, self._arguments(statement)
        index, *state = body.inputs
        captured, ends = {*body.captured(), stated["count"]}, statement.outputs[: len(state)]
        names = self._carry(stated["state"], ends, (var for var in dying if var not in captured), depth)
        self._values |= {var: self._values[end] for var, end in zip(state, ends)}
        lists = [self.take(var, "collected") for var in statement.outputs[len(state) :]]
        for name in lists:
            self.line(f"{name} = []", depth)
        is_conditional = stated["starts"] is not None or body.results[0] is not None
        flag = self.take(going := Var(index.type), "goes_on")
        step = self.take(index, "step") if index in body.reads() else "_"
        if is_conditional:
            self.line(
                f"{flag} = {text(self._value(True if stated['starts'] is None else stated['starts']))}", depth
            )
        steps = (
            "itertools.count()" if stated["count"] is None else f"range({text(self._value(stated['count']))})"
        )
        self.line(f"for {step} in {steps}:", depth)
        if is_conditional:
            self.lines += [f"{INDENT * (depth + 1)}if not {flag}:", f"{INDENT * (depth + 2)}break"]
        goes_on, *results = self.write(body, depth + 1)
        for name, value in zip(lists, results[len(state) :]):
            self.line(f"{name}.append({text(value)})", depth + 1)
        flags = [] if body.results[0] is None else [flag]
        self._set([*flags, *names], [*[goes_on][: len(flags)], *results], depth + 1)
        self._end_suite(depth + 1)
        self._free([going, index, *(var for var in statement.outputs if var not in used)])


def _giving(routine: Routine, is_needed: Sequence[bool]) -> Routine:
    """With only the results that are needed, and the statements that lead to them."""
    results = [result for result, keeps in zip(routine.results, is_needed) if keeps]
    needed, statements = set(variables(results)), list[Statement]()
    for statement in reversed(routine.statements):
        if statement.may_raise or not needed.isdisjoint(statement.outputs):
            statements.append(statement)
            needed.update(statement.reads)
    return Routine(routine.inputs, statements[::-1], results)
