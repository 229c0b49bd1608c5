"""Keras is traced as its backend is."""

from __future__ import annotations

from collections.abc import Mapping

import keras

from converter.errors import ConfigError
from converter.lockstep.tape import Tape
from converter.proof.live import LiveModel
from converter.tensor import Array


class Tracer:
    def __init__(self, live: LiveModel) -> None:
        self._live = live
        if (backend := keras.backend.backend()) not in ("jax", "torch", "tensorflow"):
            raise ConfigError(f"Keras's {backend} backend cannot be traced; use jax, torch or tensorflow")

    def trace(self, inputs: Mapping[str, Array]) -> Tape:
        live, backend = self._live, keras.backend.backend()
        if backend == "jax":
            from converter.frameworks.flax import tracing

            return tracing.Tracer(live).trace(inputs)
        known = live.survey.parameters.items()
        values = {key: each.handle.value for key, each in known if each.slot.dtype.is_float}
        if backend == "torch":
            from converter.frameworks.pytorch.tracing import record

            return record(live, inputs, values)
        from converter.frameworks.keras.tracing_tensorflow import record_eagerly

        with live.inference():
            return record_eagerly(live, inputs, values)
