"""A model seen as layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from converter.graph import FloatGraph
from converter.layers.exporters import Traces
from converter.layers.kinds.cells import find_cells
from converter.layers.layer import Layer
from converter.layers.leftovers import Leftovers
from converter.layers.names import name_layers
from converter.layers.use import LayerUse
from converter.tensor import Entry, Tensor


class Network:
    """Nothing changes it once it is made.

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
