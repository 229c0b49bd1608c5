"""Writes statements as lines: which values get a name, and which name."""

from __future__ import annotations

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from converter.generation.program import Var, variables
from converter.generation.source.arguments import Argument, Signature
from converter.generation.source.blocks import Block, Chain, Instance, Series
from converter.generation.source.expressions import (
    INDENT,
    WIDTH,
    filled,
    literal,
    parsed,
    text,
    wrapped,
)
from converter.generation.source.naming import Namespace, identifier, telling
from converter.generation.source.statements import Member, Operand, Routine, Statement, names_in
from converter.generation.spelling import Spelling

# By the hole that a value fills, and else by the operation that makes it.
_BY_ROLE = {"query": "query", "key": "key", "value": "value", "bias": "attention_bias", "h": "h", "c": "c"}
_BY_MAKER = {"softmax": "weights", "sin": "sin", "cos": "cos", "arange": "positions", "list": "items"}
_MOST_LAYERS_IN_A_LINE, _MOST_CALLS_IN_A_LINE = 3, 4


class Lines(ABC):
    """`lines` holds the source. `stored` names the arguments that it reads from `self`."""

    def __init__(
        self,
        spelling: Spelling,
        signature: Signature,
        members: Mapping[Member, str],
        names: Namespace,
        routine: Routine,
    ) -> None:
        self._spelling, self._signature, self._members, self._names = spelling, signature, members, names
        self._values: dict[Var, ast.expr] = {}
        self._named: dict[Var, str] = {}
        self._hints: dict[Var, str] = {}
        self._leaving: dict[Var, str] = {}
        self.lines: list[str] = []
        self.stored: dict[str, None] = {}
        for statement in routine.all_statements():
            roles = (
                zip(statement.operands, statement.hints)
                if statement.op in ("attention", "lstm", "gru", "rnn")
                else ()
            )
            self._hints |= {var: _BY_ROLE[hint] for var, hint in roles if hint in _BY_ROLE}
            if block := callee(statement):
                named = zip(statement.operands, block.input_names)
                self._hints |= {var: name for var, name in named if not re.fullmatch(r"[a-z]\d*", name)}

    def suggest(self, hints: Mapping[Var, str]) -> None:
        self._hints |= {var: hint for var, hint in hints.items() if hint}

    def take(self, var: Var, wanted: str = "", kind: str = "value") -> str:
        """Gives the value a name that no living value has."""
        if var in self._leaving:
            self._values[var] = ast.Name(self._leaving[var])
            return self._leaving[var]
        hint = wanted or self._hints.get(var) or telling(var.name)
        if var.kind == "number":
            hint = hint or "size"
        stem = self._names.fresh(hint, kind) if hint else self._names.plain()
        self._named[var], self._values[var] = stem, ast.Name(stem)
        return stem

    def write(self, routine: Routine, depth: int, own: Iterable[Var] = ()) -> list[ast.expr]:
        """Gives the results. The names of its values, and of its `own` inputs, are free afterwards."""
        inlined = self._inlined(routine, depth)
        last: dict[Var, int] = dict.fromkeys(variables(routine.results), len(routine.statements))
        for at, statement in reversed(list(enumerate(routine.statements))):
            when = last[statement.outputs[0]] if statement in inlined else at
            for var in statement.reads:
                last[var] = max(last.get(var, 0), when)
        dying: dict[int, list[Var]] = {}
        for var in (*own, *(var for statement in routine.statements for var in statement.outputs)):
            dying.setdefault(last.get(var, -1), []).append(var)
        for at, statement in enumerate(routine.statements):
            if statement in inlined:
                self._values[statement.outputs[0]] = self._expression(statement)
                continue
            used = [var for var in statement.outputs if var in last]
            if isinstance(statement, Chain) or statement.routines or statement.op == "check":
                self._compound(statement, depth, dying.get(at, []), used)
            else:
                value = text(self._expression(statement))
                self._free(dying.get(at, []))
                self._assign(statement, used, value, depth)
            self._free(dying.get(at, []))
        results = [self._value(result) for result in routine.results]
        self._free(dying.get(len(routine.statements), []))
        return results

    @abstractmethod
    def _compound(self, statement: Statement, depth: int, dying: Sequence[Var], used: Sequence[Var]) -> None:
        """Writes a check, branch or loop. `dying` are read here for the last time, and `used` later."""

    def line(self, source: str, depth: int) -> None:
        self.lines += wrapped(source, depth)

    def _free(self, dead: Iterable[Var]) -> None:
        for var in dead:
            self._names.release(self._named.pop(var, ""))

    def _value(self, item: Any) -> ast.expr:
        return self._values[item] if isinstance(item, Var) else literal(item)

    def _inlined(self, routine: Routine, depth: int) -> set[Statement]:
        """The statements that are written inside the only one that reads them."""
        counts, inlined = routine.use_counts(), set[Statement]()
        makers = {
            s.outputs[0]: s
            for s in routine.statements
            if len(s.outputs) == 1 and s.op not in ("series", "if", "loop")
        }
        sizes: dict[Statement, tuple[int, int, int]] = {}
        room = WIDTH - len(INDENT) * depth - len("return ")
        for statement in routine.statements:
            inlined.update([statement] if statement.op == "constant" else [])
            if statement.op in ("series", "loop"):
                continue
            length, layers, calls = self._size(statement)
            twice = _read_twice(statement)
            parts = [
                makers[var] for at, var in enumerate(statement.operands) if var in makers and at not in twice
            ]
            for part in sorted(parts, key=lambda part: (part.op != "constant", sizes[part][0])):
                more, var = sizes[part], part.outputs[0]
                fits = length + more[0] <= room and calls + more[2] <= _MOST_CALLS_IN_A_LINE
                is_plain = counts[var] == 1 and self._hints.get(var) not in ("query", "key", "value")
                if part.op == "constant" or (
                    is_plain and fits and layers + more[1] <= _MOST_LAYERS_IN_A_LINE
                ):
                    inlined.add(part)
                    length, layers, calls = length + more[0], layers + more[1], calls + more[2]
            sizes[statement] = length, layers, calls
        return inlined | {
            makers[var]
            for var in variables(routine.results)
            if var in makers and counts[var] == 1 and len(routine.results) == 1
        }

    def _size(self, statement: Statement) -> tuple[int, int, int]:
        """Its characters, its layers and its calls."""
        stand_ins = [
            ast.Name(self._named.get(var) or self._hints.get(var) or identifier(var.name) or "x")
            for var in statement.operands
        ]
        source = text(self._expression(statement, stand_ins))
        return (
            len(source),
            int(statement.op != "constant" and bool(statement.member)),
            min(source.count("("), 1),
        )

    def _literal(self, statement: Statement, position: int) -> Any:
        value = self._signature.literals[statement][position]
        if not isinstance(value, Argument):
            return value
        self.stored[value.name] = None
        return parsed(f"{value.times} * self.{value.name}".removeprefix("1 * "))

    def _expression(self, statement: Statement, operands: Sequence[ast.expr] | None = None) -> ast.expr:
        given = operands or [self._values[var] for var in statement.operands]
        if statement.form is None:
            assert statement.member
            return self._call(f"self.{self._members[statement.member]}", statement, given)
        member = self._members[statement.member] if statement.member else ""
        (line,) = filled(
            statement.form,
            given.__getitem__,
            lambda at: self._literal(statement, at),
            member,
            self._spelling.defaults,
        )
        assert isinstance(line, ast.Expr)
        return line.value

    def _call(self, called: str, statement: Statement, given: Sequence[ast.expr]) -> ast.expr:
        """Numbers go by keyword, since Keras takes only arrays by position."""
        names = block.input_names if (block := callee(statement)) else []
        count = sum(var.kind != "number" for var in statement.operands)
        return ast.Call(
            parsed(called), list(given[:count]), list(map(ast.keyword, names[count:], given[count:]))
        )

    def _assign(self, statement: Statement, used: Sequence[Var], value: str, depth: int) -> None:
        hints = (
            ["", "h", "c"]
            if statement.op in ("lstm", "gru", "rnn")
            else [_BY_MAKER.get(statement.op, "")] * len(statement.outputs)
        )
        names = [
            self.take(var, "" if var in self._hints else hint) if var in used else "_"
            for var, hint in zip(statement.outputs, hints)
        ]
        targets = re.sub(r"y(\d)", lambda match: names[int(match[1])], statement.targets).replace(
            "(_, _)", "_"
        )
        self.line(f"{targets or ', '.join(names)} = {value}", depth)


def _read_twice(statement: Statement) -> set[int]:
    """The operands that the statement's text names more than once."""
    template, holes = statement.form or ("", ())
    return {
        slot.position
        for name, slot in holes
        if isinstance(slot, Operand) and names_in(template).count(name) > 1
    }


def callee(statement: Statement) -> Block | None:
    member = statement.member
    return member.block if isinstance(member, Instance | Series) else None
