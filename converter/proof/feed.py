"""The inputs for one run of both models."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from converter.tensor import Array, Shape

# Noise, then what images are scaled to, then raw pixels, then a quiet sound.
RANGES = ("normal", "unit", "pixels", "quiet")


class Recipe(NamedTuple):
    """How a feed was made, but for its shapes.

    Attributes:
        moves: for each input whose channels the port wants elsewhere, the axis from and the axis to.
        omitted: the inputs that the port is not given.
        settings: the chosen values of flags and of single integers.
    """

    moves: Mapping[str, tuple[int, int]] = MappingProxyType({})
    omitted: frozenset[str] = frozenset()
    settings: Mapping[str, int] = MappingProxyType({})
    range: str = RANGES[0]


class Feed(NamedTuple):
    """The same inputs for both models, by their ONNX names. `is_noisy` says that the graph draws noise."""

    onnx: dict[str, Array]
    ported: dict[str, Array]
    recipe: Recipe = Recipe()
    is_noisy: bool = False

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: array.shape for name, array in self.onnx.items()}
