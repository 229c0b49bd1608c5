"""Calls a model that someone else wrote, and listens to the calls that it makes."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

# Told a module's path and arguments as a call starts; gives the function to tell the result.
Watcher: TypeAlias = Callable[[str, Any], Callable[[Any], object]]

_INFERENCE = {
    **dict.fromkeys(("train", "training", "is_training"), False),
    **dict.fromkeys(("deterministic", "use_running_average"), True),
}


def joined(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def leaves(value: Any, is_array: Callable[[Any], bool], place: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays in nested sequences, mappings and dataclasses, each with its dotted place."""
    items: Iterable[tuple[Any, Any]] = ()
    if is_array(value):
        yield place, value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    for key, item in items:
        yield from leaves(item, is_array, joined(place, key))


def bind(signature: inspect.Signature, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """By keyword where the signature has the ONNX name; the others fill the free positions in order."""
    parameters = signature.parameters.values()
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    keywords = {name: value for name, value in inputs.items() if name in named}
    others = [value for name, value in inputs.items() if name not in named]
    free = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in keywords]
    if not keywords or len(free) < len(others):
        return list(inputs.values()), {}
    return [], keywords | dict(zip(free, others))


def required_inputs(signature: inspect.Signature) -> int:
    """How many arrays a call needs at least."""
    return sum(
        p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in _INFERENCE
        for p in signature.parameters.values()
    )


def inference_keywords(signature: inspect.Signature) -> dict[str, bool]:
    """What asks for inference, of a model that takes its mode as an argument."""
    return {name: value for name, value in _INFERENCE.items() if name in signature.parameters}


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while, unseen by a framework's own `__setattr__`."""
    base: Any = type if isinstance(owner, type) else object
    had, before = name in vars(owner), vars(owner).get(name)
    base.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if had:
            base.__setattr__(owner, name, before)
        else:
            base.__delattr__(owner, name)


@contextmanager
def watching_classes(
    modules: Iterable[Any], path_of: Callable[[Any], str | None], watch: Watcher
) -> Iterator[None]:
    """Report the calls of modules that have no hooks. Python looks `__call__` up on the class alone."""

    def watched(cls: type, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            # A subclass that calls its base class has been reported already.
            path = path_of(self) if type(self) is cls else None
            finish = None if path is None else watch(path, (args, kwargs))
            result = call(self, *args, **kwargs)
            if finish:
                finish(result)
            return result

        return wrapper

    calls = {type(module): type(module).__call__ for module in modules if callable(module)}
    with ExitStack() as stack:
        for cls, call in calls.items():
            stack.enter_context(replaced(cls, "__call__", watched(cls, call)))
        yield
