"""Pairs standard layers: as the config says, by equal names, or as the only ones of their kind and shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from converter.layers.entries import is_filled_with
from converter.layers.layer import NORMS
from converter.mapping.layout import TRANSPOSED
from converter.mapping.porting import affine, batch_norms
from converter.mapping.templates.folded import norm_size
from converter.mapping.templates.leftovers import Account
from converter.mapping.templates.places import Place
from converter.mapping.templates.sides import Sides
from converter.mapping.templates.sources import Form, Pair, Source
from converter.mapping.templates.ties import tie_groups
from converter.mapping.templates.trust import recovered_name
from converter.mapping.templates.unique import Key, certain_places
from converter.tensor import Entry

# A group norm with one group, or with one for each channel, is a layer or an instance norm.
_ALIKE = {"layer_norm": ("group_norm",), "instance_norm": ("group_norm",), "group_norm": ("instance_norm",)}


class Pairing(NamedTuple):
    """`spare` are the places that got no layer. `biases` are those of tied layers that got no place."""

    pairs: dict[Source, Pair]
    spare: list[Place]
    biases: dict[str, Entry]


def pair_layers(
    sides: Sides, sources: Sequence[Source], places: Sequence[Place], account: Account
) -> Pairing:
    return _Pairer(sides, sources, places, account).pairing()


class _Pairer:
    def __init__(
        self, sides: Sides, sources: Sequence[Source], places: Sequence[Place], account: Account
    ) -> None:
        self._sides, self._sources, self._account = sides, sources, account
        self._places = {place.path: place for place in places}
        self._free = dict(self._places)
        self._pairs: dict[Source, Pair] = {}
        self._why_not: dict[Source, str] = {}
        self._ties = tie_groups(sources)
        self._norm_sizes = {norm_size(place, sides.forms) for place in places}
        self._is_neutral = cache(
            lambda source: source.layer.kind != "batch_norm" and affine.is_neutral(source.layer)
        )

    def pairing(self) -> Pairing:
        self._by_config()
        # What the config has settled is out of the count. What names settle is not: they may be shifted.
        sources = [source for source in self._sources if not (source.setting and source.setting.name)]
        places = list(self._free.values())
        for source in sources:
            if role := self._sides.trust.changed_vector(source.use):
                self._why_not[source] = f"the exporter changed its {role}, perhaps to `1 + {role}`"
        trusted = [source for source in sources if source not in self._why_not]
        self._by_name(trusted)
        if any(source not in self._pairs for source in trusted):
            self._by_shape(sources, places)
        self._settle_squares()
        biases = dict(self._account_for([source for source in sources if source not in self._pairs]))
        pairs = {source: self._pairs[source] for source in self._sources if source in self._pairs}
        return Pairing(pairs, list(self._free.values()), biases)

    def _take(self, source: Source, place: Place, form: Form, evidence: str) -> None:
        self._pairs[source] = Pair(place, form, evidence)
        del self._free[place.path]

    def _by_config(self) -> None:
        faults = self._account.faults
        for source in self._sources:
            setting = source.setting
            if not setting or not setting.name:
                continue
            name = f"{setting.name}.{setting.stack_index}" if setting.stack_index else setting.name
            if (path := self._sides.pinned(name, setting, faults)) is None:
                continue
            place = self._places.get(path) or self._lone_matrix(source, path)
            if place and place.path not in self._free:
                faults.append(f"{setting.where}: the config gives {place} more than one layer")
            elif place and (form := self._form_for(source, place)):
                self._take(source, place, form, "set by the config")
            else:
                faults.append(f"{setting.where}: {source} does not fit {place or repr(path)}")

    def _lone_matrix(self, source: Source, name: str) -> Place | None:
        """A parameter with a name of the user's own, as the place of a layer that has no other."""
        slot, forms = self._sides.slots.get(name), self._sides.forms.of(source.layer, source.direction)
        if slot is None or not forms or len(forms[0].shapes) != 1:
            return None
        place = self._places[name] = self._free[name] = Place(name, None)
        place.slots = dict.fromkeys(forms[0].shapes, slot)
        return place

    def _by_name(self, sources: Sequence[Source]) -> None:
        paths = {}
        for source in sources:
            name = recovered_name(source.layer)
            if name is not None and source.direction is None and self._sides.trust.is_name_sound(source.use):
                spellings = [name, f"{name}.0"] if "stack_index" in source.layer.attributes else [name]
                if found := [path for path in map(self._sides.naming, spellings) if path in self._free]:
                    paths[source] = found[0] or ""
        claims = Counter(paths.values())
        for source, path in paths.items():
            place = self._places[path]
            if claims[path] > 1:
                continue
            if form := self._form_for(source, place):
                self._take(source, place, form, f"the same name, by {source.layer.name_evidence}")
            else:
                self._why_not[source] = f"it does not fit its namesake {place}"

    def _by_shape(self, sources: Sequence[Source], places: Sequence[Place]) -> None:
        found = certain_places(sources, places, self._keys, self._ties, self._is_neutral)
        for source, supply in found.items():
            if source in self._pairs:
                continue
            if supply is None:
                self._why_not.setdefault(
                    source, "it is not the only one of its shape, and no name settles it"
                )
            elif not self._sides.trust.changed_vector(source.use):
                place = next((place for place in supply if place.path in self._free), None)
                if place and (form := self._form_for(source, place)):
                    self._take(source, place, form, "the only one of its kind and shape")

    def _keys(self, source: Source, wanted: Container[Key]) -> frozenset[Key]:
        return frozenset(
            (form.signature, kind)
            for form in self._sides.forms.of(source.layer, source.direction)
            for kind in _kinds(source)
            if (form.signature, kind) in wanted and form.variant != TRANSPOSED and self._can(source, form)
        )

    def _form_for(self, source: Source, place: Place) -> Form | None:
        if place.module and place.module.kind not in _kinds(source):
            return None
        signatures = place.signatures
        forms = [
            form
            for form in self._sides.forms.of(source.layer, source.direction)
            if form.signature in signatures or (source.layer.kind == "linear" and _has_heads(form, place))
        ]
        stated = (source.setting and source.setting.variant) or (place.module and place.module.variant)
        if source.setting and source.setting.variant:
            forms = [form for form in forms if form.variant == stated]
        return next((form for form in forms if form.variant == stated), forms[0] if forms else None)

    def _can(self, source: Source, form: Form) -> bool:
        """Whether what the form leaves out changes nothing, or could go elsewhere."""
        layer = source.layer
        if not form.affine:
            return affine.is_neutral(layer)
        if form.bias is not False or "bias" not in layer.tensors:
            return True
        if batch_norms.can_absorb_norm(source.use) and layer.output_channels in self._norm_sizes:
            return True
        return is_filled_with(layer.tensors["bias"], 0)

    def _settle_squares(self) -> None:
        """A square matrix fits either way round. It goes as the oblong ones that were exported like it."""
        if TRANSPOSED not in self._sides.layout.variants.get("linear", ()):
            return
        linears = [source for source in self._pairs if source.layer.kind == "linear"]
        is_square = {s: len(set(s.layer.tensors["weight"].tensor.shape)) == 1 for s in linears}
        seen: dict[bool, set[str | None]] = {False: set(), True: set()}
        for source in linears:
            if not is_square[source]:
                seen[source.use.is_custom_module].add(self._pairs[source].form.variant)
        for source in filter(is_square.get, linears):
            place, form, evidence = self._pairs[source]
            is_custom = source.use.is_custom_module
            if (source.setting and source.setting.name) or (place.module and place.module.kind):
                continue
            if seen[is_custom] == {TRANSPOSED} and is_custom:
                self._pairs[source] = Pair(place, form._replace(variant=TRANSPOSED), evidence)
            elif TRANSPOSED in seen[is_custom] or (is_custom and not seen[is_custom]):
                self._account.problems.append(
                    f"{source} is square, so nothing shows whether {place} is [in, out] or [out, in]"
                )

    def _account_for(self, sources: Sequence[Source]) -> Iterator[tuple[str, Entry]]:
        """Reports the layers that got no place. One that changes nothing, or is tied, needs none."""
        placed = {self._ties[source] for source in self._pairs}
        tied = tie_groups(self._sources, ignoring_bias=True) if sources else self._ties
        tables = {tied[source] for source in self._pairs if source.layer.kind == "embedding"}
        for source in sources:
            layer = source.layer
            if self._ties[source] in placed:
                self._account.left_out |= dict.fromkeys(layer.sources, "a tied copy")
            elif layer.kind == "linear" and tied[source] in tables:
                self._account.left_out |= dict.fromkeys(layer.tensors["weight"].sources, "a tied copy")
                yield source.use.aliases.get("bias", ""), layer.tensors["bias"]
            elif layer.kind in NORMS and self._is_neutral(source):
                self._account.left_out |= dict.fromkeys(layer.sources, "neutral constant")
            else:
                reason = self._why_not.get(source) or self._why_no_form(source)
                self._account.problems.append(f"{source} has no certain place: {reason}")

    def _why_no_form(self, source: Source) -> str:
        try:
            self._sides.forms.parameters(source.layer, None, source.direction)
        except ValueError as error:
            return str(error)
        return "the target has no free layer of its kind and shapes"


def _kinds(source: Source) -> tuple[str | None, ...]:
    """Those of the live modules that may stand for it. None is a class of the user's own."""
    return None, source.layer.kind, *_ALIKE.get(source.layer.kind, ())


def _has_heads(form: Form, place: Place) -> bool:
    """Keras's and Flax's attention layers give the heads an axis of their own."""
    shapes = place.shapes
    if shapes.keys() != form.shapes.keys() or any(prod(shapes[n]) != prod(s) for n, s in form.shapes.items()):
        return False
    name, matrix = next(iter(form.shapes.items()))
    kernel = shapes[name]
    return len(kernel) == 3 and 1 not in kernel and matrix[0] in (kernel[0], kernel[0] * kernel[1])
