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
    from converter.api.diff import Diff, TensorDiff, diff
    from converter.api.generate import Generation, generate
    from converter.api.inspect import Inspection, inspect
    from converter.api.load import load
    from converter.api.load_into import load_into
    from converter.api.match import match
    from converter.api.refit import Refit, refit
    from converter.api.verify import Verification, verify
    from converter.batches.api import Batch, batch
    from converter.batches.job import JobResult
    from converter.mapping.match import Match
    from converter.reader import Graph, Model, Node, ValueInfo
    from converter.tensor import DType, Tensor
    from converter.writers import Contents, Writer

_HOMES = {
    "batches.api": ("Batch", "batch"),
    "batches.job": ("JobResult",),
    "api.convert": ("Conversion", "convert"),
    "api.diff": ("Diff", "TensorDiff", "diff"),
    "api.generate": ("Generation", "generate"),
    "api.inspect": ("Inspection", "inspect"),
    "api.load": ("load",),
    "api.load_into": ("load_into",),
    "api.match": ("match",),
    "api.refit": ("Refit", "refit"),
    "api.verify": ("Verification", "verify"),
    "mapping.match": ("Match",),
    "reader": ("Graph", "Model", "Node", "ValueInfo"),
    "tensor": ("DType", "Tensor"),
    "writers": ("Contents", "Writer"),
}

__all__ = [
    "Batch",
    "ConfigError",
    "Contents",
    "Conversion",
    "ConversionError",
    "DType",
    "Diff",
    "Generation",
    "Graph",
    "Inspection",
    "JobResult",
    "Match",
    "MatchError",
    "MissingExtraError",
    "Model",
    "ModelError",
    "Node",
    "OutputError",
    "Refit",
    "Tensor",
    "TensorDiff",
    "ValueInfo",
    "Verification",
    "WeightportError",
    "Writer",
    "__version__",
    "batch",
    "convert",
    "diff",
    "generate",
    "inspect",
    "load",
    "load_into",
    "match",
    "refit",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"converter.{module}"), name)
        raise AttributeError(f"module 'converter' has no attribute {name!r}")

    def __dir__():
        return __all__
