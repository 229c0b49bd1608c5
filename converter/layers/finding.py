"""Groups a model's weights into layers."""

from __future__ import annotations

from converter.layers.layer import Layer
from converter.reader import Model


class Network:
    def __init__(self) -> None:
        self.layers: list[Layer] = []


def find_layers(model: Model) -> Network:
    return Network()
