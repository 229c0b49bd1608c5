"""Recognisers, one file for each family of layers. A new kind adds its op types to `RECOGNISERS`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from converter.graph import Op
from converter.layers.kinds import (
    conv,
    decomposed_norms,
    embedding,
    frozen_norms,
    linear,
    norms,
    prelu,
    recurrent,
)
from converter.layers.use import LayerUse

RECOGNISERS: dict[str, Callable[[Op], Iterable[LayerUse]]] = {
    **conv.RECOGNISERS,
    **linear.RECOGNISERS,
    **norms.RECOGNISERS,
    **decomposed_norms.RECOGNISERS,
    **frozen_norms.RECOGNISERS,
    **prelu.RECOGNISERS,
    **embedding.RECOGNISERS,
    **recurrent.RECOGNISERS,
}
