"""Chooses the order in which each array's axes lie, so that few transposes remain.

A transpose makes no node here: it changes the order in which its result is known to lie. Most operations
follow their operands. Those that need one order, as a conv needs its channels first or last, ask for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from converter.generation.building import Rewriter, copy, current, emit_several
from converter.generation.primitives import shaping
from converter.generation.primitives.arithmetic import ELEMENTWISE, REDUCTIONS
from converter.generation.program import Body, Node, Var, mapped
from converter.generation.spelling import Spelling

# For each axis as it lies, the program's own axis.
Order: TypeAlias = tuple[int, ...]

_MAPS = ("conv", "max_pool", "avg_pool", "resize")
_MAP_LAYERS = ("conv", "conv_transpose", "batch_norm", "group_norm", "prelu")
_DROPPING = (*REDUCTIONS, "argmax", "argmin", "select")
_ALONG_AXES = (
    *_DROPPING,
    "softmax",
    "log_softmax",
    "cumsum",
    "concat",
    "split",
    "flip",
    "repeat",
    "slice",
    "pad",
)


def _plain(rank: int) -> Order:
    return tuple(range(rank))


def _last(rank: int, axis: int) -> Order:
    return (*(at for at in range(rank) if at != axis), axis)


class Arranging(Rewriter):
    def __init__(self, program: Body, spelling: Spelling) -> None:
        super().__init__(program)
        self._spelling = spelling
        # The first is the one in which the array was made.
        self._forms: dict[Var, dict[Order, Var]] = {}
        self._turned: list[tuple[Var, Order]] = []

    def fill(self, old: Body, new: Body) -> None:
        turned_outside = len(self._turned)
        for var in old.inputs:
            self._forms[var] = {_plain(var.rank): self.new_input(var)}
        for node in old.nodes:
            current().name = node.name
            self._arrange(node)
        new.results = list(self.new(old.results))
        # A transpose that was made in a branch or a loop is out of reach after it.
        while len(self._turned) > turned_outside:
            var, order = self._turned.pop()
            del self._forms[var][order]

    def _new_item(self, item: Any) -> Any:
        return self._as(item, _plain(item.rank)) if isinstance(item, Var) else item

    def _known(self, var: Var) -> dict[Order, Var]:
        return self._forms.setdefault(var, {_plain(var.rank): var})

    def _as(self, var: Var, order: Order) -> Var:
        forms = self._known(var)
        if order not in forms:
            lying, made = next(iter(forms.items()))
            forms[order] = shaping.transpose(made, [lying.index(axis) for axis in order])
            self._turned.append((var, order))
        return forms[order]

    def _widened(self, var: Var, order: Order) -> Var:
        """As an operand that is broadcast against an array in that order."""
        if var.rank == len(order) and not var.constant:
            return self._as(var, order)
        if order == _plain(len(order)):
            plain: Var = self.new(var)
            return plain
        turned = shaping.transpose(shaping.with_rank(self.new(var), len(order)), order)
        ones = next((axis for axis, size in enumerate(turned.shape) if size != 1), turned.rank)
        return (
            shaping.reshape(turned, turned.shape[ones:])
            if var.rank < len(order) or ones < len(order) - 1
            else turned
        )

    def _best(self, arrays: Sequence[Var], rank: int) -> Order:
        """The order that the most and the largest already have; else the program's own, or the latest."""
        full = [var for var in arrays if var.rank == rank and not var.constant]
        latest_first = sorted(full, key=lambda var: -var.serial)
        orders = list(dict.fromkeys(order for var in latest_first for order in self._known(var)))

        def cost(order: Order) -> tuple[int, bool]:
            moved = (var for var in full if order not in self._known(var))
            return sum(sum(size != 1 for size in var.shape) for var in moved), order != _plain(rank)

        return min(orders, key=cost) if len(full) > 1 else orders[0] if orders else _plain(rank)

    def _arrange(self, node: Node) -> None:
        first, args = next(iter(node.operands), None), dict(node.args)
        rank, is_last = first.rank if first else 0, self._spelling.layout.channels_last
        if first is None or first.kind != "array":
            self._keep_plain(node)
        elif node.op == "transpose":
            forms = self._known(first).items()
            self._forms[node.output] = {tuple(map(node["order"].index, order)): made for order, made in forms}
        elif node.op == "reshape":
            self._reshape(node)
        elif node.op in ELEMENTWISE:
            order = self._best(node.operands, node.output.rank)
            wide = {name: self._widened(arg, order) for name, arg in args.items() if isinstance(arg, Var)}
            if max(var.rank for var in wide.values()) < len(order):
                self._keep_plain(node)
            else:
                self._keep(node, args | wide, order)
        elif node.op in _ALONG_AXES and (node.op != "pad" or node["mode"] == "constant" or is_last):
            self._along_axes(node, self._best(node.operands, rank))
        elif node.op == "attention":
            order = self._spelling.attention_order
            parts = {name: self._as(args[name], order) for name in ("query", "key", "value")}
            self._keep(node, args | parts | {"bias": self.new(args["bias"])}, order)
        elif node.op == "layer" and node["along"] is not None:
            fitting = (order for order in self._known(first) if order[-1] == node["along"])
            order = next(fitting, _last(rank, node["along"]))
            self._keep(node, args | {"x": self._as(first, order)}, order)
        elif is_last and (node.op in _MAPS or (node.op == "layer" and node["kind"] in _MAP_LAYERS)):
            self._map(node, _last(rank, 1))
        else:
            self._keep_plain(node)

    def _map(self, node: Node, order: Order) -> None:
        args = {name: self.new(arg) for name, arg in node.args.items() if name not in ("x", "weight")}
        if node.op == "conv":
            kernel = (*order[1:], 0) if self._spelling.kernel_is_last else order
            args["weight"] = self._as(node["weight"], kernel)
        self._keep(node, {"x": self._as(node["x"], order), **args}, order)

    def _along_axes(self, node: Node, order: Order) -> None:
        args = {
            name: mapped(arg, lambda a: self._as(a, order) if isinstance(a, Var) else a)
            for name, arg in node.args.items()
        }
        gone: Order = ()
        if node.op in _DROPPING and not args.get("keepdims"):
            gone = args.get("axes") or (args["axis"],)
        if "axis" in args:
            args["axis"] = order.index(args["axis"])
        if "axes" in args:
            args["axes"] = tuple(sorted(map(order.index, args["axes"])))
        for name in args.keys() & {"index", "pads"}:
            args[name] = tuple(args[name][axis] for axis in order)
        left = [axis for axis in order if axis not in gone]
        self._keep(node, args, tuple(map(sorted(left).index, left)))

    def _reshape(self, node: Node) -> None:
        """Where it only adds and removes axes of length 1, the others may lie as they do."""
        x, result = node["x"], node.output
        before, after = ([axis for axis, size in enumerate(var.shape) if size != 1] for var in (x, result))
        lying, made = next(iter(self._known(x).items()))
        moved = [before.index(axis) for axis in lying if axis in before]
        if moved == sorted(moved) or [x.shape[a] for a in before] != [result.shape[a] for a in after]:
            source = made if moved == sorted(moved) else self.new(x)
            self._forms[result] = {_plain(result.rank): shaping.reshape(source, result.shape)}
            return
        ones = [axis for axis in range(result.rank) if axis not in after]
        order = [after[at] for at in moved]
        for axis in ones:
            order.insert(
                0 if axis == 0 else order.index(axis - 1) + 1 if order[-1] != axis - 1 else len(order) - 1,
                axis,
            )
        self._forms[result] = {tuple(order): shaping.reshape(made, [result.shape[axis] for axis in order])}

    def _keep(self, node: Node, args: dict[str, Any], order: Order) -> None:
        types = [var.type._replace(shape=tuple(var.shape[axis] for axis in order)) for var in node.outputs]
        for var, made in zip(node.outputs, emit_several(node.op, types, args)):
            self._forms[var] = {order: made}

    def _keep_plain(self, node: Node) -> None:
        args = self.arguments(node)
        for var, made in zip(node.outputs, copy(node, args, list(map(self._body, node.bodies)))):
            self._forms[var] = {_plain(var.rank): made}
