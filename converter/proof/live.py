"""What is done with a live model, in terms of the few things that differ between frameworks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from converter.errors import ConfigError, ConversionError, WeightportError
from converter.layers.layer import CONVS
from converter.mapping.target import Call, Module, Slot, Target
from converter.proof.calling import Watcher, leaves
from converter.proof.failures import cause_of, shapes_of
from converter.proof.inputs import arrangements, make_inputs
from converter.reader import Model
from converter.tensor import DTYPES, Array, Shape
from converter.text import suggestion


class RunError(ConfigError):
    """The user's model raised an exception, which is the `__cause__`."""


class Parameter(NamedTuple):
    """`handle` is how the adapter reaches the value. `aliases` are a tied parameter's other keys."""

    slot: Slot
    handle: Any
    aliases: list[str]


class Survey:
    """A model's parameters, and the modules that own them, in definition order."""

    def __init__(self) -> None:
        self.parameters: dict[str, Parameter] = {}
        self.modules: dict[str, Module] = {}
        self.objects: dict[str, Any] = {}
        self._by_identity: dict[int, Parameter] = {}

    def add_module(self, path: str, instance: Any, describe: Callable[[Any], Module]) -> Module:
        if path not in self.modules:
            self.modules[path], self.objects[path] = describe(instance), instance
        return self.modules[path]

    def add(self, key: str, value: Any, handle: Any, optional: bool) -> None:
        """Note a parameter, or another key of one already noted."""
        if known := self._by_identity.get(id(value)):
            known.aliases.append(key)
            return
        dtype = DTYPES.get(str(value.dtype).rpartition(".")[2])
        if dtype is None:
            raise ConversionError(f"your model's {key!r} has the type {value.dtype}, which cannot be filled")
        slot = Slot(key, key, tuple(value.shape), dtype, optional or dtype.is_integer or dtype.is_bool)
        self.parameters[key] = self._by_identity[id(value)] = Parameter(slot, handle, [])

    def directly_under(self, path: str) -> Iterator[Parameter]:
        return (parameter for key, parameter in self.parameters.items() if key.rpartition(".")[0] == path)


class Observation(NamedTuple):
    """A module's first array in and its arrays out, in the framework's own axis order."""

    path: str
    input: Array | None
    outputs: list[Array]


class LiveModel(ABC):
    layout: str
    channels_last = True

    def __init__(self, model: Any) -> None:
        self.model = model
        self.label = type(model).__name__

    @cached_property
    def survey(self) -> Survey:
        return self._survey()

    def build(self, onnx_model: Model, inputs: Mapping[str, Array] | None = None) -> None:  # noqa: B027
        """Create the parameters, in a framework that waits for the first input."""

    def describe(self, onnx_model: Model) -> Target:
        self.build(onnx_model)
        slots = [parameter.slot for parameter in self.survey.parameters.values()]
        return Target(
            self.label, self.layout, slots, self.survey.modules, cache(lambda: self._trace(onnx_model))
        )

    def assign(self, arrays: Mapping[str, Array]) -> None:
        """Copy arrays into the slots with those keys: all of them, or none. Other slots keep their values."""
        self._exchange(arrays)

    @contextmanager
    def borrowing(self, arrays: Mapping[str, Array]) -> Iterator[None]:
        """As `assign`, but only for the length of the block."""
        handles, before = self._exchange(arrays)
        try:
            yield
        finally:
            self._write(handles, before)

    def _exchange(self, arrays: Mapping[str, Array]) -> tuple[list[Any], list[Any]]:
        """Gives the handles, and the values that they had."""
        known = self.survey.parameters
        if problems := [problem for key, array in arrays.items() if (problem := self._misfit(key, array))]:
            raise ConversionError(*problems)
        handles = [known[key].handle for key in arrays]
        before = [self._read(handle) for handle in handles]
        after = [
            self._like(_copy(array, known[key].slot), old)
            for (key, array), old in zip(arrays.items(), before)
        ]
        try:
            self._write(handles, after)
        except BaseException:
            self._write(handles, before)
            raise
        return handles, before

    def run(
        self, inputs: Mapping[str, Array], observe: Callable[[Observation], None] | None = None
    ) -> dict[str, Array]:
        """Run in inference mode, and give the arrays in the result by their place in it.

        `observe` hears of each call of a module that owns slots, as the call ends. Raises RunError.
        """

        def arrays(values: Any) -> dict[str, Array]:
            found = ((place, self._to_numpy(value)) for place, value in leaves(values, self._is_array))
            return {place: array for place, array in found if array is not None}

        def watch(path: str, given: Any) -> Callable[[Any], None]:
            # Copied now, because the module may work in place.
            first = next(iter(arrays(self._first_array(given)).values()), None)
            return lambda result: observe and observe(Observation(path, first, list(arrays(result).values())))

        try:
            return arrays(self._forward(inputs, watch if observe else None))
        except Exception as error:
            raise self._run_error(inputs, error) from error

    def weights_of(self, path: str) -> list[Array]:
        """The floating-point values directly under a module."""
        own = self.survey.directly_under(path)
        values = (self._to_numpy(self._read(p.handle)) for p in own if p.slot.dtype.is_float)
        return [value for value in values if value is not None]

    def channels_first(self, path: str, shape: Shape) -> Shape:
        """The shape of a conv's input in ONNX's order. Other modules' shapes stay as they are."""
        module = self.survey.modules[path]
        if module.kind in CONVS and module.attributes.get("channels_last", self.channels_last) and shape[2:]:
            return (shape[0], shape[-1], *shape[1:-1])
        return shape

    def _run_error(self, inputs: Mapping[str, Array], error: Exception) -> RunError:
        shapes, cause = shapes_of(inputs), cause_of(error)
        return RunError(f"{self.label} cannot be run on {shapes}: {type(error).__name__}: {cause}")

    def _misfit(self, key: str, array: Array) -> str | None:
        if key not in self.survey.parameters:
            return f"{self.label} has no parameter {key!r}{suggestion(key, self.survey.parameters)}"
        slot = self.survey.parameters[key].slot
        given = DTYPES.get(array.dtype.name)
        fits = given and (given.kind == slot.dtype.kind or (given.is_integer and slot.dtype.is_integer))
        if tuple(array.shape) != slot.shape or not fits:
            got = f"{array.dtype.name}{list(array.shape)}"
            return f"{self.label}: {key!r} is {slot.dtype}{list(slot.shape)}, and cannot take {got}"
        return None

    def _first_array(self, given: Any) -> Any:
        return next((value for _, value in leaves(given, self._is_array)), None)

    def _trace(self, onnx_model: Model) -> list[Call] | None:
        try:
            candidates = arrangements(onnx_model, make_inputs(onnx_model), self.channels_last)
        except WeightportError:
            return None
        for inputs in candidates:
            for forward in self._ways_to_trace():
                try:
                    return self._calls(forward, inputs)
                except Exception:  # The user's code may raise anything.
                    continue
        return None

    def _calls(self, forward: Callable[..., Any], inputs: Mapping[str, Array]) -> list[Call]:
        calls: list[Call] = []
        numbers: dict[object, int] = {}
        kept = []  # A freed array's id would be used again.

        def watch(path: str, given: Any) -> Callable[[Any], None]:
            array = self._first_array(given)
            kept.append(object() if array is None else array)
            number = numbers.setdefault(self._identity(kept[-1]), len(numbers))
            shape = None if array is None else self.channels_first(path, tuple(array.shape))
            calls.append(Call(path, number, shape))
            return lambda _: None

        forward(inputs, watch)
        return calls

    def _ways_to_trace(self) -> Iterator[Callable[[Mapping[str, Array], Watcher], Any]]:
        """The cheapest first."""
        yield self._forward

    def _forward_without_data(self, inputs: Mapping[str, Array], watch: Watcher) -> None:
        """A framework that runs on JAX can make its calls on shapes alone."""
        import jax

        jax.eval_shape(lambda *arrays: self._forward(dict(zip(inputs, arrays)), watch), *inputs.values())

    def _identity(self, array: Any) -> object:
        return id(array)

    @abstractmethod
    def _survey(self) -> Survey: ...

    @abstractmethod
    def _read(self, handle: Any) -> Any:
        """A parameter's value, which a later `_write` must leave intact."""

    @abstractmethod
    def _like(self, array: Array, old: Any) -> Any:
        """The framework's array on the device of `old`. It may take over the memory of `array`."""

    @abstractmethod
    def _write(self, handles: Sequence[Any], values: Sequence[Any]) -> None: ...

    @abstractmethod
    def _forward(self, inputs: Mapping[str, Array], watch: Watcher | None) -> Any:
        """Call the model in inference mode, and leave it as it was."""

    @abstractmethod
    def _is_array(self, value: Any) -> bool: ...

    @abstractmethod
    def _to_numpy(self, value: Any) -> Array | None:
        """A copy, or None for an array that has no values, as inside a compiled function."""


def kind_of(module: Any, classes_by_kind: Mapping[str, Any]) -> str | None:
    return next((kind for kind, classes in classes_by_kind.items() if isinstance(module, classes)), None)


def _copy(array: Array, slot: Slot) -> Array:
    try:
        with np.errstate(over="raise"):
            return np.array(array, slot.dtype.numpy(), order="C")
    except FloatingPointError as error:
        raise ConversionError(f"the values for {slot.key!r} are too large for {slot.dtype}") from error
