"""Infers the framework of a template, where its parameter names and shapes settle it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from converter.errors import MatchError
from converter.layers import Layer, Network
from converter.mapping.layout import TRANSPOSED, Layout
from converter.mapping.target import Target
from converter.tensor import Entry


def infer_layout(network: Network, target: Target, layouts: Iterable[Layout]) -> Layout:
    # One layer of each kind and shape says all there is to say.
    samples = {
        (layer.kind, *(entry.tensor.shape for entry in layer.tensors.values())): layer
        for layer in network.layers
    }
    scores, matrices = {}, {}
    for layout in layouts:
        slots = [(layout.dotted(slot.name).rpartition(".")[2], slot.shape) for slot in target.slots]
        written = list(_written(samples.values(), layout))
        shaped = {(name, entry.tensor.shape) for name, entry in written}
        names = {name for roles in layout.names.values() for name in roles.values()}
        names.update(layout.counters, (name for name, _ in written))
        scores[layout] = sum(name in names for name, _ in slots), sum(slot in shaped for slot in slots)
        matrices[layout] = {_arrangement(entry) for _, entry in written if entry.tensor.ndim > 1}
    best = [layout for layout, score in scores.items() if score == max(scores.values())]
    # Of one framework's layouts, the first is the plain one.
    best = list({layout.metadata_format: layout for layout in reversed(best)}.values())[::-1]
    if any(matrices[layout] != matrices[best[0]] for layout in best):
        choices = " or ".join(layout.name for layout in best)
        raise MatchError(f"its parameter names and shapes do not tell the framework; pass --layout {choices}")
    return best[0]


def _written(layers: Iterable[Layer], layout: Layout) -> Iterator[tuple[str, Entry]]:
    for layer in layers:
        for variant in {None, *layout.variants.get(layer.kind, ())} - {TRANSPOSED}:
            with suppress(ValueError):
                for name, entry in layout.parameters(layer, variant).items():
                    yield layout.dotted(name).rpartition(".")[2], entry


def _arrangement(entry: Entry) -> object:
    orders = tuple(tuple(step.argument) for step in entry.history if step.op in ("transpose", "flip"))
    return entry.sources, entry.tensor.shape, orders
