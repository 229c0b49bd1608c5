"""What NNX and linen models share: JAX's arrays, and its random functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from converter.proof import noise
from converter.proof.live import LiveModel, widened
from converter.tensor import Array


class JaxModel(LiveModel):
    def is_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array | np.ndarray)

    def to_numpy(self, value: Any) -> Array | None:
        return None if isinstance(value, jax.core.Tracer) else widened(np.array(value))

    def _to_tensor(self, array: Array) -> Any:
        return jnp.asarray(array)

    def _like(self, array: Array, old: Any) -> Any:
        return jax.device_put(array, old.sharding if getattr(old, "committed", False) else None)

    def _enter_inference(self, stack: ExitStack) -> None:
        # Accelerators otherwise multiply float32 matrices in fewer bits.
        stack.enter_context(jax.default_matmul_precision("highest"))

    def _draws(self) -> Iterable[tuple[Any, str, Callable[..., Any]]]:
        def normal(key: Any, shape: Any = (), dtype: Any = None, **_: Any) -> Any:
            return jnp.asarray(noise.normal(shape), dtype)

        def uniform(
            key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0, **_: Any
        ) -> Any:
            return jnp.asarray(noise.uniform(shape) * (maxval - minval) + minval, dtype)

        return [(jax.random, "normal", normal), (jax.random, "uniform", uniform)]
