"""Wording for a failure in someone else's code: the user's model, a framework or onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping

from converter.tensor import Array
from converter.text import elide

_LONGEST_CAUSE = 400


def cause_of(error: Exception) -> str:
    """The message on one line."""
    return elide(" ".join(str(error).split()), _LONGEST_CAUSE)


def shapes_of(inputs: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
