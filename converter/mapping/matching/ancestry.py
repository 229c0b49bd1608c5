"""Which sources run before which. The dataflow knows this of layers, and a layer can be several sources."""

from __future__ import annotations

from collections.abc import Sequence

from converter.layers.kinds import Found
from converter.mapping.matching.dataflow import Dataflow
from converter.mapping.matching.sources import Source


def link(sources: Sequence[Source], uses: Sequence[Found], dataflow: Dataflow) -> None:
    """Numbers the sources, and gives each its `ancestors` and `descendants`."""
    position = {use: at for at, use in enumerate(uses)}
    own = [0] * len(position)
    for index, source in enumerate(sources):
        source.index = index
        own[position[source.use]] |= 1 << index
    of_use = [dataflow.ancestors(use.ops[0]) for use in uses]
    parents = [list(nearest(mask, of_use)) for mask in of_use]
    above, below = [0] * len(own), [0] * len(own)
    for at, direct in enumerate(parents):
        for parent in direct:
            above[at] |= above[parent] | own[parent]
    for at in reversed(range(len(own))):
        for parent in parents[at]:
            below[parent] |= below[at] | own[at]
    for source in sources:
        source.ancestors, source.descendants = above[position[source.use]], below[position[source.use]]
        if host := source.folded_into:
            source.ancestors |= 1 << host.index
            host.descendants |= 1 << source.index


def nearest(mask: int, ancestors: Sequence[int]) -> list[int]:
    """The members of a set that are no ancestors of another member."""
    found = []
    while mask:
        found.append(mask.bit_length() - 1)
        mask &= ~(ancestors[found[-1]] | 1 << found[-1])
    return found
