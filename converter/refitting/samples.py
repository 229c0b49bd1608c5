"""Real inputs, cut into batches that a model takes, and the statistics of what flows from them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from converter.checkpoints import open_checkpoint
from converter.errors import ConfigError
from converter.proof.given import Trial, check_trial, given_arrays
from converter.proof.roles import InputRole, is_fixed
from converter.reader import Model
from converter.tensor import Array
from converter.text import listed

_ELEMENTS_AT_ONCE = 1 << 18


class Moments:
    """The mean and the variance of each channel, as training mode computes them."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self._squares = np.zeros(())

    @property
    def variance(self) -> Array:
        return self._squares / self.count

    def add(self, values: Array, axis: int) -> None:
        rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).astype(np.float64)
        if not (count := rows.shape[1]):
            return
        mean, total = rows.mean(1), self.count + count
        between = (mean - self.mean) ** 2 * self.count * count / total
        self._squares = self._squares + rows.var(1) * count + between
        self.mean, self.count = self.mean + (mean - self.mean) * count / total, total


class Samples:
    """`given` is what `inputs` may be, but must cover every input, and may hold many batches."""

    def __init__(self, given: Any, models: Sequence[Model]) -> None:
        self.label = os.fspath(given) if isinstance(given, str | os.PathLike) else "calibrate"
        self._arrays: dict[Model, dict[str, Array]] = {}
        if models[1:] and isinstance(given, str | os.PathLike):
            given = {name: tensor.numpy() for name, tensor in open_checkpoint(given).tensors.items()}
        if models[1:] and not isinstance(given, Mapping):
            raise ConfigError("with several ONNX files, give the inputs to calibrate on by name")
        for model in models:
            names = [value.name for value in model.inputs]
            own = {name: given[name] for name in names if name in given} if models[1:] else given
            arrays = self._arrays[model] = given_arrays(model, Trial(own))
            if missing := [name for name in names if name not in arrays]:
                raise ConfigError(f"{self.label}: calibration needs real values for {listed(missing)} too")
            if any(not array.size for array in arrays.values() if array.ndim and not len(array)):
                raise ConfigError(f"{self.label}: it holds no samples")
            check_trial(model, Trial(next(self.batches(model, {}))))

    def batches(self, model: Model, roles: Mapping[str, InputRole]) -> Iterator[dict[str, Array]]:
        """An open first axis is cut only if a conv shows that it counts samples, and not steps in time."""
        arrays, first = self._arrays[model], model.inputs[0] if model.inputs else None
        if first is None or not first.shape or arrays[first.name].ndim != len(first.shape):
            yield arrays
            return
        count = size = len(arrays[first.name])
        if isinstance(stated := first.shape[0], int) and is_fixed(stated):
            size = count if count % stated else stated
        elif first.name in roles and roles[first.name].channel_axis is not None:
            size = max(_ELEMENTS_AT_ONCE * count // max(arrays[first.name].size, 1), 1)
        for start in range(0, count, size):
            yield {
                name: array[start : start + size] if array.shape[:1] == (count,) else array
                for name, array in arrays.items()
            }
