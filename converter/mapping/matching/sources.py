"""The model's layers as things to be placed, each with the forms that it can take in a layout."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from converter.frameworks.pytorch.layout import BATCH_COUNTER
from converter.layers import Layer
from converter.layers.kinds import Found
from converter.layers.layer import CONVS, NORMS, RECURRENT
from converter.layers.names import BY_NODE
from converter.mapping.layout import Layout
from converter.mapping.matching.destinations import Form, form_of
from converter.mapping.matching.vocabulary import DIRECTION_ROLES
from converter.mapping.porting import affine, batch_norms
from converter.tensor import Shape, ops


class Option(NamedTuple):
    """One way to write a layer. `parameters` has the layout's name and shape for each slot.

    If it `is_tied`, only the bias is written: the matrix arrives with the embedding that shares it.
    """

    parameters: dict[str, tuple[str, Shape]]
    variant: str | None = None
    bias: bool | None = None
    affine: bool | None = None
    is_tied: bool = False


class Source:
    """A layer, one direction of it, some rows of it, or the batch norm that may have been folded into it.

    `ancestors` and `descendants` are masks over the sources. An `optional` source may stay unplaced.
    """

    def __init__(self, use: Found, selector: str) -> None:
        self.use = use
        self.layer = use.layer
        self.selector = selector
        self.name: str | None = None if use.layer.named_by == BY_NODE else use.layer.name
        self.roles: set[str] = set()
        self.part: str | None = None
        self.rows: range | None = None
        self.folded_into: Source | None = None
        self.optional = False
        self.index = self.ancestors = self.descendants = 0
        self.options: dict[Form, list[Option]] = {}

    @property
    def label(self) -> str:
        """What a config calls it."""
        return f"{self.selector}.{self.part}" if self.part else self.selector

    def piece(self, part: str, rows: range | None = None) -> Source:
        piece = copy.copy(self)
        piece.part, piece.rows = part, rows
        piece.roles = {part} | (self.roles & {"fork"})
        if rows is not None:
            piece.layer = self.layer.copy()
            for role, entry in self.layer.tensors.items():
                piece.layer.tensors[role] = entry._replace(
                    tensor=ops.take(entry.tensor, 0, slice(rows.start, rows.stop))
                )
        return piece

    def folded_norm(self) -> Source:
        norm = Source(self.use, self.selector)
        norm.layer = batch_norms.restore(self.layer, "", 0, takes_bias=False)
        norm.name, norm.folded_into, norm.optional = None, self, True
        norm.roles = self.roles & {"shortcut"}
        return norm

    def __str__(self) -> str:
        shape = list(next(iter(self.layer.tensors.values())).tensor.shape)
        if self.folded_into:
            return f"the batch norm folded into {self.selector}"
        return f"{self.label} ({self.layer.kind} {self.layer.name!r} {shape})"


class Forms:
    """Works out the forms of sources in one layout. Layers that look alike are worked out once."""

    def __init__(self, layout: Layout, by_position: bool) -> None:
        self._layout = layout
        self._by_position = by_position
        self._known: dict[object, dict[Form, list[Option]]] = {}

    def of(self, source: Source) -> dict[Form, list[Option]]:
        layer = source.layer
        shapes = tuple((role, entry.tensor.shape) for role, entry in layer.tensors.items())
        key = layer.kind, shapes, layer.attributes.get("group"), layer.attributes.get("input_rank")
        if layer.kind in RECURRENT or key not in self._known:
            self._known[key] = {}
            for form, option in self._options(source):
                self._known[key].setdefault(form, []).append(option)
        return self._known[key]

    def bias_alone(self, source: Source) -> dict[Form, list[Option]]:
        """The form of a layer whose matrix the target holds under another layer's name."""
        shape = source.layer.tensors["bias"].tensor.shape
        parameters = {"0" if self._by_position else "bias": (self._layout.names["linear"]["bias"], shape)}
        return {form_of({"bias": shape}, self._by_position): [Option(parameters, is_tied=True)]}

    def _options(self, source: Source) -> Iterator[tuple[Form, Option]]:
        """Whether a bias or a scale that is left out is really neutral is checked when the plan is made."""
        kind = source.layer.kind
        takes_bias = kind in (*CONVS, "linear", *NORMS, *RECURRENT) and kind != "batch_norm"
        changes: list[tuple[bool | None, bool | None]] = [(None, None)]
        if takes_bias:
            changes.append(("bias" not in source.layer.tensors, None))
        if kind == "batch_norm" and not source.folded_into:
            changes.append((None, False))
        for variant in (None, *self._layout.variants.get(kind, ())):
            for bias, keeps_affine in changes:
                layer = source.layer.copy()
                with suppress(ValueError, KeyError):
                    if keeps_affine is False:
                        del layer.tensors["weight"], layer.tensors["bias"]
                    elif bias is False:
                        del layer.tensors["bias"]
                    elif bias:
                        affine.set_bias(layer, True)
                    written = self._written(layer, source.part, variant)
                    shapes = {slot: shape for slot, (_, shape) in written.items()}
                    yield form_of(shapes, self._by_position), Option(written, variant, bias, keeps_affine)

    def _written(self, layer: Layer, part: str | None, variant: str | None) -> dict[str, tuple[str, Shape]]:
        layout = self._layout
        if layer.kind in RECURRENT:
            layer.attributes.pop("stack_index", None)
            parts = layout.recurrent_parts(layer, variant)
            at = DIRECTION_ROLES.index(part) if part else 0
            parameters = parts[at]
            prefix = layout.direction_prefixes[at] if part else ""
            slots = {
                name: name.removeprefix(prefix).removesuffix("_reverse").removesuffix("_l0")
                for name in parameters
            }
        else:
            parameters = layout.parameters(layer, variant)
            parameters.pop(BATCH_COUNTER, None)
            slots = {name: role for role, name in layout.names[layer.kind].items() if name in parameters}
        if self._by_position:
            slots = {name: str(position) for position, name in enumerate(parameters)}
        return {slots[name]: (name, entry.tensor.shape) for name, entry in parameters.items()}
