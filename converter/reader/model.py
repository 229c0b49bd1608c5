"""A loaded ONNX model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Self

from converter.errors import ModelError
from converter.reader.convs import Conv, find_convs
from converter.reader.decoder import Decoder
from converter.reader.external import ExternalData
from converter.reader.graph import Function, Graph, Node
from converter.reader.tensors import TensorReader
from converter.reader.value_info import ValueInfo
from converter.reader.wire import Message
from converter.tensor import MappedFile, Tensor
from converter.text import byte_size, counted, suggestion

_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft")
# What keeps the file mapped.
_HELD = ("data", "graph", "functions", "tensors", "_file", "_external")


class Model:
    """An ONNX model whose weights stay in the file until they are asked for. `converter.load` makes one.

    Attributes:
        label: what messages call the model: its path as given, or `<bytes>`.
        path: the file it was read from, or None.
        folder: where its external data files are, or None.
        is_text: whether that file is in one of the text forms.
        data: its binary form. A large file is mapped, not read.
        opsets: versions by domain; ONNX's own domain is "".
        metadata: the custom properties.
        tensors: every stored tensor by name, from initializers, Constant nodes, subgraphs and functions.
        graph: the main graph.
    """

    def __init__(self, file: MappedFile, label: str, path: str | None, folder: str | None) -> None:
        data = file.data
        message = Message(data, 0, len(data))
        self.label = label
        self.path = path
        self.folder = folder
        self.is_text = False
        self.data = data
        self._file = file
        self.file_size = len(data)
        self.ir_version = message.integer(1)
        self.producer_name = message.text(2)
        self.producer_version = message.text(3)
        self.domain = message.text(4)
        self.model_version = message.integer(5)
        self.doc_string = message.text(6)
        self.opsets = {opset.text(1): opset.integer(2) for opset in message.messages(8)}
        self.metadata = message.properties(14)
        if not message.spans(7):
            raise ModelError(f"{label}: the file holds no graph: it is truncated, or not an ONNX model")
        self._external = ExternalData(label, folder, path)
        decoder = Decoder(TensorReader(file, label, self._external))
        self.graph: Graph = decoder.graph(message.spans(7))
        self.functions: list[Function] = [decoder.function(span) for span in message.spans(25)]
        training = [span for info in message.messages(20) for span in info.spans(1) + info.spans(2)]
        decoder.catalog.collect(self.graph, self.functions, [decoder.graph([span]) for span in training])
        self.tensors: dict[str, Tensor] = decoder.catalog.tensors
        self._shape_constants = decoder.catalog.shape_constants

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """`tensors` without the Constant nodes that only hold shapes and indices: what `convert` exports."""
        if not self._shape_constants:
            return self.tensors.copy()
        return {name: tensor for name, tensor in self.tensors.items() if name not in self._shape_constants}

    @property
    def inputs(self) -> list[ValueInfo]:
        """The main graph's inputs, without those that are initializers."""
        return self.graph.inputs

    @property
    def outputs(self) -> list[ValueInfo]:
        return self.graph.outputs

    @property
    def value_info(self) -> dict[str, ValueInfo]:
        return self.graph.value_info

    @property
    def nodes(self) -> list[Node]:
        """The main graph's nodes, in file order."""
        return self.graph.nodes

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of the main graph, of its subgraphs at any depth, and of the functions."""
        return (node for graph in self._graphs for node in graph.nodes)

    def node(self, name: str) -> Node:
        """The first node of that name in `all_nodes()`. Raises KeyError."""
        if name not in self._nodes_by_name:
            raise KeyError(f"no node is named {name!r}{suggestion(name, self._nodes_by_name)}")
        return self._nodes_by_name[name]

    def nodes_of_type(self, op_type: str) -> list[Node]:
        return [node for node in self.all_nodes() if node.op_type == op_type]

    @property
    def op_counts(self) -> Counter[str]:
        return Counter(node.op_type for node in self.all_nodes())

    @property
    def domains(self) -> set[str]:
        """The operator domains that nodes use."""
        return {node.domain for node in self.all_nodes()}

    def undefined_calls(self) -> list[Node]:
        """The nodes that are neither standard operators nor functions of this model.

        They are custom operators, unless the file was cut just before its functions.
        """
        return list(self._undefined_calls)

    @cached_property
    def _undefined_calls(self) -> list[Node]:
        defined = {(function.domain, function.name, function.overload) for function in self.functions}
        return [
            node
            for graph in self._graphs
            for node in graph.nodes_where(lambda op: op.domain and not op.domain.startswith(_RUNTIME_DOMAINS))
            if (node.domain, node.op_type, node.overload) not in defined
        ]

    @cached_property
    def convs(self) -> list[Conv]:
        """Every convolution, with its weight and its attributes."""
        return [conv for root in self._roots() for conv in find_convs(root)]

    def producer(self, value: str) -> Node | None:
        return self.graph.producer(value)

    def consumers(self, value: str) -> list[Node]:
        return self.graph.consumers(value)

    def topological_order(self) -> list[Node]:
        return self.graph.topological_order()

    @property
    def external_locations(self) -> list[str]:
        """The external data files as the model names them, relative to its folder."""
        return list(self._external.files)

    def check_files(self, checksums: bool = False) -> list[str]:
        """The paths of the model and of its external data. Raises if one is missing or too short.

        With `checksums`, the files that state one are read and verified now, and not on first use.
        """
        self.watch()
        files = self._external.files.values()
        paths = [*filter(None, [self.path]), *(file.check() for file in files)]
        if checksums:
            for file in files:
                file.view(0, 0)
        return paths

    def watch(self) -> None:
        """Raises if the file has changed since it was opened, now or when the current call ends."""
        self._file.watch()

    def close(self) -> None:
        """Let go of the file. Tensors already taken stay valid, and keep it mapped."""
        for name in (*_HELD, "weights", "convs", "_graphs", "_undefined_calls", "_nodes_by_name"):
            vars(self).pop(name, None)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _HELD:
                raise ModelError(f"{self.label}: the model is closed")
            raise AttributeError(f"'Model' object has no attribute {name!r}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if "graph" not in vars(self):
            return f"Model({self.label!r}, closed)"
        size = byte_size(sum(tensor.nbytes for tensor in self.weights.values()))
        contents = (
            f"{counted(self.op_counts.total(), 'node')}, {counted(len(self.weights), 'weight')}, {size}"
        )
        return f"Model({self.label!r}, IR {self.ir_version}, {contents})"

    def _roots(self) -> list[Graph]:
        return [self.graph, *(function.body for function in self.functions)]

    @cached_property
    def _graphs(self) -> list[Graph]:
        return [graph for root in self._roots() for graph in root.graphs()]

    @cached_property
    def _nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in reversed(list(self.all_nodes()))}
