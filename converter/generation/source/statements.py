"""Spells each node. A statement keeps its numbers apart from its form, so that like statements show."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from converter.generation.program import Body, Node, Var, variables
from converter.generation.source.scheduling import scheduled
from converter.generation.source.training import starts_of_parameters
from converter.generation.spelling import Code, Spelling, Stock

# Arguments that decide what a statement does, and so never become a block's arguments.
_STRUCTURAL = ("axis", "axes", "new_axis", "keepdims", "order", "first", "second", "last", "dimension")
_VIEWS = ("reshape", "unflatten", "transpose", "unsqueeze")
# The shortest digits of the largest float32 are larger than it, which PyTorch refuses.
_LARGEST = {"float32": 3.4028234e38, "float16": 65504.0, "bfloat16": 3.38e38}


class Operand(NamedTuple):
    position: int
    is_operand: bool = True


class Literal(NamedTuple):
    position: int


class Raw(NamedTuple):
    """Source of the framework's own, such as the name of a type."""

    source: str


class Form(NamedTuple):
    """A template, and what fills its holes: Operands, Literals, fixed values, and lists of those."""

    template: str
    holes: tuple[tuple[str, Any], ...]


class Member:
    """Something that a class owns. `name` is its path in the original model, if that is known."""

    name = ""
    kind = ""


class Piece(Member):
    def __init__(self, stock: Stock, kind: str, name: str, is_trainable: bool = True) -> None:
        self.stock, self.kind, self.name, self.is_trainable = stock, kind, name, is_trainable


class Statement:
    """Statements of equal `kind` differ only in their operands, their literals and their weights.

    `op` is the primitive, or "call" or "series" for blocks. `hints` suggests a name for each operand.
    One that `may_raise` is needed even if its outputs are not.
    """

    form: Form | None = None
    making: Form | None = None
    member: Member | None = None
    targets = ""
    routines: Sequence[Routine] = ()
    may_raise = False

    def __init__(self, op: str, operands: Sequence[Var], outputs: Sequence[Var]) -> None:
        self.op, self.operands, self.outputs = op, list(operands), list(outputs)
        self.kind: Hashable = object()
        self.literals: list[tuple[str, Any]] = []
        self.hints: list[str] = []

    @property
    def reads(self) -> list[Var]:
        return [*self.operands, *(var for routine in self.routines for var in routine.captured())]


class Routine:
    """The statements of a method, a branch or a loop's body."""

    def __init__(self, inputs: Sequence[Var], statements: list[Statement], results: Sequence[Any]) -> None:
        self.inputs, self.statements, self.results = list(inputs), statements, list(results)

    def reads(self) -> list[Var]:
        return [*(var for statement in self.statements for var in statement.reads), *variables(self.results)]

    def captured(self) -> list[Var]:
        own = {*self.inputs, *(var for statement in self.statements for var in statement.outputs)}
        return [var for var in dict.fromkeys(self.reads()) if var not in own]

    def use_counts(self) -> Counter[Var]:
        return Counter(self.reads())

    def nested(self) -> list[Routine]:
        """Itself, and the branches and loops in it."""
        inner = (routine for statement in self.statements for routine in statement.routines)
        return [self, *(each for routine in inner for each in routine.nested())]

    def all_statements(self) -> list[Statement]:
        return [
            each
            for own in self.statements
            for each in (own, *(s for r in own.routines for s in r.all_statements()))
        ]


@lru_cache(1024)
def names_in(template: str) -> tuple[str, ...]:
    """In the order of the text, with repeats."""
    found = [node for node in ast.walk(ast.parse(template)) if isinstance(node, ast.Name)]
    return tuple(node.id for node in sorted(found, key=lambda node: (node.lineno, node.col_offset)))


def spelled(program: Body, spelling: Spelling) -> Routine:
    return _Speller(program, spelling).routine(program)


class _Speller:
    def __init__(self, program: Body, spelling: Spelling) -> None:
        self._spelling, self._starts = spelling, starts_of_parameters(program)
        self._members: dict[Stock | Var, Piece] = {}
        # A constant is read anew in each body, as a value of that body.
        self._local: dict[Var, Var] = {}

    def routine(self, body: Body) -> Routine:
        outer, statements = self._local, []
        self._local, checks = {}, set(body.checks)
        for step in scheduled(body):
            statements.append(self._constant(step) if isinstance(step, Var) else self._node(step))
            statements[-1].may_raise = not checks.isdisjoint(statements[-1].outputs)
        results = [self._local.get(var, var) if isinstance(var, Var) else var for var in body.results]
        self._local = outer
        return Routine(body.inputs, statements, results)

    def _constant(self, var: Var) -> Statement:
        assert var.constant
        if var not in self._members:
            start = self._starts.get(var)
            making, use = self._spelling.array(var, start)
            stock = Stock(
                "", Code(making, {"shape": var.shape, "dtype": var.dtype}), Code(use), {"": var.constant}
            )
            kind = {"ones": "scale", "zeros": "offset", "normal": "weight"}.get(start or "", "table")
            self._members[var] = Piece(stock, kind, var.name, is_trainable=start is not None)
        self._local[var] = Var(var.type)
        return self._statement("constant", Code(""), {}, [self._local[var]], self._members[var])

    def _node(self, node: Node) -> Statement:
        if node.bodies:
            statement = self._statement(node.op, Code(f"[{', '.join(node.args)}]"), node.args, node.outputs)
            statement.kind, statement.routines = object(), list(map(self.routine, node.bodies))
            return statement
        if node.op == "layer":
            member = self._members.setdefault(node["stock"], Piece(node["stock"], node["kind"], node.name))
            state = dict(zip(("h", "c"), node["state"] or ()))
            return self._statement(node["kind"], Code(""), {"x": node["x"], **state}, node.outputs, member)
        if node.op == "attention":
            self._name_projections(node)
        found = Code("condition") if node.op == "check" else self._spelling.spell(node)
        assert found, node.op
        return self._statement(node.op, found, _conventional(node), node.outputs)

    def _name_projections(self, attention: Node) -> None:
        for role in ("query", "key", "value"):
            var = attention[role]
            while var.op in _VIEWS:
                var = var["x"]
            if var.op == "layer" and var["kind"] == "linear" and var["stock"] in self._members:
                self._members[var["stock"]].kind = role

    def _statement(
        self,
        op: str,
        code: Code,
        args: Mapping[str, Any],
        outputs: Sequence[Var],
        member: Piece | None = None,
    ) -> Statement:
        statement = Statement(op, [], outputs)
        if member:
            code, statement.member = member.stock.use, member
            statement.making = self._form(statement, member.stock.making, {})
        statement.form, statement.targets = self._form(statement, code, args), code.targets
        statement.kind = statement.form, statement.making, code.targets, len(outputs)
        return statement

    def _form(self, statement: Statement, code: Code, args: Mapping[str, Any]) -> Form:
        given = {**args, **code.holes}
        is_setting = bool(statement.member) and statement.making is None

        def slot(name: str, value: Any, is_whole: bool) -> Any:
            if isinstance(value, Var):
                statement.operands.append(self._local.get(value, value))
                statement.hints.append(name)
                return Operand(len(statement.operands) - 1)
            if name == "dtype":
                return Raw(self._spelling.type_name(value))
            if isinstance(value, tuple) and not isinstance(value, Raw) and not is_whole:
                return ("items", *(slot(name, item, False) for item in value))
            is_count = isinstance(value, int | float | tuple) and not isinstance(value, bool | Raw)
            if (
                not is_count
                or name in _STRUCTURAL
                or statement.routines
                or statement.op in ("if", "loop")
                or value == -1
            ):
                return ("value", value, type(value))
            if (
                isinstance(value, float)
                and (most := _LARGEST.get(self._spelling.dtype))
                and abs(value) < float("inf")
            ):
                value = max(min(value, most), -most)
            statement.literals.append((name, value))
            return Literal(len(statement.literals) - 1)

        names = [name for name in dict.fromkeys(names_in(code.template)) if name in given]
        is_whole = dict.fromkeys(names, is_setting and statement.op != "constant")
        return Form(code.template, tuple((name, slot(name, given[name], is_whole[name])) for name in names))


def _conventional(node: Node) -> dict[str, Any]:
    """The last axis is -1, and one axis needs no tuple."""
    args = dict(node.args)
    first = next((var for var in node.operands if var.kind != "number"), None)
    last = first.rank - 1 if first and first.rank > 1 else None
    if args.get("axis", -1) == last:
        args["axis"] = -1
    if first and args.get("new_axis") == first.rank > 0:
        args["new_axis"] = -1
    if len(args.get("axes", ())) == 1:
        args["axes"] = -1 if args["axes"][0] == last else args["axes"][0]
    return args
