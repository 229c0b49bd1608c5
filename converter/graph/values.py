"""Operations and the values between them, linked both ways."""

from __future__ import annotations

import re
import struct
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from converter.errors import ConversionError
from converter.reader import Node, ValueInfo
from converter.tensor import Entry
from converter.tensor.dtypes import STRUCT_CODES

# A length: known, a symbol that stands for one unknown length, or unknown.
Dim: TypeAlias = int | str | None
Dims: TypeAlias = tuple[Dim, ...]

# What a node with nonsensical inputs or attributes raises. Such a node is simply not understood.
# Types are checked beforehand, so a TypeError or an AttributeError is a mistake of ours.
MALFORMED = (ValueError, LookupError, ArithmeticError)
# Operations that leave the meaning of their first input alone.
TRANSPARENT = frozenset(["Identity", "Cast", "CastLike", "Dropout", "QuantizeLinear", "DequantizeLinear"])
SHAPE_READERS = frozenset(["Shape", "Size"])

# An identifier with dots, as PyTorch names a parameter. A bare number is the exporter's own.
PARAMETER_PATH = re.compile(r"(?!\d+$)[\w.]+")

_KNOWN_DOMAINS = ("", "com.microsoft")
_MOST_NUMBERS = 1024
_NUMBERS = ("int", "uint", "float")
# Looking no further than this keeps the time linear in the number of nodes.
_LONGEST_DETOUR = 32


class Segment(NamedTuple):
    """A run of features that was a feature map, flattened with its channels first."""

    channels: int | None
    positions: int | None


class Value:
    """`constant` is set if the value is fixed. `alias` is then the most telling name on the way to it,
    and `stored` is the tensor in the file, if the value is only a rearrangement of one.

    `channel_axis` is set for a convolution's feature map, and `last_map` is the shape of the latest such
    map that the value derives from. `segments` is set once a map has been flattened, and `per_feature_ops`
    have since applied a constant to each feature. `has_mixed_axes` is set if channels and positions were
    merged in a way that only the model's own code can repeat.
    """

    producer: Op | None = None
    constant: Entry | None = None
    # The type that the file states, for an input of the graph or of a body.
    declared: ValueInfo | None = None
    alias = ""
    is_renamed = False
    stored: Entry | None = None
    cost = 0
    # For a constant: the operation that made it.
    folded_from: Op | None = None
    # A constant of few bits that no scale has met yet, and the scale with which it was last dequantised.
    holds_codes = False
    scale: Value | None = None
    # A constant that version 0.1 did not see as one. Its layer is numbered after the others.
    is_late = False
    shape: Dims | None = None
    dims: Sequence[Dim] | None = None
    is_output = False
    channel_axis: int | None = None
    last_map: Dims | None = None
    map_is_lost = False
    segments: tuple[Segment, ...] | None = None
    per_feature_ops: tuple[Op, ...] = ()
    # The number of channels, if a map was flattened with them last.
    flattened_channels_last: int | None = None
    has_mixed_axes = False

    def __init__(self, name: str, constant: Entry | None = None, alias: str = "") -> None:
        self.name = name
        # A set that keeps its order.
        self.consumers: dict[Op, None] = {}
        if constant:
            self.constant, self.shape, self.alias = constant, constant.tensor.shape, alias or name
            self.stored = None if constant.history else constant
            tensor = constant.tensor
            self.holds_codes = tensor.dtype.bits <= 8 and tensor.size > 1 and tensor.dtype.kind in _NUMBERS

    def __bool__(self) -> bool:
        return self is not ABSENT

    def __repr__(self) -> str:
        return f"Value({self.name!r})"

    @property
    def weight(self) -> Entry:
        if self.constant is None:
            raise ValueError("the value is not constant")
        return self.constant

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def numbers(self) -> tuple[Any, ...]:
        """The elements of a small constant."""
        tensor = self.weight.tensor
        if tensor.size > _MOST_NUMBERS:
            raise ValueError("the constant is too large to be a setting")
        if tensor.dtype.is_string or tensor.dtype.is_complex:
            raise ValueError("the constant holds no real numbers")
        try:
            if code := STRUCT_CODES.get(tensor.dtype.name):
                return struct.unpack(f"<{tensor.size}{code}", b"".join(tensor.blocks()))
            return tuple(tensor.numpy().ravel().tolist())
        except ConversionError as error:
            raise ValueError(str(error)) from error

    def scalar(self) -> float | None:
        tensor = self.constant and self.constant.tensor
        is_number = tensor and tensor.size == 1 and not (tensor.dtype.is_string or tensor.dtype.is_complex)
        return self.numbers()[0] if is_number else None

    def readers(self) -> list[Op]:
        """The consumers that use the data, and not just its shape."""
        return [op for op in self.consumers if op.type not in SHAPE_READERS]

    def sole_reader(self, passing: Container[str] = TRANSPARENT) -> tuple[Op, Value] | None:
        """The only operation that uses this value, looking past the `passing` ones; and what it reads."""
        value = self
        for _ in range(_LONGEST_DETOUR):
            readers = list(islice((op for op in value.consumers if op.type not in SHAPE_READERS), 2))
            if value.is_output or len(readers) != 1:
                break
            if readers[0].type not in passing or readers[0].input(0) is not value:
                return readers[0], value
            value = readers[0].output
        return None

    def origin(self, passing: Container[str] = TRANSPARENT) -> Value:
        """This value as it was before any `passing` operations."""
        value = self
        for _ in range(_LONGEST_DETOUR):
            if not (value.producer and value.producer.type in passing and value.producer.input(0)):
                break
            value = value.producer.input(0)
        return value

    def made_by(self, *types: str) -> Op | None:
        producer = self.origin().producer
        return producer if producer and producer.type in types else None


ABSENT = Value("")


class Body:
    """The main graph, or a branch or a loop's body. Its operations read the values around it directly."""

    def __init__(self, inputs: list[Value], ops: list[Op], outputs: list[Value]) -> None:
        self.inputs = inputs
        self.ops = ops
        self.outputs = outputs

    def outer_values(self) -> list[Value]:
        """What it uses and does not make, constants included."""
        own = {ABSENT, *self.inputs, *(value for op in self.ops for value in op.outputs)}
        used = [*(value for op in self.ops for value in op.reads()), *self.outputs]
        return [value for value in dict.fromkeys(used) if value not in own]

    def all_ops(self) -> Iterator[Op]:
        """At every depth. An operation comes after those of its bodies."""
        for op in self.ops:
            for body in op.bodies.values():
                yield from body.all_ops()
            yield op


class Op:
    """An operation of the float graph. `node` is where it comes from, and may be of another type.

    A list such as `axes` may be an attribute or an input, whatever the `opset`: read it with `setting`.
    `bodies` holds the subgraphs of an If, a Loop or a Scan, by the name of their attribute.
    """

    bodies: Mapping[str, Body] = MappingProxyType({})
    index = 0

    def __init__(self, node: Node, attributes: Mapping[str, Any], opset: int, top_level: bool) -> None:
        self.node = node
        self.name = node.name
        self.domain = "" if node.domain == "ai.onnx" else node.domain
        # Another domain's Conv is not ONNX's.
        self.type = node.op_type if self.domain in _KNOWN_DOMAINS else f"{node.domain}.{node.op_type}"
        self.attributes = attributes
        self.opset = opset
        self.top_level = top_level
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def is_square(self) -> bool:
        if self.type == "Pow":
            return self.input(1).scalar() == 2
        return self.type == "Mul" and self.input(0) is self.input(1)

    def input(self, position: int) -> Value:
        return self.inputs[position] if position < len(self.inputs) else ABSENT

    def other(self, value: Value) -> Value:
        """The other operand of a binary operation."""
        return self.input(1) if self.input(0) is value else self.input(0)

    def reads(self) -> list[Value]:
        """The inputs, and the outer values that the bodies use."""
        return [*self.inputs, *(value for body in self.bodies.values() for value in body.outer_values())]

    def operands(self) -> list[Value]:
        """The values from which the outputs directly come: the inputs, and the results of the bodies."""
        if not self.bodies:
            return self.inputs
        return [*self.inputs, *(value for body in self.bodies.values() for value in body.outputs)]

    def setting(self, name: str, position: int) -> Sequence[Any] | None:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        if not (value := self.input(position)):
            stated: Sequence[Any] | None = self.attributes.get(name)
            return stated
        items = value.numbers() if value.dims is None else value.dims
        # Of a list that the graph works out from shapes, only lengths are of use while some are unknown.
        is_exact = value.dims is None or name in ("axes", "pads")
        if is_exact and not all(isinstance(item, int) for item in items):
            raise ValueError(f"its {name} are not known integers")
        return items

    def like(
        self,
        op_type: str,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any] | None = None,
        outputs: Sequence[Value] | None = None,
    ) -> Op:
        """A new operation for the same node. No value that exists already learns of it."""
        op = Op(self.node, attributes or {}, self.opset, self.top_level)
        op.name, op.type, op.index, op.inputs = self.name, op_type, self.index, list(inputs)
        if op_type == self.type:
            op.domain, op.bodies = self.domain, self.bodies
        else:
            op.domain = ""
        if outputs is None:
            op.outputs = [Value(f"{self.name}/{op_type}")]
            op.output.producer = op
        else:
            op.outputs = list(outputs)
        return op

    def link(self) -> None:
        """Make it known to its inputs and its outputs."""
        for value in self.inputs:
            if value.constant is None and value is not ABSENT:
                value.consumers[self] = None
        for value in self.outputs:
            value.producer = self

    def __repr__(self) -> str:
        return f"Op({self.type}, {self.name!r})"


class FloatGraph:
    """`ops` holds the operations of `main` and of every body, in execution order. Those that only derive
    a constant are gone: the constant knows its steps.

    `problems` names the weights that have no float form. `is_exact` is false if the file's own run rounds
    more than float32 does, so that it agrees with this graph only roughly.

    `dequantized` holds the float form of each quantised tensor, by its name and in its stored axis order.
    `rearranged` names the quantised tensors whose float form exists only in the shape in which they are used.
    `activation_factors` names the scales and zero points that are gone with the activations' codes.
    """

    def __init__(self, label: str, opsets: Mapping[str, int]) -> None:
        self.label = label
        self.opsets = opsets
        self.main = Body([], [], [])
        self.ops: list[Op] = []
        self.problems: list[str] = []
        self.is_exact = True
        self.dequantized: dict[str, Entry] = {}
        self.rearranged: list[str] = []
        self.activation_factors: set[str] = set()
        self.refused: set[tuple[Node, str]] = set()

    @property
    def inputs(self) -> list[Value]:
        return self.main.inputs

    @property
    def outputs(self) -> list[Value]:
        return self.main.outputs

    def factors(self) -> list[str]:
        """The names of the scales and zero points that went into `dequantized`."""
        return list(dict.fromkeys(name for entry in self.dequantized.values() for name in entry.sources[1:]))
