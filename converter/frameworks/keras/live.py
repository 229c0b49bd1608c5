"""A live Keras 3 model, on any backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np

from converter.errors import ConfigError, ConversionError
from converter.frameworks.keras.files import legacy_names, native_names
from converter.frameworks.keras.layout import Keras
from converter.frameworks.keras.loading import load_own_file
from converter.frameworks.keras.survey import survey_of, walk
from converter.proof import noise
from converter.proof.calling import Watcher, bind, replaced
from converter.proof.failures import run_error
from converter.proof.live import LiveModel, widened
from converter.proof.survey import Survey
from converter.tensor import Array
from converter.text import listed


class KerasModel(LiveModel):
    """A parameter's handle is its variable."""

    layout = Keras()
    # A layer that no call reaches stays unbuilt.
    _was_called = False

    @property
    def is_built(self) -> bool:
        return all(layer.built for _, layer in walk(self.model, "", set()))

    def _build(self, inputs: Mapping[str, Array]) -> None:
        if self._was_called or self.is_built:
            return
        try:
            self.call(self.to_tensors(inputs))
            self._was_called = True
        except Exception as error:  # The user's code may raise anything.
            raise run_error(self.label, inputs, error) from error
        finally:
            vars(self).pop("survey", None)

    def file_keys(self, path: str | None) -> dict[str, str]:
        name = (path or ".weights.h5").lower()
        if not name.endswith((".h5", ".hdf5")):
            return super().file_keys(path)
        if not isinstance(self.model, keras.Model):
            raise ConfigError(f"{self.label} is a layer, which loads no file; wrap it in a keras.Model")
        variables = native_names(self.model) if name.endswith(".weights.h5") else legacy_names(self.model)
        keys = {id(parameter.handle): key for key, parameter in self.survey.parameters.items()}
        if strange := [name for name, variable in variables.items() if id(variable) not in keys]:
            raise ConversionError(
                f"{self.label} saves {listed(strange)}, which is none of its weights; "
                "fill the model with converter.load_into, and save it yourself"
            )
        return {name: keys[id(variable)] for name, variable in variables.items()}

    def load_own_file(self, path: str) -> set[str] | None:
        return load_own_file(self, path)

    def declared_shapes(self) -> Sequence[Sequence[int | None]]:
        return [tuple(value.shape) for value in _declared_inputs(self.model)]

    def takes_channels_last(self) -> bool:
        formats = (getattr(layer, "data_format", None) for _, layer in walk(self.model, "", set()))
        return next(filter(None, formats), "channels_last") == "channels_last"

    def _survey(self) -> Survey:
        if not self.model.built:
            raise ConfigError(f"{self.label} is not built; call it once on an input first")
        return survey_of(self.model)

    def _read(self, handle: Any) -> Any:
        # Only JAX replaces a variable's array; the other backends write into it.
        return handle.value if keras.backend.backend() == "jax" else _array(handle.value)

    def _like(self, array: Array, old: Any) -> Any:
        if keras.backend.backend() == "jax" and getattr(old, "committed", False):
            import jax

            return jax.device_put(array, old.sharding)
        return array

    def _write(self, handles: Sequence[Any], values: Iterable[Any]) -> None:
        for variable, value in zip(handles, values):
            # The PyTorch backend takes no bfloat16 array from numpy.
            variable.assign(widened(value) if keras.backend.backend() == "torch" else value)

    def _enter_inference(self, stack: ExitStack) -> None:
        stack.enter_context(keras.StatelessScope())
        if keras.backend.backend() == "torch":
            import torch

            from converter.frameworks.pytorch.precision import full_precision

            stack.enter_context(torch.no_grad())
            stack.enter_context(full_precision())
        elif keras.backend.backend() == "jax":
            import jax

            stack.enter_context(jax.default_matmul_precision("highest"))

    def _draws(self) -> Iterable[tuple[Any, str, Callable[..., Any]]]:
        def normal(
            shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
        ) -> Any:
            return keras.ops.convert_to_tensor(noise.normal(shape), dtype) * stddev + mean

        def uniform(
            shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None
        ) -> Any:
            return keras.ops.convert_to_tensor(noise.uniform(shape), dtype) * (maxval - minval) + minval

        return [(keras.random, "normal", normal), (keras.random, "uniform", uniform)]

    @contextmanager
    def _watching(self, watch: Watcher) -> Iterator[None]:
        with ExitStack() as stack:
            # A separable conv is watched twice, and the wrapper that is put on last reports first.
            for path, layer in reversed(self.survey.objects.items()):
                stack.enter_context(replaced(layer, "call", _watched(layer.call, path, watch)))
            yield

    def signature(self) -> inspect.Signature:
        if isinstance(self.model, keras.Function):
            # Its `call` takes one structure, whose parts have names of their own.
            names = [
                name if name.isidentifier() else f"input_{i}" for i, name in enumerate(self._input_names())
            ]
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            return inspect.Signature([inspect.Parameter(name, kind) for name in dict.fromkeys(names)])
        return inspect.signature(type(self.model).call.__get__(self.model))

    def _input_names(self) -> list[str]:
        declared = self.model.input
        return list(declared) if isinstance(declared, dict) else [i.name for i in self.model.inputs]

    def call(self, tensors: Mapping[str, Any], state: Mapping[str, Any] | None = None) -> Any:
        """The arrays in `state` stand in for the parameters with those keys."""
        if state is not None:
            known = self.survey.parameters
            with keras.StatelessScope([(known[key].handle, value) for key, value in state.items()]):
                return self.call(tensors)
        call = inspect.signature(type(self.model).call).parameters
        mode = {"training": False} if "training" in call else {}
        values = list(tensors.values())
        _check_declared_shape(self.model, values)
        if isinstance(self.model, keras.Function):
            declared, names = self.model.input, self._input_names()
            values = [tensors[name] for name in names] if set(names) == set(tensors) else values
            if isinstance(declared, dict):
                return self.model(dict(zip(names, values)), **mode)
            return self.model(keras.tree.pack_sequence_as(declared, values), **mode)
        if len(values) > 1 and len(set(call) - {"self", "training", "mask", "kwargs"}) == 1:
            return self.model(values, **mode)
        args, kwargs = bind(self.signature(), tensors)
        return self.model(*args, **kwargs, **mode)

    def _to_tensor(self, array: Array) -> Any:
        return keras.ops.convert_to_tensor(array)

    def is_array(self, value: Any) -> bool:
        return bool(keras.ops.is_tensor(value))

    def to_numpy(self, value: Any) -> Array | None:
        try:
            return widened(_array(value))
        except (TypeError, NotImplementedError):  # Inside a compiled loop.
            return None


def _array(value: Any) -> Array:
    return np.array(value if isinstance(value, np.ndarray) else keras.ops.convert_to_numpy(value))


def _declared_inputs(model: Any) -> list[Any]:
    return list(getattr(model, "inputs", None) or ())


def _check_declared_shape(model: Any, values: Sequence[Any]) -> None:
    """A Sequential takes any input that its layers can, even with its channels in the wrong place."""
    declared = _declared_inputs(model) if isinstance(model, keras.Sequential) else ()
    for wanted, value in zip(declared, values):
        if any(size not in (None, given) for size, given in zip(wanted.shape[1:], value.shape[1:])):
            raise ValueError(f"its input is declared as {list(wanted.shape)}")


def _watched(call: Callable[..., Any], path: str, watch: Watcher) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        finish = watch(path, (args, kwargs))
        result = call(*args, **kwargs)
        finish(result)
        return result

    return wrapper
