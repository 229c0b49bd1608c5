"""What the weights are for, and the names that they had before the export."""

from converter.layers.finding import Network, find_layers
from converter.layers.layer import Layer, NamedBy
from converter.layers.use import LayerUse

__all__ = ["Layer", "LayerUse", "NamedBy", "Network", "find_layers"]
