"""Fills templates, and breaks long lines. Python's own printer decides on brackets and quotes."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from converter.errors import ConversionError
from converter.generation.source.statements import Form, Literal, Operand, Raw

WIDTH = 88
INDENT = "    "
_WORDS = re.compile(r"[A-Za-z_,>-]+")


def parsed(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def literal(value: Any) -> ast.expr:
    if isinstance(value, ast.expr):
        return value
    if isinstance(value, Raw):
        return parsed(value.source)
    if isinstance(value, tuple):
        return ast.Tuple(list(map(literal, value)))
    if isinstance(value, float) and not math.isfinite(value):
        return parsed(f"float('{value}')")
    if isinstance(value, int | float) and value < 0:
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    if not isinstance(value, int | float | None) and not (isinstance(value, str) and _WORDS.fullmatch(value)):
        raise ConversionError(f"the setting {value!r} cannot be written")
    return ast.Constant(value)


def slot_value(slot: Any, operand: Callable[[int], Any], number: Callable[[int], Any]) -> Any:
    if isinstance(slot, Operand):
        return operand(slot.position)
    if isinstance(slot, Literal):
        return number(slot.position)
    if isinstance(slot, Raw):
        return slot
    kind, *parts = slot
    return tuple(slot_value(part, operand, number) for part in parts) if kind == "items" else parts[0]


class _Filler(ast.NodeTransformer):
    def __init__(self, holes: Mapping[str, Any], member: str, defaults: Mapping[str, Any]) -> None:
        self._holes, self._member, self._defaults = holes, member, defaults

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return literal(self._holes[node.id]) if node.id in self._holes else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        node.attr = self._member if node.attr == "member" else node.attr
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return ast.Constant(self._member) if node.value == "member" else node

    def visit_Starred(self, node: ast.Starred) -> Any:
        value = self.visit(node.value)
        return value.elts if isinstance(value, ast.Tuple) else ast.Starred(value)

    def visit_keyword(self, node: ast.keyword) -> ast.AST | None:
        if isinstance(node.value, ast.Name) and node.value.id in self._holes and node.arg in self._defaults:
            given, default = self._holes[node.value.id], self._defaults[node.arg or ""]
            if type(given) is type(default) and given == default:
                return None
        return self.generic_visit(node)


def filled(
    form: Form,
    operand: Callable[[int], Any],
    number: Callable[[int], Any],
    member: str,
    defaults: Mapping[str, Any],
) -> list[ast.stmt]:
    holes = {name: slot_value(slot, operand, number) for name, slot in form.holes}
    module: ast.Module = _Filler(holes, member, defaults).visit(ast.parse(form.template))
    return ast.fix_missing_locations(module).body


def text(node: ast.AST) -> str:
    """No string in the source holds a quote."""
    return ast.unparse(node).replace("'", '"')


def wrapped(line: str, depth: int) -> Iterator[str]:
    """One line of source as several, broken inside its brackets."""
    indent = INDENT * depth
    pairs = _brackets(line)
    if len(indent + line) <= WIDTH:
        yield indent + line
        return
    head, sign, rest = line.partition(" = " if not line.startswith("return ") else "return ")
    if sign and len(indent + head) > WIDTH // 2 and len(_split(head, ", ")) > 1:
        first, *others = wrapped(f"_ = {rest}", depth)
        yield from (f"{indent}(", *_one_or_each(head, depth + 1), first.replace("_", ")", 1), *others)
        return
    if sign and "(" not in head and len(_split(rest, ", ")) > 1:
        yield from (f"{indent}{head}{sign}(", *_one_or_each(rest, depth + 1), f"{indent})")
        return
    fits = [(a, b) for a, b in pairs if b - a > 1 and len(indent) + max(a + 1, len(line) - b) <= WIDTH]
    if not fits:
        is_statement = sign and "(" not in head and _brackets(rest)[:1] != [(0, len(rest) - 1)]
        yield from wrapped(f"{head}{sign}({rest})", depth) if is_statement else _at_operators(line, depth)
        return
    start, end = max(fits, key=lambda pair: pair[1] - pair[0])
    inner = line[start + 1 : end]
    yield indent + line[: start + 1]
    parts = _split(inner, ", ")
    if len(indent + INDENT + inner) <= WIDTH and not (line[start] == "[" and len(parts) > 1 and "(" in inner):
        yield indent + INDENT + inner
    elif len(halves := _split(inner, " for ")) == 2:
        yield from (*wrapped(halves[0], depth + 1), *wrapped(f"for {halves[1]}", depth + 1))
    elif len(parts) > 1:
        yield from (row for part in parts for row in wrapped(f"{part.rstrip(',')},", depth + 1))
    else:
        yield from wrapped(inner, depth + 1)
    yield indent + line[end:]


def _one_or_each(items: str, depth: int) -> Iterator[str]:
    """All on one line, or each on its own."""
    if len(INDENT * depth + items) <= WIDTH:
        yield INDENT * depth + items
    else:
        yield from (row for part in _split(items, ", ") for row in wrapped(f"{part.rstrip(',')},", depth))


def _at_operators(line: str, depth: int) -> Iterator[str]:
    for sign in (" + ", " - ", " * ", " / ", " @ "):
        first, *others = _split(line, sign)
        if others:
            yield from wrapped(first, depth)
            yield from (row for part in others for row in wrapped(sign.lstrip() + part, depth))
            return
    yield INDENT * depth + line


def _depths(line: str) -> Iterator[int]:
    """How deep in brackets or quotes each character lies. A bracket itself counts as inside."""
    depth, is_quoted = 0, False
    for character in line:
        is_quoted ^= character == '"'
        depth += character in "([" and not is_quoted
        yield depth + is_quoted
        depth -= character in ")]" and not is_quoted


def _brackets(line: str) -> list[tuple[int, int]]:
    depths = list(_depths(line))
    starts, ends = (
        [at for at, c in enumerate(line) if c in kind and depths[at] == 1] for kind in ("([", ")]")
    )
    return list(zip(starts, ends))


def _split(line: str, separator: str) -> list[str]:
    cuts = [at for at, depth in enumerate(_depths(line)) if not depth and line.startswith(separator, at)]
    return [line[a:b] for a, b in zip([0, *(at + len(separator) for at in cuts)], [*cuts, len(line)])]
