"""Infers the framework of a template, where its parameter names and shapes settle it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from converter.errors import MatchError
from converter.frameworks import LAYOUTS
from converter.frameworks.pytorch.layout import BATCH_COUNTER
from converter.layers import Network
from converter.mapping.layout import Layout
from converter.mapping.target import Target


def infer_layout(network: Network, target: Target) -> Layout:
    slots = [(slot.name.rpartition(".")[2].removeprefix("in_proj_"), slot.shape) for slot in target.slots]
    # One layer of each kind and shape says all there is to say.
    samples = {
        (layer.kind, *(entry.tensor.shape for entry in layer.tensors.values())): layer
        for layer in network.layers
    }

    def written(layout: Layout) -> Iterator[tuple[str, tuple[int, ...], tuple[str, ...]]]:
        for layer in samples.values():
            for variant in (None, *layout.variants.get(layer.kind, ())):
                if variant == "transposed":
                    continue
                with suppress(ValueError):
                    for name, entry in layout.parameters(layer, variant).items():
                        yield name.rpartition(".")[2], entry.tensor.shape, entry.steps

    outputs = {layout: set(written(layout)) for name, layout in LAYOUTS.items() if name != "flax-linen"}
    scores = {}
    for layout, output in outputs.items():
        names = {name for roles in layout.names.values() for name in roles.values()}
        names.update(name for name, _, _ in output)
        if layout.name == "pytorch":
            names.add(BATCH_COUNTER)
        shaped = {(name, shape) for name, shape, _ in output}
        scores[layout] = sum(name in names for name, _ in slots), sum(slot in shaped for slot in slots)
    best = [layout for layout in outputs if scores[layout] == max(scores.values())]
    results = [{(shape, steps) for _, shape, steps in outputs[layout] if len(shape) > 1} for layout in best]
    if any(result != results[0] for result in results):
        choices = " or ".join(layout.name for layout in best)
        raise MatchError(f"its parameter names and shapes do not tell the framework; pass --layout {choices}")
    return best[0]
