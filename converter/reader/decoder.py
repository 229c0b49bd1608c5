"""GraphProto, NodeProto and AttributeProto to graphs. The numbers are the fields of onnx.proto."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from converter.errors import ModelError
from converter.reader.catalog import Catalog, constant_tensor
from converter.reader.graph import AttributeReference, Function, Graph, Node, ValueInfo
from converter.reader.tensors import ONNX_DTYPES, TensorReader
from converter.reader.wire import VARINT, Data, Message, Span, WireError, fields, key, text
from converter.tensor import MappedFile, Tensor
from converter.text import Namer, listed

MAX_DEPTH = 100

_INPUT, _OUTPUT, _NAME, _OP_TYPE, _ATTRIBUTE, _DOMAIN = (key(number) for number in (1, 2, 3, 4, 5, 7))
_INITIALIZER, _SPARSE_INITIALIZER = key(5), key(15)
# The fields of nearly every Constant's attribute.
_JUST_A_TENSOR = key(1), key(5), (key(20, VARINT), 4, 0)
# AttributeProto's type codes, each with the field that holds its value.
_FIELD_OF_TYPE = dict(enumerate([2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 22, 23, 14, 15], start=1))
_LIST_FIELDS = {7, 8, 9, 10, 11, 15, 23}
_TENSOR_FIELDS, _SPARSE_FIELDS, _GRAPH_FIELDS = (5, 10), (22, 23), (6, 11)
_CONTAINERS = {4: ("sequence", 1), 5: ("map", 2), 9: ("optional", 1)}
_LONGEST_REMEMBERED_BYTES = 256
_HEAD_BYTES = 512


class Decoder:
    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors
        self._file = tensors.file
        self._data = tensors.data
        self.catalog = Catalog()
        # Models repeat a few attributes thousands of times, and often all of a node that follows its names.
        self._plain_attributes: dict[bytes | None, tuple[str, Any]] = {}
        self._plain_tails: dict[bytes | None, tuple[str, str, dict[str, Any]]] = {}

    def graph(self, spans: Sequence[Span], depth: int = 0, node_key: int = key(1)) -> Graph:
        if depth > MAX_DEPTH:
            raise ModelError(f"{self._tensors.label}: subgraphs nest deeper than the limit of {MAX_DEPTH}")
        data, will_read = self._data, self._file.will_read
        rest = Message(data, 0, 0)
        graph = Graph(partial(_values, rest, self._file, self._tensors.label))
        initializers: list[Tensor] = []
        add_node, add_initializer = graph.nodes.append, initializers.append
        read_node, read_tensor = self._node, self._tensors.dense
        counted_until = 1 << 20
        for span in spans:
            for field, start, stop in fields(data, *span):
                if start > counted_until and stop:
                    will_read(start, start)
                    counted_until = start + (1 << 20)
                if field == node_key:
                    add_node(read_node(start, stop, depth))
                elif node_key != _INPUT:
                    continue
                elif field == _INITIALIZER:
                    add_initializer(read_tensor(start, stop))
                elif field == _SPARSE_INITIALIZER:
                    add_initializer(self._tensors.sparse(start, stop))
                else:
                    rest.fields.append((field, start, stop))
        graph.name, graph.doc_string, graph.metadata = rest.text(2), rest.text(10), rest.properties(16)
        # Of two initializers with one name, onnxruntime uses the later.
        graph.initializers = {tensor.name: tensor for tensor in initializers}
        self.catalog.add_shadowed(graph, initializers)
        self._finish(graph)
        return graph

    def function(self, span: Span) -> Function:
        message = Message(self._data, *span)
        name = message.text(1)
        body = self.graph([span], depth=1, node_key=key(7))
        body.name = name
        defaults = dict(self._attribute(*attribute, name, depth=1) for attribute in message.spans(11))
        return Function(
            message.text(10), name, message.text(13), message.texts(4), message.texts(5), defaults, body
        )

    def _finish(self, graph: Graph) -> None:
        if not all(map(attrgetter("name"), graph.nodes)):
            _name_the_unnamed(graph.nodes)
        for node in graph.nodes:
            if node.op_type == "Constant" and node.outputs and (value := constant_tensor(node)) is not None:
                graph.constants[node.outputs[0]] = value
        order = graph.topological_order()
        if len(order) < len(graph.nodes):
            placed = set(order)
            stuck = listed([node.name for node in graph.nodes if node not in placed])
            raise ModelError(f"{self._tensors.label}: the graph has a cycle, on or before the nodes {stuck}")

    def _node(self, start: int, stop: int, depth: int) -> Node:
        data = self._data
        head = data[start : stop if stop - start <= _HEAD_BYTES else start + _HEAD_BYTES]
        inputs, outputs, name, used = _leading_names(head)
        rest = start + used
        tail = None
        if stop - rest <= _LONGEST_REMEMBERED_BYTES:
            tail = head[used:] if stop - start <= _HEAD_BYTES else data[rest:stop]
            if same := self._plain_tails.get(tail):
                return Node(name, same[0], same[1], inputs, outputs, same[2].copy(), self._file, start, stop)
        op_type = domain = ""
        attributes: dict[str, Any] = {}
        is_plain = True
        for field, first, last in fields(data, rest, stop):
            if field == _ATTRIBUTE:
                encoded = data[first:last] if last - first <= _LONGEST_REMEMBERED_BYTES else None
                if not (known := self._plain_attributes.get(encoded)):
                    known = self._attribute(first, last, outputs[0] if outputs else name, depth)
                    is_plain = is_plain and encoded in self._plain_attributes
                attributes[known[0]] = known[1]
            elif field == _OP_TYPE:
                op_type = text(data, first, last)
            elif field == _DOMAIN:
                domain = text(data, first, last)
            elif field == _NAME:
                name, tail = text(data, first, last), None
            elif field in (_INPUT, _OUTPUT):
                (inputs if field == _INPUT else outputs).append(text(data, first, last))
                tail = None
        if is_plain and tail:
            self._plain_tails[tail] = op_type, domain, attributes.copy()
        node = Node(name, op_type, domain, inputs, outputs, attributes, self._file, start, stop)
        if not is_plain and op_type != "Constant":
            values = (item for value in attributes.values() for item in _as_list(value))
            node.subgraphs = tuple(item for item in values if isinstance(item, Graph))
        return node

    def _attribute(self, start: int, stop: int, owner: str, depth: int) -> tuple[str, Any]:
        data = self._data
        message = Message(data, start, stop)
        if len(found := message.fields) == 3 and (found[0][0], found[1][0], found[2]) == _JUST_A_TENSOR:
            return text(data, *found[0][1:]), self._tensors.dense(*found[1][1:], owner)
        name = message.text(1)
        if reference := message.text(21):
            return name, AttributeReference(reference)
        # Early exporters state no type, and proto3 writers leave out a value of zero.
        stated = _FIELD_OF_TYPE.get(message.integer(20))
        number = stated or next(filter(message.has, _FIELD_OF_TYPE.values()), 8)
        values: Sequence[Any]
        if number in (2, 7):
            values = message.floats(number) or ([0.0] if number == 2 else [])
        elif number in (3, 8):
            values = message.integers(number) or ([0] if number == 3 else [])
        elif number in (4, 9):
            values = [_string(data, *span) for span in message.spans(number)] or ([""] if number == 4 else [])
        elif number in _TENSOR_FIELDS + _SPARSE_FIELDS:
            read = self._tensors.dense if number in _TENSOR_FIELDS else self._tensors.sparse
            values = [read(*span, owner) for span in message.spans(number)]
        elif number in _GRAPH_FIELDS:
            values = [self.graph([span], depth + 1) for span in message.spans(number)]
        else:
            values = [_value_type(item, "", "") for item in message.messages(number)]
        attribute = name, tuple(values) if number in _LIST_FIELDS else values[-1] if values else None
        if stop - start <= _LONGEST_REMEMBERED_BYTES and number in (2, 3, 4, 7, 8, 9):
            self._plain_attributes[data[start:stop]] = attribute
        return attribute


def _name_the_unnamed(nodes: Sequence[Node]) -> None:
    names = {node.name for node in nodes}
    namer = Namer(names)
    for position, node in enumerate(nodes):
        if not node.name:
            node.name = namer.distinct(f"{node.op_type}_{position}")
            names.add(node.name)


def _leading_names(head: bytes) -> tuple[list[str], list[str], str, int]:
    """A node's inputs, outputs and name, as far as they come first and are short; and the bytes they take.

    This is what `fields` would find, at a quarter of the cost.
    """
    inputs, outputs, name = [], [], ""
    position, size, letters = 0, len(head), head.decode("latin-1")
    try:
        while True:
            field = head[position]
            if field != _INPUT and field != _OUTPUT and field != _NAME:
                break
            start = position + 2
            end = start + head[position + 1]
            if end > size:
                break
            if field == _INPUT:
                inputs.append(letters[start:end])
            elif field == _OUTPUT:
                outputs.append(letters[start:end])
            else:
                name = letters[start:end]
            position = end
    except IndexError:
        pass
    # In ASCII, every length took one byte, and every byte is a letter.
    if letters.isascii() or letters[:position].isascii():
        return inputs, outputs, name, position
    return [], [], "", 0


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple) else (value,)


def _string(data: Data, start: int, stop: int) -> str | bytes:
    try:
        return data[start:stop].decode()
    except UnicodeDecodeError:
        return data[start:stop]


def _values(graph: Message, file: MappedFile, label: str, number: int) -> list[ValueInfo]:
    file.watch()
    try:
        return [
            _value_type(value.message(2), value.text(1), value.text(3)) for value in graph.messages(number)
        ]
    except WireError as error:
        raise ModelError(f"{label}: the file is corrupt near byte {error.position:,}") from error


def _value_type(message: Message, name: str, doc_string: str) -> ValueInfo:
    kinds = []
    while number := next(filter(message.has, _CONTAINERS), 0):
        kind, element = _CONTAINERS[number]
        kinds.append(kind)
        message = message.message(number).message(element)
    if message.has(8):
        kinds.append("sparse")
    tensor = message.message(8 if message.has(8) else 1)
    shape = None
    if tensor.has(2):
        dims = tensor.message(2).messages(1)
        shape = tuple(dim.integer(1) if dim.has(1) else dim.text(2) or None for dim in dims)
    return ValueInfo(
        name, ONNX_DTYPES.get(tensor.integer(1)), shape, " of ".join(kinds) or "tensor", doc_string
    )
