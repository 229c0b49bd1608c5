"""The two sides of a match, and which sources could fill which destinations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from math import prod

from converter.layers import Network
from converter.layers.entries import is_filled_with
from converter.layers.kinds import Found
from converter.layers.layer import NORMS, RECURRENT
from converter.mapping.config import LayerSetting
from converter.mapping.layout import Layout
from converter.mapping.matching import vocabulary
from converter.mapping.matching.ancestry import link
from converter.mapping.matching.attention import Feed, find_feeds
from converter.mapping.matching.bits import mask_of, members
from converter.mapping.matching.dataflow import Dataflow
from converter.mapping.matching.destinations import Destination, Form, group_slots, is_by_position
from converter.mapping.matching.fusion import feeds_of_fused, fused_order, unfuse
from converter.mapping.matching.sources import Forms, Option, Source
from converter.mapping.matching.stored_matrices import mark_stored_matrices
from converter.mapping.porting import affine, batch_norms
from converter.mapping.porting.selectors import Selectors
from converter.mapping.target import Target
from converter.tensor import ops


class Problem:
    """`fits[i]` is the mask of the destinations whose kind and shapes source i can take.

    `loose` holds the slots that belong to no layer.
    """

    def __init__(
        self,
        network: Network,
        selectors: Selectors,
        target: Target,
        layout: Layout,
        dropped: Collection[Found],
        settings: Mapping[Found | str, LayerSetting],
    ) -> None:
        self.network = network
        self.target = target
        self.layout = layout
        self.dataflow = Dataflow(network)
        self.norms_after = batch_norms.norms_after(network)
        self._forms = Forms(layout, is_by_position(target))
        self._is_zero = cache(lambda source: is_filled_with(source.layer.tensors["bias"], 0))
        self._tables = [
            layer.tensors["weight"].tensor for layer in network.layers if layer.kind == "embedding"
        ]
        feeds = find_feeds(network)
        self.fused_orders = {use: fused_order(parts) for use, parts in feeds_of_fused(feeds).items()}
        whole = self._whole_sources(selectors, feeds)
        destinations, self.loose = group_slots(target, layout)
        if layout.name == "pytorch":
            mark_stored_matrices(network, destinations, self.loose, settings)
        sources = [
            piece for use, source in whole.items() if use not in dropped for piece in _directions(source)
        ]
        self.sources, self.destinations = unfuse(sources, destinations, feeds, layout)
        self._add_folded_norms()
        self._add_options()
        self._set_aside_loose()
        self.fits = self._fitting()
        self._settle_spares()
        link(self.sources, network.uses, self.dataflow)

    def option(self, source: Source, destination: Destination) -> Option:
        options = [option for form in destination.forms for option in source.options.get(form, ())]
        stated = destination.module.variant if destination.module else None
        if destination.is_transposed:
            stated = "transposed"
        if source.layer.kind in RECURRENT and self.layout.name == "pytorch":
            stated = "cell" if destination.level is None else None
        return next((option for option in options if option.variant == stated), options[0])

    def owes_norm(self, source: Source, destination: Destination) -> bool:
        """Whether the source's bias has nowhere to go but a batch norm that was folded into it."""
        return (
            self.option(source, destination).bias is False
            and source.use not in self.norms_after
            and not self._is_zero(source)
        )

    def _whole_sources(self, selectors: Selectors, feeds: Sequence[Feed]) -> dict[Found, Source]:
        """One source for each use of a layer, with the roles that it plays."""
        whole = {use: Source(use, selectors.position[use]) for use in self.network.uses}
        for use, role in (*self.dataflow.roles(), *self.dataflow.sides(feeds)):
            whole[use].roles.add(role)
        for feed in feeds:
            whole[feed.use].roles.add(feed.role)
        for use, norm in self.norms_after.items():
            if "shortcut" in whole[use].roles:
                whole[norm].roles.add("shortcut")
        return whole

    def _add_folded_norms(self) -> None:
        """If the target has more batch norms than the model, the exporter may have folded the others."""
        real = sum(source.layer.kind == "batch_norm" for source in self.sources)
        wanted = sum(map(_looks_like_batch_norm, self.destinations))
        if wanted <= real:
            return
        sources, self.sources = self.sources, []
        for source in sources:
            self.sources.append(source)
            could_hide_norm = batch_norms.can_absorb_norm(source.use) and source.use not in self.norms_after
            if could_hide_norm and not source.part:
                self.sources.append(source.folded_norm())

    def _add_options(self) -> None:
        for source in self.sources:
            source.options = self._forms.of(source)
            if "bias" in source.layer.tensors and self._is_tied(source):
                # Not `|=`: layers that look alike share one dict.
                source.options = source.options | self._forms.bias_alone(source)

    def _set_aside_loose(self) -> None:
        """What looks like a layer but fits none may be plain parameters, such as a scale for each channel."""
        kinds: dict[Form, set[str]] = {}
        for source in self.sources:
            for form in source.options:
                kinds.setdefault(form, set()).add(source.layer.kind)
        loose_sizes = {entry.tensor.size for entry in self.network.loose.values()}
        layers = []
        for destination in self.destinations:
            fits = any(kinds.get(form, set()) & destination.kinds for form in destination.forms)
            slots = list(destination.slots.values())
            could_be_loose = all(prod(slot.shape) in loose_sizes for slot in slots)
            # Such as a lone `gamma`, where the framework's own norms say `weight`.
            is_foreign = len(slots) == 1 and destination.kinds == {*NORMS, "prelu"}
            is_buffer = not fits and all(slot.optional for slot in slots)
            if destination.part or not (is_buffer or (could_be_loose and (is_foreign or not fits))):
                layers.append(destination)
            else:
                self.loose += slots
        self.destinations = layers
        for index, destination in enumerate(layers):
            destination.index = index

    def _fitting(self) -> list[int]:
        by_form: dict[tuple[Form, str], int] = {}
        for destination in self.destinations:
            for key in ((form, kind) for form in destination.forms for kind in destination.kinds):
                by_form[key] = by_form.get(key, 0) | 1 << destination.index
        transposed = mask_of(d.index for d in self.destinations if d.is_transposed)
        fits = []
        for source in self.sources:
            mask = 0
            for form, options in source.options.items():
                alike = by_form.get((form, source.layer.kind), 0)
                for option in options:
                    places = alike & (transposed if option.variant == "transposed" else ~transposed)
                    if places & ~mask and self._is_possible(source, option):
                        mask |= places
            fits.append(mask)
        return fits

    def _is_possible(self, source: Source, option: Option) -> bool:
        layer = source.layer
        if option.variant == "transposed" and source.rows:
            return False
        if option.affine is False:
            return affine.is_neutral(layer)
        return option.bias is not False or layer.kind not in (*NORMS, *RECURRENT) or self._is_zero(source)

    def _settle_spares(self) -> None:
        """A repeated call, a tied copy and a norm that changes nothing need no place of their own."""
        rivals = Counter(fits for fits, source in zip(self.fits, self.sources) if not source.folded_into)
        first_use: dict[tuple[str, ...], Found] = {}
        kept = []
        for source, fits in zip(self.sources, self.fits):
            crowded = rivals[fits] > fits.bit_count()
            # Exporters merge equal norms too, but trained ones are equal only if they are one layer.
            first = first_use.setdefault(tuple(source.layer.sources), source.use)
            is_shared_norm = source.layer.kind in set(NORMS) - {"batch_norm"} and first is not source.use
            if crowded and (source.use.repeats or (is_shared_norm and not affine.is_neutral(source.layer))):
                continue
            if crowded and not source.optional:
                is_neutral = source.layer.kind != "batch_norm" and affine.is_neutral(source.layer)
                source.optional = is_neutral or ("bias" not in source.layer.tensors and self._is_tied(source))
            if fits or not source.optional:
                kept.append((source, fits))
        placed = {id(source) for source, _ in kept}
        kept = [(source, fits) for source, fits in kept if id(source.folded_into or source) in placed]
        self.sources, self.fits = [source for source, _ in kept], [fits for _, fits in kept]

    def _is_tied(self, source: Source) -> bool:
        """Whether it is a linear layer whose matrix is an embedding's table."""
        if source.layer.kind != "linear":
            return False
        weight = source.layer.tensors["weight"].tensor
        return any(
            table.shape == weight.shape and (ops.values(table) == ops.values(weight)).all()
            for table in self._tables
        )

    def has_a_tables_shape(self, destination: Destination) -> bool:
        shapes = {slot.shape for slot in destination.slots.values()}
        return any(table.shape in shapes for table in self._tables)

    def with_role(self, role: str) -> int:
        return mask_of(destination.index for destination in self.destinations if role in destination.roles)

    def named(self, mask: int) -> list[str]:
        return [self.destinations[index].label for index in members(mask)]


def _looks_like_batch_norm(destination: Destination) -> bool:
    """Where parameters have no names, only a batch norm has four of one shape."""
    slots = destination.slots
    return "mean" in slots or (len(slots) == 4 and len(set(destination.forms[0])) == 1)


def _directions(source: Source) -> list[Source]:
    both = source.layer.kind in RECURRENT and source.layer.tensors["input"].tensor.shape[0] == 2
    return [source.piece(role) for role in vocabulary.DIRECTION_ROLES] if both else [source]
