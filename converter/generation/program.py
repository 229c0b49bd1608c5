"""The small program form that lies between the float graph and source text.

A program is a graph of values, each of which knows the node that makes it. There is no list of nodes:
what the results and the checks do not reach does not exist, and `in_order` finds an order for the rest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from converter.generation.sizes import Size, Sym
from converter.tensor import Entry

Shape: TypeAlias = tuple[Size, ...]
_serials = count()
_NESTING = (tuple, list)


class UnsupportedError(ValueError):
    """A valid operation that cannot be written."""


class InvalidError(ValueError):
    """An operation that would fail on these shapes in any runtime."""


class MixedBatchError(Exception):
    """An operation works across the batch that was to be freed."""


class PinnedBatchError(Exception):
    """The file declares its batch size open, and has an operation that works only where it is 1."""


class Type(NamedTuple):
    """`kind` is "array", "number" for a Python number, or "list" for a list of such arrays.

    A number's `shape` holds its value.
    """

    dtype: str
    shape: Shape
    kind: str = "array"


class Var:
    """A node's output, an input, or a `constant`. `name` is a hint, and may be any text.

    A value's `serial` is higher than those of the values that it is made from.
    """

    node: Node | None = None
    constant: Entry | None = None
    is_trainable = False

    def __init__(self, type: Type, name: str = "") -> None:
        self.type, self.name, self.serial = type, name, next(_serials)
        self.dtype, self.shape, self.kind = type
        self.rank = len(self.shape)

    @property
    def op(self) -> str:
        return self.node.op if self.node else ""

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def __getitem__(self, argument: str) -> Any:
        """An argument of the node that makes it."""
        assert self.node
        return self.node.args[argument]


class Body:
    """The whole program, a branch or a loop's body. It may read the values of those around it."""

    def __init__(self, parent: Body | None = None) -> None:
        self.parent = parent
        self.inputs: list[Var] = []
        self.results: list[Any] = []
        # The values that settle the Syms among the results.
        self.sources: tuple[Var, ...] = ()
        # The outputs of the nodes that may raise an error. These are run though nothing reads them.
        self.checks: list[Var] = []

    def around(self) -> Iterator[Body]:
        body: Body | None = self
        while body:
            yield body
            body = body.parent

    @cached_property
    def nodes(self) -> list[Node]:
        """Its own, each after those that it reads. Ask only when the body is complete."""
        return in_order(self, lambda node: node.reads)

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            for body in node.bodies:
                yield from body.all_nodes()
            yield node

    def captured(self) -> list[Var]:
        """What it reads from outside, constants included."""
        reads = [*(var for node in self.nodes for var in node.reads), *variables(self.results), *self.sources]
        own = set(self.inputs)
        return [v for v in dict.fromkeys(reads) if v not in own and not (v.node and v.node.scope is self)]

    def use_counts(self) -> Counter[Var]:
        counts = Counter(variables(self.results))
        for node in self.all_nodes():
            counts.update([*node.operands, *(var for body in node.bodies for var in variables(body.results))])
        return counts


class Node:
    """A primitive. An argument is a Var, a number, a Sym, text or None, or a tuple of such.

    Attributes:
        sources: the values whose shapes settle the Syms among the arguments.
        name: that of the layer which it came from, if the file tells.
    """

    def __init__(self, op: str, args: Mapping[str, Any], scope: Body, name: str = "") -> None:
        self.op, self.args, self.scope, self.name = op, args, scope, name
        self.outputs: tuple[Var, ...] = ()
        self.bodies: tuple[Body, ...] = ()
        self.sources: tuple[Var, ...] = ()
        self.operands: list[Var] = []
        # The operands, the sources, and what the bodies read from outside.
        self.reads: list[Var] = []

    @property
    def output(self) -> Var:
        return self.outputs[0]

    def __getitem__(self, argument: str) -> Any:
        return self.args[argument]


def items(nested: Any) -> list[Any]:
    found = []
    for item in nested if type(nested) in _NESTING else (nested,):
        if type(item) in _NESTING:
            found += items(item)
        else:
            found.append(item)
    return found


def variables(nested: Any) -> list[Var]:
    return [item for item in items(nested) if type(item) is Var]


def syms(nested: Any) -> list[Sym]:
    return [item for item in items(nested) if type(item) is Sym]


def mapped(nested: Any, change: Callable[[Any], Any]) -> Any:
    if type(nested) not in _NESTING:
        return change(nested)
    return tuple([mapped(item, change) if type(item) in _NESTING else change(item) for item in nested])


def in_order(body: Body, reads: Callable[[Node], Sequence[Var]]) -> list[Node]:
    """The body's nodes, depth first from its checks and results, each after what it `reads`."""
    order: list[Node] = []
    seen: set[Node] = set()
    roots = [*body.checks, *variables(body.results), *body.sources]
    stack: list[tuple[Node | None, Iterator[Var]]] = [(None, iter(roots))]
    while stack:
        node, waiting = stack[-1]
        for var in waiting:
            if var.node and var.node.scope is body and var.node not in seen:
                seen.add(var.node)
                stack.append((var.node, iter(reads(var.node))))
                break
        else:
            stack.pop()
            order += [node] if node else []
    return order
