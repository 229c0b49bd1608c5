"""GraphProto, NodeProto and AttributeProto to graphs. The numbers are the fields of onnx.proto."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from converter.errors import ModelError
from converter.reader.catalog import Catalog, constant_tensor
from converter.reader.graph import AttributeReference, Function, Graph, NodeTable, Operation, Row
from converter.reader.tensors import TensorReader
from converter.reader.value_info import ValueInfo, declared_type
from converter.reader.wire import VARINT, Data, Field, Message, Span, WireError, fields, key, text
from converter.tensor import MappedFile, Tensor
from converter.text import listed

MAX_DEPTH = 100

_INPUT, _OUTPUT, _NAME, _OP_TYPE, _ATTRIBUTE, _DOMAIN = (key(number) for number in (1, 2, 3, 4, 5, 7))
_INITIALIZER, _SPARSE_INITIALIZER = key(5), key(15)
# The fields of nearly every Constant's attribute.
_JUST_A_TENSOR = key(1), key(5), (key(20, VARINT), 4, 0)
# AttributeProto's type codes, each with the field that holds its value.
_FIELD_OF_TYPE = dict(enumerate([2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 22, 23, 14, 15], start=1))
_LIST_FIELDS = {7, 8, 9, 10, 11, 15, 23}
_TENSOR_FIELDS, _SPARSE_FIELDS, _GRAPH_FIELDS = (5, 10), (22, 23), (6, 11)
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
        self._plain_operations: dict[bytes | None, Operation] = {}

    def graph(self, spans: Sequence[Span], depth: int = 0, node_key: int = key(1)) -> Graph:
        if depth > MAX_DEPTH:
            raise ModelError(f"{self._tensors.label}: subgraphs nest deeper than the limit of {MAX_DEPTH}")
        table, rest = NodeTable(self._file), Message(self._data, 0, 0)
        initializers: list[Tensor] = []
        for field, run in self._runs(spans):
            if field == node_key:
                self._add_nodes(run, table, depth)
            elif node_key != _INPUT:
                continue
            elif field == _INITIALIZER:
                initializers += self._tensors.all_dense(run)
            elif field == _SPARSE_INITIALIZER:
                initializers += [self._tensors.sparse(start, stop) for _, start, stop in run]
            else:
                rest.fields += run
        table.name_the_unnamed()
        graph = Graph(table, partial(_values, rest, self._file, self._tensors.label))
        graph.name, graph.doc_string, graph.metadata = rest.text(2), rest.text(10), rest.properties(16)
        # Of two initializers with one name, onnxruntime uses the later.
        graph.initializers = {tensor.name: tensor for tensor in initializers}
        self.catalog.add_shadowed(graph, initializers)
        self._finish(graph)
        return graph

    def _runs(self, spans: Sequence[Span]) -> Iterator[tuple[int, Iterator[Field]]]:
        found = (fields(self._data, *span, will_read=self._file.will_read) for span in spans)
        return groupby(chain.from_iterable(found), itemgetter(0))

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
        for node in graph.nodes_where(lambda operation: operation.op_type == "Constant"):
            if node.outputs and (value := constant_tensor(node)) is not None:
                graph.constants[node.outputs[0]] = value
        if not graph.is_in_order and len(placed := set(graph.topological_order())) < len(graph.nodes):
            stuck = listed([node.name for node in graph.nodes if node not in placed])
            raise ModelError(f"{self._tensors.label}: the graph has a cycle, on or before the nodes {stuck}")

    def _add_nodes(self, run: Iterable[Field], table: NodeTable, depth: int) -> None:
        """Short ASCII names that come first are cut out here, at a quarter of the cost of `fields`."""
        data, known = self._data, self._plain_operations.get
        add_row, add_operation = table.rows.append, table.operations.append
        inputs: tuple[str, ...]
        outputs: tuple[str, ...]
        for _, start, stop in run:
            is_short = stop - start <= _HEAD_BYTES
            head = data[start : stop if is_short else start + _HEAD_BYTES]
            letters, name, at = head.decode("latin-1"), "", 0
            inputs = outputs = ()
            try:
                while head[at] == _INPUT:
                    inputs += (letters[at + 2 : (at := at + 2 + head[at + 1])],)
                while head[at] == _OUTPUT:
                    outputs += (letters[at + 2 : (at := at + 2 + head[at + 1])],)
                if head[at] == _NAME:
                    name = letters[at + 2 : (at := at + 2 + head[at + 1])]
            except IndexError:
                at = _HEAD_BYTES + 1
            # In ASCII, every length took one byte, and every byte is a letter.
            if at > len(head) or not (letters.isascii() or letters[:at].isascii()):
                inputs, outputs, name, at = (), (), "", 0
            row, tail = (name, inputs, outputs, start, stop), head[at:] if is_short else None
            if not (operation := known(tail)):
                row, operation = self._rest_of_node(row, start + at, tail, depth)
            add_row(row)
            add_operation(operation)

    def _rest_of_node(self, row: Row, position: int, tail: bytes | None, depth: int) -> tuple[Row, Operation]:
        data, (name, inputs, outputs, start, stop) = self._data, row
        op_type = domain = ""
        all_inputs, all_outputs = [*inputs], [*outputs]
        attributes: dict[str, Any] = {}
        is_plain = True
        for field, first, last in fields(data, position, stop):
            if field == _ATTRIBUTE:
                encoded = data[first:last] if last - first <= _LONGEST_REMEMBERED_BYTES else None
                if not (known := self._plain_attributes.get(encoded)):
                    known = self._attribute(first, last, all_outputs[0] if all_outputs else name, depth)
                    is_plain = is_plain and encoded in self._plain_attributes
                attributes[known[0]] = known[1]
            elif field == _OP_TYPE:
                op_type = text(data, first, last)
            elif field == _DOMAIN:
                domain = text(data, first, last)
            elif field in (_NAME, _INPUT, _OUTPUT):
                if field == _NAME:
                    name = text(data, first, last)
                else:
                    (all_inputs if field == _INPUT else all_outputs).append(text(data, first, last))
                tail = None
        subgraphs: tuple[Graph, ...] = ()
        if not is_plain and op_type != "Constant":
            values = (item for value in attributes.values() for item in _as_list(value))
            subgraphs = tuple(item for item in values if isinstance(item, Graph))
        operation = Operation(op_type, domain, attributes, subgraphs, is_plain)
        if is_plain and tail:
            self._plain_operations[tail] = operation
        return (name, tuple(all_inputs), tuple(all_outputs), start, stop), operation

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
            values = [declared_type(item, "", "") for item in message.messages(number)]
        attribute = name, tuple(values) if number in _LIST_FIELDS else values[-1] if values else None
        if stop - start <= _LONGEST_REMEMBERED_BYTES and number in (2, 3, 4, 7, 8, 9):
            self._plain_attributes[data[start:stop]] = attribute
        return attribute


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
            declared_type(value.message(2), value.text(1), value.text(3)) for value in graph.messages(number)
        ]
    except WireError as error:
        raise ModelError(f"{label}: the file is corrupt near byte {error.position:,}") from error
