"""One call of a layer, in its place in the float graph, and the help that recognisers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from converter.graph import Op, Value
from converter.layers.layer import Layer
from converter.tensor import steps


class LayerUse:
    """`ops` are the layer's operations, the main one first. `aliases` are its weights' ONNX names, by role.

    `repeats` is the earlier use, if this is the same layer called again. `neutral` names constants that the
    exporter added and that change nothing. `affine_axis` is the axis, from the end, of a norm's weight.
    `is_custom_module` is set if the PyTorch module named or shaped its parameters unlike the stock one.
    `is_late` and `late_roles` are what `numbering` goes by. `problem` says why no framework can hold it.
    """

    def __init__(self, kind: str, op: Op, reads: Value, **attributes: Any) -> None:
        self.layer = Layer(kind, op.node.op_type, {}, attributes)
        self.ops = [op]
        self.input = reads
        self.output = op.output
        self.aliases: dict[str, str] = {}
        self.repeats: LayerUse | None = None
        self.neutral: list[str] = []
        self.affine_axis: int | None = None
        self.has_invented_affine = False
        self.is_custom_module = False
        self.is_late = False
        self.late_roles: set[str] = set()
        self.problem = ""

    def take(self, role: str, value: Value, shape: Sequence[int] | None = None) -> LayerUse:
        """Give the layer a constant, if it is present. Raises ValueError if it is computed or misshapen."""
        if value:
            self.layer.tensors[role] = value.weight if shape is None else steps.reshape(value.weight, shape)
            self.aliases[role] = value.alias
            if value.is_late:
                self.late_roles.add(role)
        return self

    def extend(self, op: Op) -> None:
        self.ops.append(op)
        self.output = op.output

    def describe(self) -> None:
        """Tell the finished layer its nodes, its input and its output."""
        layer, main = self.layer, self.ops[0]
        # A bias that onnxruntime moved into the next node does not make that node the layer's.
        own = (
            op
            for op in self.ops
            if op.node is main.node or op.node.op_type.removeprefix("QLinear") == op.type
        )
        layer.nodes = list(dict.fromkeys(op.name for op in own))
        layer.input, layer.output, layer.top_level = self.input.name, self.output.name, main.top_level
        if self.input.shape is not None:
            layer.input_shape = tuple(dim if isinstance(dim, int) else None for dim in self.input.shape)


def channel_axis(value: Value) -> int | None:
    """A feature map's channel axis, counted from the end."""
    return None if value.channel_axis is None or value.rank is None else value.channel_axis - value.rank


def constant_operand(value: Value, op_type: str, passing: frozenset[str]) -> tuple[Op, Value, Value] | None:
    """If only an `op_type` with a constant uses `value`: that op, what it reads, and the constant."""
    found = value.sole_reader(passing)
    if found is None or found[0].type != op_type or not (constant := found[0].other(found[1])).constant:
        return None
    return (*found, constant) if constant.weight.tensor.shape else None
