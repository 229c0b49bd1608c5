"""Makes nodes. The primitives are plain functions, which add to the body that is open."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from converter.generation.program import Body, Node, Type, Var, items, mapped, syms
from converter.generation.sizes import Atom, Sym, leaves
from converter.tensor import Entry

# Two of these with equal arguments are still two.
_NEVER_MERGED = ("normal", "uniform")


class Builder:
    """`name` is given to the nodes that are made. `origins` says from which value an unknown can be read."""

    def __init__(self) -> None:
        self.scope = Body()
        self.name = ""
        self.origins: dict[Atom, Var] = {}
        self.known: dict[tuple[Body, Any], Node] = {}

    def sources_of(self, nested: Any) -> tuple[Var, ...]:
        unknowns = {leaf for size in syms(nested) for leaf in leaves(size)}
        return tuple(filter(None, map(self.origins.get, sorted(unknowns, key=lambda leaf: leaf.serial))))

    def register(self, var: Var) -> Var:
        for size in var.shape if var.kind != "list" else ():
            if isinstance(size, Sym) and (atom := size.atom) and not atom.formula:
                self.origins.setdefault(atom, var)
        return var


_builder: ContextVar[Builder] = ContextVar("builder")
current = _builder.get


@contextmanager
def new_program() -> Iterator[Body]:
    token = _builder.set(Builder())
    try:
        yield current().scope
    finally:
        _builder.reset(token)


@contextmanager
def new_body() -> Iterator[Body]:
    builder = current()
    outer, known_outside = builder.scope, len(builder.origins)
    builder.scope = Body(outer)
    try:
        yield builder.scope
        builder.scope.sources = builder.sources_of(builder.scope.results)
    finally:
        builder.scope = outer
        while len(builder.origins) > known_outside:
            builder.origins.popitem()


def parameter(type: Type, name: str = "") -> Var:
    """An input of the open body."""
    builder = current()
    builder.scope.inputs.append(var := builder.register(Var(type, name)))
    return var


def constant(entry: Entry, name: str = "", is_trainable: bool = False) -> Var:
    var = Var(Type(entry.tensor.dtype.name, entry.tensor.shape), name)
    var.constant, var.is_trainable = entry, is_trainable
    return var


def emit(op: str, type: Type, /, **args: Any) -> Var:
    return emit_several(op, [type], args)[0]


def emit_several(
    op: str, types: Sequence[Type], args: Mapping[str, Any], bodies: Sequence[Body] = ()
) -> tuple[Var, ...]:
    frozen = {name: mapped(value, _itself) for name, value in args.items()}
    return _emit(op, types, frozen, bodies)


def _itself(item: Any) -> Any:
    return item


def _emit(op: str, types: Sequence[Type], args: Mapping[str, Any], bodies: Sequence[Body]) -> tuple[Var, ...]:
    builder, flat = current(), items(list(args.values()))
    # 1, 1.0 and True are equal, and give different source.
    key = op, tuple(args.items()), tuple(map(type, flat)), types[0].dtype
    if not bodies and op not in _NEVER_MERGED:
        for scope in builder.scope.around():
            if same := builder.known.get((scope, key)):
                return same.outputs
    node = builder.known[builder.scope, key] = Node(op, args, builder.scope, builder.name)
    node.operands, node.bodies = [item for item in flat if type(item) is Var], tuple(bodies)
    node.sources = builder.sources_of(flat) if Sym in key[2] else ()
    node.reads = [*node.operands, *node.sources, *(var for body in bodies for var in body.captured())]
    node.outputs = tuple([builder.register(Var(each)) for each in types])
    for var in node.outputs:
        var.node = node
    if op == "check" or any(body.checks for body in bodies):
        builder.scope.checks += node.outputs[:1]
    return node.outputs


def copy(node: Node, args: Mapping[str, Any], bodies: Sequence[Body] = ()) -> tuple[Var, ...]:
    return _emit(node.op, [var.type for var in node.outputs], args, bodies)


class Rewriter:
    """Makes a program anew, node by node. A subclass says in `rewrite` what takes a node's place."""

    def __init__(self, program: Body) -> None:
        self.program = program
        self.made: dict[Var, Any] = {}

    def rewrite(self, node: Node) -> Any:
        """The new values for its outputs, or None to copy it."""

    def has_work(self) -> bool:
        return True

    def run(self) -> Body:
        if not self.has_work():
            return self.program
        with new_program() as program:
            self.fill(self.program, program)
        return program

    def new(self, old: Any) -> Any:
        return mapped(old, self._new_item)

    def _new_item(self, item: Any) -> Any:
        return self.made.get(item, item) if type(item) is Var else item

    def new_input(self, var: Var) -> Var:
        return parameter(var.type, var.name)

    def arguments(self, node: Node) -> dict[str, Any]:
        return {name: self.new(value) for name, value in node.args.items()}

    def fill(self, old: Body, new: Body) -> None:
        builder = current()
        self.made |= {var: self.new_input(var) for var in old.inputs}
        for node in old.nodes:
            builder.name = node.name
            results = None if node.bodies else self.rewrite(node)
            if results is None:
                results = copy(node, self.arguments(node), list(map(self._body, node.bodies)))
            self.made.update(zip(node.outputs, results if isinstance(results, tuple | list) else [results]))
        builder.name = ""
        new.results = list(self.new(old.results))

    def _body(self, old: Body) -> Body:
        with new_body() as body:
            self.fill(old, body)
        return body


def rewritten(program: Body, rule: Callable[[Var], Var | None]) -> Body:
    """`rule` sees each value once it is rebuilt, and may give a better one to take its place."""

    class _ByRule(Rewriter):
        def rewrite(self, node: Node) -> Any:
            outputs = copy(node, self.arguments(node))
            return (rule(outputs[0]) or outputs) if len(outputs) == 1 else outputs

    return _ByRule(program).run()
