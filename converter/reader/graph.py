"""Graphs and their nodes."""

from __future__ import annotations

import heapq
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, compress, count
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeAlias

from converter.errors import ModelError
from converter.reader.value_info import ValueInfo
from converter.reader.wire import Message, WireError
from converter.tensor import MappedFile, Tensor
from converter.text import Namer, printable

# A node's name, its inputs, its outputs, and where it starts and stops in the file.
Row: TypeAlias = tuple[str, tuple[str, ...], tuple[str, ...], int, int]

_brief = reprlib.Repr()
_brief.maxtuple = 8
_brief.maxstring = _brief.maxother = 80


class AttributeReference(NamedTuple):
    """In a function's body: the value of the caller's attribute `name`."""

    name: str


class Operation:
    """What a node does, apart from its names. Nodes that do the same usually share one.

    If it `is_plain`, its attributes hold only numbers and text.
    """

    __slots__ = ("op_type", "domain", "attributes", "subgraphs", "is_plain")

    def __init__(
        self,
        op_type: str,
        domain: str,
        attributes: dict[str, Any],
        subgraphs: tuple[Graph, ...],
        is_plain: bool,
    ) -> None:
        self.op_type = op_type
        self.domain = domain
        self.attributes = attributes
        self.subgraphs = subgraphs
        self.is_plain = is_plain


class Node:
    """One operation. An omitted optional input or output is "", in its position.

    `attributes` holds Python values: int, float, str (bytes if it is not UTF-8), Tensor, Graph,
    ValueInfo for a type, and tuples of these. An unnamed node is called `<op_type>_<position>`.
    """

    __slots__ = (
        "name",
        "op_type",
        "domain",
        "inputs",
        "outputs",
        "attributes",
        "subgraphs",
        "_file",
        "_start",
        "_stop",
    )

    def __init__(self, row: Row, operation: Operation, file: MappedFile) -> None:
        self.name, inputs, outputs, self._start, self._stop = row
        self.op_type = operation.op_type
        self.domain = operation.domain
        self.inputs = [*inputs]
        self.outputs = [*outputs]
        self.attributes = operation.attributes.copy()
        self.subgraphs = operation.subgraphs
        self._file = file

    @property
    def doc_string(self) -> str:
        return self._message().text(6)

    @property
    def overload(self) -> str:
        return self._message().text(8)

    @property
    def metadata(self) -> dict[str, str]:
        try:
            return self._message().properties(9)
        except WireError as error:
            raise ModelError(
                f"node {self.name!r}: the file is corrupt near byte {error.position:,}"
            ) from error

    def _message(self) -> Message:
        self._file.watch()
        return Message(self._file.data, self._start, self._stop)

    def reads(self) -> list[str]:
        """The inputs, and the outer values that the subgraphs use."""
        return _with_outer_values(self.inputs, self.subgraphs) if self.subgraphs else self.inputs

    def __repr__(self) -> str:
        attributes = "".join(f", {name}={_brief.repr(value)}" for name, value in self.attributes.items())
        edges = f"{_brief.repr(self.inputs)} -> {_brief.repr(self.outputs)}"
        return printable(f"Node({self.name!r}, {self.op_type}, {edges}{attributes})")


class NodeTable:
    """Copying the weights looks at few nodes, and an object for each of the others would double its time."""

    def __init__(self, file: MappedFile) -> None:
        self.rows: list[Row] = []
        self.operations: list[Operation] = []
        self._file = file
        self._made: dict[int, Node] = {}

    def nodes(self, positions: Iterable[int]) -> list[Node]:
        made, rows, operations, file = self._made, self.rows, self.operations, self._file
        return [made.get(at) or made.setdefault(at, Node(rows[at], operations[at], file)) for at in positions]

    def where(self, is_wanted: Callable[[Operation], object]) -> list[Node]:
        wanted = set(filter(is_wanted, self._distinct))
        return self.nodes(compress(count(), map(wanted.__contains__, self.operations))) if wanted else []

    @cached_property
    def _distinct(self) -> set[Operation]:
        return set(self.operations)

    def edges(self) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
        """What each node reads, itself or in a subgraph, and what it writes."""
        if not any(map(attrgetter("subgraphs"), self._distinct)):
            return map(itemgetter(1, 2), self.rows)
        return (
            (_with_outer_values(row[1], operation.subgraphs) if operation.subgraphs else row[1], row[2])
            for row, operation in zip(self.rows, self.operations)
        )

    def name_the_unnamed(self) -> None:
        rows = self.rows
        if all(map(itemgetter(0), rows)):
            return
        names = set(map(itemgetter(0), rows))
        namer = Namer(names)
        for position, row in enumerate(rows):
            if not row[0]:
                names.add(name := namer.distinct(f"{self.operations[position].op_type}_{position}"))
                rows[position] = (name, *row[1:])


def _with_outer_values(inputs: Sequence[str], subgraphs: Sequence[Graph]) -> list[str]:
    return [*inputs, *(name for graph in subgraphs for name in graph.outer_values)]


class Graph:
    """Nodes in file order, with the tensors that they can read by name."""

    def __init__(self, table: NodeTable, declared: Callable[[int], list[ValueInfo]]) -> None:
        self.name = ""
        self.doc_string = ""
        self.metadata: dict[str, str] = {}
        self.initializers: dict[str, Tensor] = {}
        self.constants: dict[str, Tensor] = {}
        self._table = table
        self._declared = declared

    @cached_property
    def nodes(self) -> list[Node]:
        return self._table.nodes(range(len(self._table.rows)))

    def nodes_where(self, is_wanted: Callable[[Operation], object]) -> list[Node]:
        """Quicker than a pass over `nodes`."""
        return self._table.where(is_wanted)

    @cached_property
    def all_inputs(self) -> list[ValueInfo]:
        return self._declared(11)

    @property
    def inputs(self) -> list[ValueInfo]:
        """What a caller must supply: the inputs without those that are initializers."""
        return [value for value in self.all_inputs if value.name not in self.initializers]

    @cached_property
    def outputs(self) -> list[ValueInfo]:
        return self._declared(12)

    @cached_property
    def value_info(self) -> dict[str, ValueInfo]:
        return {value.name: value for value in self._declared(13)}

    @cached_property
    def outer_values(self) -> list[str]:
        """The names that this graph takes from the graphs around it."""
        edges = list(self._table.edges())
        read, written = (chain.from_iterable(map(itemgetter(side), edges)) for side in (0, 1))
        own = {"", *self.initializers, *written, *(value.name for value in self.all_inputs)}
        used = [*read, *(value.name for value in self.outputs)]
        return [name for name in dict.fromkeys(used) if name not in own]

    def graphs(self) -> Iterator[Graph]:
        """This graph and its subgraphs at every depth."""
        yield self
        for node in self.nodes_where(attrgetter("subgraphs")):
            for subgraph in node.subgraphs:
                yield from subgraph.graphs()

    def producer(self, value: str) -> Node | None:
        """The node that writes a value; None for an input or an initializer."""
        return self._producers.get(value)

    def consumers(self, value: str) -> list[Node]:
        """The nodes that read a value, themselves or in a subgraph."""
        return self._consumers.get(value, [])

    def topological_order(self) -> list[Node]:
        """The nodes in execution order: file order, except where a node comes before its inputs.

        Nodes on or behind a cycle are left out; loading refuses such a model.
        """
        return self.nodes if self.is_in_order else self._sorted()

    @cached_property
    def is_in_order(self) -> bool:
        read: set[str] = set()
        for inputs, outputs in self._table.edges():
            read.update(inputs)
            for value in outputs:
                if value in read and value:
                    return False
        return True

    def _sorted(self) -> list[Node]:
        # graphlib would reorder independent nodes, and positions such as Conv#3 must stay put.
        position = {node: index for index, node in enumerate(self.nodes)}
        waiting = Counter(node for value in self._producers for node in self.consumers(value))
        ready = [index for node, index in position.items() if not waiting[node]]
        order = []
        while ready:
            node = self.nodes[heapq.heappop(ready)]
            order.append(node)
            for value in dict.fromkeys(node.outputs):
                for consumer in self.consumers(value) if self.producer(value) is node else ():
                    waiting[consumer] -= 1
                    if not waiting[consumer]:
                        heapq.heappush(ready, position[consumer])
        return order

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {value: node for node in self.nodes for value in node.outputs if value}

    @cached_property
    def _consumers(self) -> dict[str, list[Node]]:
        consumers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(filter(None, node.reads())):
                consumers.setdefault(value, []).append(node)
        return consumers

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, {len(self._table.rows)} nodes, {len(self.initializers)} initializers)"


class Function(NamedTuple):
    """An operator that the model itself defines. `defaults` holds default attribute values."""

    domain: str
    name: str
    overload: str
    inputs: list[str]
    outputs: list[str]
    defaults: Mapping[str, Any]
    body: Graph
