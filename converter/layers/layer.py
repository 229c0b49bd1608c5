"""A layer: weights by role in one canonical layout, whatever the exporter did."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, TypeAlias

from converter.tensor import Entry

# A shape in which None is a length that the graph does not settle.
PartialShape: TypeAlias = tuple[int | None, ...]

CONVS = ("conv", "conv_transpose")
NORMS = ("batch_norm", "layer_norm", "instance_norm", "group_norm", "rms_norm")
RECURRENT = ("lstm", "gru", "rnn")


class NamedBy(Enum):
    """Where a layer's name comes from."""

    METADATA = auto()  # torch.export's record of the call.
    PARAMETER = auto()  # The name that one of its tensors kept.
    ATTENTION = auto()  # Its place in a MultiheadAttention.
    SCOPE = auto()
    NODE = auto()


class Layer:
    """The roles in `tensors`, and the `attributes`, by kind:

    conv            weight [out, in/group, k...], bias; the fields of ConvAttributes
    conv_transpose  weight [in, out/group, k...], bias; likewise
    linear          weight [out, in], bias
    batch_norm      weight, bias, mean, variance; epsilon, momentum
    other norms     weight, bias; epsilon, and `groups` for group_norm
    prelu           weight, in the shape that ONNX broadcasts
    embedding       weight [count, width]
    lstm, gru, rnn  input [directions, gates * hidden, in], hidden, bias, with gates in ONNX's order;
                    ONNX's attributes

    `input` and `output` name the ONNX values that go in and come out, the bias included. They are
    values of the main graph only if `top_level` is true. `nodes` names the nodes, the main one first.
    `name_evidence` is `named_by` in a report's words. `is_guessed` marks a restored batch norm that may
    belong to another layer: it changes nothing until it is trained.
    """

    def __init__(
        self, kind: str, op_type: str, tensors: dict[str, Entry], attributes: dict[str, Any] | None = None
    ) -> None:
        self.kind = kind
        self.op_type = op_type
        self.tensors = tensors
        self.attributes = attributes or {}
        self.name = ""
        self.named_by = NamedBy.NODE
        self.name_evidence = ""
        self.nodes: list[str] = []
        self.input = ""
        self.output = ""
        self.input_shape: PartialShape | None = None
        self.top_level = True
        self.is_guessed = False

    def copy(self) -> Layer:
        """A copy whose tensors and attributes can be replaced."""
        other = Layer(self.kind, self.op_type, {})
        vars(other).update(vars(self))
        other.tensors, other.attributes = dict(self.tensors), dict(self.attributes)
        return other

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(source for entry in self.tensors.values() for source in entry.sources))

    @property
    def output_channels(self) -> int:
        """Of a conv or a linear layer."""
        shape = self.tensors["weight"].tensor.shape
        return int(shape[1] * self.attributes["group"]) if self.kind == "conv_transpose" else shape[0]

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "nodes": self.nodes,
            "tensors": {
                role: {
                    "shape": entry.tensor.shape,
                    "dtype": entry.tensor.dtype.name,
                    "sources": entry.sources,
                }
                for role, entry in self.tensors.items()
            },
            "attributes": self.attributes,
        }

    def __repr__(self) -> str:
        shapes = ", ".join(f"{role}={list(entry.tensor.shape)}" for role, entry in self.tensors.items())
        return f"Layer({self.name!r}, {self.kind}, {shapes})"
