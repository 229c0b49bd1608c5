"""The model's layers as things to be placed, each with the forms that it can take in a layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from converter.layers import Layer, LayerUse
from converter.layers.layer import CONVS, NORMS, RECURRENT
from converter.mapping.config import LayerSetting
from converter.mapping.gates import directions
from converter.mapping.layout import Layout, Parameters
from converter.mapping.porting import affine
from converter.mapping.templates.places import Place, Signature, signature
from converter.tensor import Shape


class Form(NamedTuple):
    """One way to write a layer: the shapes that it gives, and the settings that lead to it."""

    shapes: dict[str, Shape]
    signature: Signature
    variant: str | None
    bias: bool | None
    affine: bool


class Source(NamedTuple):
    """A layer, or one `direction` of it. `label` is what a config calls it."""

    use: LayerUse
    label: str
    setting: LayerSetting | None
    direction: int | None = None

    @property
    def layer(self) -> Layer:
        return self.use.layer

    def __hash__(self) -> int:
        return hash((self.use, self.direction))

    def __str__(self) -> str:
        shape = list(next(iter(self.layer.tensors.values())).tensor.shape)
        return f"{self.label} ({self.layer.kind} {self.layer.name!r} {shape})"


class Pair(NamedTuple):
    place: Place
    form: Form
    evidence: str


class Forms:
    """Writes layers in one layout. The forms of layers that look alike are worked out once."""

    def __init__(self, layout: Layout, by_position: bool) -> None:
        self.layout = layout
        self._by_position = by_position
        self._known: dict[object, list[Form]] = {}

    def of(self, layer: Layer, direction: int | None = None) -> Sequence[Form]:
        """The plainest first. Whether what a form leaves out is neutral is not checked here."""
        if layer.kind in RECURRENT:
            return list(self._forms(layer, direction))
        shapes = tuple((role, entry.tensor.shape) for role, entry in layer.tensors.items())
        key = layer.kind, shapes, layer.attributes.get("group"), layer.attributes.get("input_rank")
        if key not in self._known:
            self._known[key] = list(self._forms(layer, None))
        return self._known[key]

    def parameters(self, layer: Layer, variant: str | None, direction: int | None = None) -> Parameters:
        """Named as in a place. Raises ValueError if the framework has no such layer."""
        if layer.kind in RECURRENT:
            layer = layer.copy()
            layer.attributes.pop("stack_index", None)
        if direction is None:
            named = self.layout.parameters(layer, variant)
        else:
            named = self.layout.cell(directions(layer)[direction], variant)
        named = {name: entry for name, entry in named.items() if name not in self.layout.counters}
        if not self._by_position:
            return named
        numbered, counts = {}, dict[str, int]()
        for name, entry in named.items():
            prefix = name[: name.rfind(".") + 1]
            counts[prefix] = counts.get(prefix, -1) + 1
            numbered[f"{prefix}{counts[prefix]}"] = entry
        return numbered

    def _forms(self, layer: Layer, direction: int | None) -> Iterator[Form]:
        kind, has_bias = layer.kind, "bias" in layer.tensors
        changes: list[tuple[bool | None, bool]] = [(None, True)]
        if kind == "batch_norm":
            changes.append((None, False))
        elif kind in (*CONVS, "linear", *NORMS, *RECURRENT):
            changes = [(has_bias, True), (not has_bias, True)]
        for variant in (None, *self.layout.variants.get(kind, ())):
            for bias, keeps_affine in changes:
                changed = layer.copy()
                for role in ("weight", "bias") if not keeps_affine else ("bias",) if bias is False else ():
                    changed.tensors.pop(role, None)
                with suppress(ValueError, KeyError):
                    if bias:
                        affine.set_bias(changed, True)
                    written = self.parameters(changed, variant, direction)
                    shapes = {name: entry.tensor.shape for name, entry in written.items()}
                    as_vectors = kind in (*NORMS, "prelu")
                    yield Form(shapes, signature(shapes, as_vectors), variant, bias, keeps_affine)
