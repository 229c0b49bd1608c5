"""Groups a model's weights into layers, and accounts for the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from converter.graph import MALFORMED, FloatGraph, Op, build_graph
from converter.graph.feature_maps import UNKNOWN_SEGMENTS, is_plain
from converter.layers.exporters import Traces
from converter.layers.kinds import RECOGNISERS
from converter.layers.kinds.cells import find_cells
from converter.layers.layer import Layer
from converter.layers.leftovers import Leftovers, sort_leftovers
from converter.layers.names import name_layers
from converter.layers.numbering import in_numbering_order, leaves_named_weights_alone
from converter.layers.originals import restore_parameters
from converter.layers.refusals import refusals
from converter.layers.use import LayerUse
from converter.reader import Model
from converter.tensor import Entry, Tensor


class Network:
    """A model seen as layers. Nothing changes it once it is made.

    Attributes:
        uses: every use of a layer, in execution order.
        loose, first_reader, left_out: as in `Leftovers`.
        problems: why a layout cannot convert some of the weights.
    """

    def __init__(
        self,
        graph: FloatGraph,
        uses: Sequence[LayerUse],
        leftovers: Leftovers,
        problems: Sequence[str],
        tensors: Mapping[str, Tensor],
        traces: Traces,
    ) -> None:
        self.graph, self.uses, self.problems, self.traces = graph, uses, problems, traces
        self.loose, self.first_reader, self.left_out = leftovers
        self._tensors = tensors

    @property
    def layers(self) -> list[Layer]:
        """Each layer once, however often it is called."""
        return [use.layer for use in self.uses if use.repeats is None]

    @cached_property
    def cells(self) -> list[LayerUse]:
        """The recurrent cells that are spelled out. `uses` has their products as linear layers."""
        cells = list(find_cells(self.graph))
        for cell in cells:
            cell.describe()
        name_layers(cells, self.traces, {})
        return cells

    def parts_of(self, cell: LayerUse) -> list[LayerUse]:
        """The layers that hold a cell's weights."""
        sources = set(cell.layer.sources)
        return [use for use in self.uses if not sources.isdisjoint(use.layer.sources)]

    def with_cell(self, cell: LayerUse) -> Network:
        """The cell counts as a layer, in the place of its parts."""
        sources, parts = set(cell.layer.sources), set(self.parts_of(cell))
        uses = [cell, *(use for use in self.uses if use not in parts)]
        loose = {name: entry for name, entry in self.loose.items() if entry.sources[0] not in sources}
        return self._with(uses=sorted(uses, key=lambda use: use.ops[0].index), loose=loose)

    def keeping(self, names: Iterable[str]) -> Network:
        """These count as loose weights after all, if they were left out."""
        kept = {name: Entry(self._tensors[name], (name,)) for name in names if name in self.left_out}
        left_out = {name: reason for name, reason in self.left_out.items() if name not in kept}
        return self._with(loose={**self.loose, **kept}, left_out=left_out)

    def _with(self, **changes: object) -> Network:
        other = object.__new__(Network)
        vars(other).update(vars(self), **changes)
        return other


def find_layers(model: Model, named: Collection[str] = ()) -> Network:
    """`named` are the names in a config."""
    graph, traces, named = build_graph(model), Traces(model), set(named)
    found = sorted(_recognise(graph), key=lambda use: use.ops[0].index)
    uses = [
        use
        for use in found
        if use.layer.tensors and (not named or leaves_named_weights_alone(use, named, graph))
    ]
    inside = {op for use in uses for op in use.ops}
    for use in uses:
        use.describe()
        # A loose weight for each feature would have to be permuted as well.
        if not inside.issuperset(use.input.per_feature_ops) and not is_plain(use.input):
            use.input.segments = UNKNOWN_SEGMENTS
    bodies = [body for op in graph.ops if op.type == "If" for body in op.bodies.values()]
    name_layers(in_numbering_order(uses), traces, {op: body for body in bodies for op in body.ops})
    for use in uses:
        restore_parameters(use, traces)
    neutral = {source for use in found for source in use.neutral}
    leftovers = sort_leftovers(model, graph, uses, neutral, traces, named)
    problems = [*graph.problems, *refusals(model, graph, leftovers.loose, named)]
    return Network(graph, uses, leftovers, problems, model.weights, traces)


def _recognise(graph: FloatGraph) -> Iterator[LayerUse]:
    claimed: set[Op] = set()
    for op in graph.ops:
        if op.type not in RECOGNISERS or op in claimed or op.domain:
            continue
        try:
            found = list(RECOGNISERS[op.type](op))
        except MALFORMED:
            continue
        # An empty or integer tensor is nothing that a framework's layer could load.
        tensors = [entry.tensor for use in found for entry in use.layer.tensors.values()]
        is_sound = all(tensor.size and tensor.dtype.is_float for tensor in tensors)
        # A norm of a constant is a step in working out a weight.
        is_sound &= not any(use.input.constant and use.late_roles for use in found)
        if is_sound and claimed.isdisjoint(part for use in found for part in use.ops):
            claimed.update(part for use in found for part in use.ops)
            yield from found
