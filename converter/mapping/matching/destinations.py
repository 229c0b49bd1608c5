"""The target's slots, grouped into the layers that they belong to."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, TypeAlias

from converter.frameworks.pytorch.layout import BATCH_COUNTER
from converter.layers.layer import KINDS, NORMS, RECURRENT
from converter.mapping.layout import Layout
from converter.mapping.matching import vocabulary
from converter.mapping.target import Module, Slot, Target
from converter.tensor import Shape

# Parameters and their shapes: what must agree for a source to fill a destination.
Form: TypeAlias = tuple[tuple[str, Shape], ...]

_ROLE_NAMES = {
    "weight": "weight kernel gamma scale g w gain alpha negative_slope embedding embeddings",
    "bias": "bias beta b shift offset",
    "mean": "running_mean moving_mean mean",
    "variance": "running_var moving_variance var",
}
_ROLE_OF = {name: role for role, names in _ROLE_NAMES.items() for name in names.split()}
_STACKED = re.compile(r"(.*?)\.?((?:weight|bias)_(?:ih|hh))(?:_l(\d+))?(_reverse)?")
_JOINED = re.compile(r"(.*?(?:^|\.)(?:in|q|k|v)_proj_)(weight|bias)")
_GATE = re.compile(r"(.*?)\.?((?<![^.])(?:dense_[ih]|[ih][ifgorzn]?|if_)\.(?:kernel|bias))")
_CELL_NAMES = {"recurrent_kernel", "Wx", "Wh", "Wxh", "Whh"}


class Destination:
    """A layer of the target, or one of its parts. `slots` go by role, or by name in a recurrent layer.

    `part` is set for a run of rows in a fused projection, and `level` for a layer of a recurrent stack.
    `is_transposed` is set for a PyTorch layer that keeps its matrix as [in, out].
    """

    def __init__(
        self, path: str, module: Module | None, level: int | None = None, reverse: bool = False
    ) -> None:
        self.path = path
        self.module = module
        self.level = level
        self.slots: dict[str, Slot] = {}
        self.counter: Slot | None = None
        self.kinds: set[str] = set(KINDS)
        self.forms: list[Form] = []
        self.roles = vocabulary.roles(path)
        if level is not None and reverse:
            self.roles.add("backward")
        self.reverse = reverse
        self.part: str | None = None
        self.is_transposed = False
        self.index = 0

    @property
    def label(self) -> str:
        """What a config calls it."""
        label = self.path
        if self.level is not None and (self.level or self.reverse):
            label += f".{self.level}"
        if self.reverse:
            label += ".backward"
        if self.part:
            label += f".{self.part}"
        return label

    @property
    def stated(self) -> Mapping[str, Any]:
        """The settings of a live module. A template has none."""
        return self.module.attributes if self.module else {}

    @property
    def segments(self) -> list[str]:
        inner = [] if self.level is None else [str(self.level), "backward" if self.reverse else "forward"]
        return [*vocabulary.segments(self.path), *inner, *filter(None, [self.part])]

    def __str__(self) -> str:
        shape = max((slot.shape for slot in self.slots.values()), key=len)
        return f"{self.label or 'the model itself'} {list(shape)}"


def form_of(shapes: Mapping[str, Shape], by_position: bool) -> Form:
    """Lengths of 1 around a vector do not matter. Keras files have only the order of the parameters."""
    plain = [
        (name, (prod(shape),) if prod(shape) == max(shape, default=1) and _is_vector(shapes) else shape)
        for name, shape in shapes.items()
    ]
    return tuple(("", shape) for _, shape in plain) if by_position else tuple(sorted(plain))


def _is_vector(shapes: Mapping[str, Shape]) -> bool:
    return len({prod(shape) for shape in shapes.values()}) == 1


def is_by_position(target: Target) -> bool:
    return all(slot.name.rpartition(".")[2].isdecimal() for slot in target.slots)


def group_slots(target: Target, layout: Layout) -> tuple[list[Destination], list[Slot]]:
    """The layers, and the slots that are in none."""
    by_position = is_by_position(target)
    cells = _recurrent_cells(target)
    separable = _separable_halves(target) if by_position else {}
    found: dict[tuple[str, int | None, bool], Destination] = {}
    loose = []
    for slot in sorted(target.slots, key=_position) if by_position else target.slots:
        path, _, name = separable.get(slot.name, slot.name).rpartition(".")
        level, reverse, recurrent = None, False, True
        if stacked := _STACKED.fullmatch(slot.name):
            path, name = stacked[1], stacked[2]
            level = int(stacked[3]) if stacked[3] else None
            reverse = bool(stacked[4])
        elif (gate := _GATE.fullmatch(slot.name)) and gate[1] in cells:
            path, name = gate[1], gate[2]
        elif path not in cells:
            recurrent = False
            if joined := _JOINED.fullmatch(slot.name):
                path, name = joined[1], joined[2]
        role = name if recurrent or by_position or name == BATCH_COUNTER else _ROLE_OF.get(name)
        key = (path, level, reverse)
        if role is None or (key in found and role in found[key].slots):
            loose.append(slot)
            continue
        if key not in found:
            found[key] = Destination(path, _module_of(path, target), level, reverse)
        if role == BATCH_COUNTER:
            found[key].counter = slot
        else:
            found[key].slots[role] = slot
            found[key].kinds &= set(RECURRENT) if recurrent else _kinds_with(name, role, layout) or set(KINDS)
    for destination in found.values():
        _describe(destination, layout, by_position)
        if destination.counter and not destination.slots:
            loose.append(destination.counter)
    return [destination for destination in found.values() if destination.slots], loose


def _recurrent_cells(target: Target) -> set[str]:
    """The paths of the modules that hold a hidden-to-hidden matrix."""
    cells = set()
    for slot in target.slots:
        gate = _GATE.fullmatch(slot.name)
        if gate and gate[2].startswith(("h", "dense_h")):
            cells.add(gate[1])
        path, _, name = slot.name.rpartition(".")
        if name in _CELL_NAMES:
            cells.add(path)
    return cells


def _separable_halves(target: Target) -> dict[str, str]:
    """New names for the slots of Keras's separable convs, each of which is two convs in ONNX."""
    shapes = {slot.name: slot.shape for slot in target.slots}
    names: dict[str, str] = {}
    for path in (name.removesuffix(".1") for name in shapes if name.endswith(".1")):
        depthwise, pointwise = shapes.get(f"{path}.0", ()), shapes[f"{path}.1"]
        if len(depthwise) == len(pointwise) > 2 and prod(pointwise[:-1]) == prod(depthwise[-2:]):
            halves = ("depthwise.0", "pointwise.0", "pointwise.1")
            names |= {f"{path}.{position}": f"{path}.{half}" for position, half in enumerate(halves)}
    return names


def _position(slot: Slot) -> int:
    return int(slot.name.rpartition(".")[2])


def _module_of(path: str, target: Target) -> Module | None:
    parent, _, leaf = path.rpartition(".")
    return target.modules.get(path) or (
        target.modules.get(parent) if leaf in vocabulary.DIRECTION_ROLES else None
    )


def _kinds_with(name: str, role: str, layout: Layout) -> set[str]:
    """A parameter name that is not the framework's own belongs to a norm that the user wrote."""
    own = {kind for kind, names in layout.names.items() if names.get(role) == name}
    return set() if name.isdecimal() else own or {*NORMS, "prelu"}


def _describe(destination: Destination, layout: Layout, by_position: bool) -> None:
    kind = destination.module and destination.module.kind
    if kind:
        # A group norm with one group, or with one for each channel, is a layer or an instance norm.
        alike = {"group_norm": {"instance_norm", "layer_norm"}, "instance_norm": {"group_norm"}}
        destination.kinds = {kind, *alike.get(kind, ())}
    shapes = {role: slot.shape for role, slot in destination.slots.items()}
    destination.forms = [form_of(shapes, by_position)]
    if layout.channels_last and destination.kinds >= {"linear"}:
        destination.forms += [
            form_of(flat, by_position) for flat in _without_heads(shapes, destination.roles)
        ]


def _without_heads(shapes: Mapping[str, Shape], roles: set[str]) -> Iterator[dict[str, Shape]]:
    """Keras's and Flax's attention layers give the heads an axis of their own."""
    (name, kernel), *rest = sorted(shapes.items(), key=lambda item: -len(item[1]))
    if len(kernel) == 3 and roles & {*vocabulary.ATTENTION_ROLES, "attention output"}:
        matrix = (
            (prod(kernel[:2]), kernel[2]) if "attention output" in roles else (kernel[0], prod(kernel[1:]))
        )
        yield {name: matrix, **{other: (prod(shape),) for other, shape in rest}}
