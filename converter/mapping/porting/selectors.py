"""Finds the layer, or the loose weight, that each entry of a config's `layers` means."""

from __future__ import annotations

from collections import Counter

from converter.layers import LayerUse, Network, find_layers
from converter.layers.numbering import in_numbering_order, is_late
from converter.mapping.config import Config, LayerSetting
from converter.mapping.config.scope import MOST_SUGGESTIONS
from converter.reader import Model
from converter.text import listed, suggestion

# Ops whose name says what the layer is.
_PLAIN_OPS = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"),
    *("BatchNormalization", "LayerNormalization", "LSTM", "GRU", "RNN"),
}


_Table = dict[str, list[LayerUse | str]]


def network_for(model: Model, config: Config) -> Network:
    """The layers, where each weight that the config names is one that it can speak of."""
    selectors = [setting.selector for setting in config.layers]
    exact = (pattern.prefix for rule in config.rules for pattern in rule.sources if not pattern.captures)
    return find_layers(model, named=[*selectors, *exact]).keeping(selectors)


def _enter(table: _Table, names: list[str], use: LayerUse) -> None:
    for name in dict.fromkeys(names):
        table.setdefault(name, []).append(use)


class Selectors:
    """A layer answers to its op or kind and position, its nodes, its weights and its name, in that order.

    A spelled-out cell answers to its kind and position.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self.counts: Counter[str] = Counter()
        self.position: dict[LayerUse, str] = {}
        by_position, by_node, by_weight, by_name = self._tables = tuple(_Table() for _ in range(4))
        self._first_counts: Counter[str] = Counter()
        for use in in_numbering_order(network.uses):
            positions = []
            for family in dict.fromkeys([use.layer.op_type, use.layer.kind]):
                positions.append(f"{family}#{self.counts[family]}")
                self.counts[family] += 1
                self._first_counts[family] += not is_late(use)
            self.position[use] = positions[0 if use.layer.op_type in _PLAIN_OPS else -1]
            _enter(by_position, positions, use)
            _enter(by_node, use.layer.nodes, use)
            weights = [] if use.repeats else [*use.layer.sources, *use.aliases.values()]
            if weights:
                _enter(by_weight, weights, use)
                _enter(by_name, [use.layer.name], use)
        for name in network.loose:
            by_weight[name] = [name]
        numbers = self.counts.copy()
        for cell in network.cells:
            self.position[cell] = f"{cell.layer.kind}#{numbers[cell.layer.kind]}"
            numbers[cell.layer.kind] += 1
            _enter(by_position, [self.position[cell]], cell)

    def find(self, selector: str) -> list[LayerUse | str]:
        return next((table[selector] for table in self._tables if selector in table), [])

    def resolve(
        self, config: Config, problems: list[str]
    ) -> tuple[Network, dict[LayerUse | str, LayerSetting]]:
        """The network, in which the cells that the config selects are layers; and the settings."""
        network = self._network
        wrong = [
            f"{self.counts[op]} {op} where it expects {n}"
            for op, n in config.expect.items()
            if n not in (self.counts[op], self._first_counts[op])
        ]
        if wrong:
            problems.append(
                f"{config.where}: this config is for another model: this one has {', '.join(wrong)}"
            )
            return network, {}
        settings: dict[LayerUse | str, LayerSetting] = {}
        for setting in config.layers:
            found = self.find(setting.selector)
            if len(found) != 1:
                problems.append(f"{setting.where}: {self._why_not(setting.selector, found, len(problems))}")
            elif (earlier := settings.setdefault(found[0], setting)) is not setting:
                problems.append(
                    f"{setting.where}: {setting.selector!r} is the layer that {earlier.where} describes"
                )
        for cell in filter(settings.__contains__, network.cells):
            for part in filter(settings.__contains__, network.parts_of(cell)):
                whole, setting = settings[cell].selector, settings[part]
                problems.append(f"{setting.where}: {setting.selector!r} is a part of {whole!r}")
            network = network.with_cell(cell)
        return network, settings

    def _why_not(self, selector: str, found: list[LayerUse | str], earlier_problems: int) -> str:
        if found:
            choices = listed([self.position[use] for use in found if isinstance(use, LayerUse)])
            return f"{selector!r} fits several layers; use one of {choices}"
        family, marker, _ = selector.partition("#")
        if marker and self.counts[family]:
            return f"there is no {selector!r}: the model has {family}#0 to {family}#{self.counts[family] - 1}"
        names = (name for table in self._tables for name in table)
        hint = suggestion(selector, names) if earlier_problems < MOST_SUGGESTIONS else ""
        return f"no layer is known as {selector!r}{hint}"
