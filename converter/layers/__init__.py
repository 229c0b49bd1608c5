"""What the weights are for. The quirks of exporters end here."""

from converter.layers.finding import Network, find_layers
from converter.layers.layer import Layer

__all__ = ["Layer", "Network", "find_layers"]
