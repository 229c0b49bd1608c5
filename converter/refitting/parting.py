"""Exporters store equal parameters once. To tell them apart again, each reader gets a copy of its own."""

from __future__ import annotations

import copy
from collections import ChainMap, Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import NamedTuple

from converter.graph import build_graph
from converter.reader import Graph, Model, Node
from converter.refitting.comparing import are_same, is_uniform
from converter.tensor import Entry, MappedFile, Tensor

# These take only a shape or a type from their last input.
_SHAPE_READERS = ("Shape", "Size", "CastLike")
_SMALL_BYTES = 1 << 16


class Use(NamedTuple):
    """An input of a node; or, without a node, an output of a graph. `home` is the tensor's graph."""

    home: Graph
    node: Node | None
    position: int = 0


class Copy(NamedTuple):
    original: str
    node: Node
    position: int


class Parted(NamedTuple):
    """`model` computes what the file does. It has the `copies` too, which the file does not have yet."""

    model: Model
    copies: Mapping[str, Copy]

    def original(self, name: str) -> str:
        return self.copies[name].original if name in self.copies else name

    def origin(self, entry: Entry) -> Hashable:
        """The same for an entry of the file and for its counterpart here."""
        return tuple(dict.fromkeys(map(self.original, entry.sources))), entry.tensor.shape

    def families(self) -> dict[str, list[str]]:
        """By original: itself, and its copies."""
        found: dict[str, list[str]] = {}
        for name, (original, *_) in self.copies.items():
            found.setdefault(original, [original]).append(name)
        return found

    def merged(self, new: Mapping[str, Tensor]) -> dict[str, str]:
        """The copies that differ from their original now, each with the first that has its values."""
        firsts = {}
        for family in self.families().values():
            alike: dict[bytes, dict[str, Tensor]] = {}
            for name in family:
                tensor = new.get(name) or self.model.tensors[family[0]]
                # A merged bias may have thousands of readers, too many to compare in pairs.
                distinct = alike.setdefault(
                    b"".join(tensor.blocks()) if tensor.nbytes <= _SMALL_BYTES else b"", {}
                )
                first = next((other for other, held in distinct.items() if are_same(held, tensor)), name)
                distinct.setdefault(first, tensor)
                firsts[name] = first
        return {name: first for name, first in firsts.items() if first in self.copies}


def shared_tensors(model: Model) -> dict[str, int]:
    """The float tensors that have several readers and may be parted, and how many readers.

    A scale may not if it has more readers than weights: all who read one weight's codes need the same scale.
    """
    shared = {name: len(uses) for name, uses in _uses(model).items() if len(uses) > 1}
    if not (shared and any(tensor.dtype.bits <= 8 and tensor.size > 1 for tensor in model.tensors.values())):
        return shared
    served = Counter(
        name for entry in build_graph(model).dequantized.values() for name in {*entry.sources[1:]}
    )
    return {name: readers for name, readers in shared.items() if readers <= served.get(name, readers)}


def likely_merged(model: Model, shared: Collection[str]) -> set[str]:
    """Parameters that were never trained hold one value throughout. Others are shared on purpose, mostly."""
    return {name for name in shared if is_uniform(model.tensors[name])}


def parted(model: Model, names: Collection[str]) -> Parted:
    if not names:
        return Parted(model, {})
    twin, copies = Model(MappedFile(model.data), model.label, model.path, model.folder), {}
    twin.is_text = model.is_text
    graphs = [graph for root in _roots(twin) for graph in root.graphs()]
    taken = {*twin.tensors, *(name for graph in graphs for name in _names_in(graph))}
    for original, uses in _uses(twin).items():
        free = (name for number in count(2) if (name := f"{original}__{number}") not in taken)
        for home, node, position in sorted(uses, key=lambda use: use.node is not None)[1:]:
            if node and original in names:
                tensor = copy.copy(twin.tensors[original])
                tensor.name = node.inputs[position] = name = next(free)
                twin.tensors[name] = home.initializers[name] = tensor
                copies[name] = Copy(original, node, position)
    for graph in graphs:
        for name in (name for name, member in vars(Graph).items() if isinstance(member, cached_property)):
            vars(graph).pop(name, None)
    return Parted(twin, copies)


def _roots(model: Model) -> list[Graph]:
    return [model.graph, *(function.body for function in model.functions)]


def _names_in(graph: Graph) -> Iterator[str]:
    yield from graph.initializers
    yield from (value.name for value in graph.all_inputs)
    yield from (name for node in graph.nodes for name in node.outputs)


def _uses(model: Model) -> dict[str, list[Use]]:
    uses: dict[str, list[Use]] = {}

    def visit(graph: Graph, outer: ChainMap[str, tuple[Tensor, Graph] | None]) -> None:
        scope = outer.new_child(dict.fromkeys(_names_in(graph)))
        scope.update({name: (each, graph) for name, each in (graph.constants | graph.initializers).items()})

        def note(name: str, node: Node | None, position: int = 0) -> None:
            if name and (found := scope.get(name)) and found[0].dtype.is_float and found[0].size:
                uses.setdefault(found[0].name, []).append(Use(found[1], node, position))

        for node in graph.nodes:
            for position, name in enumerate(node.inputs[: -1 if node.op_type in _SHAPE_READERS else None]):
                note(name, node, position)
            for subgraph in node.subgraphs:
                visit(subgraph, scope)
        for value in graph.outputs:
            note(value.name, None)

    for root in _roots(model):
        visit(root, ChainMap())
    return {name: found for name, found in uses.items() if name in model.tensors}
