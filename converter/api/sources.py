"""One ONNX file or several, and the share of the user's options that each gets."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from converter.api.load import load
from converter.errors import ConfigError
from converter.reader import Model, ModelSource
from converter.tensor import Tensor
from converter.text import suggestion

if TYPE_CHECKING:
    from converter.proof.given import Trial

ModelSources: TypeAlias = "ModelSource | Sequence[ModelSource]"


def load_all(sources: ModelSources) -> list[Model]:
    if not isinstance(sources, list | tuple):
        return [load(sources)]  # type: ignore[arg-type]
    if not sources:
        raise ConfigError("the list of ONNX models is empty")
    return [load(source) for source in sources]


def prefixes(models: Sequence[Model]) -> list[str]:
    """What goes before each file's tensor names, where several files could have the same."""
    if len(models) == 1:
        return [""]
    names = [os.path.basename(model.path or "") for model in models]
    is_clear = all(names) and len(set(names)) == len(names)
    return [f"{name}:" if is_clear else f"{number}:" for number, name in enumerate(names, 1)]


def stored_tensors(models: Sequence[Model], only_weights: bool = False) -> dict[str, Tensor]:
    return {
        prefix + name: tensor
        for prefix, model in zip(prefixes(models), models)
        for name, tensor in (model.weights if only_weights else model.tensors).items()
    }


def trials_for(models: Sequence[Model], trial: Trial) -> list[Trial]:
    """Checked, and with their inputs read. Each file takes the inputs, shapes and outputs that it has."""
    from converter.proof.given import check_trial, given_arrays

    trials = _shared_out(models, trial) if len(models) > 1 else [trial]
    for model, own in zip(models, trials):
        check_trial(model, own)
    return [own._replace(inputs=given_arrays(model, own)) for model, own in zip(models, trials)]


def _shared_out(models: Sequence[Model], trial: Trial) -> list[Trial]:
    from converter.checkpoints import open_checkpoint

    inputs, shapes = {} if trial.inputs is None else trial.inputs, trial.shapes or {}
    if isinstance(inputs, str | os.PathLike):
        inputs = {name: tensor.numpy() for name, tensor in open_checkpoint(inputs).tensors.items()}
    if not isinstance(inputs, Mapping) or "" in shapes:
        raise ConfigError("with several ONNX files, give inputs and shapes by name")
    takes = [{value.name for value in model.inputs} for model in models]
    gives = [{value.name for value in model.outputs} for model in models]
    for what, names, known in (("input", [*inputs, *shapes], takes), ("output", trial.chosen_outputs, gives)):
        every = set().union(*known)
        if unknown := [name for name in names if name not in every]:
            raise ConfigError(f"no file has the {what} {unknown[0]!r}{suggestion(unknown[0], sorted(every))}")
    return [
        trial._replace(
            inputs={name: array for name, array in inputs.items() if name in taken},
            shapes={name: shape for name, shape in shapes.items() if name in taken},
            outputs=[name for name in trial.chosen_outputs if name in given],
        )
        for taken, given in zip(takes, gives)
    ]
