"""Options for a recurrent layer, which counts as one site. The layouts know each framework's gates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import NamedTuple

from converter.graph import FloatGraph
from converter.graph.op_types import RECURRENT_OPS
from converter.layers import Layer, find_layers
from converter.layers.layer import RECURRENT
from converter.lockstep.filling import Piece, Pieces
from converter.lockstep.spots import Spot
from converter.lockstep.turn import Claim, Option, Outcome, Turn, node_name
from converter.mapping.gates import directions
from converter.mapping.layout import Layout
from converter.mapping.porting.affine import set_bias
from converter.mapping.target import Slot
from converter.reader import Model, Node
from converter.tensor import Entry


class _Cell(NamedTuple):
    """One direction, with its parameters under the framework's names, for each of the framework's classes."""

    nodes: frozenset[Node]
    direction: int
    forms: list[Mapping[str, Entry]]


class Cells:
    def __init__(self, model: Model, graph: FloatGraph, layout: Layout) -> None:
        self._model, self._graph = model, graph
        self._layout = layout
        self.obstacles: dict[Node, str] = {}

    @cached_property
    def _cells(self) -> dict[Node, list[_Cell]]:
        found: dict[Node, list[_Cell]] = {}
        types = {op.type for op in self._graph.ops}
        if types.isdisjoint(RECURRENT_OPS) and not types.issuperset(["Sigmoid", "Tanh"]):
            return found
        network = find_layers(self._model)
        for use in (*network.uses, *network.cells):
            layer, nodes = use.layer, frozenset(op.node for op in use.ops)
            if layer.kind not in RECURRENT:
                continue
            try:
                cells = [_Cell(nodes, at, forms) for at, forms in enumerate(self._forms(layer))]
            except ValueError as error:
                self.obstacles |= dict.fromkeys(nodes, str(error))
                continue
            for node in nodes:
                found.setdefault(node, []).extend(cells)
        return found

    def _forms(self, layer: Layer) -> Iterator[list[Mapping[str, Entry]]]:
        biased = layer.copy()
        set_bias(biased, True)
        for direction in directions(biased):
            variants = (*self._layout.variants.get(layer.kind, ()), None)
            yield [self._layout.cell(direction, variant) for variant in variants]

    def options(self, turn: Turn) -> Iterator[Option]:
        if not self._cells and not self.obstacles:
            return
        fitting: dict[tuple[frozenset[Node], int], tuple[Claim, Pieces]] = {}
        for site in turn.nearby:
            node = site.node.origin and site.node.origin.node
            if node in self.obstacles:
                turn.remarks.append(self.obstacles[node])
            for cell in self._cells.get(node, ()):
                claim = Claim(turn.stage.onnx.sites[site.node][0], frozenset([cell.direction]))
                found = (_pieces(turn.key, form, turn.stage.filling.slots) for form in cell.forms)
                if (cell.nodes, cell.direction) not in fitting and (
                    pieces := next(filter(None, found), None)
                ):
                    fitting[cell.nodes, cell.direction] = claim, pieces
        free = [(claim, pieces) for claim, pieces in fitting.values() if turn.is_available(claim)]
        turn.rivals |= {claim for claim, _ in free}
        for rank, (claim, pieces) in enumerate(free):
            evidence = f"later values agree with {node_name(claim.site)}"
            spot = Spot(tuple(claim.site.node.outputs))
            yield Option(("cell", rank), partial(Outcome, pieces, evidence, (claim,), spot))


def _pieces(key: str, form: Mapping[str, Entry], slots: Mapping[str, Slot]) -> Pieces | None:
    """The cell's other parameters have the same words around their names as the one that was met."""
    name = max(
        (name for name in form if name in key), key=lambda n: (key.rindex(n) + len(n), len(n)), default=""
    )
    if not name:
        return None
    before, _, after = key.rpartition(name)
    pieces = {}
    for name, entry in form.items():
        slot = slots.get(before + name + after)
        if slot and slot.shape == entry.tensor.shape:
            pieces[slot.key] = Piece(entry)
        elif slot or (entry.tensor.ndim > 1 and "bias" not in name):
            return None
    return pieces
