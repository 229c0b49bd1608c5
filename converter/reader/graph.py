"""Graphs, their nodes and their typed values."""

from __future__ import annotations

import heapq
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from converter.errors import ModelError
from converter.reader.wire import Message, WireError
from converter.tensor import DType, MappedFile, Tensor
from converter.text import printable

_brief = reprlib.Repr()
_brief.maxtuple = 8
_brief.maxstring = _brief.maxother = 80


class ValueInfo(NamedTuple):
    """The declared type of a value.

    `shape` is None if the rank is unknown. A dimension is an int (0 too), a str if it is symbolic,
    or None if it is unknown. For a sequence, a map or an optional, `dtype` and `shape` are the elements'.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    kind: str = "tensor"
    doc_string: str = ""

    @property
    def type(self) -> str:
        """The type as text, such as `float32[batch, 3, ?]`."""
        dims = ["..."] if self.shape is None else ["?" if dim is None else str(dim) for dim in self.shape]
        tensor = f"{self.dtype or '?'}[{', '.join(dims)}]"
        return tensor if self.kind == "tensor" else f"{self.kind} of {tensor}"

    def __repr__(self) -> str:
        return f"ValueInfo({self.name!r}, {printable(self.type)})"


class AttributeReference(NamedTuple):
    """In a function's body: the value of the caller's attribute `name`."""

    name: str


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

    def __init__(
        self,
        name: str,
        op_type: str,
        domain: str,
        inputs: list[str],
        outputs: list[str],
        attributes: dict[str, Any],
        file: MappedFile,
        start: int,
        stop: int,
    ) -> None:
        self.name = name
        self.op_type = op_type
        self.domain = domain
        self.inputs = inputs
        self.outputs = outputs
        self.attributes = attributes
        self.subgraphs: tuple[Graph, ...] = ()
        self._file, self._start, self._stop = file, start, stop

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
        if not self.subgraphs:
            return self.inputs
        return [*self.inputs, *(name for graph in self.subgraphs for name in graph.outer_values)]

    def __repr__(self) -> str:
        attributes = "".join(f", {name}={_brief.repr(value)}" for name, value in self.attributes.items())
        edges = f"{_brief.repr(self.inputs)} -> {_brief.repr(self.outputs)}"
        return printable(f"Node({self.name!r}, {self.op_type}, {edges}{attributes})")


class Graph:
    """Nodes in file order, with the tensors that they can read by name."""

    def __init__(self, declared: Callable[[int], list[ValueInfo]]) -> None:
        self.name = ""
        self.doc_string = ""
        self.metadata: dict[str, str] = {}
        self.nodes: list[Node] = []
        self.initializers: dict[str, Tensor] = {}
        self.constants: dict[str, Tensor] = {}
        self._declared = declared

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
        own = {"", *self.initializers, *self._producers, *(value.name for value in self.all_inputs)}
        used = [*self._consumers, *(value.name for value in self.outputs)]
        return [name for name in dict.fromkeys(used) if name not in own]

    def graphs(self) -> Iterator[Graph]:
        """This graph and its subgraphs at every depth."""
        yield self
        for node in self.nodes:
            if node.subgraphs:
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
        later: set[str] = set()
        for node in reversed(self.nodes):
            later.update(node.outputs)
            reads = node.reads() if node.subgraphs else node.inputs
            if not later.isdisjoint(reads) and not later.isdisjoint(filter(None, reads)):
                return self._sorted()
        return self.nodes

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
        return f"Graph({self.name!r}, {len(self.nodes)} nodes, {len(self.initializers)} initializers)"


class Function(NamedTuple):
    """An operator that the model itself defines. `defaults` holds default attribute values."""

    domain: str
    name: str
    overload: str
    inputs: list[str]
    outputs: list[str]
    defaults: Mapping[str, Any]
    body: Graph
