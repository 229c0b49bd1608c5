"""Applies each layer's settings, and then the layout."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from converter.errors import ConfigError, ConversionError
from converter.layers import Layer, LayerUse, NamedBy
from converter.layers.entries import recipe
from converter.mapping.config import Config, LayerSetting
from converter.mapping.layout import Layout
from converter.mapping.plan import Plan
from converter.mapping.porting.adjusting import Adjuster, with_neighbours
from converter.mapping.porting.attention import with_packed_projections
from converter.mapping.porting.selectors import Selectors, network_for
from converter.reader import Model
from converter.tensor import Entry


def port(model: Model, config: Config, layout: Layout, problems: list[str]) -> Plan:
    """Faults of the config are added to `problems`. A layer that the framework cannot have raises."""
    return _Port(model, config, layout, problems).plan()


class _Port:
    def __init__(self, model: Model, config: Config, layout: Layout, problems: list[str]) -> None:
        self._model, self._config = model, config
        self._layout = layout
        self._selectors = Selectors(network_for(model, config))
        self._problems = problems
        self._network, stated = self._selectors.resolve(config, problems)
        self._refusals = list(self._network.problems)
        if problems:
            raise ConfigError(*problems)
        self._settings = with_neighbours(self._network, stated, problems)
        self._adjuster = Adjuster(self._network, config, layout, self._settings)
        self._blank = LayerSetting(config.where, "")
        self._plan = Plan({}, layout.name)
        self._owners: dict[str, str] = {}

    def plan(self) -> Plan:
        network, plan = self._network, self._plan
        # Whatever a layer held and does not write in the end was neutral.
        for use in network.uses:
            plan.left_out |= dict.fromkeys(use.layer.sources, "neutral constant")
        self._add_layers()
        self._add_loose_weights()
        if self._refusals and not self._problems:
            raise ConversionError(*self._refusals)
        self._problems += self._refusals
        plan.left_out |= network.left_out
        plan.notes = self._adjuster.notes(plan.layers)
        return plan

    def _add_layers(self) -> None:
        uses, plan = self._network.uses, self._plan
        folded = set(self._adjuster.folds.values())
        for use in uses:
            setting = self._settings.get(use, self._blank)
            if setting.drop:
                plan.left_out |= dict.fromkeys(use.layer.sources, "dropped by the config")
            elif use not in folded and (use.repeats is None or setting.name is not None):
                with self._blame(use, setting):
                    self._add_layer(use, setting)
        if self._layout.is_exporters_own:
            unnamed = (use.layer for use in uses if use not in self._settings and not use.repeats)
            parts = (layer for layer in unnamed if layer.named_by is NamedBy.ATTENTION)
            plan.entries = with_packed_projections(plan.entries, parts)

    def _add_loose_weights(self) -> None:
        entries = self._plan.entries
        for name, entry in self._network.loose.items():
            setting = self._settings.get(name, self._blank)
            key = setting.name or name
            if setting.drop:
                self._plan.left_out |= dict.fromkeys(entry.sources, "dropped by the config")
            elif key not in entries or setting.name:
                self._add(key, entry, name, setting.where)
            elif not _is_same(entries[key], entry):
                self._add(f"{key}.onnx", entry, name, setting.where)

    def _add_layer(self, use: LayerUse, setting: LayerSetting) -> None:
        """Writes the layer as the target has it, and then the batch norm that was restored for it."""
        is_untouched = setting is self._blank and use not in self._adjuster.folds
        if self._layout.is_exporters_own and use.is_custom_module and is_untouched:
            self._emit_as_stored(use)
            return
        layer, restored = self._adjuster.adjusted(use, setting)
        if layer.tensors:
            self._emit(layer, setting.variant, setting.where)
        if restored:
            self._emit(restored, None, setting.where)

    def _emit(self, layer: Layer, variant: str | None, where: str) -> None:
        for parameter, entry in self._layout.parameters(layer, variant).items():
            self._add(self._layout.key(layer, parameter), entry, layer.nodes[0], where)
        self._plan.layers.append(layer)

    def _emit_as_stored(self, use: LayerUse) -> None:
        """Only the file knows the names and shapes that a custom module gives its parameters."""
        for role, name in use.aliases.items():
            first, *others = use.layer.tensors[role].sources
            for key, source in [(name, first), *((s, s) for s in others if self._model.tensors[s].shape)]:
                if key not in self._plan.entries:
                    entry = Entry(self._model.tensors[source], (source,))
                    self._add(key, entry, use.layer.nodes[0], self._config.where)
        self._plan.layers.append(use.layer)

    def _add(self, key: str, entry: Entry, owner: str, where: str) -> None:
        if key in self._owners:
            self._problems.append(
                f"{where}: {owner!r} and {self._owners[key]!r} would both be written as {key!r}"
            )
        self._owners[key] = owner
        self._plan.entries[key] = entry

    @contextmanager
    def _blame(self, use: LayerUse, setting: LayerSetting) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            name = use.layer.name if setting.name is None else setting.name
            problem = f"layer {name!r} ({self._selectors.position[use]}): {error}"
            if setting is self._blank:
                self._refusals.append(problem)
            else:
                self._problems.append(f"{setting.where}: {problem}")


def _is_same(written: Entry, loose: Entry) -> bool:
    return bool(recipe(written) == recipe(loose))
