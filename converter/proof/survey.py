"""What a live model is made of: its parameters, and the modules that own them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from converter.errors import ConversionError
from converter.mapping.target import Module, Slot
from converter.tensor import DTYPES


class Parameter(NamedTuple):
    """`handle` is how the adapter reaches the value. `aliases` are a tied parameter's other keys."""

    slot: Slot
    handle: Any
    aliases: list[str]


class Survey:
    """Parameters by key, and modules and their objects by path, in definition order."""

    def __init__(self) -> None:
        self.parameters: dict[str, Parameter] = {}
        self.modules: dict[str, Module] = {}
        self.objects: dict[str, Any] = {}
        self._by_identity: dict[int, Parameter] = {}
        self._by_parent: dict[str, list[Parameter]] = defaultdict(list)

    def add_module(self, path: str, instance: Any, describe: Callable[[Any], Module]) -> Module:
        if path not in self.modules:
            self.modules[path], self.objects[path] = describe(instance), instance
        return self.modules[path]

    def add(self, key: str, value: Any, handle: Any, optional: bool, name: str | None = None) -> None:
        """Note a parameter, or another key of one already noted. `name` is its path, if the key is not."""
        if known := self._by_identity.get(id(value)):
            known.aliases.append(key)
            return
        dtype = DTYPES.get(type_name(value))
        if dtype is None:
            raise ConversionError(f"your model's {key!r} has the type {value.dtype}, which cannot be filled")
        slot = Slot(
            key, name or key, tuple(value.shape), dtype, optional or dtype.is_integer or dtype.is_bool
        )
        parameter = self.parameters[key] = self._by_identity[id(value)] = Parameter(slot, handle, [])
        self._by_parent[slot.name.rpartition(".")[0]].append(parameter)

    def directly_under(self, path: str) -> list[Parameter]:
        return self._by_parent.get(path, [])


def type_name(value: Any) -> str:
    """The element type of any framework's array, as numpy calls it."""
    return str(getattr(value.dtype, "name", value.dtype)).rpartition(".")[2]


def kind_of(module: Any, classes_by_kind: Mapping[str, Any]) -> str | None:
    return next((kind for kind, classes in classes_by_kind.items() if isinstance(module, classes)), None)
