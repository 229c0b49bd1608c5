"""The target's slots, grouped into the layers that they belong to."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from math import prod
from typing import TypeAlias

from converter.mapping.layout import Layout
from converter.mapping.target import Module, Slot, Target
from converter.tensor import Shape

# Parameters and their shapes: what must agree for a layer to fill a place. A number is a vector's length.
Signature: TypeAlias = tuple[tuple[str, Shape | int], ...]

# As in `forward_rnn.cell.ii.kernel`.
_LONGEST_PARAMETER = 4


class Place:
    """A layer of the target. `slots` go by the layout's name for each, or by position in a Keras file."""

    __slots__ = ("path", "module", "slots")

    def __init__(self, path: str, module: Module | None) -> None:
        self.path = path
        self.module = module
        self.slots: dict[str, Slot] = {}

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: slot.shape for name, slot in self.slots.items()}

    @property
    def signatures(self) -> set[Signature]:
        return {signature(self.shapes, as_vectors) for as_vectors in (False, True)}

    @property
    def epsilon(self) -> float | None:
        return self.module.attributes.get("epsilon") if self.module else None

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in self.shapes.items())
        return f"{repr(self.path) if self.path else 'the model itself'} ({shapes})"


def signature(shapes: Mapping[str, Shape], as_vectors: bool) -> Signature:
    """With `as_vectors`, lengths of 1 around a vector do not matter."""
    return tuple(
        (name, prod(shape) if as_vectors and prod(shape) == max(shape, default=1) else shape)
        for name, shape in sorted(shapes.items())
    )


def is_by_position(target: Target) -> bool:
    """Keras's own files have only the order of a layer's parameters."""
    return target.layout is not None and all(
        slot.name.rpartition(".")[2].isdecimal() for slot in target.slots
    )


def group_slots(
    slots: Iterable[Slot], parameters: Container[str], layout: Layout, target: Target
) -> list[Place]:
    """A slot whose name does not end in one of the `parameters` is in no place."""
    places: dict[str, Place] = {}
    for slot in slots:
        parts = layout.dotted(slot.name).split(".")
        for count in range(min(_LONGEST_PARAMETER, len(parts)), 0, -1):
            name = ".".join(parts[-count:])
            if slot.dtype.is_float and name in parameters:
                path = ".".join(parts[:-count])
                if path not in places:
                    places[path] = Place(path, target.modules.get(path))
                places[path].slots.setdefault(name, slot)
                break
    return list(places.values())
