"""One run of a model, as a list of operations that can be run again. Both models are put in this form."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from enum import Enum, IntEnum, auto
from math import prod
from typing import Any, NamedTuple, Protocol

from converter.tensor import Array, Shape


class Kind(Enum):
    """As much as the search needs to know of an operation. It finds out the rest by running it."""

    PRODUCT = auto()  # A matrix product or a convolution, without a bias.
    LOOKUP = auto()  # Its first input is a table.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    RESHAPE = auto()  # Keeps the elements in their order: also a copy, or a cast between floats.
    TRANSPOSE = auto()
    BROADCAST = auto()
    MOVE = auto()  # Any other choice of elements: a slice, a join, a flip, a pad.
    RECURRENT = auto()
    GUARD = auto()  # The model's code read the result, so the run went this way only for that result.
    OTHER = auto()


REARRANGING = (Kind.RESHAPE, Kind.TRANSPOSE)
MOVING = (*REARRANGING, Kind.BROADCAST, Kind.MOVE, Kind.LOOKUP)
# How many of an operation's first inputs each make its result zero by being zero.
_FACTORS = {Kind.MULTIPLY: 2, Kind.PRODUCT: 2} | dict.fromkeys((*REARRANGING, Kind.BROADCAST, Kind.DIVIDE), 1)


def kinds_by_name(names: Mapping[Kind, str]) -> dict[str, Kind]:
    return {name: kind for kind, listed in names.items() for name in listed.split()}


class Role(IntEnum):
    """A weight depends on parameters alone. An activation depends on the inputs, or went through a layer."""

    CONSTANT = 0
    WEIGHT = 1
    ACTIVATION = 2


class Axes(NamedTuple):
    """An operand's part in a product. A conv sums over its input channels and then over its window."""

    summed: tuple[int, ...]
    batch: tuple[int, ...] = ()


class Var:
    """A value on the tape: a node's output, the parameter `key`, or else `fixed`.

    `depth` counts the layers on the longest way to it. It `is_muted` if it is zero whatever the weights,
    because a factor is noise that was switched off.
    """

    __slots__ = ("shape", "size", "is_float", "role", "node", "key", "fixed", "readers", "depth", "is_muted")

    def __init__(self, shape: Iterable[int], is_float: bool, role: Role, fixed: Any = None) -> None:
        self.shape: Shape = tuple(shape)
        self.size: int = prod(self.shape)
        self.is_float = is_float
        self.role = role
        self.fixed = fixed
        self.node: Node | None = None
        self.key = ""
        self.readers: list[Node] = []
        self.depth = 0
        self.is_muted = False


class Node:
    """`run` gives the outputs from the inputs. `axes` has an item for each operand of a product.

    `origin` is the ONNX operation, or for a guard the test that its input still has the same value.
    """

    __slots__ = ("name", "kind", "run", "inputs", "outputs", "axes", "origin", "index", "is_layer")

    def __init__(
        self,
        name: str,
        kind: Kind,
        run: Callable[..., Sequence[Any]],
        inputs: Sequence[Var],
        axes: Sequence[Axes] = (),
        origin: Any = None,
    ) -> None:
        self.name = name
        self.kind = kind
        self.run = run
        self.inputs = list(inputs)
        self.outputs: list[Var] = []
        self.axes = axes
        self.origin = origin
        self.index = 0
        self.is_layer = kind in (Kind.PRODUCT, Kind.RECURRENT) and any(v.role is Role.WEIGHT for v in inputs)

    @property
    def output(self) -> Var:
        return self.outputs[0]


class Tape:
    """`native` and `numpy` turn arrays into the values that nodes take, and back. Floats are float32.

    `public_name` turns a node's name into the one by which the framework's users know that operation.
    """

    def __init__(
        self,
        native: Callable[[Array], Any],
        numpy: Callable[[Any], Array],
        public_name: Callable[[str], str] = str,
    ) -> None:
        self.public_name = public_name
        self.native = native
        self.numpy = numpy
        self.nodes: list[Node] = []
        self.parameters: dict[str, Var] = {}
        self.outputs: dict[str, Var] = {}

    def parameter(self, key: str, shape: Iterable[int]) -> Var:
        var = self.parameters[key] = Var(shape, True, Role.WEIGHT)
        var.key = key
        return var

    def add(self, node: Node, results: Iterable[tuple[Iterable[int], bool]]) -> list[Var]:
        """`results` has each output's shape, and whether it holds floats."""
        role = Role.ACTIVATION if node.is_layer else max((v.role for v in node.inputs), default=Role.CONSTANT)
        node.outputs = [Var(shape, is_float, role) for shape, is_float in results]
        depth = node.is_layer + max((var.depth for var in node.inputs), default=0)
        factors = node.inputs[: _FACTORS.get(node.kind, 0)]
        for var in node.outputs:
            var.node, var.depth, var.is_muted = node, depth, any(factor.is_muted for factor in factors)
        self._link(node)
        return node.outputs

    def finish(self, outputs: Mapping[str, Var]) -> None:
        """A weight that is returned as it is must meet something, like any other."""
        for place, var in outputs.items():
            kind = Kind.RESHAPE if var.role is Role.ACTIVATION else Kind.OTHER
            (returned,) = self.add(Node("return", kind, lambda x: [x], [var]), [(var.shape, var.is_float)])
            returned.role, self.outputs[place] = Role.ACTIVATION, returned

    def continue_as(self, other: Tape, start: int) -> None:
        """Replace the nodes from `start` on by those of a run that went the same way until there."""
        own = {var: self.parameters[key] for key, var in other.parameters.items()}
        for theirs, ours in zip(other.nodes[:start], self.nodes):
            own.update(zip(theirs.outputs, ours.outputs))
        for var in {var for node in self.nodes[start:] for var in node.inputs}:
            var.readers = [node for node in var.readers if node.index < start]
        del self.nodes[start:]
        for node in other.nodes[start:]:
            node.inputs = [own.get(var, var) for var in node.inputs]
            for var in node.outputs:
                var.readers = []
            self._link(node)
        self.outputs = other.outputs

    def _link(self, node: Node) -> None:
        node.index = len(self.nodes)
        self.nodes.append(node)
        for var in dict.fromkeys(node.inputs):
            var.readers.append(node)


class Tracer(Protocol):
    """All that the search asks of a framework."""

    def trace(self, inputs: Mapping[str, Array]) -> Tape:
        """Run the model once, in inference mode, and leave it as it was."""


def upstream(starts: Iterable[Var], passes: Callable[[Var], bool] = lambda _: True) -> list[Var]:
    """The values that `starts` are made from, and themselves. The walk stops at one that fails `passes`."""
    found = dict.fromkeys(starts)
    waiting = list(found)
    while waiting:
        var = waiting.pop()
        if var.node and passes(var):
            new = [source for source in dict.fromkeys(var.node.inputs) if source not in found]
            found.update(dict.fromkeys(new))
            waiting += new
    return list(found)


def feeding(ends: Iterable[Var]) -> list[Var]:
    """The values that `ends` depend on, other than through noise that was switched off."""
    return [var for var in upstream(ends, lambda var: not var.is_muted) if not var.is_muted]


def before(var: Var, kinds: Container[Kind]) -> Var:
    """The value as it was before any operations of these kinds."""
    while var.node and var.node.kind in kinds:
        var = var.node.inputs[0]
    return var


def parameters_of(var: Var) -> list[Var]:
    if var.key:
        return [var]
    return [source for source in upstream([var], lambda v: v.role is Role.WEIGHT) if source.key]
