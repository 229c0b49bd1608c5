"""Turns a view of a constant into a constant, unless that would part a shared parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from converter.generation.building import Rewriter, constant
from converter.generation.program import Body, Node, syms
from converter.tensor import Entry, steps


class Folding(Rewriter):
    def __init__(self, program: Body) -> None:
        super().__init__(program)
        self._readers: dict[Any, list[Node]] = {}
        for node in program.all_nodes():
            for var in node.operands:
                self._readers.setdefault(var, []).append(node)

    def has_work(self) -> bool:
        return any(
            var.constant and node.op in _VIEWS for var, nodes in self._readers.items() for node in nodes
        )

    def rewrite(self, node: Node) -> Any:
        if node.op not in _VIEWS or not (x := self.new(node["x"])).constant or syms(list(node.args.values())):
            return None
        if x.is_trainable and not self._are_apart(self._readers[node["x"]]):
            return None
        made = _VIEWS[node.op](x.constant, node)
        return [
            constant(entry, x.name, x.is_trainable) for entry in ([made] if isinstance(made, Entry) else made)
        ]

    def _are_apart(self, readers: list[Node]) -> bool:
        """Whether no two read the same element."""
        if len(readers) == 1:
            return True
        if any(node.op != "select" or not isinstance(node["position"], int) for node in readers):
            return False
        places = {node["position"] % node["x"].shape[node["axis"]] for node in readers}
        return len({node["axis"] for node in readers}) == 1 and len(places) == len(readers)


def _slice(entry: Entry, node: Node) -> Entry:
    for axis, bounds in enumerate(node["index"]):
        entry = steps.slice_axis(entry, axis, slice(*bounds))
    return entry


def _select(entry: Entry, node: Node) -> Entry:
    part = steps.slice_axis(entry, node["axis"], slice(node["position"], node["position"] + 1 or None))
    return steps.reshape(part, node.output.shape)  # type: ignore[arg-type]


_VIEWS: dict[str, Callable[[Entry, Node], Entry | list[Entry]]] = {
    "reshape": lambda entry, node: steps.reshape(entry, node["shape"]),
    "transpose": lambda entry, node: steps.transpose(entry, node["order"]),
    "flip": lambda entry, node: steps.flip(entry, node["axes"]),
    "slice": _slice,
    "select": _select,
    "split": lambda entry, node: steps.split(entry, node["axis"], node["count"]),
}
