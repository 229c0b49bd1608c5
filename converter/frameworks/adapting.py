"""The user's model as an object in memory: one adapter for each framework."""

from __future__ import annotations

import importlib
import sys

from converter.errors import ConfigError
from converter.proof.live import LiveModel

# Keras comes first: on its PyTorch or NNX backend, a layer is that framework's module too.
_ADAPTERS = (
    ("keras", "Layer", "keras", "KerasModel"),
    ("torch.nn", "Module", "pytorch", "PyTorchModel"),
    ("flax.nnx", "Module", "flax", "FlaxModel"),
    ("mlx.nn", "Module", "mlx", "MlxModel"),
)


def adapt(model: object) -> LiveModel:
    """Wrap a PyTorch, Keras 3, Flax NNX or MLX model. No other framework gets imported."""
    for framework, base, file, adapter in _ADAPTERS:
        if _is_instance(model, framework, base):
            live: LiveModel = getattr(importlib.import_module(f"converter.frameworks.{file}.live"), adapter)(
                model
            )
            return live
    if _is_instance(model, "flax.linen", "Module"):
        raise ConfigError(
            f"{type(model).__name__} is a Flax linen module, which holds no weights; "
            "convert with the flax-linen layout instead, or write the model in Flax NNX"
        )
    found = f"the class {model.__name__} itself" if isinstance(model, type) else type(model).__name__
    raise ConfigError(f"expected a PyTorch, Keras 3, Flax NNX or MLX model, but got {found}")


def _is_instance(model: object, framework: str, base: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(framework), base, ()))
