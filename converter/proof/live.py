"""What is done with a live model, in terms of the few things that differ between frameworks."""

from __future__ import annotations

import copy
import importlib
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from converter.errors import ConversionError
from converter.layers.layer import CONVS
from converter.mapping.target import Slot, Target
from converter.proof.calling import Watcher, bind, leaves, replaced, watching_classes
from converter.proof.failures import RunError, run_error
from converter.proof.members import member, member_paths
from converter.proof.survey import Survey, type_name
from converter.tensor import DTYPES, Array, Shape, Tensor
from converter.tensor.base import piece_array
from converter.tensor.origins import check_watched
from converter.text import suggestion

if TYPE_CHECKING:
    from converter.mapping.layout import Layout
    from converter.proof.feed import Feed
    from converter.reader import Model

__all__ = ["LiveModel", "Loan", "Observation", "RunError"]


class Observation(NamedTuple):
    """A module's first array in and its arrays out, in the framework's own axis order."""

    path: str
    input: Array | None
    outputs: list[Array]


class Loan:
    """Values that a model holds for the length of a block, unless they are kept."""

    is_kept = False

    def keep(self) -> None:
        check_watched()
        self.is_kept = True


class LiveModel(ABC):
    """A framework's adapter sets `layout` and writes the abstract methods.

    A run is `with live.inference(): live.call(live.to_tensors(arrays))`; `run` does all three.
    """

    layout: Layout
    # Whether values put into the model stay in the user's own object.
    holds_weights = True
    # Whether `call` can run a member or a method in the place of the model.
    has_parts = False
    # The path of the member or the method that a call runs, and whether that is all of the model.
    part = ""
    is_whole = True
    # Whether a run since `build` got zeros for its random numbers, because the reference draws none.
    was_silenced = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.label = type(model).__name__
        self.channels_last = self.layout.channels_last
        self._is_noisy = False

    @cached_property
    def survey(self) -> Survey:
        return self._survey()

    def build(self, feed: Feed) -> None:
        """Get ready for a feed. Some frameworks create their parameters only now. Raises RunError."""
        self._is_noisy, self.was_silenced = feed.is_noisy, False
        self._build(feed.ported)

    @property
    def is_built(self) -> bool:
        return True

    def facing(self, onnx: Model) -> LiveModel:
        """The same model, called as that file's inputs and outputs suggest."""
        return self

    def parts(self) -> Iterator[tuple[LiveModel, int | None]]:
        """The same model, with a member or a method for what a call runs; and the size of that, if known."""
        for path in member_paths(self.model, self._children) if self.has_parts else ():
            if callable(found := member(self.model, path)):
                view = self._view()
                view.label, view.part, view.is_whole = f"{self.label}.{path}", path, False
                if (size := None if inspect.ismethod(found) else self._size(path)) != 0:
                    yield view, size

    def _view(self) -> Self:
        view = copy.copy(self)
        view.survey = self.survey
        return view

    def _children(self, module: Any) -> Mapping[str, Any]:
        """The modules directly in a module, by attribute."""
        return {}

    def _size(self, path: str) -> int | None:
        """The elements of a member's parameters, if that is known."""
        slots = (each.slot for each in self.survey.parameters.values())
        return sum(math.prod(slot.shape) for slot in slots if slot.name.startswith(f"{path}.")) or None

    def describe(self) -> Target:
        slots = [parameter.slot for parameter in self.survey.parameters.values()]
        return Target(
            self.label, self.layout.name, slots, self.survey.modules, None, lambda: self.file_keys(None)
        )

    def tracer(self) -> Any:
        """The `Tracer` of the `tracing` module in this adapter's folder."""
        folder = type(self).__module__.rpartition(".")[0]
        return importlib.import_module(f"{folder}.tracing").Tracer(self)

    def file_keys(self, path: str | None) -> dict[str, str]:
        """The names that the model's own loader wants in such a file, in order, each with its key."""
        parameters = self.survey.parameters.items()
        return {name: key for key, parameter in parameters for name in (key, *parameter.aliases)}

    def key_for(self, name: str) -> str:
        """The key of the parameter that a file holds under that name."""
        return name

    def load_own_file(self, path: str) -> set[str] | None:
        """If the file is one that only the framework can place, load it and give its element types."""
        return None

    def value(self, key: str) -> Array:
        """A copy of a parameter, in float32 if its own type is narrower."""
        array = self.to_numpy(self._read(self.survey.parameters[key].handle))
        assert array is not None
        return array

    def weights_of(self, path: str) -> list[Array]:
        """The floating-point values directly under a module."""
        return [self.value(p.slot.key) for p in self.survey.directly_under(path) if p.slot.dtype.is_float]

    def assign(self, arrays: Mapping[str, Array | Tensor]) -> None:
        """Copy arrays into the slots with those keys: all of them, or none. Other slots keep their values."""
        with self.borrowing(arrays) as loan:
            loan.keep()

    @contextmanager
    def borrowing(self, arrays: Mapping[str, Array | Tensor]) -> Iterator[Loan]:
        """As `assign`, but undone at the end of the block, unless it calls `keep` and raises nothing."""
        known = self.survey.parameters
        if problems := [problem for key, array in arrays.items() if (problem := self._misfit(key, array))]:
            raise ConversionError(*problems)
        handles = [known[key].handle for key in arrays]
        before = [self._read(handle) for handle in handles]
        after = (self._like(_copy(arrays[key], known[key].slot), old) for key, old in zip(arrays, before))
        is_kept, loan = False, Loan()
        try:
            self._write(handles, after)
            yield loan
            is_kept = loan.is_kept
        finally:
            if not is_kept:
                self._write(handles, before)

    def to_tensors(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """Copies of the inputs, as the framework's arrays, where and as the model wants them."""
        return {name: self._to_tensor(np.array(widened(array), order="C")) for name, array in arrays.items()}

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Calls in this block use inference mode, draw the reference's noise, and leave no trace."""
        with ExitStack() as stack:
            self._enter_inference(stack)
            self._enter_noise(stack)
            yield

    def _enter_noise(self, stack: ExitStack) -> None:
        for owner, name, draw in self._draws() if self._is_noisy else ():
            stack.enter_context(replaced(owner, name, draw))

    def _note_silence(self) -> None:
        self.was_silenced = True

    def call(self, tensors: Mapping[str, Any]) -> Any:
        """Bind the inputs to the model's parameters, and call it."""
        args, kwargs = bind(self.signature(), tensors)
        return member(self.model, self.part)(*args, **kwargs)

    def signature(self) -> inspect.Signature:
        """That of the function which takes the inputs."""
        return inspect.signature(member(self.model, self.part))

    def declared_shapes(self) -> Sequence[Sequence[int | None]]:
        """The shapes of the inputs, in order, if the model states them."""
        return ()

    def takes_channels_last(self) -> bool:
        return self.channels_last

    def results(self, result: Any) -> dict[str, Any]:
        """The framework's arrays in what a call returned, by their place in it."""
        return dict(leaves(result, self.is_array))

    def run(
        self, inputs: Mapping[str, Array], observe: Callable[[Observation], None] | None = None
    ) -> dict[str, Array]:
        """Run in inference mode, and give the arrays in the result by their place in it.

        `observe` hears of each call of a module that owns slots, as the call ends. Raises RunError.
        """

        def watch(path: str, given: Any) -> Callable[[Any], None]:
            # Copied now, because the module may work in place.
            first = next((self.to_numpy(value) for _, value in leaves(given, self.is_array)), None)
            return lambda out: observe and observe(Observation(path, first, [*self._arrays(out).values()]))

        return self._run(inputs, watch if observe else None, self._arrays)

    def arithmetic(self, inputs: Mapping[str, Array]) -> set[str]:
        """The element types that the model and its modules give in a run."""
        types: set[str] = set()

        def note(result: Any) -> dict[str, Any]:
            types.update(map(type_name, self.results(result).values()))
            return {}

        self._run(inputs, lambda _path, _given: note, note)
        return types

    def channels_first(self, path: str, shape: Shape) -> Shape:
        """The shape of a conv's input in ONNX's order. Other modules' shapes stay as they are."""
        module = self.survey.modules[path]
        if module.kind in CONVS and module.attributes.get("channels_last", self.channels_last) and shape[2:]:
            return (shape[0], shape[-1], *shape[1:-1])
        return shape

    def _run(
        self, inputs: Mapping[str, Array], watch: Watcher | None, read: Callable[[Any], dict[str, Any]]
    ) -> dict[str, Any]:
        try:
            with self.inference(), ExitStack() as stack:
                if watch:
                    stack.enter_context(self._watching(watch))
                return read(self.call(self.to_tensors(inputs)))
        except MemoryError:
            raise
        except Exception as error:  # The user's code may raise anything.
            raise run_error(self.label, inputs, error) from error

    def _arrays(self, result: Any) -> dict[str, Array]:
        found = ((place, self.to_numpy(value)) for place, value in self.results(result).items())
        return {place: array for place, array in found if array is not None}

    def _misfit(self, key: str, array: Array | Tensor) -> str | None:
        if key not in self.survey.parameters:
            return f"{self.label} has no parameter {key!r}{suggestion(key, self.survey.parameters)}"
        slot = self.survey.parameters[key].slot
        given = DTYPES.get(array.dtype.name)
        fits = given and (given.kind == slot.dtype.kind or (given.is_integer and slot.dtype.is_integer))
        if tuple(array.shape) != slot.shape or not fits:
            got = f"{array.dtype.name}{list(array.shape)}"
            return f"{self.label}: {key!r} is {slot.dtype}{list(slot.shape)}, and cannot take {got}"
        return None

    def _build(self, inputs: Mapping[str, Array]) -> None:  # noqa: B027
        """Create the parameters, in a framework that waits for the first input."""

    @abstractmethod
    def is_array(self, value: Any) -> bool:
        """Whether it is one of the framework's arrays, which have a `shape` and a `dtype`."""

    @abstractmethod
    def to_numpy(self, value: Any) -> Array | None:
        """A `widened` copy, or None for an array that has no values, as inside a compiled function."""

    @abstractmethod
    def _to_tensor(self, array: Array) -> Any: ...

    @abstractmethod
    def _survey(self) -> Survey:
        """Every parameter and buffer, each with a handle for `_read` and `_write`, and their modules."""

    @abstractmethod
    def _read(self, handle: Any) -> Any:
        """A parameter's value, which a later `_write` must leave intact."""

    @abstractmethod
    def _like(self, array: Array, old: Any) -> Any:
        """The framework's array on the device of `old`. It may take over the memory of `array`."""

    @abstractmethod
    def _write(self, handles: Sequence[Any], values: Iterable[Any]) -> None: ...

    @abstractmethod
    def _enter_inference(self, stack: ExitStack) -> None:
        """Switch to inference mode, and push onto the stack whatever puts the model back as it was."""

    def _draws(self) -> Iterable[tuple[Any, str, Callable[..., Any]]]:
        """The framework's random functions, each as its owner, its name and what stands in for it."""
        return ()

    def _watching(self, watch: Watcher) -> AbstractContextManager[Any]:
        """Report the calls of the surveyed modules."""
        paths = {id(module): path for path, module in self.survey.objects.items()}
        return watching_classes(self.survey.objects.values(), lambda module: paths.get(id(module)), watch)


def widened(array: Array) -> Array:
    """Half-precision values as float32. Others stay as they are."""
    dtype = DTYPES.get(array.dtype.name)
    return array.astype(np.float32) if dtype and dtype.is_float and dtype.bits < 32 else array


def _copy(source: Array | Tensor, slot: Slot) -> Array:
    """A lazy tensor arrives piece by piece, so that it is never in memory twice."""
    copy = np.empty(slot.shape, slot.dtype.numpy())
    if not isinstance(source, Tensor):
        _fill(copy, source, slot)
        return copy
    flat, start = copy.reshape(-1), 0
    for piece in source.pieces():
        part = piece_array(piece, source.dtype).view(source.dtype.numpy())
        _fill(flat[start : start + part.size], part, slot)
        start += part.size
    return copy


def _fill(place: Array, values: Array, slot: Slot) -> None:
    with np.errstate(over="ignore"):
        np.copyto(place, values, casting="unsafe")
    if np.can_cast(values.dtype, place.dtype):
        return
    lost = np.isfinite(values) & ~np.isfinite(place) if slot.dtype.is_float else place != values
    if lost.any():
        raise ConversionError(f"the values for {slot.key!r} are too large for {slot.dtype}")
