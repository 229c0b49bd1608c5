"""Gives each layer the form that its settings ask for. The network's own layers stay as they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from converter.graph.values import TRANSPARENT
from converter.layers import Layer, LayerUse, Network
from converter.mapping.config import Config, LayerSetting
from converter.mapping.layout import Layout
from converter.mapping.porting import affine, batch_norms
from converter.mapping.porting.channel_order import order_channels
from converter.mapping.porting.notes import notes_for
from converter.mapping.porting.unflattening import unflattenings

# By layer, or by the name of a weight outside any layer.
Settings: TypeAlias = Mapping[LayerUse | str, LayerSetting]


def with_neighbours(network: Network, settings: Settings, problems: list[str]) -> Settings:
    """`batchnorm` and `batchnorm_before` name a real batch norm through the layer beside it."""
    by_output = {use.output: use for use in network.uses if use.layer.kind == "batch_norm"}
    norms_after, implied = batch_norms.norms_after(network), dict(settings)
    for use, setting in settings.items():
        if isinstance(use, str):
            continue
        before = by_output.get(use.input.origin(TRANSPARENT | {"Flatten", "Reshape"}))
        if setting.batchnorm_before and before is None:
            problems.append(f"{setting.where}: no batch norm comes just before {setting.selector}")
        for norm, name in ((before, setting.batchnorm_before), (norms_after.get(use), setting.batchnorm)):
            if norm and name:
                epsilon = setting.batchnorm_epsilon
                own = LayerSetting(setting.where, setting.selector, name, batchnorm_epsilon=epsilon)
                implied.setdefault(norm, own)
    return implied


class Adjuster:
    """`folds` has the batch norm that goes into each layer, and `norms_after` the one that follows it."""

    def __init__(self, network: Network, config: Config, layout: Layout, settings: Settings) -> None:
        self._network, self._config, self._layout = network, config, layout
        self._layers = {use: use.layer.copy() for use in network.uses}
        # Shared weights cannot take on the statistics or the bias of one of their uses.
        self._shared = {one for use in network.uses if use.repeats for one in (use, use.repeats)}
        self._unflattenings = unflattenings(network) if layout.channels_last else {}
        # What was reordered, or is as the config says, needs no note.
        self._settled = {unflattening.conv for unflattening in self._unflattenings.values()}
        self.norms_after = batch_norms.norms_after(network)
        self.folds: dict[LayerUse, LayerUse] = {}
        for use, norm in self.norms_after.items():
            setting = settings.get(use)
            wanted = setting.fold if setting else None
            if wanted is None:
                wanted = config.fold_batchnorm and norm not in settings
            is_written = not (setting and setting.drop)
            if wanted and is_written and self._shared.isdisjoint([use, norm]):
                self.folds[use] = norm

    def adjusted(self, use: LayerUse, setting: LayerSetting) -> tuple[Layer, Layer | None]:
        """The layer as the target has it, and the batch norm that was restored for it.

        Layers must come in execution order, as one may pass its bias on. Raises ValueError.
        """
        layer = self._layers[use]
        if use.problem:
            raise ValueError(use.problem)
        if setting.fold and use not in self.folds:
            raise ValueError("there is no batch norm after it that can be folded in")
        _check_expectations(layer, setting)
        _rename(layer, setting)
        order_channels(use, layer, setting.flatten, self._layout.channels_last)
        if setting.flatten is not None:
            self._settled.add(use)
        if use in self._unflattenings and setting.unflatten is not False:
            self._unflattenings[use].reorder(self._layers)
        if setting.affine is False or (setting.affine is None and use.has_invented_affine):
            affine.remove_affine(layer)
        restored = self._settle_batch_norm(use, setting)
        if setting.bias is not None:
            affine.set_bias(layer, setting.bias)
        return layer, restored

    def notes(self, written: Sequence[Layer]) -> list[str]:
        uses = {use: (use.layer, copy) for use, copy in self._layers.items() if use not in self._settled}
        by_layer = {layer: use for use, layers in uses.items() for layer in layers}
        return notes_for(self._network, written, self._layout, by_layer)

    def _settle_batch_norm(self, use: LayerUse, setting: LayerSetting) -> Layer | None:
        """Folds, adjusts or restores the layer's batch norm. Only a restored one is returned."""
        layer, real_norm = self._layers[use], self.norms_after.get(use)
        epsilon = setting.batchnorm_epsilon
        epsilon = self._config.batchnorm_epsilon if epsilon is None else epsilon
        if use in self.folds:
            batch_norms.fold(layer, self._layers[self.folds[use]])
        elif layer.kind == "batch_norm" and epsilon is not None:
            batch_norms.set_epsilon(layer, epsilon)
        elif layer.kind == "batch_norm" and setting.name is not None and batch_norms.is_spelled_out(use):
            batch_norms.outweigh_epsilon(layer)
        elif real_norm and setting.bias is False and "bias" in layer.tensors:
            if self._shared.isdisjoint([use, real_norm]):
                batch_norms.move_bias_into(layer, self._layers[real_norm])
        elif setting.batchnorm and not real_norm:
            if not batch_norms.can_absorb_norm(use) and "activation" not in layer.attributes:
                raise ValueError("only a conv or a linear layer can have a batch norm folded into it")
            return batch_norms.restore(layer, setting.batchnorm, epsilon, takes_bias=not setting.bias)
        return None


def _rename(layer: Layer, setting: LayerSetting) -> None:
    if setting.name is not None:
        layer.name = setting.name
        layer.attributes.pop("stack_index", None)
    if setting.stack_index is not None:
        layer.attributes["stack_index"] = setting.stack_index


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
