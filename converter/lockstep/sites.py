"""A site is an operation in which a weight meets an activation."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from math import prod
from typing import NamedTuple

from converter.lockstep.tape import REARRANGING, Kind, Node, Role, Var, before
from converter.tensor import Shape


class Family(Enum):
    PRODUCT = auto()
    LOOKUP = auto()
    SHIFT = auto()
    SCALE = auto()
    RECURRENT = auto()
    OTHER = auto()


FAMILIES = {
    Kind.ADD: Family.SHIFT,
    Kind.SUBTRACT: Family.SHIFT,
    Kind.MULTIPLY: Family.SCALE,
    Kind.DIVIDE: Family.SCALE,
    Kind.RECURRENT: Family.RECURRENT,
}


class Site(NamedTuple):
    """The weight is the node's input at `position`."""

    node: Node
    position: int
    family: Family

    @property
    def weight(self) -> Var:
        return self.node.inputs[self.position]

    @property
    def data(self) -> list[Var]:
        """What the weight meets. A weight that is itself a product's data meets nothing."""
        if self.node.kind is Kind.PRODUCT:
            return [self.node.inputs[1 - self.position]] if self.family is Family.PRODUCT else []
        return [var for var in self.node.inputs if var.role is Role.ACTIVATION and var is not self.weight]

    @property
    def is_inverse(self) -> bool:
        """Whether it subtracts the weight, or divides by it."""
        return self.position == 1 and self.node.kind in (Kind.SUBTRACT, Kind.DIVIDE)

    @property
    def kernel_order(self) -> list[int]:
        """A product's weight axes, with those of its outputs first and the summed ones last."""
        summed, batch = self.node.axes[self.position]
        free = [axis for axis in range(len(self.weight.shape)) if axis not in (*summed, *batch)]
        return [*batch, *free, *summed]

    @property
    def kernel_shape(self) -> Shape:
        return tuple(self.weight.shape[axis] for axis in self.kernel_order)

    @property
    def columns(self) -> int:
        return prod(self.weight.shape[axis] for axis in self.node.axes[self.position].summed)

    @property
    def rows(self) -> int:
        return self.weight.size // max(self.columns, 1)


def sites_of(node: Node) -> Iterator[Site]:
    weights = [
        at for at, var in enumerate(node.inputs) if var.role is Role.WEIGHT and var.is_float and var.size
    ]
    if not weights or not node.outputs or node.output.role is not Role.ACTIVATION:
        return
    if node.kind is Kind.PRODUCT:
        *data, kernel = sorted(weights, key=lambda at: is_plain(node.inputs[at]))
        yield from (Site(node, at, Family.OTHER) for at in data)
        yield Site(node, kernel, Family.PRODUCT)
    elif node.kind is Kind.LOOKUP and weights == [0]:
        yield Site(node, 0, Family.LOOKUP)
    else:
        yield from (Site(node, at, FAMILIES.get(node.kind, Family.OTHER)) for at in weights)


def core(weight: Var) -> Var:
    """The weight before it was shaped and spread for broadcasting."""
    return before(weight, (Kind.RESHAPE, Kind.BROADCAST))


def is_plain(weight: Var) -> bool:
    """Whether it is one stored tensor, at most rearranged."""
    return _maker(weight) is None


def table_of(var: Var) -> Node | None:
    """The lookup whose rows these are. Another model may hold them as a weight, if its indices are fixed."""
    node = _maker(var)
    return node if node and node.kind is Kind.LOOKUP and node.inputs[0].role is Role.WEIGHT else None


def _maker(var: Var) -> Node | None:
    return before(var, (*REARRANGING, Kind.BROADCAST)).node
