"""Applies each layer's settings, and then the layout."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from converter.errors import ConfigError, ConversionError
from converter.graph.values import TRANSPARENT
from converter.layers import Layer, find_layers
from converter.layers.kinds import Found
from converter.layers.names import BY_ATTENTION
from converter.mapping.config import Config, LayerSetting
from converter.mapping.layout import Layout
from converter.mapping.plan import Plan
from converter.mapping.porting import affine, batch_norms
from converter.mapping.porting.attention import pack_projections
from converter.mapping.porting.channel_order import order_channels
from converter.mapping.porting.notes import notes_for
from converter.mapping.porting.selectors import Selectors
from converter.mapping.porting.unflattening import unflattenings
from converter.reader import Model
from converter.tensor import Entry, steps


def port(model: Model, config: Config, layout: Layout, problems: list[str]) -> Plan:
    """Faults of the config are added to `problems`. A layer that the framework cannot have raises."""
    return _Port(model, config, layout, problems).plan()


class _Port:
    def __init__(self, model: Model, config: Config, layout: Layout, problems: list[str]) -> None:
        self._model, self._config = model, config
        self._layout = layout
        self._network = find_layers(model, named=_names_in(config))
        self._network.keep(setting.selector for setting in config.layers)
        self._selectors = Selectors(self._network)
        self._problems = problems
        self._refusals = list(self._network.problems)
        self._settings = self._selectors.resolve(config, problems)
        if problems:
            raise ConfigError(*problems)
        self._blank = LayerSetting(config.where, "")
        self._norms_after = batch_norms.norms_after(self._network)
        epsilons = {
            layer.attributes["epsilon"] for layer in self._network.layers if layer.kind == "batch_norm"
        }
        # For a restored batch norm: that of the ones that the model still has, or else the framework's.
        self._usual_epsilon = epsilons.pop() if len(epsilons) == 1 else self._layout.epsilons["batch_norm"]
        # Shared weights cannot take on the statistics or the bias of one of their uses.
        self._shared = {one for use in self._network.uses if use.repeats for one in (use, use.repeats)}
        self._unflattenings = unflattenings(self._network) if self._layout.channels_last else {}
        self._plan = Plan({}, layout.name)
        self._owners: dict[str, str] = {}

    def plan(self) -> Plan:
        network, plan = self._network, self._plan
        # Whatever a layer held and does not write in the end was neutral.
        for use in network.uses:
            plan.left_out |= dict.fromkeys(use.layer.sources, "neutral constant")
        self._name_neighbours()
        self._add_layers()
        self._add_loose_weights()
        if self._refusals and not self._problems:
            raise ConversionError(*self._refusals)
        self._problems += self._refusals
        plan.left_out |= network.left_out
        # What was reordered, or is as the config says, needs no note.
        settled = {unflattening.conv for unflattening in self._unflattenings.values()}
        settled |= {use for use in network.uses if self._settings.get(use, self._blank).flatten is not None}
        plan.notes = notes_for(network, plan.layers, self._layout, settled)
        return plan

    def _add_layers(self) -> None:
        uses, plan = self._network.uses, self._plan
        folded: set[Found] = set()
        for use in uses:
            setting = self._settings.get(use, self._blank)
            if setting.drop:
                plan.left_out |= dict.fromkeys(use.layer.sources, "dropped by the config")
            elif use not in folded and (use.repeats is None or setting.name is not None):
                with self._blame(use, setting):
                    if norm := self._norm_to_fold(use, setting):
                        folded.add(norm)
                    self._add_layer(use, setting, norm)
        if self._layout.is_exporters_own:
            unnamed = (use.layer for use in uses if use not in self._settings and not use.repeats)
            pack_projections(plan.entries, (layer for layer in unnamed if layer.named_by == BY_ATTENTION))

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

    def _name_neighbours(self) -> None:
        """`batchnorm` and `batchnorm_before` name a real batch norm through the layer beside it."""
        by_output = {use.output: use for use in self._network.uses if use.layer.kind == "batch_norm"}
        for use, setting in list(self._settings.items()):
            if isinstance(use, str):
                continue
            before = by_output.get(use.input.origin(TRANSPARENT | {"Flatten", "Reshape"}))
            if setting.batchnorm_before and before is None:
                self._problems.append(f"{setting.where}: no batch norm comes just before {setting.selector}")
            for norm, name in (
                (before, setting.batchnorm_before),
                (self._norms_after.get(use), setting.batchnorm),
            ):
                if norm and name:
                    implied = LayerSetting(
                        setting.where, setting.selector, name, batchnorm_epsilon=setting.batchnorm_epsilon
                    )
                    self._settings.setdefault(norm, implied)

    def _norm_to_fold(self, use: Found, setting: LayerSetting) -> Found | None:
        norm = self._norms_after.get(use)
        possible = norm is not None and self._shared.isdisjoint([use, norm])
        if setting.fold and not possible:
            raise ValueError("there is no batch norm after it that can be folded in")
        by_default = self._config.fold_batchnorm and norm not in self._settings
        wanted = by_default if setting.fold is None else setting.fold
        return norm if possible and wanted else None

    def _add_layer(self, use: Found, setting: LayerSetting, norm_to_fold: Found | None) -> None:
        """Writes the layer as the target has it, and then the batch norm that was restored for it."""
        if (
            self._layout.is_exporters_own
            and use.is_custom_module
            and setting is self._blank
            and not norm_to_fold
        ):
            self._emit_as_stored(use)
            return
        if use.problem:
            raise ValueError(use.problem)
        layer = use.layer
        _check_expectations(layer, setting)
        _rename(layer, setting)
        order_channels(use, setting.flatten, self._layout.channels_last)
        if use in self._unflattenings and setting.unflatten is not False:
            self._unflattenings[use].reorder()
        if setting.affine is False or (setting.affine is None and use.has_invented_affine):
            affine.remove_affine(layer)
        restored = self._settle_batch_norm(use, setting, norm_to_fold)
        if setting.bias is not None:
            affine.set_bias(layer, setting.bias)
        if layer.tensors:
            self._emit(layer, setting.variant, setting.where)
        if restored:
            self._emit(restored, None, setting.where)

    def _settle_batch_norm(
        self, use: Found, setting: LayerSetting, norm_to_fold: Found | None
    ) -> Layer | None:
        """Folds, adjusts or restores the layer's batch norm. Only a restored one is returned."""
        layer = use.layer
        epsilon = (
            self._config.batchnorm_epsilon if setting.batchnorm_epsilon is None else setting.batchnorm_epsilon
        )
        real_norm = self._norms_after.get(use)
        if norm_to_fold:
            batch_norms.fold(layer, norm_to_fold.layer)
        elif layer.kind == "batch_norm" and epsilon is not None:
            batch_norms.set_epsilon(layer, epsilon)
        elif real_norm and setting.bias is False and "bias" in layer.tensors:
            if self._shared.isdisjoint([use, real_norm]):
                batch_norms.move_bias_into(layer, real_norm.layer)
        elif setting.batchnorm and not real_norm:
            if not batch_norms.can_absorb_norm(use) and "activation" not in layer.attributes:
                raise ValueError("only a conv or a linear layer can have a batch norm folded into it")
            epsilon = self._usual_epsilon if epsilon is None else epsilon
            return batch_norms.restore(layer, setting.batchnorm, epsilon, takes_bias=not setting.bias)
        return None

    def _emit(self, layer: Layer, variant: str | None, where: str) -> None:
        for parameter, entry in self._layout.parameters(layer, variant).items():
            self._add(self._layout.key(layer, parameter), entry, layer.nodes[0], where)
        self._plan.layers.append(layer)

    def _emit_as_stored(self, use: Found) -> None:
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
    def _blame(self, use: Found, setting: LayerSetting) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            problem = f"layer {use.layer.name!r} ({self._selectors.position[use]}): {error}"
            if setting is self._blank:
                self._refusals.append(problem)
            else:
                self._problems.append(f"{setting.where}: {problem}")


def _names_in(config: Config) -> list[str]:
    patterns = [pattern for rule in config.rules for pattern in rule.sources if not pattern.captures]
    return [*(setting.selector for setting in config.layers), *(pattern.prefix for pattern in patterns)]


def _rename(layer: Layer, setting: LayerSetting) -> None:
    if setting.name is not None:
        layer.name = setting.name
        layer.attributes.pop("stack_index", None)
    if setting.stack_index is not None:
        layer.attributes["stack_index"] = setting.stack_index


def _is_same(written: Entry, loose: Entry) -> bool:
    return steps.as_data(written) == steps.as_data(loose)


def _check_expectations(layer: Layer, setting: LayerSetting) -> None:
    for name, expected in setting.expect.items():
        found = (
            layer.tensors["weight"].tensor.shape
            if name == "shape" and "weight" in layer.tensors
            else layer.attributes.get(name)
        )
        if (found if isinstance(found, tuple) else (found,)) != expected:
            shown = list(found) if isinstance(found, tuple) else found
            raise ValueError(
                f"the config is for another model: it expects {name} {list(expected)}, but finds {shown}"
            )
