"""The user's model as an object in memory: one adapter for each framework."""

from __future__ import annotations

import importlib
import sys

from converter.errors import ConfigError
from converter.proof.live import LiveModel

# Keras comes first: on its PyTorch or NNX backend, a layer is that framework's module too.
_ADAPTERS = (
    ("keras", "Layer", "keras.live", "KerasModel"),
    ("torch.nn", "Module", "pytorch.live", "PyTorchModel"),
    ("flax.nnx", "Module", "flax.live", "FlaxModel"),
    ("flax.linen", "Module", "flax.linen", "LinenModel"),
    ("mlx.nn", "Module", "mlx.live", "MlxModel"),
)


def adapt(model: object) -> LiveModel:
    """Wrap a PyTorch, Keras 3, Flax or MLX model. No other framework gets imported."""
    for framework, base, file, adapter in _ADAPTERS:
        if _is_instance(model, framework, base):
            live: LiveModel = getattr(importlib.import_module(f"converter.frameworks.{file}"), adapter)(model)
            return live
    found = f"the class {model.__name__} itself" if isinstance(model, type) else type(model).__name__
    raise ConfigError(f"expected a PyTorch, Keras 3, Flax or MLX model, but got {found}")


def _is_instance(model: object, framework: str, base: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(framework), base, ()))
