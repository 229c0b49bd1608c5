"""Conv and ConvTranspose attributes, typed and with ONNX's defaults filled in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from converter.reader.graph import Graph, Node
from converter.tensor import Shape, Tensor

# Each convolution operator, with the position of its weight among the inputs.
CONV_WEIGHT_INPUT = {"Conv": 1, "ConvTranspose": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}
_SHAPE_KEEPING_OPS = ("Identity", "Cast", "DequantizeLinear", "QuantizeLinear")


class ConvAttributes(NamedTuple):
    """`pads` lists all begins and then all ends; unless `auto_pad` is NOTSET, it does not apply.

    `kernel_shape` is None if neither the node nor a stored weight gives it.
    `output_padding` and `output_shape` are None for a forward convolution.
    """

    kernel_shape: Shape | None
    strides: Shape
    pads: Shape
    dilations: Shape
    group: int
    auto_pad: str
    output_padding: Shape | None
    output_shape: Shape | None


class Conv(NamedTuple):
    """A convolution node. `weight` is None if the weight is computed, not stored."""

    node: Node
    weight: Tensor | None
    attributes: ConvAttributes

    def to_dict(self) -> dict[str, Any]:
        return {
            "node": self.node.name,
            "op_type": self.node.op_type,
            "weight": self.weight and self.weight.name,
            "weight_shape": self.weight and self.weight.shape,
            **self.attributes._asdict(),
        }


def conv_attributes(op_type: str, stated: Mapping[str, Any], weight_shape: Shape | None) -> ConvAttributes:
    def integers(name: str) -> Shape | None:
        value = stated.get(name)
        return value if type(value) is tuple and value and isinstance(value[0], int) else None

    kernel = integers("kernel_shape") or (weight_shape and weight_shape[2:]) or None
    rank = len(kernel or integers("strides") or integers("dilations") or (integers("pads") or ())[::2])
    group, auto_pad = stated.get("group"), stated.get("auto_pad")
    return ConvAttributes(
        kernel,
        integers("strides") or (1,) * rank,
        integers("pads") or (0,) * 2 * rank,
        integers("dilations") or (1,) * rank,
        group if isinstance(group, int) else 1,
        auto_pad if auto_pad and isinstance(auto_pad, str) else "NOTSET",
        integers("output_padding") or (0,) * rank if op_type == "ConvTranspose" else None,
        integers("output_shape"),
    )


def find_convs(graph: Graph, outer: tuple[Graph, ...] = ()) -> Iterator[Conv]:
    scopes = (graph, *outer)
    for node in graph.nodes_where(lambda op: op.op_type in CONV_WEIGHT_INPUT or op.subgraphs):
        if node.op_type in CONV_WEIGHT_INPUT:
            position = CONV_WEIGHT_INPUT[node.op_type]
            weight = _stored(node.inputs[position], scopes) if position < len(node.inputs) else None
            yield Conv(
                node, weight, conv_attributes(node.op_type, node.attributes, weight.shape if weight else None)
            )
        for subgraph in node.subgraphs:
            yield from find_convs(subgraph, scopes)


def _stored(value: str, scopes: tuple[Graph, ...]) -> Tensor | None:
    for graph in scopes:
        while True:
            if tensor := graph.initializers.get(value) or graph.constants.get(value):
                return tensor
            node = graph.producer(value)
            if node is None:
                break
            if node.op_type not in _SHAPE_KEEPING_OPS or not node.inputs:
                return None
            value = node.inputs[0]
    return None
