"""weightport: get weights out of ONNX and into PyTorch, Keras, Flax or MLX.

Names are imported on first use, because imports are most of a small job's time.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from converter.errors import (
    ConfigError,
    ConversionError,
    MatchError,
    MissingExtraError,
    ModelError,
    OutputError,
    WeightportError,
)
from converter.version import __version__

if TYPE_CHECKING:
    from converter.api.convert import Conversion, convert
    from converter.api.load import load
    from converter.reader import Graph, Model, Node, ValueInfo
    from converter.tensor import DType, Tensor
    from converter.writers import Contents, Writer

_HOMES = {
    "api.convert": ("Conversion", "convert"),
    "api.load": ("load",),
    "reader": ("Graph", "Model", "Node", "ValueInfo"),
    "tensor": ("DType", "Tensor"),
    "writers": ("Contents", "Writer"),
}

__all__ = [
    "ConfigError",
    "Contents",
    "Conversion",
    "ConversionError",
    "DType",
    "Graph",
    "MatchError",
    "MissingExtraError",
    "Model",
    "ModelError",
    "Node",
    "OutputError",
    "Tensor",
    "ValueInfo",
    "WeightportError",
    "Writer",
    "__version__",
    "convert",
    "load",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"converter.{module}"), name)
        raise AttributeError(f"module 'converter' has no attribute {name!r}")

    def __dir__():
        return __all__
