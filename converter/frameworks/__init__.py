"""Each framework's parameter names, axis order and gate order: one file for each framework."""

from converter.frameworks.flax.layout import Flax, FlaxLinen
from converter.frameworks.keras.layout import Keras
from converter.frameworks.mlx.layout import Mlx
from converter.frameworks.pytorch.layout import PyTorch
from converter.mapping.layout import Layout, Parameters

LAYOUTS: dict[str, Layout] = {
    layout.name: layout for layout in (PyTorch(), Keras(), Flax(), FlaxLinen(), Mlx())
}

__all__ = ["LAYOUTS", "Layout", "Parameters"]
