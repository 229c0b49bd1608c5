"""What a config says under a target: the layers that it names, and the weights that it drops."""

from __future__ import annotations

from typing import NamedTuple

from converter.errors import ConfigError
from converter.layers import LayerUse, Network
from converter.mapping.config import Config, LayerSetting
from converter.mapping.config.scope import Scope
from converter.mapping.described import described_plan
from converter.mapping.porting.adjusting import Settings, with_neighbours
from converter.mapping.porting.selectors import Selectors, network_for
from converter.mapping.rules import RuleIndex
from converter.reader import Model

DIRECTIONS = ("forward", "backward")
_PARTS = (*DIRECTIONS, "query", "key", "value")


class Pins(NamedTuple):
    """`parts` has the settings for selectors such as `LSTM#0.backward`. `labels` selects each layer."""

    network: Network
    settings: Settings
    parts: dict[LayerUse, dict[str, LayerSetting]]
    dropped: set[LayerUse | str]
    labels: dict[LayerUse, str]


def read_pins(network: Network, config: Config) -> Pins:
    selectors = Selectors(network)
    whole, parts = [], dict[LayerUse, dict[str, LayerSetting]]()
    for setting in config.layers:
        selector, _, part = setting.selector.rpartition(".")
        found = selectors.find(selector) if part in _PARTS and not selectors.find(setting.selector) else []
        if len(found) == 1 and isinstance(found[0], LayerUse):
            parts.setdefault(found[0], {})[part] = setting
        else:
            whole.append(setting)
    problems: list[str] = []
    network, stated = selectors.resolve(config._replace(layers=tuple(whole)), problems)
    settings = with_neighbours(network, stated, problems)
    if problems:
        raise ConfigError(*problems)
    dropped = {key for key, setting in settings.items() if setting.drop}
    if drops := [rule for rule in config.rules if rule.drop]:
        index = RuleIndex(drops)
        dropped.update(name for name in network.loose if index.first(name))
        for use in network.uses:
            name = (use in settings and settings[use].name) or use.layer.name
            if index.first(name) or index.first(f"{name}.weight"):
                dropped.add(use)
    return Pins(network, settings, parts, dropped, selectors.position)


def pinned_sources(model: Model, config: Config) -> tuple[dict[str, frozenset[str]], frozenset[str]]:
    """The stored tensors that each module or key named by the config may come from, and those that it drops.

    A batch norm that was folded away has those of the layer that it went into.
    """
    if config.tensors:
        entries = described_plan(model, config, Scope(model.tensors)).entries
        return {key: frozenset(entry.sources) for key, entry in entries.items()}, frozenset()
    if not config.layers and not config.rules and not config.expect:
        return {}, frozenset()
    pins = read_pins(network_for(model, config), config)
    network = pins.network
    held: dict[LayerUse | str, frozenset[str]] = {use: frozenset(use.layer.sources) for use in network.uses}
    held |= {name: frozenset(entry.sources) for name, entry in network.loose.items()}
    stated = [
        *pins.settings.items(),
        *((use, s) for use, parts in pins.parts.items() for s in parts.values()),
    ]
    pinned: dict[str, frozenset[str]] = {}
    for key, setting in stated:
        for name in filter(None, () if key in pins.dropped else (setting.name, setting.batchnorm)):
            pinned[name] = pinned.get(name, frozenset()) | held[key]
    gone = {source for key in pins.dropped for source in held[key]}
    repeats = {use for use in network.uses if use.repeats and use not in pins.settings}
    needed = {source for key in held.keys() - pins.dropped - repeats for source in held[key]}
    return pinned, frozenset(gone - needed)
