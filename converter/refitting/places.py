"""Where each tensor and each node lies in the file. The numbers are the fields of onnx.proto."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from converter.reader import Graph, Model, Node
from converter.reader.typed_fields import RUN_KEYS
from converter.reader.wire import Data, Message, Span, fields
from converter.tensor import Tensor

_NODES, _FUNCTION_NODES, _DECLARED_INPUTS = 1, 7, 11


class Form(Enum):
    DENSE = auto()
    SPARSE = auto()
    NUMBERS = auto()  # An attribute that holds plain numbers.


class Place(NamedTuple):
    """`span` is the tensor's message, and `number` that of its field in the message around it.

    A Constant's tensor has its `node`, with that node's field number, and its `attribute`. An initializer
    may be `declared` among the graph's inputs too.
    """

    form: Form
    span: Span
    number: int
    node: tuple[int, Span] | None = None
    attribute: Span | None = None
    declared: Span | None = None


class Places:
    def __init__(self, model: Model) -> None:
        self.tensors: dict[str, Place] = {}
        self.nodes: dict[Node, Span] = {}
        self._model = model
        whole = Message(model.data, 0, len(model.data))
        self._graph(model.graph, whole.messages(7))
        for function, message in zip(model.functions, whole.messages(25)):
            self._nodes(function.body, message.spans(_FUNCTION_NODES), _FUNCTION_NODES)
            self._attributes(function.defaults, message.spans(11))

    def _message(self, span: Span) -> Message:
        return Message(self._model.data, *span)

    def _graph(self, graph: Graph, messages: Sequence[Message]) -> None:
        def spans(number: int) -> list[Span]:
            return [span for message in messages for span in message.spans(number)]

        declared = {self._message(span).text(1): span for span in spans(_DECLARED_INPUTS)}
        for form, number in ((Form.DENSE, 5), (Form.SPARSE, 15)):
            for span in spans(number):
                dense = self._message(span).spans(1)[-1] if form is Form.SPARSE else span
                name = tensor_message(self._model.data, dense).text(8)
                place = Place(form, span, number, declared=declared.get(name))
                self.tensors[graph.initializers[name].name] = place
        self._nodes(graph, spans(_NODES), _NODES)

    def _nodes(self, graph: Graph, spans: Iterable[Span], number: int) -> None:
        for node, span in zip(graph.nodes, spans):
            self.nodes[node] = span
            if not node.attributes:
                continue
            attributes = self._message(span).spans(5)
            self._attributes(node.attributes, attributes, node.name if node.domain == "ai.onnx.ml" else None)
            if node.op_type == "Constant" and (tensor := graph.constants.get("".join(node.outputs[:1]))):
                place = self.tensors.get(tensor.name, Place(Form.NUMBERS, attributes[0], 5))
                self.tensors[tensor.name] = place._replace(node=(number, span), attribute=attributes[0])

    def _attributes(self, values: Mapping[str, Any], spans: Iterable[Span], owner: str | None = None) -> None:
        """With an `owner`, lists of numbers are tensors too."""
        for span in spans:
            message = self._message(span)
            value = values[name := message.text(1)]
            items = value if type(value) is tuple else (value,)
            held = [(number, inner) for number in (5, 10, 22, 23, 6, 11) for inner in message.spans(number)]
            for item, (number, inner) in zip(items, held):
                if isinstance(item, Graph):
                    self._graph(item, [self._message(inner)])
                elif isinstance(item, Tensor) and self._model.tensors.get(item.name) is item:
                    self.tensors[item.name] = Place(Form.SPARSE if number > 20 else Form.DENSE, inner, number)
            if owner is not None and not held and f"{owner}.{name}" in self._model.tensors:
                self.tensors.setdefault(f"{owner}.{name}", Place(Form.NUMBERS, span, 5))


def tensor_message(data: Data, span: Span) -> Message:
    """A million numbers that are not packed count as one field."""
    message = Message(data, 0, 0)
    message.fields = list(fields(data, *span, RUN_KEYS))
    return message
