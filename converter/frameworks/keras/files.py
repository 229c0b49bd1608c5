"""The names under which Keras's own loaders look for a model's variables."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import h5py
import numpy as np

from converter.frameworks.keras.templates import TOP_LEVEL
from converter.proof.calling import replaced


def native_names(model: Any) -> dict[str, Any]:
    """As in a `.weights.h5` file. Keras saves a number in each variable's place, and so shows its name."""
    variables: list[Any] = []

    def numbering(save: Callable[[Any], None]) -> Callable[[Any], None]:
        def save_numbers(store: Any) -> None:
            own: dict[str, Any] = {}
            save(own)
            for name, variable in own.items():
                store[name] = np.array(len(variables))
                variables.append(variable)

        return save_numbers

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for layer in model._flatten_layers():
            stack.enter_context(replaced(layer, "save_own_variables", numbering(layer.save_own_variables)))
        # Training state is no part of a port.
        for state in filter(None, [getattr(model, "optimizer", None), *model.metrics]):
            stack.enter_context(replaced(state, "save_own_variables", lambda store: None))
        path = os.path.join(folder, "names.weights.h5")
        model.save_weights(path)
        with h5py.File(path, "r") as file:
            names: list[str] = []
            file.visit(names.append)
            numbers = {int(file[name][()]): name for name in names if isinstance(file[name], h5py.Dataset)}
    return {numbers[number]: variable for number, variable in enumerate(variables)}


def legacy_names(model: Any) -> dict[str, Any]:
    """As in a `.h5` file, which has a group for each of the model's own layers, and goes by order in it."""
    groups = {layer.name: layer.trainable_weights + layer.non_trainable_weights for layer in model.layers}
    groups[TOP_LEVEL] = model._trainable_variables + model._non_trainable_variables
    names = {}
    for group, variables in groups.items():
        is_plain = len({variable.name for variable in variables}) == len(variables)
        for position, variable in enumerate(variables):
            names[f"{group}/{variable.name}" if is_plain else f"{group}/{variable.name}_{position}"] = (
                variable
            )
    return names
