"""Wording for a failure in someone else's code: the user's model, a framework or onnxruntime."""

from __future__ import annotations

import sysconfig
import traceback
from collections.abc import Mapping

from converter.errors import ConfigError
from converter.paths import shortened
from converter.tensor import Array
from converter.text import elide

_LONGEST_CAUSE = 400
_MOST_SHAPES = 8
_NOT_THE_USERS = {
    *("converter", "torch", "keras", "tensorflow", "jax", "jaxlib", "flax", "mlx", "numpy"),
    *("contextlib", "functools", "importlib", "inspect", "pkgutil", "runpy"),
}


class RunError(ConfigError):
    """The user's model raised an exception, which is the `__cause__`."""


def run_error(label: str, inputs: Mapping[str, Array], error: Exception) -> RunError:
    return RunError(f"{label} cannot be run on {shapes_of(inputs)}: {exception_text(error)}")


def exception_text(error: BaseException) -> str:
    """The exception, what it was raised from, and the innermost line of the user's code that led to it."""
    text, root = f"{type(error).__name__}: {cause_of(error)}", error.__cause__
    if isinstance(root, Exception) and cause_of(root) not in text:
        text += f" (from {type(root).__name__}: {cause_of(root)})"
    frames = [
        traceback.FrameSummary(frame.f_code.co_filename, number, frame.f_code.co_name)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
    ]
    # A model from an installed library has no other lines to show.
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    for last in ([frame for frame in frames if not frame.filename.startswith(installed)] or frames)[-1:]:
        file = shortened(last.filename)
        text += f"\n  at {file}:{last.lineno}, in {last.name}{f': {last.line}' if last.line else ''}"
    return text


def cause_of(error: BaseException) -> str:
    """The message on one line."""
    return elide(" ".join(str(error).split()), _LONGEST_CAUSE)


def shapes_of(inputs: Mapping[str, Array]) -> str:
    shown = [f"{name} {list(array.shape)}" for name, array in inputs.items()]
    rest = f" and {len(shown) - _MOST_SHAPES} more" if len(shown) > _MOST_SHAPES else ""
    return ", ".join(shown[:_MOST_SHAPES]) + rest
