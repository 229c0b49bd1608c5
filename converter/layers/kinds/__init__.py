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
from converter.layers.kinds.found import Found

RECOGNISERS: dict[str, Callable[[Op], Iterable[Found]]] = {
    **conv.RECOGNISERS,
    **linear.RECOGNISERS,
    **norms.RECOGNISERS,
    **decomposed_norms.RECOGNISERS,
    **frozen_norms.RECOGNISERS,
    **prelu.RECOGNISERS,
    **embedding.RECOGNISERS,
    **recurrent.RECOGNISERS,
}

__all__ = ["RECOGNISERS", "Found"]
