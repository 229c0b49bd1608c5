"""Refuses an argument of the wrong kind at the call, where the error can still name it."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import NamedTuple

from converter.errors import ConfigError
from converter.reader import Model

_Test = Callable[[object], bool]


class _Kind(NamedTuple):
    description: str
    holds: _Test


def _is(*types: type) -> _Test:
    return lambda value: isinstance(value, types)


def _is_path(value: object) -> bool:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(path, str) and "\0" not in path


def _is_onnx(value: object) -> bool:
    return _is_path(value) or isinstance(value, bytes | bytearray | memoryview | Model)


def _holds_tensors(value: object) -> bool:
    if _is_onnx(value):
        return True
    from converter.checkpoints import Checkpoint

    return isinstance(value, Checkpoint)


def _is_config(value: object) -> bool:
    from converter.mapping.config import Config

    return _is_path(value) or isinstance(value, Mapping | Config)


def _is_built(value: object) -> bool:
    return not isinstance(value, type | FunctionType | MethodType | Model)


def _is_path_or_built(value: object) -> bool:
    return _is_path(value) if isinstance(value, str | os.PathLike) else _is_built(value)


def _is_tuned(value: object) -> bool:
    """A state dict is refused by its exact type, because an MLX model is a dict too."""
    return type(value) not in (dict, OrderedDict) and _is_path_or_built(value)


def _is_whole(value: object) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _is_number(value: object) -> bool:
    return hasattr(value, "__float__") and not getattr(value, "ndim", 0)


def _each(value: object, test: _Test) -> bool:
    """Looking into an iterator would use it up."""
    is_list = isinstance(value, Iterable) and not isinstance(value, Iterator | str | bytes)
    return is_list and getattr(value, "ndim", 1) == 1 and all(map(test, value))  # type: ignore[call-overload]


def _one_or_more(test: _Test) -> _Test:
    return lambda value: test(value) or _each(value, test)


def _are_shapes(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and _each(shape, _is_whole) for name, shape in value.items()
    )


def _are_arrays(value: object) -> bool:
    if isinstance(value, Mapping):
        return _each(value, _is(str))
    return _is_path(value) or isinstance(value, tuple | list | int | float) or hasattr(value, "__array__")


_PATH = _Kind("a path", _is_path)
_TEXT = _Kind("a string", _is(str))
_NAMES = _Kind("a string or a list of strings", _one_or_more(_is(str)))
_FLAG = _Kind("True or False", _is_number)
_WHOLE = _Kind("a whole number", _is_whole)
_NUMBER = _Kind("a number", _is_number)
_CALLBACK = _Kind("a function that takes (done, total)", callable)
_ARRAYS = _Kind("an array, a tuple of arrays, a dict of them by input name, or a file's path", _are_arrays)
_ONNX = _Kind("an ONNX model: its path, its bytes, or the result of converter.load", _is_onnx)
_ONNX_FILES = _ONNX._replace(
    holds=lambda value: _is_onnx(value) or (isinstance(value, list | tuple) and _each(value, _is_onnx))
)
_TENSORS = _Kind(
    "the path of an ONNX or weights file, an ONNX file's bytes, or a loaded Model", _holds_tensors
)
_LIVE = _Kind("a model object, such as the result of build()", _is_built)

# By the argument's name, or by the function's and the argument's where it means something else there.
_KINDS = {
    **dict.fromkeys(["output", "report", "external_data", "verify.weights"], _PATH),
    **dict.fromkeys(["pattern", "scheduler"], _TEXT),
    **dict.fromkeys(["outputs", "allow_missing"], _NAMES),
    **dict.fromkeys(["force", "dry_run", "proof", "ignore_dtype"], _FLAG),
    **dict.fromkeys(["jobs", "seed"], _WHOLE),
    **dict.fromkeys(["atol", "rtol"], _NUMBER),
    **dict.fromkeys(["progress", "search_progress"], _CALLBACK),
    **dict.fromkeys(["inputs", "trial_inputs", "calibrate"], _ARRAYS),
    **dict.fromkeys(["onnx", "load.source", "generate.model"], _ONNX),
    **dict.fromkeys(["source", "a", "b"], _TENSORS),
    **dict.fromkeys(["target", "verify.model"], _LIVE),
    "model": _ONNX_FILES,
    "like": _Kind("a model object, a string such as 'my_model.py:build', or a path", _is_path_or_built),
    "weights": _Kind("a checkpoint's path, or the tuned model itself", _is_tuned),
    "config": _Kind("a path, an included config's name, or a dict", _is_config),
    "shapes": _Kind("a dict of shapes by input name, such as {'image': (1, 3, 64, 64)}", _are_shapes),
    "executor": _Kind("a concurrent.futures.Executor", lambda value: hasattr(value, "submit")),
    "batch.inputs": _Kind("a path, a glob, an hf:// address, or a list of them", _one_or_more(_is_path)),
}


def check_arguments(function: Callable[..., object], given: Iterable[tuple[str, object]]) -> None:
    """None passes wherever it is the default. Options that a config can also hold are checked with it."""
    title, positional = function.__name__.lstrip("_"), positional_names(function)
    defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1]))
    defaults |= function.__kwdefaults__ or {}
    for name, value in given:
        kind = _KINDS.get(f"{title}.{name}") or _KINDS.get(name)
        if kind and not (defaults.get(name, ...) is None if value is None else kind.holds(value)):
            order = f"; the order is {title}({', '.join(positional)})" if name in positional[1:] else ""
            raise ConfigError(f"{title}: `{name}` must be {kind.description}, but got {_shown(value)}{order}")


def positional_names(function: Callable[..., object]) -> Sequence[str]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _shown(value: object) -> str:
    if isinstance(value, type | FunctionType | MethodType):
        return f"the {'class' if isinstance(value, type) else 'function'} {value.__name__}"
    if value is None or (isinstance(value, str | int | float) and len(repr(value)) < 40):
        return repr(value)
    if isinstance(value, list | tuple) and value:
        return f"a {type(value).__name__} of {' and '.join(sorted({type(each).__name__ for each in value}))}"
    return f"an object of type {type(value).__name__}"
