"""What is known of the user's own model: the same record for a template and for a live model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from converter.tensor import DType, Shape, Tensor


class Slot(NamedTuple):
    """One tensor that the target expects.

    `key` is what the output must call it. `name` is the dotted path of its module and then the
    framework's name for the parameter, as in `layer1.0.conv1.kernel`. An `optional` slot is a live
    model's buffer that may keep its value.
    """

    key: str
    name: str
    shape: Shape
    dtype: DType
    optional: bool = False


class Module(NamedTuple):
    """A live layer. `kind` is as a `Layer`'s, or None for a class that is not the framework's own.

    `attributes` are in ONNX's terms: strides, dilations, group, pads or auto_pad, output_padding, epsilon,
    groups. `variant` names the layout's variant, where the framework has several classes for one kind.
    """

    kind: str | None
    attributes: Mapping[str, Any] = MappingProxyType({})
    variant: str | None = None


class Target(NamedTuple):
    """Only a live model has `modules`. `read` gives the value that a key has now.

    `file_keys` gives the key for each name in the model's usual file, where those may differ.
    """

    label: str
    layout: str | None
    slots: Sequence[Slot]
    modules: Mapping[str, Module] = MappingProxyType({})
    read: Callable[[str], Tensor] | None = None
    file_keys: Callable[[], Mapping[str, str]] | None = None
