"""What the user says about a trial run, checked against the model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from converter.checkpoints import open_checkpoint
from converter.errors import ConfigError
from converter.proof.roles import is_fixed
from converter.reader import Model, ValueInfo
from converter.tensor import Array, Shape
from converter.text import suggestion


class Trial(NamedTuple):
    """The user's options.

    Attributes:
        inputs: arrays as the ONNX model takes them: by name, as a tuple, just one, or a file of them.
        shapes: by name, the shapes of inputs to make up. "" names a model's only input.
        outputs: the names of the ONNX outputs to compare. The default is all.
    """

    inputs: Any = None
    shapes: Mapping[str, Sequence[int]] | None = None
    outputs: Sequence[str] | None = None
    seed: int = 0

    @property
    def chosen_outputs(self) -> Sequence[str]:
        return [self.outputs] if isinstance(self.outputs, str) else self.outputs or ()


def check_trial(model: Model, trial: Trial) -> None:
    known_shapes(model, trial, given_arrays(model, trial))
    names = [value.name for value in model.outputs]
    for name in trial.chosen_outputs:
        if name not in names:
            raise ConfigError(f"{model.label}: there is no output {name!r}{suggestion(name, names)}")


def given_arrays(model: Model, trial: Trial) -> dict[str, Array]:
    inputs = trial.inputs
    if isinstance(inputs, str | os.PathLike):
        inputs = {name: tensor.numpy() for name, tensor in open_checkpoint(inputs).tensors.items()}
        if len(inputs) == len(model.inputs) == 1:
            inputs = tuple(inputs.values())
    if inputs is not None and not isinstance(inputs, Mapping):
        arrays = inputs if isinstance(inputs, tuple | list) else [inputs]
        if len(arrays) > (count := len(model.inputs)):
            raise ConfigError(f"{model.label}: got {len(arrays)} inputs, but the model takes {count}")
        inputs = {value.name: array for value, array in zip(model.inputs, arrays)}
    return {name: typed(model, _declared(model, name), array) for name, array in (inputs or {}).items()}


def known_shapes(model: Model, trial: Trial, arrays: Mapping[str, Array]) -> dict[str, Shape]:
    shapes = dict(trial.shapes or {})
    if "" in shapes:
        if len(model.inputs) != 1:
            raise ConfigError(f"{model.label}: the model has several inputs; write --shape NAME=1,8")
        shapes[model.inputs[0].name] = shapes.pop("")
    known = {name: tuple(shape) for name, shape in shapes.items()}
    known |= {name: array.shape for name, array in arrays.items()}
    for name, shape in known.items():
        _check_shape(model, _declared(model, name), shape)
    return known


def typed(model: Model, value: ValueInfo, array: Any) -> Array:
    if value.kind != "tensor" or value.dtype is None or value.dtype.is_string:
        raise ConfigError(f"{model.label}: input {value.name!r} is {value.type}, not a tensor of numbers")
    found = np.asarray(array)
    if found.dtype.kind in "OSU" or (found.dtype.kind == "f" and not value.dtype.is_float):
        raise ConfigError(f"{model.label}: input {value.name!r} is {value.type}, but got {found.dtype}")
    return np.asarray(found, value.dtype.numpy(), order="C")


def _declared(model: Model, name: str) -> ValueInfo:
    declared = {value.name: value for value in model.inputs}
    if name not in declared:
        raise ConfigError(f"{model.label}: there is no input {name!r}{suggestion(name, declared)}")
    return declared[name]


def _check_shape(model: Model, value: ValueInfo, shape: Shape) -> None:
    dims = shape if value.shape is None else value.shape
    if len(dims) != len(shape) or any(n < 0 or (is_fixed(dim) and dim != n) for dim, n in zip(dims, shape)):
        hint = "; use ONNX's axis order, whatever your model's" if len(shape) > 2 else ""
        raise ConfigError(
            f"{model.label}: input {value.name!r} is {value.type}, but got shape {list(shape)}{hint}"
        )
