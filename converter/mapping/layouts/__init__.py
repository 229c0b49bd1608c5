"""Each framework's parameter names, axis order and gate order: one file for each framework."""

from converter.mapping.layouts.base import Layout, Parameters
from converter.mapping.layouts.flax import Flax, FlaxLinen
from converter.mapping.layouts.keras import Keras
from converter.mapping.layouts.mlx import Mlx
from converter.mapping.layouts.pytorch import PyTorch

LAYOUTS: dict[str, Layout] = {
    layout.name: layout for layout in (PyTorch(), Keras(), Flax(), FlaxLinen(), Mlx())
}

__all__ = ["LAYOUTS", "Layout", "Parameters"]
